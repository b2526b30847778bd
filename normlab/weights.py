"""Open the weights that a run of either experiment saved."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from normlab.clamp import transformer
from normlab.clamp.settings import ClampSettings
from normlab.ngpt import archs
from normlab.ngpt.data import Vocabulary
from normlab.ngpt.settings import NGPTSettings
from normlab.runs import model_file, tensors
from normlab.runs.files import FORMAT
from normlab.runs.provenance.observing import opens
from normlab.support.cli import UserError, require


def load_weights(
    path: str | Path, *, model: nn.Module | None = None, part: str | None = None
) -> tuple[Any, Any]:
    """The plain model, on the CPU, and its `Vocabulary`, which is None for a clamp run.

    A run that brought its own model needs a new one of those, to load the weights into. So does
    a loop's TAG.ckpt, with the name of the `part` if several fit.
    """
    require(
        Path(path).is_file(),
        f"there is no file {path}; name our trainer's TAG.weights.pt or your loop's TAG.ckpt, "
        "which training writes and git ignores",
    )
    opens.note_read(str(path))  # it is an input of any run that follows
    saved = tensors.load(Path(path)) or {}
    if "parts" in saved:
        return _from_checkpoint(Path(path), saved, model, part), None
    is_clamp = saved.get("experiment") == ClampSettings.experiment
    is_whole = "weights" in saved and "recipe" in saved and (is_clamp or "vocabulary" in saved)
    require(is_whole, f"{path} is damaged, or is not a run's TAG.weights.pt or TAG.ckpt")
    require(saved["format"] <= FORMAT, f"{path} needs a newer normlab")
    config = saved["config"]
    vocabulary = None if is_clamp else Vocabulary(saved["vocabulary"])
    known = saved.get("probe") if model is None else None  # files of version 0.1 have none
    if model is None:
        require(
            not config.get("own_model"),
            f"{path} holds a script's own model; open it with load_weights(path, model=...)",
        )
        with torch.random.fork_rng(devices=[]):  # to leave the caller's random numbers alone
            model = _rebuilt(config, vocabulary)
    recipe = ClampSettings.recipe if is_clamp else NGPTSettings.recipe
    require(
        saved["recipe"] == recipe and _shapes(saved["weights"]) == _shapes(model.state_dict()),
        f"{path} was trained with another version of the model; use that code, or train again",
    )
    model.load_state_dict(saved["weights"])
    require(
        not known or model_file.is_reproduced(model, *known),
        f"the model has been edited since it wrote {path}, and gives other logits; undo the edit "
        "or, to load the weights all the same, use load_weights(path, model=...)",
    )
    if vocabulary is not None:
        vars(model)["characters"] = vocabulary.characters  # so that no other text is trained on
    return model, vocabulary


def _rebuilt(config: dict[str, Any], vocabulary: Vocabulary | None) -> nn.Module:
    if vocabulary is not None:
        return archs.build_model(len(vocabulary), config)
    names = ClampSettings.__dataclass_fields__.keys() & config.keys() - ClampSettings.machine_flags
    return transformer.build_model(ClampSettings(**{name: config[name] for name in names}))


def _from_checkpoint(
    path: Path, saved: dict[str, Any], model: nn.Module | None, part: str | None
) -> nn.Module:
    if model is None:
        raise UserError(f"{path} is a checkpoint; open it with load_weights(path, model=...)")
    require(saved.get("has_ended"), f"{path} is not the end of a loop; train its run to the end")
    fitting = {}
    for name, state in tensors.unpacked(saved["parts"], torch.Tensor.cpu).items():
        if isinstance(state, dict) and part in (name, None):
            # torch.compile gives each name this prefix.
            state = {str(key).removeprefix("_orig_mod."): one for key, one in state.items()}
            if _shapes(state) == _shapes(model.state_dict()):
                fitting[name] = state
    names = ", ".join(fitting or saved["parts"])
    require(fitting, f"your model does not fit {part or 'any part'} in {path}, which has {names}")
    require(len(fitting) == 1 or "model" in fitting, f"say which of {names} you mean, with part=")
    model.load_state_dict(fitting.get("model") or fitting.popitem()[1])
    return model


def _shapes(weights: dict[str, Any]) -> dict[str, torch.Size | None]:
    return {name: getattr(weight, "shape", None) for name, weight in weights.items()}
