"""Checks on the parts that a user's script brings to the clamp's trainer."""

import inspect
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from normlab.clamp.settings import ClampSettings
from normlab.runs.own import refuse_ignored
from normlab.support.cli import require


def _check_task(settings: ClampSettings, labels: object) -> None:
    is_whole = isinstance(labels, Tensor) and not labels.is_floating_point()
    fits = is_whole and getattr(labels, "shape", None) == (settings.n_pairs,)
    require(fits, "the task must give a whole number for each pair")


def _check_optimizer(settings: ClampSettings, optimizer: Optimizer) -> None:
    """A run's tag says what was asked of its optimiser, so that must not be ignored."""
    all_eps = {group.get("eps") for group in optimizer.param_groups}
    if all(isinstance(eps, float) for eps in all_eps):
        require(all_eps == {settings.eps}, "give your optimiser eps=settings.eps, and use --eps")
    else:
        refuse_ignored(settings, "eps", "optimiser")
        refuse_ignored(settings, "eps_after", "optimiser")

    usual = ClampSettings(clamp=settings.clamp, norm=settings.norm)
    unset = _by_flag(_class_defaults(type(optimizer)))
    groups = [_by_flag(group) for group in optimizer.param_groups]
    is_torchs = type(optimizer).__module__.startswith("torch.")
    for flag in ("lr", "wd", "beta1", "beta2"):
        asked = getattr(settings, flag)
        # It may have gone in under another name, as --beta1 may be SGD's momentum.
        if asked == getattr(usual, flag) or any(asked in group.values() for group in groups):
            continue
        if flag in unset or is_torchs:  # of another class, we may not know the argument's name
            is_ignored = all(group.get(flag) == unset.get(flag) for group in groups)
            require(not is_ignored, f"your optimiser ignores --{flag}; give it settings.{flag}")


def _class_defaults(kind: type) -> dict[str, Any]:
    defaults = {}
    for ancestor in reversed(kind.__mro__):
        if "__init__" in vars(ancestor):
            for name, one in inspect.signature(vars(ancestor)["__init__"]).parameters.items():
                if one.default is not one.empty:
                    defaults[name] = one.default
    return defaults


def _by_flag(group: dict[str, Any]) -> dict[str, Any]:
    """An optimiser's numbers, under the names of our flags where it has torch's."""
    values = {"wd" if name == "weight_decay" else name: value for name, value in group.items()}
    values |= dict(zip(("beta1", "beta2"), group.get("betas") or (), strict=False))
    return {name: float(v) for name, v in values.items() if isinstance(v, int | float | Tensor)}


PARTS = ("task", "model", "optimizer", "extra_loss", "measure")
CHECKS = {"task": _check_task, "optimizer": _check_optimizer}
