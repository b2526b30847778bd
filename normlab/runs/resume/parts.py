"""Copy the state of a loop's parts, and put it back into the objects that the script holds."""

import gc
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from normlab.runs.tensors import packed, unpacked
from normlab.support.cli import UserError

State = dict[str, Any]
OUTCOME = "run.outcome"


class LoopParts:
    """Those that `Run.steps` is given, and what belongs to their optimisers and loaders."""

    def __init__(self, named: Mapping[str, Any], outcome: dict[str, Any], device: str) -> None:
        self._parts = {**named, **_easily_forgotten(list(named.values()))}
        self._device = device
        self._at_first = dict(_members(self._parts | {OUTCOME: outcome}))
        self.states(outcome)  # so that a part that cannot be saved is refused before any work

    def states(
        self, outcome: dict[str, Any], each_tensor: Callable[[Tensor], Tensor] = lambda same: same
    ) -> State:
        states = {}
        for name, part in (self._parts | {OUTCOME: outcome}).items():
            try:
                states[name] = packed(_state_of(part), each_tensor)
            except TypeError as error:
                raise UserError(
                    f"a checkpoint cannot hold {error}, as in `{name}`; use tensors, numbers, "
                    "text, lists, dicts and deques, or a `state_dict` of them"
                ) from None
        return states

    def capture(self, outcome: dict[str, Any]) -> State:
        """A copy on the CPU, which later steps leave alone."""
        on_device: list[bool] = []

        def copied(tensor: Tensor) -> Tensor:
            on_device.append(tensor.device.type != "cpu")
            return tensor.detach().to("cpu", copy=True)

        states = self.states(outcome, copied)
        gradients = {name: (w.requires_grad, w.grad) for name, w in self._weights().items()}
        members = _members(self._parts | {OUTCOME: outcome})
        return {
            "memo": states.pop(OUTCOME),
            "parts": states,
            "gradients": packed(gradients, copied),
            "on_device": on_device,
            "training": {name: module.training for name, module in self._modules().items()},
            "kept": [place for place, member in members if self._at_first.get(place) is member],
            "random": packed(random_state(self._device), Tensor.cpu),
        }

    def restore(self, outcome: dict[str, Any], state: State) -> None:
        on_device = iter(state["on_device"])

        def placed(tensor: Tensor) -> Tensor:
            return tensor.to(self._device if next(on_device, False) else "cpu", copy=True)

        saved = unpacked(state["parts"] | {OUTCOME: state["memo"]}, placed)
        kept = set(state["kept"])
        # Generators go last, since a loader draws from them as it takes up its state.
        parts = (self._parts | {OUTCOME: outcome}).items()
        for name, part in sorted(parts, key=lambda one: isinstance(one[1], torch.Generator)):
            if name in saved or name.isidentifier():  # one that we added may be newer than it
                _load(part, saved[name], f"/{name}", kept)
                _state_of(part)  # which a loader waits for
        weights, modules = self._weights(), self._modules()
        for name, (is_trained, gradient) in unpacked(state["gradients"], placed).items():
            weights[name].requires_grad_(is_trained).grad = gradient
        for name, is_training in state["training"].items():
            modules[name].training = is_training
        if "random" in state:
            set_random_state(self._device, unpacked(state["random"], Tensor.cpu))

    def _modules(self) -> dict[str, nn.Module]:
        models = {name: part for name, part in self._parts.items() if isinstance(part, nn.Module)}
        return dict(
            one for name, model in models.items() for one in model.named_modules(None, name)
        )

    def _weights(self) -> dict[str, Tensor]:
        """Every tensor that may have a gradient, which a `state_dict` leaves out."""
        weights = {place: one for place, one in _members(self._parts) if isinstance(one, Tensor)}
        for name, module in self._modules().items():
            weights |= module.named_parameters(name, recurse=False)
        return {name: weight for name, weight in weights.items() if weight.is_leaf}


def random_state(device: str) -> State:
    """Of the global generators."""
    state = {"python": random.getstate(), "numpy": np.random.get_state()}
    own = None if device == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return state | {"torch": torch.get_rng_state(), "device": own}


def set_random_state(device: str, state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device != "cpu" and state["device"] is not None:
        torch.get_device_module(device).set_rng_state(state["device"], device)


def _easily_forgotten(parts: list[Any]) -> dict[str, Any]:
    # accelerate's optimiser holds torch's, and only that one has the scheduler.
    optimizers = [getattr(one, "optimizer", one) for one in parts if isinstance(one, Optimizer)]
    held = {id(w) for one in parts if isinstance(one, nn.Module) for w in one.parameters()}
    loose = [w for optimizer in optimizers for w in _trained(optimizer) if id(w) not in held]
    more: dict[str, Any] = {f"parameter {n} outside the model": w for n, w in enumerate(loose)}
    for n, scheduler in enumerate(_schedulers_of(optimizers) if optimizers else []):
        if not any(scheduler is part for part in parts):
            more[f"scheduler {n}"] = scheduler
    for n, part in enumerate(parts):
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            more[f"generator of part {n}"] = generator
    return more


def _schedulers_of(optimizers: list[Optimizer]) -> list[LRScheduler]:
    """An optimiser does not know its scheduler, whose loss might show only many steps later."""
    every = [one for one in gc.get_objects() if issubclass(type(one), LRScheduler)]
    ours = [one for one in every if getattr(one, "optimizer", None) in optimizers]
    inner = [part for one in ours for part in getattr(one, "_schedulers", [])]
    return sorted(
        (one for one in ours if one not in inner),
        key=lambda one: (
            optimizers.index(one.optimizer),
            type(one).__name__,
            str(one.state_dict()),
        ),
    )


def _trained(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _members(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Each container, tensor and array in it, which the script may hold under another name too."""
    if isinstance(value, dict | list | tuple | deque | set | Tensor | np.ndarray):
        yield place, value
    if isinstance(value, dict | list | tuple | deque):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(member, f"{place}/{key}")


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
    if not hasattr(part, "state_dict"):
        raise TypeError(f"a bare {type(part).__name__}")  # it could not be changed in place
    return part.state_dict()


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
        case _:
            part.load_state_dict(state)


def _refilled(old: Any, new: Any, place: str, kept: set[str]) -> Any:
    """`old` with the content of `new`, unless the loop had put another object in its place."""
    is_trained = isinstance(old, Tensor) and old.requires_grad and old.is_leaf
    if place not in kept and not is_trained:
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
    """torch makes new groups, and converts the state to the dtype of its weight."""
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
