"""Checks on the parts that a user's script brings to the clamp's trainer."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from normlab.clamp.settings import ClampSettings
from normlab.runs.own import adam_eps, refuse_ignored
from normlab.support.cli import require


def _check_task(settings: ClampSettings, labels: object) -> None:
    is_whole = isinstance(labels, Tensor) and not labels.is_floating_point()
    fits = is_whole and getattr(labels, "shape", None) == (settings.n_pairs,)
    require(fits, "the task must give a whole number for each pair")


def _check_optimizer(settings: ClampSettings, optimizer: Optimizer) -> None:
    """A run's tag says what was asked of its optimiser, so that must not be ignored."""
    if all_eps := adam_eps(optimizer):
        require(all_eps == {settings.eps}, "give your optimiser eps=settings.eps, and use --eps")
    else:
        refuse_ignored(settings, "eps", "optimiser")
        refuse_ignored(settings, "eps_after", "optimiser")

    usual = ClampSettings(clamp=settings.clamp, norm=settings.norm)
    groups = [_by_flag(group) for group in optimizer.param_groups]
    for flag in ("lr", "wd", "beta1", "beta2"):
        asked = getattr(settings, flag)
        has = [float(group[flag]) for group in groups if group[flag] is not None]
        # A weight decay that nobody asked for, such as AdamW's own, counts even at the default.
        if asked != getattr(usual, flag) or (flag == "wd" and any(has)):
            is_used = any(math.isclose(value, asked, rel_tol=1e-6) for value in has)
            require(is_used, f"your optimiser ignores --{flag}; give it settings.{flag}")


def _by_flag(group: dict[str, Any]) -> dict[str, Any]:
    beta1, beta2, *_ = group.get("betas") or (group.get("momentum"), group.get("alpha"))
    lr = group.get("initial_lr", group.get("lr"))
    return {"lr": lr, "wd": group.get("weight_decay"), "beta1": beta1, "beta2": beta2}


CHECKS = {"task": _check_task, "optimizer": _check_optimizer}
