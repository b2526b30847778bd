"""The MLP's logits and gradient on the CPU, without autograd.

Only 2p distinct vectors enter the first layer, so its pre-activation is A[a] + B[b] from two
p x d_hid tables. That leaves three products with the output layer, which are fused with the
softmax over blocks of rows that stay in cache.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normlab.clamp.model import MLP, PlainEngine, Split
from normlab.kernels import simd
from normlab.kernels.check import check_gradients, fitting
from normlab.kernels.compiling import compile_kernels, inline, kernel
from normlab.kernels.matrices import matmul, padded, transpose
from normlab.kernels.simd import LANES, Array, load, splat, store

Indices = NDArray[np.int64]

_BLOCK = 48
# Probabilities under e^-64 count as 0. They cannot move a weight, and would lead to subnormal
# floats, which many processors handle a hundred times slower.
_LEAST_LOGIT = -64.0


class _Buffers(NamedTuple):
    table: Array  # A (with the hidden bias) above B
    d_table: Array
    w_out: Array
    w_out_t: Array
    d_w_out: Array
    b_out: Array
    d_b_out: Array
    hidden: Array  # these four hold one block of rows
    slopes: Array  # of GELU
    d_hidden: Array
    logits: Array


class _Options(NamedTuple):
    temp: float
    gelu: bool
    exact_grad: bool


@inline
def _forward_block(pairs: Indices, buf: _Buffers, options: _Options) -> None:
    n, p = len(pairs), len(buf.w_out)
    table, hidden, logits, b_out = buf.table, buf.hidden, buf.logits, buf.b_out
    for i in range(n):
        a, b = pairs[i, 0], p + pairs[i, 1]
        for j in range(0, hidden.shape[1], LANES):
            x = load(table, a, j) + load(table, b, j)
            if options.gelu:
                value, slope = simd.gelu(x)
                store(hidden, i, j, value)
                store(buf.slopes, i, j, slope)
            else:
                store(hidden, i, j, simd.maximum(x, 0))
    # A few classes past the last whole vector, such as the 97th, are cheaper one by one.
    together = p - p % LANES if p % LANES <= LANES // 8 else p
    matmul(hidden[:n], buf.w_out_t, logits[:, :together], False)
    for i in range(n):
        for c in range(together, p):
            sums = splat(0)
            for j in range(0, hidden.shape[1], LANES):
                sums = simd.fma(load(hidden, i, j), load(buf.w_out, c, j), sums)
            logits[i, c] = simd.lane_sum(sums)
    for i in range(n):
        for j in range(0, logits.shape[1], LANES):
            store(logits, i, j, (load(logits, i, j) + load(b_out, 0, j)) * (1 / options.temp))


@inline
def _softmax_minus_onehot(logits: Array, i: int, label: int, scale: float, exact: bool) -> None:
    width = logits.shape[1]
    tops = load(logits, i, 0)
    for j in range(LANES, width, LANES):
        tops = simd.maximum(tops, load(logits, i, j))
    top, sums = simd.lane_max(tops), splat(0)
    for j in range(0, width, LANES):
        x = load(logits, i, j) - top
        e = simd.if_less(x, _LEAST_LOGIT, 0, simd.exp(simd.maximum(x, _LEAST_LOGIT)))
        store(logits, i, j, e)
        sums += e
    total = simd.lane_sum(sums)
    # In float32 on purpose: late in a run this is exactly 0, and that is part of the experiment.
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


@kernel
def _forward(pairs: Indices, buf: _Buffers, options: _Options, out: Array) -> None:
    for start in range(0, len(pairs), _BLOCK):
        block = pairs[start : start + _BLOCK]
        _forward_block(block, buf, options)
        for i in range(len(block)):
            for j in range(out.shape[1]):
                out[start + i, j] = buf.logits[i, j]


@kernel
def _backward(pairs: Indices, labels: Indices, buf: _Buffers, options: _Options) -> None:
    p, scale = len(buf.w_out), 1 / (len(pairs) * options.temp)
    hidden, d_hidden, d_logits = buf.hidden, buf.d_hidden, buf.logits
    d_table, d_b_out = buf.d_table, buf.d_b_out
    for start in range(0, len(pairs), _BLOCK):
        block = pairs[start : start + _BLOCK]
        n = len(block)
        _forward_block(block, buf, options)
        for i in range(n):
            _softmax_minus_onehot(d_logits, i, labels[start + i], scale, options.exact_grad)
        for j in range(0, d_logits.shape[1], LANES):
            sums = splat(0)
            for i in range(n):
                sums += load(d_logits, i, j)
            store(d_b_out, 0, j, load(d_b_out, 0, j) + sums)
        matmul(d_logits[:n, :p].T, hidden, buf.d_w_out, True)
        matmul(d_logits[:n, :p], buf.w_out, d_hidden, False)
        for i in range(n):
            a, b = block[i, 0], p + block[i, 1]
            for j in range(0, hidden.shape[1], LANES):
                if options.gelu:
                    d = load(d_hidden, i, j) * load(buf.slopes, i, j)
                else:
                    d = simd.if_less(0, load(hidden, i, j), load(d_hidden, i, j), 0)
                store(d_table, a, j, load(d_table, a, j) + d)
                store(d_table, b, j, load(d_table, b, j) + d)


class FastEngine(PlainEngine):
    """The same, on the same model's parameters."""

    model: MLP

    def __init__(self, model: MLP, exact_grad: bool) -> None:
        super().__init__(model, "ce", exact_grad)
        self._options = _Options(float(model.temp), model.activation == "gelu", exact_grad)
        self._batch: Split | None = None
        self._weights = {name: w.detach().numpy() for name, w in model.named_parameters()}
        p, d_hid = model.out.weight.shape
        # The first layer's weight as (a or b, d_hid, d_emb).
        self._halves = self._weights["hidden.weight"].reshape(d_hid, 2, -1).swapaxes(0, 1)
        self._buf = _Buffers(
            table=padded(2 * p, d_hid),
            d_table=padded(2 * p, d_hid),
            w_out=padded(p, d_hid),
            w_out_t=padded(padded(1, d_hid).size, p),
            d_w_out=padded(p, d_hid),
            b_out=padded(2, p),  # numba would compile again for a single, contiguous row
            d_b_out=padded(2, p),
            hidden=padded(_BLOCK, d_hid),
            slopes=padded(_BLOCK, d_hid),
            d_hidden=padded(_BLOCK, d_hid),
            logits=padded(_BLOCK, p),
        )
        self._buf.b_out[:] = -np.inf  # the classes that padding adds get probability 0
        one = Split(torch.zeros(1, 2, dtype=torch.long), torch.zeros(1, dtype=torch.long))
        compile_kernels(lambda: (self.logits(one.pairs), self.backward(one)))

    def _read_weights(self) -> None:
        weights, buf = self._weights, self._buf
        p, d_hid = weights["out.weight"].shape
        tables = buf.table[:, :d_hid].reshape(2, p, d_hid)
        np.matmul(weights["emb.weight"], self._halves.swapaxes(1, 2), out=tables)
        tables[0] += weights["hidden.bias"]
        buf.w_out[:, :d_hid] = weights["out.weight"]
        transpose(buf.w_out, buf.w_out_t)
        buf.b_out[0, :p] = weights["out.bias"]

    @np.errstate(all="ignore")  # the trainer reports a diverged run
    def logits(self, pairs: Tensor) -> Tensor:
        self._read_weights()
        out = torch.empty(len(pairs), self.model.out.out_features)
        _forward(pairs.contiguous().numpy(), self._buf, self._options, out.numpy())
        return out

    @np.errstate(all="ignore")
    def backward(self, batch: Split) -> None:
        if batch is not self._batch:
            by_a = batch.pairs[:, 0].argsort(stable=True)  # so that a row of A stays in cache
            self._pairs, self._labels = batch.pairs[by_a].numpy(), batch.labels[by_a].numpy()
            self._batch = batch
        buf, emb = self._buf, self._weights["emb.weight"]
        p, d_hid = self.model.out.weight.shape
        self._read_weights()
        buf.d_table[:] = buf.d_w_out[:] = buf.d_b_out[:] = 0
        _backward(self._pairs, self._labels, buf, self._options)
        d_a, d_b = buf.d_table[:p, :d_hid], buf.d_table[p:, :d_hid]
        grads = {
            "emb.weight": d_a @ self._halves[0] + d_b @ self._halves[1],
            "hidden.weight": np.hstack([d_a.T @ emb, d_b.T @ emb]),
            "hidden.bias": d_a.sum(axis=0),
            "out.weight": buf.d_w_out[:, :d_hid].copy(),
            "out.bias": buf.d_b_out[0, :p].copy(),
        }
        # Through autograd, which knows of frozen layers and of hooks on gradients.
        learned = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        torch.autograd.backward([*learned.values()], [torch.from_numpy(grads[n]) for n in learned])


@fitting()
def checked_engine(plain: PlainEngine, train: Split, threads: int) -> FastEngine:
    """The fast engine, once it has matched the plain one both fresh and saturated."""
    model: Any = plain.model
    engine = FastEngine(model, plain.exact_grad)
    check_gradients(model, engine.backward, plain.backward, train)
    logits = plain.logits(train.pairs).detach()
    if not (engine.logits(train.pairs) - logits).norm() <= 1e-4 * logits.norm():
        raise ValueError("its logits are not the model's")

    # Edits such as a cap on logits or a float64 loss show only once the softmax has collapsed. So
    # take the clearest pairs, call their winners right, and stretch their margins to 22 or more.
    top = logits.topk(2)
    margins, rows = (top.values[:, 0] - top.values[:, 1]).topk(min(64, len(logits) // 8 + 1))
    stretch = 22 / margins[-1]
    if stretch * logits[rows].abs().max() < 500:  # beyond that, rounding alone would differ
        probe, clear = copy.deepcopy(model), Split(train.pairs[rows], top.indices[rows, 0])
        for weight in probe.out.parameters():
            weight.data *= stretch
        fast_probe, plain_probe = (
            FastEngine(probe, plain.exact_grad),
            PlainEngine(probe, "ce", plain.exact_grad),
        )
        check_gradients(probe, fast_probe.backward, plain_probe.backward, clear)
    return engine
