"""Causal attention for small heads, as numba kernels that never store a whole score matrix.

Arrays are (feature, token), with sequences of `length` tokens side by side; `length` is a multiple
of `TILE`. The forward pass puts a tile of queries in the lanes, and the backward pass a tile of
keys, so that nearly every sum runs down a lane instead of across a vector.
"""

from typing import NamedTuple

import numpy as np

from normlab import simd
from normlab.simd import (
    LANES,
    TILE,
    Array,
    Vec,
    fma,
    fma_pair,
    inline,
    item,
    kernel,
    load,
    splat,
    store,
)

Pair = tuple[Vec, Vec]  # one row of a tile

_LOG2_E = float(np.log2(np.e))  # scores are kept in base 2, where exp is cheapest
_LEAST = -72.0  # weights under 2^-72 of the largest are raised to it, clear of subnormal floats


class Scratch(NamedTuple):
    """For one head of one sequence. Rows past head_dim stay zero."""

    q: Array
    k: Array
    v: Array
    d_out: Array
    k_rows: Array  # (token, feature)
    d_q_rows: Array
    weights: Array  # (token, TILE)
    d_scores: Array
    per_query: Array
    lanes: Array  # 0, 1, 2, ...


def scratch(head_dim: int, length: int) -> Scratch:
    by_feature = [simd.padded(-(-head_dim // 4) * 4, length) for _ in range(4)]
    by_token = [np.zeros((length, -(-head_dim // LANES) * LANES), np.float32) for _ in range(2)]
    tiles = [simd.padded(1, length * TILE).reshape(length, TILE) for _ in range(2)]
    arrays = [*by_feature, *by_token, *tiles, simd.padded(2, length)]
    return Scratch._make([*arrays, np.arange(TILE, dtype=np.float32)[None]])


@inline
def _product(a: Array, i: int, b: Array, j: int, start: int, stop: int) -> tuple[Pair, ...]:
    """a[i : i + 4, start:stop] @ b[start:stop, j : j + TILE]"""
    s0 = s1 = s2 = s3 = (splat(0), splat(0))
    for k in range(start, stop):
        simd.keep_rolled()
        row = _get(b, k, j)
        s0, s1 = fma_pair(item(a, i, k), row, s0), fma_pair(item(a, i + 1, k), row, s1)
        s2, s3 = fma_pair(item(a, i + 2, k), row, s2), fma_pair(item(a, i + 3, k), row, s3)
    return s0, s1, s2, s3


@inline
def _get(array: Array, i: int, j: int) -> Pair:
    return load(array, i, j), load(array, i, j + LANES)


@inline
def _set(array: Array, i: int, j: int, pair: Pair) -> None:
    store(array, i, j, pair[0])
    store(array, i, j + LANES, pair[1])


@inline
def _product_into(out: Array, a: Array, b: Array, j: int, start: int, stop: int) -> None:
    """out[start:stop] = a[:, start:stop].T @ b[:, j : j + TILE]"""
    a_rows = a.T
    for i in range(start, stop, 4):
        r0, r1, r2, r3 = _product(a_rows, i, b, j, 0, len(a))
        _set(out, i, 0, r0)
        _set(out, i + 1, 0, r1)
        _set(out, i + 2, 0, r2)
        _set(out, i + 3, 0, r3)


@inline
def _mix_into(out: Array, j: int, a: Array, tile: Array, start: int, stop: int, by: Pair) -> None:
    """out[:, j : j + TILE] = a[:, start:stop] @ tile[start:stop] * by"""
    for i in range(0, len(out), 4):
        rows = _product(a, i, tile, 0, start, stop)
        for r in range(min(4, len(out) - i)):
            _set(out, i + r, j, (rows[r][0] * by[0], rows[r][1] * by[1]))


@inline
def _copy(out: Array, source: Array, start: int, scale: float) -> None:
    for i in range(len(source)):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, load(source, i, start + j) * scale)


@inline
def _weight(score: Vec, shift: Vec) -> Vec:
    return simd.exp2(simd.maximum(score - shift, _LEAST))


@inline
def _mask(tile: Array, start: int, lanes: Array, sign: int, value: float) -> None:
    """On the diagonal tile, overwrite lanes before (sign 1) or after (sign -1) each row's own."""
    for r in range(TILE):
        for j in (0, LANES):
            hidden = (load(lanes, 0, j) - r) * sign
            store(tile, start + r, j, simd.if_less(hidden, 0, value, load(tile, start + r, j)))


@kernel
def forward(q: Array, k: Array, v: Array, out: Array, log_sums: Array, s: Scratch) -> None:
    """out = softmax(q . k) v. `log_sums` is (head, token), and is kept for `backward`."""
    head_dim, length, weights = len(q) // len(log_sums), len(s.weights), s.weights
    for head in range(len(log_sums)):
        own = slice(head * head_dim, (head + 1) * head_dim)
        for start in range(0, q.shape[1], length):
            _copy(s.q, q[own], start, _LOG2_E)
            _copy(s.k, k[own], start, 1)
            _copy(s.v, v[own], start, 1)
            for first in range(0, length, TILE):  # of the queries
                keys = first + TILE
                _product_into(weights, s.k, s.q, first, 0, keys)
                _mask(weights, first, s.lanes, 1, -np.inf)
                top0, top1 = _get(weights, 0, 0)
                for key in range(0, keys, 2):
                    (a0, a1), (b0, b1) = _get(weights, key, 0), _get(weights, key + 1, 0)
                    top0 = simd.maximum(top0, simd.maximum(a0, b0))
                    top1 = simd.maximum(top1, simd.maximum(a1, b1))
                sum0 = sum1 = splat(0)
                for key in range(0, keys, 2):
                    (a0, a1), (b0, b1) = _get(weights, key, 0), _get(weights, key + 1, 0)
                    a0, a1, b0, b1 = (
                        _weight(a0, top0),
                        _weight(a1, top1),
                        _weight(b0, top0),
                        _weight(b1, top1),
                    )
                    _set(weights, key, 0, (a0, a1))
                    _set(weights, key + 1, 0, (b0, b1))
                    sum0, sum1 = sum0 + (a0 + b0), sum1 + (a1 + b1)
                _mask(weights, first, s.lanes, 1, 0)
                _mix_into(out[own], start + first, s.v, weights, 0, keys, (1 / sum0, 1 / sum1))
                _set(s.per_query, 0, 0, (sum0, sum1))
                _set(log_sums, head, start + first, (top0, top1))
                for lane in range(TILE):
                    log_sums[head, start + first + lane] += np.log2(s.per_query[0, lane])


@inline
def _add_to_d_q(d_q: Array, d_scores: Array, k_rows: Array, first: int) -> None:
    """d_q[first:] += d_scores[first:] @ k_rows[first : first + TILE], features in the lanes."""
    for j in range(0, d_q.shape[1], LANES):
        for i in range(first, len(d_q), 2):
            # Two sums a row, so that the additions do not wait for each other.
            a0, a1, b0, b1 = load(d_q, i, j), splat(0), load(d_q, i + 1, j), splat(0)
            for n in range(0, TILE, 2):
                even, odd = load(k_rows, first + n, j), load(k_rows, first + n + 1, j)
                a0, a1 = fma(item(d_scores, i, n), even, a0), fma(item(d_scores, i, n + 1), odd, a1)
                b0 = fma(item(d_scores, i + 1, n), even, b0)
                b1 = fma(item(d_scores, i + 1, n + 1), odd, b1)
            store(d_q, i, j, a0 + a1)
            store(d_q, i + 1, j, b0 + b1)


@kernel
def backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    log_sums: Array,
    d_out: Array,
    d_qkv: Array,
    s: Scratch,
) -> None:
    head_dim, length = len(q) // len(log_sums), len(s.weights)
    weights, d_scores, per_query = s.weights, s.d_scores, s.per_query
    ones, ln_2 = (splat(1), splat(1)), (splat(1 / _LOG2_E), splat(1 / _LOG2_E))
    for head in range(len(log_sums)):
        own = slice(head * head_dim, (head + 1) * head_dim)
        d_q, d_k, d_v = d_qkv[0, own], d_qkv[1, own], d_qkv[2, own]
        for start in range(0, q.shape[1], length):
            _copy(s.q, q[own], start, _LOG2_E)
            _copy(s.k, k[own], start, 1)
            _copy(s.v, v[own], start, 1)
            _copy(s.d_out, d_out[own], start, 1)
            for j in range(0, length, LANES):
                mean = splat(0)  # of d_out . v under the query's weights
                for i in range(head_dim):
                    mean = fma(load(s.d_out, i, j), load(out, own.start + i, start + j), mean)
                store(per_query, 0, j, mean)
            for j in range(length):
                for i in range(head_dim):
                    s.k_rows[j, i] = item(s.k, i, j)
            s.d_q_rows[:] = 0

            for first in range(0, length, TILE):  # of the keys
                _product_into(weights, s.q, s.k, first, first, length)
                _product_into(d_scores, s.d_out, s.v, first, first, length)
                for query in range(first, length):
                    shift, mean = (
                        item(log_sums, head, start + query),
                        splat(item(per_query, 0, query)),
                    )
                    (w0, w1), (d0, d1) = _get(weights, query, 0), _get(d_scores, query, 0)
                    w0, w1 = _weight(w0, shift), _weight(w1, shift)
                    _set(weights, query, 0, (w0, w1))
                    _set(d_scores, query, 0, (w0 * (d0 - mean), w1 * (d1 - mean)))
                _mask(weights, first, s.lanes, -1, 0)
                _mask(d_scores, first, s.lanes, -1, 0)
                _mix_into(d_v, start + first, s.d_out, weights, first, length, ones)
                _mix_into(d_k, start + first, s.q, d_scores, first, length, ln_2)
                _add_to_d_q(s.d_q_rows, d_scores, s.k_rows, first)
            for i in range(head_dim):
                for j in range(length):
                    d_q[i, start + j] = item(s.d_q_rows, j, i)
