"""A trained model in one file, with its vocabulary and settings."""

from pathlib import Path
from typing import Any

import torch

from normlab.ngpt import archs
from normlab.ngpt.data import Vocabulary
from normlab.ngpt.model import NGPT
from normlab.ngpt.settings import NGPTSettings
from normlab.runs import probe, tensors


def build_model(vocabulary: Vocabulary, config: dict[str, Any]) -> NGPT:
    shape = {name: config[name] for name in ("width", "depth", "heads", "head_dim", "context")}
    arch = {name: config.get(name, getattr(NGPTSettings, name)) for name in ("arch", "alpha_init")}
    return archs.build(**arch, vocab_size=len(vocabulary), **shape)


def save_weights(path: Path, model: NGPT, vocabulary: Vocabulary, config: dict[str, Any]) -> None:
    tokens = None if config.get("own_model") else torch.arange(8)[None] % len(vocabulary)
    about = {"recipe": NGPTSettings.recipe, "config": config, "vocabulary": vocabulary.characters}
    tensors.save(path, about | probe.with_weights(model, tokens))
