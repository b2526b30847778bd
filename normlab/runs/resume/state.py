"""Take the state of one part, and put it back into the very object that the script holds.

A **member** is a container, tensor or array inside a part, and its **place** is its path, such as
`/state/best_weights`. The script may hold a member under another name too, as after
`scores = state["scores"]`. So a resume refills the member that the script has set up, unless the
loop had replaced it with a new object.
"""

import contextlib
import enum
import random
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from normlab.runs.resume.objects import attributes_of, is_users_module, only_holds_attributes
from normlab.runs.resume.randomness import RANDOM_GENERATORS
from normlab.runs.tensors import packed

State = dict[str, Any]


def state_of(part: Any) -> Any:
    """The part's state, not copied. Raises TypeError for a part that could not be put back."""
    match part:
        case torch.Generator() | np.random.RandomState():
            return part.get_state()
        case np.random.Generator():
            return part.bit_generator.state
        case random.Random():
            return part.getstate()
        case Tensor() | dict() | list() | deque():
            return part
    if _has_state_dict(part):
        return part.state_dict()
    if is_saved_by_attributes(part):
        return savable_attributes(part)
    raise TypeError(f"a bare {type(part).__name__}")  # it could not be changed in place


def load(part: Any, state: Any, place: str, unreplaced: set[str]) -> None:
    """Put a state back into its part. `unreplaced` holds the places of the members to refill."""
    match part:
        case torch.Generator() | np.random.RandomState():
            part.set_state(state)
        case np.random.Generator():
            part.bit_generator.state = state
        case random.Random():
            part.setstate(state)
        case Tensor() | dict() | list() | deque():
            _refilled(part, state, place, unreplaced | {place})
        case Optimizer():
            _load_optimizer(part, state)
        case _ if is_saved_by_attributes(part):
            old = attributes_of(part)
            for name, new in state.items():
                attribute = _refilled(old.get(name), new, f"{place}/{name}", unreplaced)
                object.__setattr__(part, name, attribute)  # which a frozen dataclass allows too
        case _:
            part.load_state_dict(state)


def is_saved_by_attributes(value: Any) -> bool:
    """Whether it is an object of the user's that has no `state_dict`, such as a dataclass."""
    kind = type(value)
    has_other_content = (Tensor, dict, list, deque, tuple, set, str, int, float, enum.Enum, type)
    if issubclass(kind, (*has_other_content, *RANDOM_GENERATORS)):
        return False
    is_plain = only_holds_attributes(kind) or is_users_module(kind.__module__)
    return is_plain and not _has_state_dict(value)


def _has_state_dict(value: Any) -> bool:
    try:
        return hasattr(value, "state_dict")
    except Exception:  # as from a config whose `__getattr__` looks in a dict
        return False


def savable_attributes(part: Any) -> dict[str, Any]:
    """The attributes that a checkpoint can hold. Others, such as a function, are only watched."""
    savable = {}
    for name, attribute in attributes_of(part).items():
        with contextlib.suppress(TypeError, RecursionError):
            packed(attribute, lambda same: same)
            savable[name] = attribute
    return savable


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def members_of(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Each container, tensor and array in a value, after its place."""
    if isinstance(value, dict | list | tuple | deque | set | Tensor | np.ndarray):
        yield place, value
    if isinstance(value, dict):
        for key, member in value.items():
            yield from members_of(member, f"{place}/{key}")
    elif isinstance(value, list | tuple | deque):
        for number, member in enumerate(value):
            yield from members_of(member, f"{place}/{number}")


def _refilled(old: Any, new: Any, place: str, unreplaced: set[str]) -> Any:
    """What belongs at this place: `old` refilled from `new` if unreplaced, or else `new`."""
    # An optimiser holds a trained tensor too, so that one must always stay the same object.
    is_trained = isinstance(old, Tensor) and old.requires_grad and old.is_leaf
    if place not in unreplaced and not is_trained:
        if isinstance(old, defaultdict) and type(new) is dict:  # a checkpoint holds no factory
            return defaultdict(old.default_factory, new)
        return new
    if isinstance(old, Tensor):
        old.detach().copy_(new)
    elif isinstance(old, np.ndarray):
        old[...] = new
    elif isinstance(old, dict):
        values = {
            key: _refilled(old.get(key), new[key], f"{place}/{key}", unreplaced) for key in new
        }
        old.clear()
        for key, value in values.items():  # a Counter's `update` would add
            old[key] = value
    elif isinstance(old, set):
        old.clear()
        old.update(new)
    else:
        old_items = dict(enumerate(old))
        items = []
        for number, item in enumerate(new):
            items.append(_refilled(old_items.get(number), item, f"{place}/{number}", unreplaced))
        if not isinstance(old, tuple):
            old.clear()
            old.extend(items)
    return old


def _load_optimizer(optimizer: Optimizer, saved: State) -> None:
    """Load an optimiser's state, and undo two things that torch does on the way.

    torch makes new groups, though the script may hold the old ones. It also converts the state to
    the dtype of its weight.
    """
    groups = optimizer.param_groups
    state = optimizer.state
    before = [dict(group) for group in groups]
    optimizer.load_state_dict(saved)
    for group, at_first, loaded in zip(groups, before, optimizer.param_groups, strict=True):
        group.update(loaded, params=at_first["params"])
        if isinstance(at_first.get("lr"), Tensor):
            group["lr"] = at_first["lr"].copy_(loaded["lr"])
    weights = weights_of(optimizer)
    for key, loaded in saved.get("state", {}).items():
        if isinstance(key, int):
            state[weights[key]].update(loaded)
        else:
            state[key] = loaded
    optimizer.param_groups = groups
    optimizer.state = state
