"""The small per-token steps of nGPT, each fused into one numba kernel per direction.

They take one sequence in chunks (see `dense.py`). Each lane holds one token, so the code reads as
the formula for one. Through u = Norm(x), a gradient g becomes (g - u (u . g)) / |x|.
"""

import numpy as np
from numpy.typing import NDArray

from normlab import simd
from normlab.simd import LANES, Array, Vec, fma, inline, kernel, load, splat, store

Tokens = NDArray[np.int64]  # (chunk, token)


@inline
def _dot(x: Array, y: Array, t: int) -> Vec:
    total = splat(0)
    for i in range(len(x)):
        total = fma(load(x, i, t), load(y, i, t), total)
    return total


@inline
def _inverse_norm(x: Array, t: int) -> Vec:
    return 1 / simd.maximum(simd.sqrt(_dot(x, x, t)), 1e-12)


@kernel
def embed(table: Array, tokens: Tokens, h: Array) -> None:
    for c in range(len(tokens)):
        for t in range(tokens.shape[1]):
            for i in range(h.shape[1]):
                h[c, i, t] = table[tokens[c, t], i]


@kernel
def embed_backward(d_table: Array, tokens: Tokens, d_h: Array) -> None:
    for c in range(len(tokens)):
        for t in range(tokens.shape[1]):
            for i in range(d_h.shape[1]):
                d_table[tokens[c, t], i] += d_h[c, i, t]


@kernel
def update(h: Array, y: Array, alpha: float, out: Array, inverse_norms: Array) -> None:
    """out = Norm(h + alpha * (Norm(y) - h)). Each 1 / norm is kept in `inverse_norms`."""
    for c in range(len(h)):
        old, step, new = h[c], y[c], out[c]
        for t in range(0, h.shape[2], LANES):
            of_y = _inverse_norm(step, t)
            for i in range(len(old)):
                store(new, i, t, fma(load(step, i, t), of_y * alpha, load(old, i, t) * (1 - alpha)))
            of_sum = _inverse_norm(new, t)
            for i in range(len(old)):
                store(new, i, t, load(new, i, t) * of_sum)
            store(inverse_norms[c], 0, t, of_y)
            store(inverse_norms[c], 1, t, of_sum)


@kernel
def update_backward(
    y: Array, alpha: float, out: Array, inverse_norms: Array, d_h: Array, d_y: Array
) -> None:
    """`d_h` comes in as the gradient of `out`."""
    for c in range(len(y)):
        step, new, d_old, d_step = y[c], out[c], d_h[c], d_y[c]
        for t in range(0, y.shape[2], LANES):
            of_y, of_sum = load(inverse_norms[c], 0, t), load(inverse_norms[c], 1, t)
            along = _dot(new, d_old, t)
            for i in range(len(new)):
                store(d_old, i, t, (load(d_old, i, t) - load(new, i, t) * along) * of_sum)
            along = _dot(step, d_old, t) * of_y
            for i in range(len(new)):
                d_sum = load(d_old, i, t)
                store(d_step, i, t, (d_sum - load(step, i, t) * of_y * along) * (of_y * alpha))
                store(d_old, i, t, d_sum * (1 - alpha))


@kernel
def unit_rotary(qkv: Array, cos: Array, sin: Array, inverse_norms: Array) -> None:
    """In place, Norm(rotate(x)) for each head of q and k: one per row of `inverse_norms`."""
    half = cos.shape[1]
    for c in range(len(qkv)):
        for head in range(inverse_norms.shape[1]):
            x = qkv[c, 2 * half * head : 2 * half * (head + 1)]
            for t in range(0, x.shape[1], LANES):
                inverse = _inverse_norm(x, t)
                store(inverse_norms[c], head, t, inverse)
                for i in range(half):
                    a, b = load(x, i, t) * inverse, load(x, half + i, t) * inverse
                    store(x, i, t, a * load(cos[c], i, t) - b * load(sin[c], i, t))
                    store(x, half + i, t, a * load(sin[c], i, t) + b * load(cos[c], i, t))


@kernel
def unit_rotary_backward(
    qkv: Array, cos: Array, sin: Array, inverse_norms: Array, d_qkv: Array
) -> None:
    half = cos.shape[1]
    for c in range(len(qkv)):
        for head in range(inverse_norms.shape[1]):
            own = slice(2 * half * head, 2 * half * (head + 1))
            x, d_x = qkv[c, own], d_qkv[c, own]
            for t in range(0, x.shape[1], LANES):
                along, inverse = _dot(x, d_x, t), load(inverse_norms[c], head, t)
                for i in range(half):
                    a = (load(d_x, i, t) - load(x, i, t) * along) * inverse
                    b = (load(d_x, half + i, t) - load(x, half + i, t) * along) * inverse
                    store(d_x, i, t, a * load(cos[c], i, t) + b * load(sin[c], i, t))
                    store(d_x, half + i, t, b * load(cos[c], i, t) - a * load(sin[c], i, t))


@kernel
def cross_entropy(logits: Array, targets: Tokens, room: Array) -> float:
    """The summed loss, with the logits turned into its gradient. A negative target is padding."""
    loss = 0.0
    for c in range(len(logits)):
        z = logits[c]
        for t in range(z.shape[1]):
            room[0, t] = targets[c, t] >= 0
            room[1, t] = z[targets[c, t], t]
        for t in range(0, z.shape[1], LANES):
            top, total = load(z, 0, t), splat(0)
            for i in range(len(z)):
                top = simd.maximum(load(z, i, t), top)
            for i in range(len(z)):
                store(z, i, t, simd.exp(simd.maximum(load(z, i, t) - top, -50)))
                total += load(z, i, t)
            share = load(room, 0, t) / total
            for i in range(len(z)):
                store(z, i, t, load(z, i, t) * share)
            store(room, 0, t, total)
            store(room, 1, t, top - load(room, 1, t))
        for t in range(z.shape[1]):
            if targets[c, t] >= 0:
                loss += np.log(room[0, t]) + room[1, t]
                z[targets[c, t], t] -= 1
    return loss
