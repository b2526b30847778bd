"""A module's work, done by the kernels, as one operation of autograd's."""

import copy
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


class Work(Protocol):
    """Passes that keep, in arrays of their own, what their last `forward` computed."""

    lock: threading.Lock  # on those arrays
    last_call: object

    def forward(self, module: Any, x: Tensor, folded: Sequence[Tensor]) -> Tensor: ...

    def backward(self, d_out: Tensor) -> Sequence[Tensor | None]:
        """The gradient of x, then of each folded weight."""


def through_kernels(work: Work, module: nn.Module, x: Tensor, folded: Sequence[Tensor]) -> Tensor:
    """`module(x)`. Autograd has made `folded` from its parameters."""
    parameters = dict(module.named_parameters()) if torch.is_grad_enabled() else {}
    module = copy.copy(module)  # the backward pass needs a number such as `temp` as it is now
    return _Kernels.apply((work, module, list(parameters)), x, *folded, *parameters.values())


def backward_from(folded: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """Through autograd, which knows of frozen layers and of hooks on gradients.

    This is `torch.autograd.backward` without its checks, which take a tenth of a small step.
    """
    learned = [n for n, weight in enumerate(folded) if weight.requires_grad]
    roots, seeds = tuple(folded[n] for n in learned), tuple(grads[n] for n in learned)
    engine: Any = torch.autograd.Variable._execution_engine
    engine.run_backward(
        roots, seeds, False, False, (), allow_unreachable=True, accumulate_grad=True
    )


class _Kernels(torch.autograd.Function):
    """The kernels' gradients go back through the folded weights, and the plain module's, which
    can be differentiated again, straight to the parameters."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Work, nn.Module, list[str]], *tensors: Tensor) -> Tensor:
        work, ctx.module, ctx.names = how
        ctx.work, ctx.call, ctx.first_parameter = work, object(), len(tensors) - len(ctx.names)
        ctx.save_for_backward(*tensors)
        with work.lock:
            work.last_call = ctx.call
            return work.forward(ctx.module, tensors[0], tensors[1 : ctx.first_parameter])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        work, tensors = ctx.work, ctx.saved_tensors
        x, folded = tensors[0], tensors[1 : ctx.first_parameter]
        parameters = dict(zip(ctx.names, tensors[ctx.first_parameter :], strict=True))
        # Grad mode is on for create_graph=True. In a vectorised Jacobian, or after `sgn`, d_out
        # has no memory.
        if torch.is_grad_enabled() or not torch._C._has_storage(d_out) or d_out._is_zerotensor():
            d_x, *grads = _plain_gradients(ctx.module, x, parameters, d_out)
            return None, d_x, *[None] * len(folded), *grads
        with work.lock:
            if work.last_call is not ctx.call:  # a later call has taken the arrays
                work.last_call = ctx.call
                work.forward(ctx.module, x, folded)
            return None, *work.backward(d_out), *[None] * len(parameters)


def _plain_gradients(
    module: nn.Module, x: Tensor, parameters: dict[str, Tensor], d_out: Tensor
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):  # the fused form has one derivative
        # Views, so that only this use of a parameter counts, and its hooks do not run twice.
        inputs = [tensor.view_as(tensor) for tensor in (x, *parameters.values())]
        views = dict(zip(parameters, inputs[1:], strict=True))
        out = torch.func.functional_call(module, views, inputs[0])
    learned = [tensor for tensor in inputs if tensor.requires_grad]
    grads = iter(torch.autograd.grad(out, learned, d_out, create_graph=create_graph))
    return [next(grads) if tensor.requires_grad else None for tensor in inputs]
