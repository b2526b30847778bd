"""A batch's way through a folded model (see `fold.py`) and back, in arrays that are kept."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normlab.clamp.model import Split
from normlab.clamp.transformer import Transformer
from normlab.kernels.clamp import block_kernels
from normlab.kernels.clamp.block_kernels import BLOCK, HEADS, Arrays, Block, Indices, Options
from normlab.kernels.matrices import padded, transpose
from normlab.kernels.simd import Array
from normlab.kernels.threads import share_out

_PAIRS_A_THREAD = 256  # fewer would not pay for a thread's own sum of the gradient
_NO_LABELS, _NO_LOGITS = np.zeros(0, np.int64), np.zeros((0, 0), np.float32)


class Passes:
    def __init__(self, model: Any, threads: int) -> None:
        self.threads = threads
        self.lock, self.last_call = threading.Lock(), object()
        self.attends = isinstance(model, Transformer)
        self.p, self.d_hid = model.out.out_features, model.hidden.out_features
        self.hidden_width = padded(1, self.d_hid).size
        self.width = self.hidden_width + self.p if self.attends else self.d_hid  # of a table
        self.table_count, self.rows = (HEADS, 2 * self.p) if self.attends else (2, self.p)
        self.w, self.w_out_t = self._new_arrays(), padded(self.hidden_width, self.p)
        self.w.b_out[:, self.p :] = -np.inf  # the classes that padding adds get probability 0
        self.grads = [self._new_arrays() for _ in range(threads)]
        self.blocks = [self._new_block() for _ in range(threads)]
        self.tables, *self.d_tables = (
            np.split(arrays.table[:, : self.width], self.table_count)
            for arrays in (self.w, *self.grads)
        )

    def _new_arrays(self) -> Arrays:
        return Arrays(
            table=padded(self.table_count * self.rows, self.width),
            bias=padded(2, self.width),  # numba would compile again for a single, contiguous row
            scores=padded(HEADS, self.rows),
            w_out=padded(self.p, self.d_hid),
            b_out=padded(2, self.p),
        )

    def _new_block(self) -> Block:
        cut = self.hidden_width
        sums, d_sums = padded(BLOCK, self.width), padded(BLOCK, self.width)
        return Block(
            sums=sums,
            hidden=sums[:, :cut],
            slopes=padded(BLOCK, cut),
            shares=padded(BLOCK, 2 * HEADS),
            d_sums=d_sums,
            d_hidden=d_sums[:, :cut],
            logits=d_sums[:, cut:] if self.attends else padded(BLOCK, self.p),
            per_pair=padded(2, BLOCK),
        )

    def forward(self, module: Any, x: Tensor, folded: Sequence[Tensor]) -> Tensor:
        self._load(module, x, folded)
        logits = torch.empty(len(x), self.p)
        self._run(block_kernels.FORWARD, _NO_LABELS, logits.numpy())
        return logits

    def backward(self, d_out: Tensor) -> list[Tensor | None]:
        self._run(block_kernels.BACKWARD, _NO_LABELS, d_out.contiguous().numpy())
        return [None, *self._gradients()]

    def fused(
        self, model: Any, batch: Split, folded: Sequence[Tensor], exact_grad: bool
    ) -> list[Tensor]:
        """The gradients of the mean cross-entropy."""
        self.last_call = None
        self._load(model, batch.pairs, folded)
        self._run(block_kernels.FUSED, batch.labels.contiguous().numpy(), _NO_LOGITS, exact_grad)
        return self._gradients()

    def _load(self, model: Any, pairs: Tensor, folded: Sequence[Tensor]) -> None:
        inputs, first, bias, w_out, last = [weight.numpy(force=True) for weight in folded]
        self.inputs = inputs if self.attends else [inputs, inputs]
        self.first = first.reshape(self.width, self.table_count, -1).swapaxes(0, 1)
        self.temp, self.gelu = float(model.temp), model.activation == "gelu"
        self.pairs = pairs.contiguous().numpy()
        self.parts = max(1, min(self.threads, len(self.pairs) // _PAIRS_A_THREAD))
        self.team = self.threads if self.parts > 1 else 1
        w = self.w

        def fill(t: int) -> None:
            np.matmul(self.inputs[t], self.first[t].T, out=self.tables[t])
            if t == 0:
                self.order = self._best_order()
                if not self.attends:
                    self.tables[0] += bias
            if t == 1:
                w.w_out[:, : self.d_hid] = w_out
                transpose(w.w_out, self.w_out_t)

        share_out(fill, self.table_count, self.team)
        if self.attends:
            w.bias[0, : self.width], w.scores[:, : self.rows] = bias, last
        else:
            w.b_out[0, : self.p] = last

    def _best_order(self) -> Indices:
        """For the cache: by a, or with the transformer's larger tables, eight a at a time by b."""
        a, b = self.pairs[:, 0], self.pairs[:, 1]
        keys = a // 8 * self.p + b if self.attends else a
        # Short integers sort several times faster, and if they overflow, any order is right.
        return keys.astype(np.int16).argsort(kind="stable")

    def _run(self, mode: int, labels: Indices, outer: Array, exact_grad: bool = False) -> None:
        options = Options(mode, self.attends, self.temp, self.gelu, exact_grad)
        count, parts = len(self.order), self.parts

        def run(n: int) -> None:
            chosen = self.order[n * count // parts : (n + 1) * count // parts]
            arrays = self.w, self.w_out_t, self.grads[n], self.blocks[n]
            block_kernels.run(chosen, self.pairs, labels, outer, *arrays, options)

        share_out(run, parts, self.team)

    @np.errstate(all="ignore")
    def _gradients(self) -> list[Tensor]:
        """Of the folded weights."""
        total = self.grads[0]

        def through_table(t: int) -> tuple[Array, Array]:
            d_table = self.d_tables[0][t]
            for n in range(1, self.parts):
                d_table += self.d_tables[n][t]
                if t == 1:
                    for array, more in zip(total[1:], self.grads[n][1:], strict=True):
                        array += more
            return d_table @ self.first[t], d_table.T @ self.inputs[t]

        products = share_out(through_table, self.table_count, self.team)
        d_inputs, d_first = zip(*products, strict=True)
        if self.attends:
            d_input, d_bias = np.stack(d_inputs), total.bias[0, : self.width].copy()
            d_last = total.scores[:, : self.rows]
        else:
            d_input, d_bias = d_inputs[0] + d_inputs[1], self.d_tables[0][0].sum(axis=0)
            d_last = total.b_out[0, : self.p]
        d_out = total.w_out[:, : self.d_hid]
        grads = d_input, np.concatenate(d_first, axis=1), d_bias, d_out.copy(), d_last.copy()
        return [torch.from_numpy(grad) for grad in grads]
