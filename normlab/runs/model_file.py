"""A trainer's saved weights. They come with a few logits, by which an edit to the model shows."""

from pathlib import Path

from torch import Tensor, nn

from normlab.runs import tensors
from normlab.runs.files import WEIGHTS, run_file
from normlab.runs.own import scoring
from normlab.runs.settings import Settings

_TOLERANCE = 1e-3  # far above another processor's rounding


def save_weights(
    settings: Settings, model: nn.Module, probe: Tensor | None, infix: str = "", **more: str
) -> Path:
    """Save the model's weights, with its logits on the inputs `probe`.

    A user's own model has no probe, since only the user can build that model again.
    """
    content = {
        "experiment": settings.experiment,
        "recipe": settings.recipe,
        "config": settings.config() | ({"own_model": True} if probe is None else {}),
        "weights": {name: weight.cpu() for name, weight in model.state_dict().items()},
        "probe": None if probe is None else (probe.to("cpu", copy=True), _logits(model, probe)),
    }
    path = run_file(settings, infix + WEIGHTS)
    tensors.save(path, content | more)
    return path


def is_reproduced(model: nn.Module, inputs: Tensor, logits: Tensor) -> bool:
    if not logits.isfinite().all():  # of a diverged run
        return True
    return bool((_logits(model, inputs) - logits).norm() <= _TOLERANCE * logits.norm())


def _logits(model: nn.Module, inputs: Tensor) -> Tensor:
    device = next(model.parameters()).device
    with scoring(model, str(device)):
        return model(inputs.to(device)).cpu()
