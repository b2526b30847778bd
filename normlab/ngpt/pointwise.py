"""The small per-token steps of nGPT, each fused into one numba kernel per direction.

Arrays are (feature, token) with a multiple of `LANES` tokens, so each lane holds one token and
the code reads as the formula for one.
"""

import numpy as np

from normlab import simd
from normlab.simd import LANES, Array, Vec, fma, inline, kernel, load, splat, store


@inline
def _inverse_norm(squares: Vec) -> Vec:
    return 1 / simd.maximum(simd.sqrt(squares), 1e-12)


@kernel
def gelu(x: Array, out: Array, slope: Array) -> None:
    """x Phi(x) and its derivative. Phi is Abramowitz and Stegun's 26.2.17, good to 7.5e-8."""
    for i in range(len(x)):
        for t in range(0, x.shape[1], LANES):
            u = load(x, i, t)
            size = simd.maximum(u, 0 - u)
            log2_density = fma(u * u, -0.5 / np.log(2.0), -0.5 * np.log2(2 * np.pi))
            density = simd.exp2(simd.maximum(log2_density, -60))
            r = 1 / fma(size, 0.2316419, 1)
            series = fma(fma(fma(r, 1.330274429, -1.821255978), r, 1.781477937), r, -0.356563782)
            tail = fma(series, r, 0.319381530) * (r * density)
            phi = simd.if_less(u, 0, tail, 1 - tail)
            store(out, i, t, u * phi)
            store(slope, i, t, fma(u, density, phi))


@inline
def _add_products(sums: Array, row: int, x: Array, y: Array) -> None:
    """Token by token, x . y. It goes along rows, since a column crowds few sets of the cache."""
    for i in range(len(x)):
        for t in range(0, x.shape[1], LANES):
            store(sums, row, t, fma(load(x, i, t), load(y, i, t), load(sums, row, t)))


@kernel
def update(h: Array, y: Array, alpha: float, out: Array, inverse_norms: Array) -> None:
    """out = Norm(h + alpha * (Norm(y) - h)). Each 1 / norm goes to the zeroed `inverse_norms`."""
    tokens = range(0, h.shape[1], LANES)
    _add_products(inverse_norms, 0, y, y)
    for t in tokens:
        store(inverse_norms, 0, t, _inverse_norm(load(inverse_norms, 0, t)))
    for i in range(len(h)):
        for t in tokens:
            z = fma(
                fma(load(y, i, t), load(inverse_norms, 0, t), 0 - load(h, i, t)),
                alpha,
                load(h, i, t),
            )
            store(out, i, t, z)
            store(inverse_norms, 1, t, fma(z, z, load(inverse_norms, 1, t)))
    for t in tokens:
        store(inverse_norms, 1, t, _inverse_norm(load(inverse_norms, 1, t)))
    for i in range(len(h)):
        for t in tokens:
            store(out, i, t, load(out, i, t) * load(inverse_norms, 1, t))


@kernel
def update_backward(
    y: Array,
    alpha: float,
    out: Array,
    inverse_norms: Array,
    d_out: Array,
    d_h: Array,
    d_y: Array,
    dots: Array,
) -> None:
    """Through u = Norm(x), a gradient g becomes (g - u (u . g)) / |x|. `dots` is zeroed room."""
    tokens = range(0, y.shape[1], LANES)
    _add_products(dots, 1, out, d_out)
    for i in range(len(y)):
        for t in tokens:
            d_z = (load(d_out, i, t) - load(out, i, t) * load(dots, 1, t)) * load(
                inverse_norms, 1, t
            )
            store(d_h, i, t, d_z * (1 - alpha))
            store(d_y, i, t, d_z)
            store(dots, 0, t, fma(d_z, load(y, i, t), load(dots, 0, t)))
    for i in range(len(y)):
        for t in tokens:
            inverse = load(inverse_norms, 0, t)
            along = load(y, i, t) * inverse * (load(dots, 0, t) * inverse)
            store(d_y, i, t, (load(d_y, i, t) - along) * (inverse * alpha))


@kernel
def unit_rotary(x: Array, cos: Array, sin: Array, out: Array, inverse_norms: Array) -> None:
    """Per head, Norm(rotate(x)). `cos` and `sin` are (head_dim / 2, token)."""
    half = len(cos)
    for head in range(len(inverse_norms)):
        top = 2 * half * head
        for t in range(0, x.shape[1], LANES):
            squares = splat(0)
            for i in range(top, top + 2 * half):
                squares = fma(load(x, i, t), load(x, i, t), squares)
            inverse = _inverse_norm(squares)
            store(inverse_norms, head, t, inverse)
            for i in range(half):
                a, b = load(x, top + i, t) * inverse, load(x, top + half + i, t) * inverse
                store(out, top + i, t, a * load(cos, i, t) - b * load(sin, i, t))
                store(out, top + half + i, t, a * load(sin, i, t) + b * load(cos, i, t))


@kernel
def unit_rotary_backward(
    cos: Array, sin: Array, out: Array, inverse_norms: Array, d_out: Array, d_x: Array
) -> None:
    half = len(cos)
    for head in range(len(inverse_norms)):
        top = 2 * half * head
        for t in range(0, out.shape[1], LANES):
            dot, inverse = splat(0), load(inverse_norms, head, t)
            for i in range(top, top + 2 * half):
                dot = fma(load(out, i, t), load(d_out, i, t), dot)
            for i in range(half):
                a = (load(d_out, top + i, t) - load(out, top + i, t) * dot) * inverse
                b = (load(d_out, top + half + i, t) - load(out, top + half + i, t) * dot) * inverse
                store(d_x, top + i, t, a * load(cos, i, t) + b * load(sin, i, t))
                store(d_x, top + half + i, t, b * load(cos, i, t) - a * load(sin, i, t))
