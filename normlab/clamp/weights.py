"""The model that some settings describe, and its snapshots."""

from dataclasses import fields
from typing import Any

import torch
from torch import nn

from normlab.clamp.model import MLP
from normlab.clamp.settings import ClampSettings
from normlab.clamp.transformer import Transformer
from normlab.runs import probe, tensors
from normlab.runs.files import WEIGHTS, run_file
from normlab.runs.settings import MACHINE_FLAGS


def build_model(settings: ClampSettings) -> nn.Module:
    return Transformer(settings) if settings.model == "transformer" else MLP(settings)


def rebuild_model(config: dict[str, Any]) -> nn.Module:
    names = {field.name for field in fields(ClampSettings)} & config.keys() - MACHINE_FLAGS
    return build_model(ClampSettings(**{name: config[name] for name in names}))


def save_weights(settings: ClampSettings, model: nn.Module, step: int | None, is_own: bool) -> None:
    """As TAG.stepN.weights.pt, or with no step as the final TAG.weights.pt."""
    suffix = WEIGHTS if step is None else f".step{step}{WEIGHTS}"
    content = {
        "experiment": settings.experiment,
        "recipe": settings.recipe,
        "config": settings.config() | ({"own_model": True} if is_own else {}),
    }
    pairs = None if is_own else torch.arange(16).view(8, 2) % settings.p
    tensors.save(run_file(settings, suffix), content | probe.with_weights(model, pairs))
