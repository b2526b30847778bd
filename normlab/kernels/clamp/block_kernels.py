"""From the tables (see `fold.py`) to the logits and back, over blocks of pairs that stay in cache.

What is left of either model is three products with the output layer, fused with the softmax.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from normlab.kernels import simd
from normlab.kernels.compiling import inline, kernel
from normlab.kernels.matrices import matmul
from normlab.kernels.simd import LANES, Array, Vec, fma, item, load, splat, store

Indices = NDArray[np.int64]

BLOCK = 48
HEADS = 4  # not imported, since numba's cache would miss an edit outside kernels/
# What `run` does: give logits, take their gradient back, or take that of the cross-entropy back.
FORWARD, BACKWARD, FUSED = range(3)
# Probabilities under e^-64 count as 0. They cannot move a weight, and would lead to subnormal
# floats, which many processors handle a hundred times slower.
_LEAST_LOGIT = -64.0


class Arrays(NamedTuple):
    """The weights, or their gradient."""

    table: Array  # a's rows above b's; the transformer has such a table for each head
    bias: Array  # the transformer's; the MLP's is in a's rows
    scores: Array
    w_out: Array
    b_out: Array


class Block(NamedTuple):
    """A row for each pair."""

    sums: Array  # of the transformer's rows: `hidden`, then the residual stream's logits
    hidden: Array
    slopes: Array  # of GELU
    shares: Array  # of attention, each head's on a, then each head's on b
    d_sums: Array  # the transformer's `d_hidden`, then its `logits`
    d_hidden: Array
    logits: Array  # and then their gradient
    per_pair: Array  # a column each, for the softmax


class Options(NamedTuple):
    mode: int
    attends: bool  # whether it is the transformer
    temp: float
    gelu: bool
    exact_grad: bool


@inline
def _attend(w: Arrays, block: Block, i: int, a: int, b: int) -> None:
    table, shares, rows = w.table, block.shares, 2 * len(w.w_out)
    for head in range(HEADS):
        score_a, score_b = item(w.scores, head, a), item(w.scores, head, b)
        top = max(score_a, score_b, np.float32(0))
        to_a, to_b = np.exp(score_a - top), np.exp(score_b - top)
        total = to_a + to_b + np.exp(-top)
        shares[i, head], shares[i, HEADS + head] = to_a / total, to_b / total
    for j in range(0, table.shape[1], LANES):
        of_a, of_b = load(w.bias, 0, j), splat(0)
        for head in range(HEADS):
            of_a = fma(load(table, head * rows + a, j), item(shares, i, head), of_a)
            of_b = fma(load(table, head * rows + b, j), item(shares, i, HEADS + head), of_b)
        store(block.sums, i, j, of_a + of_b)


@inline
def _attend_backward(w: Arrays, grad: Arrays, block: Block, i: int, a: int, b: int) -> None:
    table, d_table, rows = w.table, grad.table, 2 * len(w.w_out)
    for head in range(HEADS):
        to_a, to_b = item(block.shares, i, head), item(block.shares, i, HEADS + head)
        row_a, row_b = head * rows + a, head * rows + b
        along_a = along_b = splat(0)
        for j in range(0, table.shape[1], LANES):
            d = load(block.d_sums, i, j)
            along_a = fma(d, load(table, row_a, j), along_a)
            along_b = fma(d, load(table, row_b, j), along_b)
            store(d_table, row_a, j, fma(d, to_a, load(d_table, row_a, j)))
            store(d_table, row_b, j, fma(d, to_b, load(d_table, row_b, j)))
        d_to_a, d_to_b = simd.lane_sum(along_a), simd.lane_sum(along_b)
        mean = to_a * d_to_a + to_b * d_to_b
        grad.scores[head, a] += to_a * (d_to_a - mean)
        grad.scores[head, b] += to_b * (d_to_b - mean)


@inline
def _activate(block: Block, i: int, j: int, x: Vec, gelu: bool) -> None:
    if gelu:
        value, slope = simd.gelu(x)
        store(block.hidden, i, j, value)
        store(block.slopes, i, j, slope)
    else:
        store(block.hidden, i, j, simd.maximum(x, 0))


@inline
def _before_activation(block: Block, i: int, j: int, gelu: bool) -> Vec:
    """The gradient there."""
    if gelu:
        return load(block.d_hidden, i, j) * load(block.slopes, i, j)
    return simd.if_less(0, load(block.hidden, i, j), load(block.d_hidden, i, j), 0)


@inline
def _hidden(w: Arrays, block: Block, i: int, a: int, b: int, options: Options) -> None:
    if options.attends:
        _attend(w, block, i, a, b)
        for j in range(0, block.hidden.shape[1], LANES):
            _activate(block, i, j, load(block.hidden, i, j), options.gelu)
    else:
        for j in range(0, block.hidden.shape[1], LANES):
            _activate(block, i, j, load(w.table, a, j) + load(w.table, b, j), options.gelu)


@inline
def _hidden_backward(
    w: Arrays, grad: Arrays, block: Block, i: int, a: int, b: int, options: Options
) -> None:
    if options.attends:
        for j in range(0, block.hidden.shape[1], LANES):
            store(block.d_hidden, i, j, _before_activation(block, i, j, options.gelu))
        _attend_backward(w, grad, block, i, a, b)
    else:
        for j in range(0, block.hidden.shape[1], LANES):
            d = _before_activation(block, i, j, options.gelu)
            store(grad.table, a, j, load(grad.table, a, j) + d)
            store(grad.table, b, j, load(grad.table, b, j) + d)


@inline
def _logits(w: Arrays, w_out_t: Array, block: Block, n: int, options: Options) -> None:
    p, hidden, logits = len(w.w_out), block.hidden, block.logits
    # A few classes past the last whole vector, such as the 97th, are cheaper one by one.
    together = p - p % LANES if p % LANES <= LANES // 8 else p
    matmul(hidden[:n], w_out_t, logits[:, :together], False)
    for i in range(n):
        for c in range(together, p):
            sums = splat(0)
            for j in range(0, hidden.shape[1], LANES):
                sums = fma(load(hidden, i, j), load(w.w_out, c, j), sums)
            logits[i, c] = simd.lane_sum(sums)
    for i in range(n):
        for j in range(0, logits.shape[1], LANES):
            x = load(logits, i, j) + load(w.b_out, 0, j)
            if options.attends:
                x += load(block.sums, i, hidden.shape[1] + j)
            store(logits, i, j, x * (1 / options.temp))


@inline
def _softmax_minus_onehot(
    block: Block, labels: Indices, rows: Indices, scale: float, exact: bool
) -> None:
    """Each step takes all the rows, so that the processor can overlap their long waits."""
    logits, tops, totals = block.logits, block.per_pair[0], block.per_pair[1]
    width = logits.shape[1]
    for i in range(len(rows)):
        top = load(logits, i, 0)
        for j in range(LANES, width, LANES):
            top = simd.maximum(top, load(logits, i, j))
        tops[i] = simd.lane_max(top)
    for i in range(len(rows)):
        top, sums = splat(tops[i]), splat(0)
        for j in range(0, width, LANES):
            x = load(logits, i, j) - top
            e = simd.if_less(x, _LEAST_LOGIT, 0, simd.exp(simd.maximum(x, _LEAST_LOGIT)))
            store(logits, i, j, e)
            sums += e
        totals[i] = simd.lane_sum(sums)
    for i in range(len(rows)):
        label, total = labels[rows[i]], totals[i]
        # In float32 on purpose: late in a run this is exactly 0, which is part of the experiment.
        true_class = logits[i, label] / total - np.float32(1)
        for j in range(0, width, LANES):
            store(logits, i, j, load(logits, i, j) * (scale / total))
        if exact:
            logits[i, label], sums = 0, splat(0)
            for j in range(0, width, LANES):
                sums += load(logits, i, j)
            logits[i, label] = -simd.lane_sum(sums)
        else:
            logits[i, label] = true_class * scale


@inline
def _copy_row(x: Array, i: int, out: Array, row: int, length: int, scale: float) -> None:
    """Either array may lack padding."""
    whole = length - length % LANES
    for j in range(0, whole, LANES):
        store(out, row, j, load(x, i, j) * scale)
    for j in range(whole, length):
        out[row, j] = x[i, j] * np.float32(scale)


@inline
def _set_to_zero(x: Array) -> None:
    for i in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            store(x, i, j, splat(0))


@inline
def _add_rows(total: Array, x: Array, n: int) -> None:
    for j in range(0, total.shape[1], LANES):
        sums = splat(0)
        for i in range(n):
            sums += load(x, i, j)
        store(total, 0, j, load(total, 0, j) + sums)


@kernel
def run(
    chosen: Indices,
    pairs: Indices,
    labels: Indices,
    outer: Array,
    w: Arrays,
    w_out_t: Array,
    grad: Arrays,
    block: Block,
    options: Options,
) -> None:
    """On the `chosen` pairs. `outer` gets their logits, or holds the gradient of those."""
    p, logits, scale = len(w.w_out), block.logits, 1 / (len(pairs) * options.temp)
    for row in chosen:  # nothing else checks bounds
        label = labels[row] if options.mode == FUSED else 0
        if not (0 <= pairs[row, 0] < p and 0 <= pairs[row, 1] < p and 0 <= label < p):
            raise IndexError("a number is outside 0 to p - 1")
    if options.mode != FORWARD:
        for array in grad:
            _set_to_zero(array)
    for i in range(BLOCK):  # an earlier call may have left infinities in the padding
        store(logits, i, logits.shape[1] - LANES, splat(0))
    for start in range(0, len(chosen), BLOCK):
        rows = chosen[start : start + BLOCK]
        n = len(rows)
        for i in range(n):
            _hidden(w, block, i, pairs[rows[i], 0], p + pairs[rows[i], 1], options)
        if options.mode != BACKWARD:
            _logits(w, w_out_t, block, n, options)
        if options.mode == FORWARD:
            for i in range(n):
                _copy_row(logits, i, outer, rows[i], p, 1.0)
            continue
        if options.mode == FUSED:
            _softmax_minus_onehot(block, labels, rows, scale, options.exact_grad)
        else:
            for i in range(n):
                _copy_row(outer, rows[i], logits, i, p, 1 / options.temp)

        matmul(logits[:n, :p].T, block.hidden, grad.w_out, True)
        matmul(logits[:n, :p], w.w_out, block.d_hidden, False)
        for i in range(n):
            _hidden_backward(w, grad, block, i, pairs[rows[i], 0], p + pairs[rows[i], 1], options)
        if options.attends:
            _add_rows(grad.bias, block.d_sums, n)
        else:
            _add_rows(grad.b_out, logits, n)
