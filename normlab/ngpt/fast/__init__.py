"""nGPT's loss and gradient on the CPU: the plain model's parameters, through fused kernels.

`fold.py` turns the parameters into matrices, and threads share out the windows for `passes.py`.
"""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from normlab.fast import simd
from normlab.fast.check import check_gradients, fitting
from normlab.fast.simd import Array
from normlab.ngpt.fast import fold
from normlab.ngpt.fast.dense_kernels import CHUNK, Matrix
from normlab.ngpt.fast.passes import Passes, Workspace
from normlab.ngpt.model import NGPT, Gain, PlainEngine


def _padded(rows: int, columns: int) -> Array:
    return simd.padded(rows, columns)[:, :columns]


class FastEngine:
    """A stand-in for `PlainEngine` on the same model, with as many threads as PyTorch has."""

    def __init__(self, model: NGPT) -> None:
        self.model = model
        self._shared = [(_padded(*m.shape), _padded(*m.T.shape)) for m in fold.weights(model)]
        self._threads: list[Passes] = []
        simd.compile_kernels(lambda: self.backward(torch.zeros(1, 2, dtype=torch.long)))

    @torch.no_grad()
    def loss(self, windows: Tensor) -> Tensor:
        return self._mean_loss(windows, fold.weights(self.model), backward=False)

    def backward(self, windows: Tensor) -> Tensor:
        """Set every parameter's `.grad`, and return the loss."""
        weights, tokens = fold.weights(self.model), windows[:, 1:].numel()
        loss = self._mean_loss(windows, weights, backward=True)
        learned = [n for n, weight in enumerate(weights) if weight.requires_grad]
        grads = [sum(thread.matrices[n].grad for thread in self._threads) / tokens for n in learned]
        self.model.zero_grad()
        torch.autograd.backward([weights[n] for n in learned], list(map(torch.as_tensor, grads)))
        return loss

    def _new_thread(self, count: int) -> Passes:
        layer: Any = self.model.layers[0]
        heads = layer.attention.heads, layer.attention.head_dim
        width, hidden = self.model.embedding.shape[1], layer.mlp.read.out_features
        matrices = [Matrix(read, write, _padded(*read.shape)) for read, write in self._shared]
        return Passes(matrices, Workspace(count, width, *heads, hidden, fold.norms(self.model)))

    def _mean_loss(self, windows: Tensor, weights: list[Tensor], backward: bool) -> Tensor:
        if windows.min() < 0 or windows.max() >= len(self.model.embedding):
            raise IndexError("a token is outside the vocabulary")
        for (read, write), weight in zip(self._shared, weights, strict=True):
            read[:] = weight.detach().numpy()
            write[:] = read.T
        parts = windows.chunk(torch.get_num_threads())
        count = math.ceil((windows.shape[1] - 1) / CHUNK)
        if [thread.space.count for thread in self._threads] != [count] * len(parts):
            self._threads = [self._new_thread(count) for _ in parts]
        with ThreadPoolExecutor(len(parts)) as pool:
            losses = pool.map(Passes.summed_loss, self._threads, parts, [backward] * len(parts))
        return torch.tensor(sum(losses) / windows[:, 1:].numel())


@fitting()
def checked_engine(model: NGPT, windows: Tensor) -> FastEngine | PlainEngine:
    """The fast engine, once it has matched the plain one on the first of these windows."""
    if model.embedding.shape[1] == 1:  # that sphere is two points, with no gradient to compare
        return PlainEngine(model)
    probe = copy.deepcopy(model)
    for part in probe.modules():
        if isinstance(part, Gain):
            part.stored.data *= 3  # as training does; an edit may not show at small scores
    check_gradients(probe, FastEngine(probe).backward, PlainEngine(probe).backward, windows[:1])
    return FastEngine(model)
