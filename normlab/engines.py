"""Keep a fast engine honest: whoever edits a plain model must not go on training the old maths."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from normlab.cli import UserError

# Relative errors. Rounding gives about 1e-6, but it can tip a ReLU and so move a few entries far.
_MEDIAN_TOLERANCE = 3e-4
_RMS_TOLERANCE = 0.1


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    """Around building and checking a fast engine, which an edited model can fail in any way."""
    try:
        yield
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"the fast engine does not fit this model ({error}). "
            "If you edited the model, use --engine plain"
        ) from None


def check_gradients(
    model: nn.Module, fast: Callable[..., object], plain: Callable[..., object], *batch: Tensor
) -> None:
    """Raise `ValueError` unless both engines' `backward` leave the same gradient."""
    got, expected = (_gradient(model, backward, batch) for backward in (fast, plain))
    for name, want in expected.items():
        # A scalar's gradient may cancel to nearly 0, so it is measured against the other scalars'.
        peers = [grad for grad in expected.values() if grad.ndim == 0] if want.ndim == 0 else [want]
        gap, scale = (got[name] - want).abs(), _rms(torch.stack(peers))
        if gap.median() > _MEDIAN_TOLERANCE * scale or not _rms(gap) <= _RMS_TOLERANCE * scale:
            raise ValueError(f"its gradient of {name} is not autograd's")


def _gradient(
    model: nn.Module, backward: Callable[..., object], batch: tuple[Tensor, ...]
) -> dict[str, Tensor]:
    model.zero_grad()
    backward(*batch)
    return {
        name: torch.zeros_like(w) if w.grad is None else w.grad
        for name, w in model.named_parameters()
    }


def _rms(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())
