"""Copy the state of a loop's parts, and put it back into the objects that the script holds.

A part is what the user gives to `run.steps`: a model, an optimiser, a list, an object of theirs.
"""

import contextlib
import enum
import gc
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from normlab.runs.resume.objects import attributes_of, is_record, is_users_module
from normlab.runs.tensors import packed, unpacked
from normlab.support.cli import UserError

State = dict[str, Any]
OUTCOME = "run.outcome"
RANDOM_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Saved:
    """What a checkpoint would put back in place, and so no fingerprint need cover."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self.parts = parts  # with each module of a model
        self.attributes: dict[str, set[str]] = {}  # by part, the names of those that are saved
        self._places: dict[Any, str] = {}
        for name, part in parts.items():
            self.add(name, part)
        self._inside_parts = {
            id(inner) for part in parts.values() for inner in _held_beside_a_state_dict(part)
        }
        loaders = [part for part in parts.values() if isinstance(part, DataLoader)]
        self._iterators = {id(getattr(loader, "_iterator", None)) for loader in loaders}

    def add(self, place: str, value: Any) -> None:
        self._places.setdefault(_identity(value), place)

    def place_of(self, value: Any) -> str | None:
        return self._places.get(_identity(value))

    def may_hold(self, value: Any) -> bool:
        """Whether a part's `state_dict` may save the value. Only a resume can show if it does."""
        is_shared_by_python = type(value) in (bool, int, str, type(None))
        return id(value) in self._inside_parts and not is_shared_by_python

    def is_iterator_of_a_part(self, value: Any) -> bool:
        """A stateful loader saves the place of its iterator, and makes a new one from that."""
        return id(value) in self._iterators


class LoopParts:
    """The parts that `Run.steps` is given, what belongs to them, and the run's outcome."""

    def __init__(
        self, named: Mapping[str, Any], outcome: Callable[[], dict[str, Any]], device: str
    ) -> None:
        """`outcome` gives `run.outcome`, which the loop may replace with another dict."""
        parts = _with_inner_parts(named)
        self._given = parts | _easily_forgotten(list(parts.values()))
        self._outcome = outcome
        self._device = device
        self._members_at_first = dict(self._members())
        self.states()  # so that a part that cannot be saved is refused before any work

    @property
    def _parts(self) -> dict[str, Any]:
        return self._given | {OUTCOME: self._outcome()}

    def states(self, each_tensor: Callable[[Tensor], Tensor] = lambda same: same) -> State:
        states = {}
        for name, part in self._parts.items():
            try:
                states[name] = packed(_state_of(part), each_tensor)
            except TypeError as error:
                raise UserError(
                    f"a checkpoint cannot hold {error}, as in `{name}`; a part is a tensor, list, "
                    "dict or deque of numbers, text and tensors, a random generator, an object of "
                    "your own class, or anything with a `state_dict`. Give each object by itself, "
                    "and not in a list or dict"
                ) from None
        return states

    def capture(self) -> State:
        """A copy on the CPU, which later steps leave alone."""
        on_device: list[bool] = []  # for each tensor, in the order in which `restore` meets them

        def copied(tensor: Tensor) -> Tensor:
            on_device.append(tensor.device.type != "cpu")
            return tensor.detach().to("cpu", copy=True)

        states = self.states(copied)
        gradients = {name: (w.requires_grad, w.grad) for name, w in self._weights().items()}
        return {
            "memo": states.pop(OUTCOME),
            "parts": states,
            "gradients": packed(gradients, copied),
            "on_device": on_device,
            "training": {name: module.training for name, module in self._modules().items()},
            "kept": list(self._kept_members()),
            "random": packed(random_state(self._device), Tensor.cpu),
        }

    def restore(self, state: State) -> None:
        on_device = iter(state["on_device"])

        def placed(tensor: Tensor) -> Tensor:
            return tensor.to(self._device if next(on_device, False) else "cpu", copy=True)

        saved = unpacked(state["parts"] | {OUTCOME: state["memo"]}, placed)
        kept = set(state["kept"])
        # Generators go last, since a loader draws from them as it takes up its state.
        names = sorted(self._parts, key=lambda name: isinstance(self._parts[name], torch.Generator))
        for name in names:
            is_added_by_us = not name.isidentifier()
            if is_added_by_us and name not in saved:  # an earlier release did not add it
                continue
            _load(self._parts[name], saved[name], f"/{name}", kept)
            _state_of(self._parts[name])  # a loader takes up its state only when it is next asked

        weights = self._weights()
        for name, (is_trained, gradient) in unpacked(state["gradients"], placed).items():
            weights[name].requires_grad_(is_trained)
            weights[name].grad = gradient
        modules = self._modules()
        for name, is_training in state["training"].items():
            modules[name].training = is_training
        if "random" in state:
            set_random_state(self._device, unpacked(state["random"], Tensor.cpu))

    def saved(self) -> Saved:
        saved = Saved(self._parts | self._modules())
        for name, module in self._modules().items():
            saved.attributes[name] = {"training"}
            for place, weight in module.named_parameters(name, recurse=False):
                saved.add(place, weight)
            for key, buffer in module.named_buffers(recurse=False):
                if key not in module._non_persistent_buffers_set:
                    saved.add(f"{name}.{key}", buffer)
        for name, part in self._parts.items():
            if isinstance(part, Optimizer):
                saved.add(f"{name}.state", part.state)
                for number, group in enumerate(part.param_groups):
                    saved.add(f"{name}.param_groups[{number}]", group)
            elif _is_plain_object(part):
                saved.attributes[name] = set(_savable_attributes(part))
        for place, member in self._kept_members().items():
            if not isinstance(member, tuple):  # which Python may share with unrelated variables
                saved.add(place, member)
        return saved

    def _members(self) -> Iterator[tuple[str, Any]]:
        for name, part in self._parts.items():
            content = _savable_attributes(part) if _is_plain_object(part) else part
            yield from _members(content, f"/{name}")

    def _kept_members(self) -> dict[str, Any]:
        """The members that the loop has not replaced. A resume fills these in place."""
        at_first = self._members_at_first
        return {place: one for place, one in self._members() if at_first.get(place) is one}

    def _modules(self) -> dict[str, nn.Module]:
        modules: dict[str, nn.Module] = {}
        for name, part in self._parts.items():
            if isinstance(part, nn.Module):
                modules.update(part.named_modules(prefix=name))
        return modules

    def _weights(self) -> dict[str, Tensor]:
        """Every tensor that may have a gradient, which a `state_dict` leaves out."""
        weights = {}
        for place, member in self._members():
            if isinstance(member, Tensor) and not place.startswith(f"/{OUTCOME}/"):
                weights[place] = member
        for name, module in self._modules().items():
            weights.update(module.named_parameters(name, recurse=False))
        return {name: weight for name, weight in weights.items() if weight.is_leaf}


def _held_beside_a_state_dict(part: Any) -> Iterator[Any]:
    if hasattr(type(part), "state_dict"):
        for attribute in attributes_of(part).values():
            yield attribute
            if type(attribute) is list:
                yield from attribute


def _identity(value: Any) -> Any:
    """Like `id`, but the same for a tensor and its `detach()`, or a model and `fast(model)`."""
    if issubclass(type(value), nn.Module):
        return id(vars(value))
    if type(value) in (Tensor, nn.Parameter):
        with contextlib.suppress(RuntimeError):  # a sparse tensor has no one address
            if value.data_ptr():
                return value.device, value.data_ptr(), value.shape, value.stride()
    return id(value)


def random_state(device: str) -> State:
    """The state of the global random generators."""
    of_device = None if device == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "device": of_device,
    }


def set_random_state(device: str, state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device != "cpu" and state["device"] is not None:
        torch.get_device_module(device).set_rng_state(state["device"], device)


def _is_plain_object(value: Any) -> bool:
    """Whether it is an object of the user's that has no `state_dict`, such as a dataclass."""
    kind = type(value)
    has_other_content = (Tensor, dict, list, deque, tuple, set, str, int, float, enum.Enum, type)
    if issubclass(kind, (*has_other_content, *RANDOM_GENERATORS)):
        return False
    is_plain = is_record(kind) or is_users_module(kind.__module__)
    return is_plain and not _has_state_dict(value)


def _has_state_dict(value: Any) -> bool:
    try:
        return hasattr(value, "state_dict")
    except Exception:  # as from a config whose `__getattr__` looks in a dict
        return False


def _savable_attributes(part: Any) -> dict[str, Any]:
    """The others, such as a function or a logger, are watched like any variable."""
    savable = {}
    for name, attribute in attributes_of(part).items():
        with contextlib.suppress(TypeError, RecursionError):
            packed(attribute, lambda same: same)
            savable[name] = attribute
    return savable


def _with_inner_parts(named: Mapping[str, Any]) -> dict[str, Any]:
    """A model, generator or plain object that a plain object holds is a part too."""
    parts = dict(named)
    to_open = deque(named.items())
    while to_open:
        name, part = to_open.popleft()
        if not _is_plain_object(part):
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
    return _is_plain_object(value) and all(map(is_users_module, homes))


def _easily_forgotten(parts: list[Any]) -> dict[str, Any]:
    """What belongs to the optimisers and loaders among the parts, under names of our own."""
    # accelerate's optimiser holds torch's, and only that one has the scheduler.
    optimizers = [getattr(one, "optimizer", one) for one in parts if isinstance(one, Optimizer)]
    models = [part for part in parts if isinstance(part, nn.Module)]
    in_models = {id(weight) for model in models for weight in model.parameters()}
    trained = [weight for optimizer in optimizers for weight in _trained(optimizer)]
    outside_models = [weight for weight in trained if id(weight) not in in_models]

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
    """An optimiser does not know its scheduler, whose loss might show only many steps later."""
    if not optimizers:
        return []
    every = [one for one in gc.get_objects() if issubclass(type(one), LRScheduler)]
    theirs = [one for one in every if getattr(one, "optimizer", None) in optimizers]
    within_others = [inner for one in theirs for inner in getattr(one, "_schedulers", [])]

    def order_in_any_process(scheduler: LRScheduler) -> tuple[int, str, str]:
        number = optimizers.index(scheduler.optimizer)
        return number, type(scheduler).__name__, str(scheduler.state_dict())

    return sorted((one for one in theirs if one not in within_others), key=order_in_any_process)


def _trained(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _members(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Each container, tensor and array in a value. The script may hold it by another name too."""
    if isinstance(value, dict | list | tuple | deque | set | Tensor | np.ndarray):
        yield place, value
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _members(member, f"{place}/{key}")
    elif isinstance(value, list | tuple | deque):
        for number, member in enumerate(value):
            yield from _members(member, f"{place}/{number}")


def _state_of(part: Any) -> Any:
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
    if _is_plain_object(part):
        return _savable_attributes(part)
    raise TypeError(f"a bare {type(part).__name__}")  # it could not be changed in place


def _load(part: Any, state: Any, place: str, kept: set[str]) -> None:
    match part:
        case torch.Generator() | np.random.RandomState():
            part.set_state(state)
        case np.random.Generator():
            part.bit_generator.state = state
        case random.Random():
            part.setstate(state)
        case Tensor() | dict() | list() | deque():
            _refilled(part, state, place, kept | {place})
        case Optimizer():
            _load_optimizer(part, state)
        case _ if _is_plain_object(part):
            old = attributes_of(part)
            for name, new in state.items():
                attribute = _refilled(old.get(name), new, f"{place}/{name}", kept)
                object.__setattr__(part, name, attribute)  # which a frozen dataclass allows too
        case _:
            part.load_state_dict(state)


def _refilled(old: Any, new: Any, place: str, kept: set[str]) -> Any:
    """`old` with the content of `new`, unless the loop had put another object in its place."""
    is_trained = isinstance(old, Tensor) and old.requires_grad and old.is_leaf
    if place not in kept and not is_trained:
        if isinstance(old, defaultdict) and type(new) is dict:  # a checkpoint holds no factory
            return defaultdict(old.default_factory, new)
        return new
    if isinstance(old, Tensor):
        old.detach().copy_(new)
    elif isinstance(old, np.ndarray):
        old[...] = new
    elif isinstance(old, dict):
        values = {key: _refilled(old.get(key), new[key], f"{place}/{key}", kept) for key in new}
        old.clear()
        for key, value in values.items():  # a Counter's `update` would add
            old[key] = value
    elif isinstance(old, set):
        old.clear()
        old.update(new)
    else:
        olds = dict(enumerate(old))
        items = [_refilled(olds.get(n), one, f"{place}/{n}", kept) for n, one in enumerate(new)]
        if not isinstance(old, tuple):
            old.clear()
            old.extend(items)
    return old


def _load_optimizer(optimizer: Optimizer, saved: State) -> None:
    """Load it, and undo two things that torch does on the way.

    torch makes new groups, though the script may hold the old ones. It also converts the state to
    the dtype of its weight.
    """
    groups, state = optimizer.param_groups, optimizer.state
    before = [dict(group) for group in groups]
    optimizer.load_state_dict(saved)
    for group, at_first, loaded in zip(groups, before, optimizer.param_groups, strict=True):
        group.update(loaded, params=at_first["params"])
        if isinstance(at_first.get("lr"), Tensor):
            group["lr"] = at_first["lr"].copy_(loaded["lr"])
    weights = _trained(optimizer)
    for key, loaded in saved.get("state", {}).items():
        if isinstance(key, int):
            state[weights[key]].update(loaded)
        else:
            state[key] = loaded
    optimizer.param_groups, optimizer.state = groups, state
