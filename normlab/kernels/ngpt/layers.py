"""nGPT with each layer as one operation of autograd's, so that anything can come between them."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normlab.kernels.blueprint import is_on_cpu
from normlab.kernels.compiling import compile_kernels
from normlab.kernels.function import through_kernels
from normlab.kernels.ngpt import fold
from normlab.kernels.ngpt.dense_kernels import chunks, from_chunks, to_chunks
from normlab.kernels.ngpt.passes import LayerPasses, Workspace, best_packing
from normlab.kernels.ngpt.weights import Weights
from normlab.kernels.simd import Array
from normlab.kernels.threads import share_out
from normlab.ngpt import archs
from normlab.ngpt.model import NGPT, Edit

_KEPT_SHAPES = 3  # such as a training batch, a second batch for an extra loss, and validation


class _LayerWork:
    """One layer on batches of one shape. Each thread has a part, which it takes in groups."""

    def __init__(
        self, like: list[Tensor], spaces: list[Workspace], is_kept: bool, lock: threading.Lock
    ) -> None:
        self.spaces, self.is_kept, self.lock = spaces, is_kept, lock
        self.weights, self.last_call = Weights(like, len(spaces)), object()
        self.slots: dict[tuple[int, int], tuple[Array, LayerPasses]] = {}

    def _groups(self, states: Tensor) -> list[list[Array]]:
        """For each thread and group, a (token, width) view."""
        together = self.spaces[0].packing.windows
        return [
            [group.flatten(0, 1).numpy() for group in part.split(together)]
            for part in states.detach().contiguous().chunk(len(self.spaces))
        ]

    def _slot(self, thread: int, group: int) -> tuple[Array, LayerPasses]:
        """A group's input and passes. With no backward pass to come, the groups take turns."""
        key, space = (thread, group if self.is_kept else 0), self.spaces[thread]
        if key not in self.slots:
            passes = LayerPasses(self.weights.of_thread[thread], space)
            self.slots[key] = chunks(space.count, space.width), passes
        return self.slots[key]

    def forward(self, module: Any, x: Tensor, folded: Sequence[Tensor]) -> Tensor:
        self.weights.load(folded)
        out = torch.empty(x.shape)
        inputs, outputs = self._groups(x), self._groups(out)

        def run(thread: int) -> None:
            for group, states in enumerate(inputs[thread]):
                h, passes = self._slot(thread, group)
                to_chunks(states, h)
                from_chunks(passes.forward(h), outputs[thread][group])

        share_out(run, len(inputs), len(inputs))
        return out

    def backward(self, d_out: Tensor) -> list[Tensor]:
        d_x = torch.empty(d_out.shape)
        inputs, outputs = self._groups(d_out), self._groups(d_x)

        def run(thread: int) -> None:
            d_h = self.spaces[thread].d_h
            self.weights.zero_grad(thread)
            for group, d_states in enumerate(inputs[thread]):
                to_chunks(d_states, d_h)
                self._slot(thread, group)[1].backward(d_h)
                from_chunks(d_h, outputs[thread][group])

        share_out(run, len(inputs), len(inputs))
        return [d_x, *self.weights.grads()]


class NGPTKernels:
    def __init__(self, model: Any) -> None:
        self.model, self._is_compiled = model, False
        self._work_for = functools.lru_cache(_KEPT_SHAPES)(functools.partial(_new_work, model))

    def stock_model(self) -> NGPT:
        """What `archs.build` makes at this model's arch and size."""
        model, attention = self.model, self.model.layers[0].attention
        if attention.head_dim % 2:
            raise ValueError("rotary positions need pairs")
        vocab_size, width = model.embedding.shape
        shape = {"vocab_size": vocab_size, "width": width, "depth": len(model.layers)}
        shape |= {"heads": attention.heads, "head_dim": attention.head_dim, "context": 1}
        return archs.build(fold.ARCHS[type(model.layers[0])], 1.0, **shape)

    def logits(self, threads: int, tokens: Tensor, edit: Edit | None = None) -> Tensor:
        """As `NGPT.forward`. The embedding and the logits are a small part, and stay plain."""
        h = self.model.embed(tokens)
        for depth in range(len(self.model.layers) + 1):
            if depth:
                h = self._layer(depth - 1, h, threads)
            if edit and (edited := edit(depth, h)) is not None:
                h = edited
        return self.model.logits(h)

    def _layer(self, n: int, h: Tensor, threads: int) -> Tensor:
        layer, width = self.model.layers[n], self.model.embedding.shape[1]
        # An edit may have returned anything.
        if not is_on_cpu(h, torch.float32) or h.shape[2:] != (width,) or not h.numel():
            return layer(h)
        folded = fold.layer_weights(layer, width)
        if not self._is_compiled:
            tiny = _new_work(self.model, 1, 1, 1, True)[n]
            compile_kernels(lambda: tiny.backward(tiny.forward(layer, h[:1, :1], folded)))
            self._is_compiled = True
        work = self._work_for(*h.shape[:2], threads, torch.is_grad_enabled())[n]
        return through_kernels(work, layer, h, folded)


@torch.no_grad()
def _new_work(
    model: NGPT, windows: int, context: int, threads: int, is_kept: bool
) -> list[_LayerWork]:
    """For each layer."""
    parts = torch.arange(windows).chunk(threads)
    spaces = [Workspace(model, best_packing(context, len(parts[0]))) for _ in parts]
    like, lock = fold.layer_weights(model.layers[0], spaces[0].width), threading.Lock()
    return [_LayerWork(like, spaces, is_kept, lock) for _ in model.layers]
