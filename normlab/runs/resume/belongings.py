"""Find what belongs to the parts. It is saved with them, though the user has not named it."""

import gc
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from normlab.runs.resume.objects import attributes_of, is_users_module
from normlab.runs.resume.randomness import RANDOM_GENERATORS
from normlab.runs.resume.state import is_saved_by_attributes, weights_of


def with_belongings(named: Mapping[str, Any]) -> dict[str, Any]:
    """The user's parts, and more under names that no keyword can have, such as `scheduler 0`."""
    parts = _with_inner_parts(named)
    return parts | _easily_forgotten(list(parts.values()))


def _with_inner_parts(named: Mapping[str, Any]) -> dict[str, Any]:
    """Add what an object of the user's holds: a model, a random generator or another of theirs."""
    parts = dict(named)
    to_open = deque(named.items())
    while to_open:
        name, part = to_open.popleft()
        if not is_saved_by_attributes(part):
            continue
        for key, inner in attributes_of(part).items():
            if _is_inner_part(inner) and not any(inner is known for known in parts.values()):
                parts[f"{name}.{key}"] = inner
                to_open.append((f"{name}.{key}", inner))
    return parts


def _is_inner_part(value: Any) -> bool:
    if isinstance(value, RANDOM_GENERATORS) or hasattr(type(value), "state_dict"):
        return True
    # A subclass of a library's class, such as a data set or the settings, is rarely meant.
    homes = {base.__module__ for base in type(value).__mro__[1:]} - {"builtins", "abc", "typing"}
    return is_saved_by_attributes(value) and all(map(is_users_module, homes))


def _easily_forgotten(parts: list[Any]) -> dict[str, Any]:
    """The optimisers' schedulers and stray parameters, and the loaders' random generators."""
    # accelerate's optimiser holds torch's, and only that one has the scheduler.
    optimizers = [getattr(one, "optimizer", one) for one in parts if isinstance(one, Optimizer)]
    models = [part for part in parts if isinstance(part, nn.Module)]
    in_models = {id(weight) for model in models for weight in model.parameters()}
    outside_models = []
    for optimizer in optimizers:
        outside_models += [
            weight for weight in weights_of(optimizer) if id(weight) not in in_models
        ]

    more: dict[str, Any] = {}
    for number, weight in enumerate(outside_models):
        more[f"parameter {number} outside the model"] = weight
    for number, scheduler in enumerate(_schedulers_of(optimizers)):
        if not any(scheduler is part for part in parts):
            more[f"scheduler {number}"] = scheduler
    for number, part in enumerate(parts):
        generator = attributes_of(part).get("generator")
        if isinstance(generator, torch.Generator):
            more[f"generator of part {number}"] = generator
    return more


def _schedulers_of(optimizers: list[Optimizer]) -> list[LRScheduler]:
    """Search all objects, since an optimiser does not know its scheduler.

    To lose a scheduler's state might show only many steps later, past the end of any stretch.
    """
    if not optimizers:
        return []
    every = [one for one in gc.get_objects() if issubclass(type(one), LRScheduler)]
    theirs = [one for one in every if getattr(one, "optimizer", None) in optimizers]
    within_others = [inner for one in theirs for inner in getattr(one, "_schedulers", [])]

    def order_in_any_process(scheduler: LRScheduler) -> tuple[int, str, str]:
        number = optimizers.index(scheduler.optimizer)
        return number, type(scheduler).__name__, str(scheduler.state_dict())

    return sorted((one for one in theirs if one not in within_others), key=order_in_any_process)
