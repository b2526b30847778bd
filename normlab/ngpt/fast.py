"""nGPT's loss and gradient on the CPU: the plain model's parameters, through fused kernels.

Each thread takes one sequence at a time through the whole model and back, in arrays that it keeps.
Autograd only carries the gradient from the matrices used here to the parameters behind them.
"""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normlab import simd
from normlab.engines import check_gradients, fitting
from normlab.ngpt import attention, dense, pointwise
from normlab.ngpt.dense import CHUNK, Matrix, chunks
from normlab.ngpt.model import NGPT, Gain, PlainEngine, norm, rotary_angles
from normlab.simd import Array


def _weights(model: NGPT) -> tuple[list[Tensor], Tensor]:
    """The matrices, each (n, width) with its gain folded in, and each layer's s_qk."""
    matrices = [norm(model.embedding), model.embedding * model.s_z()]
    layers, width = list[Any](model.layers), model.embedding.shape[1]
    for layer in layers:
        up = layer.mlp.read.weight * (math.sqrt(width) * layer.mlp.s_u())
        matrices += [layer.attention.read.weight, layer.attention.write.weight.T]
        matrices += [up, layer.mlp.write.weight.T]
    return matrices, torch.stack([layer.attention.s_qk() for layer in layers])


def _padded(rows: int, columns: int) -> Array:
    return simd.padded(rows, columns)[:, :columns]


class _Workspace:
    """What all layers share, for sequences of `count` chunks."""

    def __init__(self, count: int, width: int, heads: int, head_dim: int, hidden: int) -> None:
        self.count, self.width, self.heads, self.inner = count, width, heads, heads * head_dim
        angles = rotary_angles(count * CHUNK, head_dim).view(count, CHUNK, -1).mT.contiguous()
        self.rotation = angles.cos().float().numpy(), angles.sin().float().numpy()
        self.attention = attention.scratch(head_dim, count * CHUNK)
        self.hidden, self.room = chunks(2, hidden), simd.padded(CHUNK, max(width, CHUNK))
        self.d_h, self.d_y = chunks(count, width), chunks(count, width)
        self.d_mixed, self.d_qkv = chunks(count, self.inner), chunks(count, 3 * self.inner)


class _Layer:
    """One layer's two passes, and what the second needs from the first."""

    def __init__(self, matrices: list[Matrix], alpha: float, space: _Workspace) -> None:
        self.read, self.write, self.up, self.down = matrices
        self.alpha, self.space = alpha, space
        count, inner, hidden = space.count, space.inner, space.hidden.shape[1]
        shapes = [(n, space.width) for n in (3 * inner, inner, hidden, hidden)]
        if [matrix.read.shape for matrix in matrices] != shapes:  # kernels check no bounds
            raise ValueError("a matrix has another shape")
        self.qkv, self.qk_norms = chunks(count, 3 * inner), chunks(count, 2 * space.heads)
        self.mixed, self.log_sums = chunks(count, inner), simd.padded(space.heads, count * CHUNK)
        self.u = chunks(count, hidden)
        self.y1, self.h1, self.y2, self.h2 = (chunks(count, space.width) for _ in range(4))
        self.norms1, self.norms2 = chunks(count, 2), chunks(count, 2)

    def forward(self, h: Array, s_qk: float) -> Array:
        space = self.space
        self.h, self.s_qk = h, s_qk
        dense.product(self.read.read, h, self.qkv, False)
        pointwise.unit_rotary(self.qkv, *space.rotation, self.qk_norms)
        attention.forward(self.qkv, s_qk, self.mixed, self.log_sums, space.attention)
        dense.product(self.write.write, self.mixed, self.y1, False)
        pointwise.update(h, self.y1, self.alpha, self.h1, self.norms1)
        dense.mlp(self.up, self.down, self.h1, self.u, self.y2, space.hidden)
        pointwise.update(self.h1, self.y2, self.alpha, self.h2, self.norms2)
        return self.h2

    def backward(self) -> float:
        """Take the workspace's `d_h` back through the layer. Returns the gradient of s_qk."""
        space = self.space
        d_h, d_y, d_mixed, d_qkv, room = (
            space.d_h,
            space.d_y,
            space.d_mixed,
            space.d_qkv,
            space.room,
        )
        pointwise.update_backward(self.y2, self.alpha, self.h2, self.norms2, d_h, d_y)
        dense.mlp_backward(self.up, self.down, self.h1, self.u, d_y, d_h, space.hidden, room)
        pointwise.update_backward(self.y1, self.alpha, self.h1, self.norms1, d_h, d_y)
        dense.add_to_grad(self.write.grad, self.mixed, d_y, room)
        dense.product(self.write.read, d_y, d_mixed, False)
        d_s_qk = attention.backward(
            self.qkv, self.s_qk, self.mixed, self.log_sums, d_mixed, d_qkv, space.attention
        )
        pointwise.unit_rotary_backward(self.qkv, *space.rotation, self.qk_norms, d_qkv)
        dense.add_to_grad(self.read.grad, d_qkv, self.h, room)
        dense.product(self.read.write, d_qkv, d_h, True)
        return d_s_qk


class _Thread:
    """One thread's arrays and its share of the gradient, for sequences of `count` chunks."""

    def __init__(self, model: NGPT, shared: list[tuple[Array, Array]], count: int) -> None:
        self.matrices = [Matrix(read, write, _padded(*read.shape)) for read, write in shared]
        layers, (vocab_size, width) = list[Any](model.layers), model.embedding.shape
        heads, head_dim = layers[0].attention.heads, layers[0].attention.head_dim
        self.space = _Workspace(count, width, heads, head_dim, layers[0].mlp.read.out_features)
        self.layers = [
            _Layer(self.matrices[2 + 4 * n : 6 + 4 * n], float(layer.alpha), self.space)
            for n, layer in enumerate(layers)
        ]
        self.embedded, self.logits = chunks(count, width), chunks(count, vocab_size)
        self.d_s_qk = np.zeros(len(layers))
        self.grads: list[Any] = [*(matrix.grad for matrix in self.matrices), self.d_s_qk]

    def summed_loss(self, windows: Tensor, s_qk: list[float], backward: bool) -> float:
        (embedding, output), space, loss = self.matrices[:2], self.space, 0.0
        if backward:
            for grad in self.grads:
                grad[:] = 0
        # Padding comes last, so no real token attends to it, and it has no target.
        tokens, targets = np.zeros((space.count, CHUNK), int), np.full((space.count, CHUNK), -1)
        for window in windows.numpy():
            tokens.flat[: len(window) - 1], targets.flat[: len(window) - 1] = (
                window[:-1],
                window[1:],
            )
            pointwise.embed(embedding.read, tokens, h := self.embedded)
            for layer, gain in zip(self.layers, s_qk, strict=True):
                h = layer.forward(h, gain)
            dense.product(output.read, h, self.logits, False)
            loss += pointwise.cross_entropy(self.logits, targets, space.room)
            if backward:
                dense.add_to_grad(output.grad, self.logits, h, space.room)
                dense.product(output.write, self.logits, space.d_h, False)
                self.d_s_qk[::-1] += [layer.backward() for layer in self.layers[::-1]]
                pointwise.embed_backward(embedding.grad, tokens, space.d_h)
        return loss


class FastEngine:
    """A stand-in for `PlainEngine` on the same model, with as many threads as PyTorch has."""

    def __init__(self, model: NGPT) -> None:
        self.model = model
        self._shared = [(_padded(*m.shape), _padded(*m.T.shape)) for m in _weights(model)[0]]
        self._threads: list[_Thread] = []
        with simd.compile_lock():
            self.backward(torch.zeros(1, 2, dtype=torch.long))

    @torch.no_grad()
    def loss(self, windows: Tensor) -> Tensor:
        return self._mean_loss(windows, *_weights(self.model), backward=False)

    def backward(self, windows: Tensor) -> Tensor:
        """Set every parameter's `.grad`, and return the loss."""
        matrices, s_qk = _weights(self.model)
        loss = self._mean_loss(windows, matrices, s_qk, backward=True)
        shares = zip(*(thread.grads for thread in self._threads), strict=True)
        grads = [torch.from_numpy(sum(parts) / windows[:, 1:].numel()) for parts in shares]
        self.model.zero_grad()
        torch.autograd.backward([*matrices, s_qk], grads)
        return loss

    def _mean_loss(
        self, windows: Tensor, matrices: list[Tensor], s_qk: Tensor, backward: bool
    ) -> Tensor:
        if windows.min() < 0 or windows.max() >= len(self.model.embedding):
            raise IndexError("a token is outside the vocabulary")
        for (read, write), matrix in zip(self._shared, matrices, strict=True):
            read[:] = matrix.detach().numpy()
            write[:] = read.T
        parts = windows.chunk(torch.get_num_threads())
        count = math.ceil((windows.shape[1] - 1) / CHUNK)
        if [thread.space.count for thread in self._threads] != [count] * len(parts):
            self._threads = [_Thread(self.model, self._shared, count) for _ in parts]
        with ThreadPoolExecutor(len(parts)) as pool:
            losses = [
                pool.submit(thread.summed_loss, part, s_qk.tolist(), backward)
                for thread, part in zip(self._threads, parts, strict=True)
            ]
        return torch.tensor(sum(loss.result() for loss in losses) / windows[:, 1:].numel())


@fitting()
def checked_engine(model: NGPT, windows: Tensor) -> FastEngine:
    """The fast engine, once it has matched the plain one on the first of these windows."""
    probe = copy.deepcopy(model)
    for part in probe.modules():
        if isinstance(part, Gain):
            part.stored.data *= 3  # as training does; an edit may not show at small scores
    check_gradients(probe, FastEngine(probe).backward, PlainEngine(probe).backward, windows[:1])
    return FastEngine(model)
