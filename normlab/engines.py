"""Keep a fast engine honest: whoever edits a plain model must not go on training the old maths."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import nn

from normlab.cli import UserError

# Relative errors. Rounding gives about 1e-6, but it can tip a ReLU and so move a few entries far.
_MEDIAN_TOLERANCE = 3e-4
_RMS_TOLERANCE = 0.1


class _Engine(Protocol):
    def backward(self) -> object: ...


Fast = TypeVar("Fast", bound=_Engine)


def checked(build_fast: Callable[[], Fast], plain: _Engine, model: nn.Module) -> Fast:
    """Build the fast engine, and compare one of its gradients with autograd's."""
    advice = "If you edited the model, use --engine plain"
    plain.backward()
    expected = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    model.zero_grad()
    try:
        fast = build_fast()
        fast.backward()
    except (AttributeError, KeyError, ValueError) as error:
        raise UserError(f"the fast engine does not fit this model ({error!r}). {advice}") from None
    overall = _rms(torch.cat([grad.flatten() for grad in expected.values()]))
    for name, weight in model.named_parameters():
        want = expected.get(name, torch.zeros_like(weight))
        gap = (want if weight.grad is None else weight.grad - want).abs()
        scale = max(_rms(want), overall / 100)
        if gap.median() > _MEDIAN_TOLERANCE * scale or not _rms(gap) <= _RMS_TOLERANCE * scale:
            raise UserError(f"the fast engine's gradient of {name} is not autograd's. {advice}")
    return fast


def _rms(values: torch.Tensor) -> float:
    return float(values.double().square().mean().sqrt())
