"""nGPT's loss and gradient on the CPU: the plain model's parameters, through fused kernels.

`fold.py` turns the parameters into matrices, and threads share out the windows for `passes.py`.
"""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from normlab.kernels.check import check_gradients, fitting
from normlab.kernels.compiling import compile_kernels
from normlab.kernels.matrices import padded, transpose
from normlab.kernels.ngpt import fold
from normlab.kernels.ngpt.dense_kernels import Matrix
from normlab.kernels.ngpt.passes import Packing, Passes, Workspace, best_packing
from normlab.kernels.simd import Array
from normlab.ngpt.model import NGPT, Gain, PlainEngine


def _zeros(rows: int, columns: int) -> Array:
    """Of this very shape, with room beyond each row for the kernels."""
    return padded(rows, columns)[:, :columns]


def _copy_in(weight: Array, matrix: Matrix) -> None:
    """`weight` may be a transposed view."""
    if weight.flags.c_contiguous:
        matrix.read[:] = weight
        transpose(matrix.read, matrix.write)
    else:
        matrix.write[:] = weight.T
        transpose(matrix.write, matrix.read)


def _mean_grad(weight: Tensor, sums: Sequence[Matrix], tokens: int) -> Tensor:
    """Laid out as `weight` is, which spares autograd a slow copy."""
    total, grad = sums[0].grad, torch.empty_like(weight)
    for other in sums[1:]:
        total += other.grad
    if grad.is_contiguous():
        return torch.div(torch.from_numpy(total), tokens, out=grad)
    transpose(total, grad.numpy().T)
    return grad.div_(tokens)


class FastEngine(PlainEngine):
    """The same, on the same model's parameters."""

    def __init__(self, model: NGPT, threads: int) -> None:
        self.model, self._thread_count = model, threads
        self._shared = [
            Matrix(_zeros(*w.shape), _zeros(*w.T.shape), _zeros(*w.shape), w.requires_grad)
            for w in fold.weights(copy.deepcopy(model).requires_grad_())  # frozen ones may thaw
        ]
        self._threads: dict[tuple[Packing, int], list[Passes]] = {}
        self._pool = ThreadPoolExecutor(self._thread_count)
        compile_kernels(lambda: self.backward(torch.zeros(1, 2, dtype=torch.long)))

    @torch.no_grad()
    def loss(self, windows: Tensor) -> Tensor:
        return self._mean_loss(windows, fold.weights(self.model), backward=False)

    def backward(self, windows: Tensor) -> Tensor:
        weights, tokens = fold.weights(self.model), windows[:, 1:].numel()
        loss = self._mean_loss(windows, weights, backward=True)
        sums = zip(*(thread.matrices for thread in self._threads_for(windows)), strict=True)
        learned = [pair for pair in zip(weights, sums, strict=True) if pair[0].requires_grad]
        torch.autograd.backward(
            [w for w, _ in learned], [_mean_grad(*pair, tokens) for pair in learned]
        )
        return loss

    def _threads_for(self, windows: Tensor) -> list[Passes]:
        parts = windows.chunk(self._thread_count)
        key = best_packing(windows.shape[1] - 1, len(parts[0])), len(parts)
        if key not in self._threads:
            if len(self._threads) == 2:  # one for whole batches, and one for validation's last
                del self._threads[next(iter(self._threads))]
            self._threads[key] = [self._new_thread(key[0]) for _ in parts]
        return self._threads[key]

    def _new_thread(self, packing: Packing) -> Passes:
        layer: Any = self.model.layers[0]
        heads = layer.attention.heads, layer.attention.head_dim
        width, hidden = self.model.embedding.shape[1], layer.mlp.read.out_features
        matrices = [one._replace(grad=_zeros(*one.grad.shape)) for one in self._shared]
        return Passes(matrices, Workspace(packing, width, *heads, hidden, fold.norms(self.model)))

    def _mean_loss(self, windows: Tensor, weights: list[Tensor], backward: bool) -> Tensor:
        if windows.min() < 0 or windows.max() >= len(self.model.embedding):
            raise IndexError("a token is outside the vocabulary")
        for weight, matrix in zip(weights, self._shared, strict=True):
            _copy_in(weight.detach().numpy(), matrix)
        threads, parts = self._threads_for(windows), windows.chunk(self._thread_count)
        pairs = list(zip(threads, parts, strict=True))
        others = [self._pool.submit(Passes.summed_loss, *pair, backward) for pair in pairs[1:]]
        total = Passes.summed_loss(*pairs[0], backward) + sum(one.result() for one in others)
        return torch.tensor(total / windows[:, 1:].numel())


@fitting()
def checked_engine(model: NGPT, windows: Tensor, threads: int) -> FastEngine | PlainEngine:
    """The fast engine, once it has matched the plain one on the first of these windows."""
    if model.embedding.shape[1] == 1:  # that sphere is two points, with no gradient to compare
        return PlainEngine(model)
    probe = copy.deepcopy(model)
    for part in probe.modules():
        if isinstance(part, Gain):
            part.stored.data *= 3  # as training does; an edit may not show at small scores
    check_gradients(
        probe, FastEngine(probe, threads).backward, PlainEngine(probe).backward, windows[:1]
    )
    return FastEngine(model, threads)
