"""A trained model in one file, with its vocabulary and settings."""

from pathlib import Path
from typing import Any

import torch

from normlab.cli import UserError, require
from normlab.ngpt import archs
from normlab.ngpt.data import Vocabulary
from normlab.ngpt.model import NGPT
from normlab.ngpt.settings import NGPTSettings
from normlab.runs import tensors
from normlab.runs.files import FORMAT


def build_model(vocabulary: Vocabulary, config: dict[str, Any]) -> NGPT:
    shape = {name: config[name] for name in ("width", "depth", "heads", "head_dim", "context")}
    arch = {name: config.get(name, getattr(NGPTSettings, name)) for name in ("arch", "alpha_init")}
    return archs.build(**arch, vocab_size=len(vocabulary), **shape)


def save_weights(path: Path, model: NGPT, vocabulary: Vocabulary, config: dict[str, Any]) -> None:
    weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
    about = {"recipe": NGPTSettings.recipe, "config": config, "vocabulary": vocabulary.characters}
    tensors.save(path, about | {"weights": weights})


def load_weights(path: str | Path, *, model: NGPT | None = None) -> tuple[NGPT, Vocabulary]:
    """The plain model, on the CPU, and its vocabulary, from a run's TAG.weights.pt.

    A run that brought its own model needs a new one of those, to load the weights into.
    """
    require(
        Path(path).is_file(),
        f"there is no file {path}; name a TAG.weights.pt, which training writes and git ignores",
    )
    saved = tensors.load(Path(path))
    if not saved or not {"recipe", "config", "vocabulary", "weights"} <= saved.keys():
        raise UserError(f"{path} is damaged, or is not a run's TAG.weights.pt")
    require(saved["format"] <= FORMAT, f"{path} needs a newer normlab")
    vocabulary = Vocabulary(saved["vocabulary"])
    if model is None:
        require(
            not saved["config"].get("own_model"),
            f"{path} holds a script's own model; open it with load_weights(path, model=...)",
        )
        with torch.random.fork_rng(devices=[]):  # to leave the caller's random numbers alone
            model = build_model(vocabulary, saved["config"])
    shapes = [
        {name: w.shape for name, w in part.items()}
        for part in (saved["weights"], model.state_dict())
    ]
    require(
        saved["recipe"] == NGPTSettings.recipe and shapes[0] == shapes[1],
        f"{path} was trained with another version of the model; use that code, or train again",
    )
    model.load_state_dict(saved["weights"])
    return model, vocabulary
