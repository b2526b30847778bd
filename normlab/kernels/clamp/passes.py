"""A batch's way through a folded model (see `fold.py`) and back, in arrays that are kept."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normlab.clamp.settings import HEADS, ClampSettings
from normlab.clamp.transformer import Transformer
from normlab.kernels.blueprint import is_on_cpu
from normlab.kernels.clamp import block_kernels, fold
from normlab.kernels.clamp.block_kernels import BACKWARD, BLOCK, FORWARD, FUSED, Arrays, Block
from normlab.kernels.compiling import compile_kernels
from normlab.kernels.function import through_kernels
from normlab.kernels.matrices import padded, transpose
from normlab.kernels.simd import Array
from normlab.kernels.threads import one_blas_thread, share_out

_LEAST_PAIRS = 256  # for each thread; fewer would not pay for its own sum of the gradient
_NO_LABELS, _NO_LOGITS = np.zeros(0, np.int64), np.zeros((0, 0), np.float32)


class Passes:
    def __init__(self, model: Any, threads: int) -> None:
        self.model, self.threads = model, threads
        self.lock, self.last_call = threading.Lock(), object()
        self.heads = HEADS if isinstance(model, Transformer) else 0
        self.p, self.d_hid = model.out.out_features, model.hidden.out_features
        self.hidden_width = padded(1, self.d_hid).size
        self.width = self.hidden_width + self.p if self.heads else self.d_hid  # of a table
        self.w, self.w_out_t = self._new_arrays(), padded(self.hidden_width, self.p)
        self.w.b_out[:, self.p :] = -np.inf  # the classes that padding adds get probability 0
        self.grads = [self._new_arrays() for _ in range(threads)]
        self.blocks = [self._new_block() for _ in range(threads)]

    def _new_arrays(self) -> Arrays:
        return Arrays(
            table=padded(2 * self.p * max(self.heads, 1), self.width),
            bias=padded(2, self.width),  # numba would compile again for a single, contiguous row
            scores=padded(HEADS, 2 * self.p),
            w_out=padded(self.p, self.d_hid),
            b_out=padded(2, self.p),
        )

    def _new_block(self) -> Block:
        cut = self.hidden_width
        sums, d_sums = padded(BLOCK, cut + self.p), padded(BLOCK, cut + self.p)
        slopes, shares = padded(BLOCK, cut), padded(BLOCK, 2 * HEADS)
        return Block(sums, sums[:, :cut], slopes, shares, d_sums, d_sums[:, :cut], d_sums[:, cut:])

    def _table(self, arrays: Arrays, t: int) -> Array:
        rows = self.inputs[t].shape[0]
        return arrays.table[t * rows : (t + 1) * rows, : self.width]

    def _load(self, pairs: Tensor, folded: Sequence[Tensor]) -> None:
        inputs, first, bias, w_out, last = (weight.detach().numpy() for weight in folded)
        self.inputs = inputs if self.heads else [inputs, inputs]
        self.first = first.reshape(self.width, len(self.inputs), -1).swapaxes(0, 1)
        self.temp, self.gelu = float(self.model.temp), self.model.activation == "gelu"
        self.pairs = pairs.contiguous().numpy()
        self.parts = max(1, min(self.threads, len(self.pairs) // _LEAST_PAIRS))
        # By a, so that its rows stay in cache. NumPy sorts short integers several times faster.
        self.order = self.pairs[:, 0].astype(np.int16).argsort(kind="stable")
        w = self.w

        @np.errstate(all="ignore")  # a diverged run shows in its loss
        def fill(t: int) -> None:
            table = np.matmul(self.inputs[t], self.first[t].T, out=self._table(w, t))
            if t == 0 and not self.heads:
                table += bias
            if t == 1:
                w.w_out[:, : self.d_hid] = w_out
                transpose(w.w_out, self.w_out_t)

        share_out(fill, len(self.inputs), self._team())
        if self.heads:
            w.bias[0, : self.width], w.scores[:, : 2 * self.p] = bias, last
        else:
            w.b_out[0, : self.p] = last

    def _team(self) -> int:
        return self.threads if self.parts > 1 else 1

    def _run(self, mode: int, labels: Any, outer: Array, exact_grad: bool = False) -> None:
        options = block_kernels.Options(mode, self.heads, self.temp, self.gelu, exact_grad)
        count, parts = len(self.order), self.parts

        def run(n: int) -> None:
            grad, chosen = self.grads[n], self.order[n * count // parts : (n + 1) * count // parts]
            if mode != FORWARD:
                for array in grad:
                    array.fill(0)
            block_kernels.run(
                chosen,
                self.pairs,
                labels,
                outer,
                self.w,
                self.w_out_t,
                grad,
                self.blocks[n],
                options,
            )

        share_out(run, parts, self._team())

    @np.errstate(all="ignore")
    def _gradients(self) -> list[Tensor]:
        """Of the folded weights."""
        total, *others = self.grads[: self.parts]

        @np.errstate(all="ignore")
        def through_table(t: int) -> tuple[Array, Array]:
            d_table = self._table(total, t)
            for other in others:
                d_table += self._table(other, t)
            return d_table @ self.first[t], d_table.T @ self.inputs[t]

        d_inputs, d_first = zip(
            *share_out(through_table, len(self.inputs), self._team()), strict=True
        )
        for other in others:
            for array, more in zip(total[1:], other[1:], strict=True):
                array += more
        if self.heads:
            d_input, d_bias = np.stack(d_inputs), total.bias[0, : self.width].copy()
            d_last = total.scores[:, : 2 * self.p]
        else:
            d_input, d_bias = d_inputs[0] + d_inputs[1], self._table(total, 0).sum(axis=0)
            d_last = total.b_out[0, : self.p]
        d_out = total.w_out[:, : self.d_hid]
        grads = d_input, np.concatenate(d_first, axis=1), d_bias, d_out.copy(), d_last.copy()
        return [torch.from_numpy(grad) for grad in grads]

    @one_blas_thread()
    def forward(self, x: Tensor, folded: Sequence[Tensor]) -> Tensor:
        self._load(x, folded)
        logits = torch.empty(len(x), self.p)
        self._run(FORWARD, _NO_LABELS, logits.numpy())
        return logits

    @one_blas_thread()
    def backward(self, d_out: Tensor) -> list[Tensor | None]:
        self._run(BACKWARD, _NO_LABELS, d_out.contiguous().numpy())
        return [None, *self._gradients()]

    @one_blas_thread()
    def fused(
        self, pairs: Tensor, labels: Tensor, folded: Sequence[Tensor], exact_grad: bool
    ) -> list[Tensor]:
        """The gradients of the mean cross-entropy."""
        with self.lock:
            self.last_call = object()
            self._load(pairs, folded)
            self._run(FUSED, labels.contiguous().numpy(), _NO_LOGITS, exact_grad)
            return self._gradients()


class ClampKernels:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._passes: Passes | None = None

    def stock_model(self) -> nn.Module:
        """What the settings make at this model's size."""
        model = self.model
        sizes = {"d_hid": model.hidden.out_features, "d_emb": model.emb.embedding_dim}
        return type(model)(ClampSettings(p=model.out.out_features, **sizes))

    def passes(self, threads: int) -> Passes:
        if self._passes is None or self._passes.threads != threads:
            passes, pair = Passes(self.model, threads), torch.zeros(1, 2, dtype=torch.long)
            compile_kernels(lambda: passes.forward(pair, fold.weights(self.model)))
            self._passes = passes
        return self._passes

    def can_take(self, indices: Tensor, *shape: int) -> bool:
        """Whether these are numbers mod p, as (n, *shape). The kernels check no bounds."""
        if not is_on_cpu(indices, torch.long) or not indices.ndim or indices.shape[1:] != shape:
            return False
        # As unsigned, a negative number is too large.
        return (
            indices.numel() > 0
            and indices.numpy().view(np.uint64).max() < self.model.out.out_features
        )

    def logits(self, threads: int, pairs: Tensor) -> Tensor:
        if not self.can_take(pairs, 2):
            return self.model(pairs)
        return through_kernels(self.passes(threads), self.model, pairs, fold.weights(self.model))
