"""All that a run's next step depends on: its parts, and the global random generators."""

import contextlib
import gc
import hashlib
import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from normlab.runs.tensors import packed, unpacked
from normlab.support.cli import UserError, is_out_of_memory

Parts = Mapping[str, Any]  # what `Run.steps` is given, by name
State = dict[str, Any]


def completed(parts: Parts) -> Parts:
    """With what belongs to their optimisers, and is easily forgotten."""
    optimizers = [one for one in parts.values() if isinstance(one, Optimizer)]
    held = {id(w) for one in parts.values() if isinstance(one, nn.Module) for w in one.parameters()}
    loose = [w for optimizer in optimizers for w in _trained(optimizer) if id(w) not in held]
    more: dict[str, Any] = {f"parameter {n} outside the model": w for n, w in enumerate(loose)}
    for n, scheduler in enumerate(_schedulers_of(optimizers)):
        if not any(scheduler is part for part in parts.values()):
            more[f"scheduler {n}"] = scheduler
    return {**parts, **more}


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


def capture(parts: Parts, outcome: dict[str, Any], device: str) -> State:
    """A copy on the CPU, which later steps leave alone."""
    on_device: list[bool] = []

    def copied(tensor: Tensor) -> Tensor:
        on_device.append(tensor.device.type != "cpu")
        return tensor.detach().to("cpu", copy=True)

    states = {}
    for name, part in [*parts.items(), ("run.outcome", outcome)]:
        try:
            states[name] = packed(_state_of(part), copied)
        except TypeError as error:
            advice = (
                "use tensors, numbers, text, lists, dicts and deques, or a `state_dict` of them"
            )
            raise UserError(f"a checkpoint cannot hold {error}, as in `{name}`; {advice}") from None
    state = {"memo": states.pop("run.outcome"), "parts": states, "on_device": on_device}
    return state | {"random": packed(random_state(device), Tensor.cpu)}


def restore(parts: Parts, outcome: dict[str, Any], device: str, state: State) -> None:
    on_device = iter(state.get("on_device", []))

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(device if next(on_device, False) else "cpu", copy=True)

    saved = unpacked({**state["parts"], "run.outcome": state["memo"]}, placed)
    for name, part in [*parts.items(), ("run.outcome", outcome)]:
        try:
            _load(part, saved[name])
        except (KeyError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            mend = "use --force to start again, or another --log_dir"
            raise UserError(f"the run's checkpoint does not fit its `{name}`; {mend}") from None
    if "random" in state:
        set_random_state(device, unpacked(state["random"], Tensor.cpu))


def fingerprint(parts: Parts) -> str:
    """Of every tensor that they hold."""
    digest = hashlib.sha256()

    def add(tensor: Tensor) -> Tensor:
        flat = tensor.detach().cpu().to_dense().contiguous().flatten()
        digest.update(flat.view(torch.uint8).numpy().tobytes())
        return tensor

    packed([_state_of(part) for part in parts.values()], add)
    return digest.hexdigest()


def unsaved_attributes(parts: Parts) -> list[str]:
    """The likely cause, when a resumed run goes another way."""
    found = []
    for name, part in parts.items():
        if isinstance(part, Optimizer):
            saved = {"defaults", *part.state_dict(), *vars(Optimizer([torch.zeros(1)], {}))}
            changing = Tensor | dict | list | deque
            own = [key for key, value in vars(part).items() if isinstance(value, changing)]
            found += [f"{name}.{key}" for key in own if key not in saved]
    return found


def _trained(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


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


def _load(part: Any, state: Any) -> None:
    match part:
        case torch.Generator() | np.random.RandomState():
            part.set_state(state)
        case np.random.Generator():
            part.bit_generator.state = state
        case random.Random():
            part.setstate(state)
        case Tensor():
            part.detach().copy_(state)
        case dict():
            values = {key: _refilled(part.get(key), value) for key, value in state.items()}
            part.clear()
            part.update(values)
        case list() | deque():
            items = [_refilled(old, new) for old, new in zip(part, state, strict=False)]
            part.clear()
            part.extend([*items, *list(state)[len(items) :]])
        case _:
            part.load_state_dict(state)
    if isinstance(part, Optimizer):  # torch rebuilds a deque without its limit
        for number, weight in enumerate(_trained(part)):
            for key, value in state["state"].get(number, {}).items():
                if isinstance(value, deque):
                    part.state[weight][key] = deque(part.state[weight][key], value.maxlen)


def _refilled(old: Any, new: Any) -> Any:
    """A tensor that is trained must stay the very one that its optimiser has."""
    if not (isinstance(old, Tensor) and old.requires_grad and old.is_leaf):
        return new
    old.detach().copy_(new)
    return old


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state(device: str) -> State:
    state = {"python": random.getstate(), "numpy": np.random.get_state()}
    own = None if device == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return state | {"torch": torch.get_rng_state(), "device": own}


def set_random_state(device: str, state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device != "cpu" and state["device"] is not None:
        torch.get_device_module(device).set_rng_state(state["device"], device)


@contextlib.contextmanager
def undisturbed_randomness(device: str) -> Iterator[None]:
    """Whatever is drawn inside leaves training's random numbers as they were."""
    before = random_state(device)
    yield
    set_random_state(device, before)


def migrated(state: State) -> State:
    """A checkpoint of version 0.1 in today's form."""
    if "on_device" not in state:
        if "random" in state:
            state["random"]["device"] = state["random"].pop("cuda")
        # nGPT's losses since its last row, which are now a part.
        state["parts"]["this_epoch"] = state["memo"].pop("this_epoch", [])
    return state
