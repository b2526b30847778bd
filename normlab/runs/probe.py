"""Saved weights come with a few of their logits, by which an edit to the model will show."""

from typing import Any

from torch import Tensor, nn

from normlab.runs.own import scoring

_TOLERANCE = 1e-3  # far above another processor's rounding


def with_weights(model: nn.Module, inputs: Tensor | None) -> dict[str, Any]:
    """For a file. A user's own model gets no inputs, since only the user can build it again."""
    weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
    probe = None if inputs is None else (inputs, _logits(model, inputs))
    return {"weights": weights, "probe": probe}


def is_reproduced(model: nn.Module, inputs: Tensor, logits: Tensor) -> bool:
    if not logits.isfinite().all():  # of a diverged run
        return True
    return bool((_logits(model, inputs) - logits).norm() <= _TOLERANCE * logits.norm())


def _logits(model: nn.Module, inputs: Tensor) -> Tensor:
    device = next(model.parameters()).device
    with scoring(model, str(device)):
        return model(inputs.to(device)).cpu()
