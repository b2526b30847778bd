"""nGPT's loss and gradient on the CPU: the plain model's parameters, through fused kernels.

Autograd still chains the steps. They work on (feature, token) matrices, a few sequences at a time,
so that what one step writes is still in cache for the next.
"""

import copy
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F

from normlab import simd
from normlab.engines import check_gradients, fitting
from normlab.ngpt import attention, pointwise
from normlab.ngpt.model import NGPT, Gain, PlainEngine, rotary_angles

_TOKENS_AT_A_TIME = 1024


def _array(x: Tensor) -> simd.Array:
    return x.detach().contiguous().numpy()


def _arrays(*tensors: Tensor) -> list[simd.Array]:
    return [_array(x) for x in tensors]


@np.errstate(all="ignore")  # the trainer reports a diverged run
def _product(a: Tensor, b: Tensor) -> Tensor:
    """By NumPy's BLAS, since PyTorch's reaches half its speed on AMD processors."""
    out = a.new_empty(len(a), b.shape[1])
    np.matmul(a.detach().numpy(), b.detach().numpy(), out=out.numpy())
    return out


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(weight, x)
        return _product(weight, x)

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, Tensor]:
        weight, x = ctx.saved_tensors
        return _product(d_out[0], x.T), _product(weight.T, d_out[0])


class _Gelu(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out, slope = x.new_empty(x.shape), x.new_empty(x.shape)
        pointwise.gelu(*_arrays(x, out, slope))
        ctx.save_for_backward(slope)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> Tensor:
        return ctx.saved_tensors[0].mul_(d_out[0])


class _Update(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, y: Tensor, alpha: float) -> Tensor:
        out, inverse_norms = h.new_empty(h.shape), h.new_zeros(2, h.shape[1])
        pointwise.update(*_arrays(h, y), alpha, *_arrays(out, inverse_norms))
        ctx.save_for_backward(y, out, inverse_norms)
        ctx.alpha = alpha
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        y, *kept = ctx.saved_tensors
        d_h, d_y, dots = y.new_empty(y.shape), y.new_empty(y.shape), y.new_zeros(2, y.shape[1])
        pointwise.update_backward(_array(y), ctx.alpha, *_arrays(*kept, *d_out, d_h, d_y, dots))
        return d_h, d_y, None


class _UnitRotary(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        out, inverse_norms = x.new_empty(x.shape), x.new_empty(len(x) // len(cos) // 2, x.shape[1])
        pointwise.unit_rotary(*_arrays(x, cos, sin, out, inverse_norms))
        ctx.save_for_backward(cos, sin, out, inverse_norms)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None, None]:
        d_x = d_out[0].new_empty(d_out[0].shape)
        pointwise.unit_rotary_backward(*_arrays(*ctx.saved_tensors, *d_out, d_x))
        return d_x, None, None


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, scratch: attention.Scratch
    ) -> Tensor:
        out, log_sums = q.new_empty(q.shape), q.new_empty(heads, q.shape[1])
        attention.forward(*_arrays(q, k, v, out, log_sums), scratch)
        ctx.save_for_backward(q, k, v, out, log_sums)
        ctx.scratch = scratch
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_qkv = d_out[0].new_empty(3, *d_out[0].shape)
        attention.backward(*_arrays(*ctx.saved_tensors, *d_out, d_qkv), ctx.scratch)
        return *d_qkv, None, None


@functools.lru_cache(maxsize=8)
def _rotation(sequences: int, length: int, head_dim: int) -> tuple[Tensor, Tensor]:
    angles = rotary_angles(length, head_dim).T.repeat(1, sequences)
    return angles.cos().float(), angles.sin().float()


def _summed_loss(model: NGPT, windows: Tensor) -> Tensor:
    linear, layers = _Linear.apply, list[Any](model.layers)
    # Padding comes last, so no real token attends to it, and it has no target.
    padding = (0, -(windows.shape[1] - 1) % simd.TILE)
    tokens, targets = F.pad(windows[:, :-1], padding), F.pad(windows[:, 1:], padding, value=-1)
    heads, head_dim = layers[0].attention.heads, layers[0].attention.head_dim
    rotation = _rotation(*tokens.shape, head_dim)
    scratch = attention.scratch(head_dim, tokens.shape[1])

    h = F.embedding(tokens.flatten(), F.normalize(model.embedding)).T.contiguous()
    for layer in layers:
        q, k, v = linear(layer.attention.read.weight, h).chunk(3)
        q, k = _UnitRotary.apply(q, *rotation), _UnitRotary.apply(k, *rotation)
        mixed = _Attention.apply(q * layer.attention.s_qk(), k, v, heads, scratch)
        h = _Update.apply(h, linear(layer.attention.write.weight, mixed), layer.alpha)
        u = linear(layer.mlp.read.weight * (math.sqrt(len(h)) * layer.mlp.s_u()), h)
        h = _Update.apply(h, linear(layer.mlp.write.weight, _Gelu.apply(u)), layer.alpha)
    logits = linear(h.T, model.embedding.T * model.s_z())
    return F.cross_entropy(logits, targets.flatten(), ignore_index=-1, reduction="sum")


class FastEngine:
    """A stand-in for `PlainEngine` that works on the same model's parameters."""

    def __init__(self, model: NGPT) -> None:
        self.model = model
        with simd.compile_lock():
            self.backward(torch.zeros(1, 2, dtype=torch.long))

    def loss(self, windows: Tensor) -> Tensor:
        losses = [_summed_loss(self.model, part) for part in _parts(windows)]
        return torch.stack(losses).sum() / windows[:, 1:].numel()

    def backward(self, windows: Tensor) -> Tensor:
        """Set every parameter's `.grad`, and return the loss."""
        self.model.zero_grad()
        total = torch.zeros(())
        for part in _parts(windows):
            loss = _summed_loss(self.model, part) / windows[:, 1:].numel()
            loss.backward()
            total += loss.detach()
        return total


def _parts(windows: Tensor) -> tuple[Tensor, ...]:
    return windows.split(max(1, _TOKENS_AT_A_TIME // (windows.shape[1] - 1)))


@fitting()
def checked_engine(model: NGPT, windows: Tensor) -> FastEngine:
    """The fast engine, once it has matched the plain one on the first of these windows."""
    probe = copy.deepcopy(model)
    for part in probe.modules():
        if isinstance(part, Gain):
            part.stored.data *= 3  # as training does; an edit may not show at small scores
    check_gradients(probe, FastEngine(probe).backward, PlainEngine(probe).backward, windows[:1])
    return FastEngine(model)
