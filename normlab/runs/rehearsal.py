"""Is this still the code that began the run? Have it take some of the run's steps again.

A checkpoint keeps a witness of the first step, and of a recent one: the state before the step,
and a sample of the state after it. The first shows small edits, since its gradient is far above
rounding. The recent one shows those that begin to matter later, as a schedule's do.
"""

import copy
import io
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normlab.runs.settings import Settings
from normlab.runs.state import Parts, State, capture, restore
from normlab.runs.tensors import rms

Witness = dict[str, Any]  # `before` is a State, and `after` a Sample
Sample = dict[str, Any]  # each value in the parts' `state_dict`, by its path

_ENTRIES = 4096  # about as many are kept of each tensor
_NO_MATHS = ("/fused", "/foreach")
# Of the optimiser's state. A saturated run's gradient is largely rounding, whose size does not
# shrink with it, so each gap is also allowed a share of the first step's value.
_STATE_TOLERANCE, _STATE_FLOOR = 1e-3, 2e-4
_MOVE_TOLERANCE, _LATE_MOVE_TOLERANCE, _ERROR_MARGIN = 0.01, 2.0, 10  # of the weights' move
_WEIGHT_ROUNDING = 1e-6


class _Over(BaseException):
    """Not an `Exception`, so that it passes through whatever a trainer catches."""


class _Rehearsal:
    """Stands in for a `Run` over one step, and writes nothing."""

    def __init__(self, settings: Settings, budget: int, before: State | None) -> None:
        self.settings, self.budget, self._before = settings, budget, before
        self.witness: Witness = {"before": before, "after": {}}

    def start(self, **parts: Any) -> tuple[int, dict[str, Any]]:
        self._parts = parts
        before = copy.deepcopy(self._before or capture(parts, 0, {}))
        self.witness["before"] = copy.deepcopy(before)
        if before["step"] == 0:  # so that the optimiser keeps the settings that the code gave it
            parts = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
        restore(parts, before)
        return before["step"], before["memo"]

    def reached(self, step: int) -> None:
        if step > self.witness["before"]["step"]:
            self.witness = witness_of(self.witness["before"], self._parts)
            raise _Over

    def log(self, row: object) -> None:
        pass

    def finish(self, *_: object, **__: object) -> None:
        raise _Over


def rehearse(
    train: Callable[[Any, Any], None], settings: Settings, budget: int, before: State | None
) -> Witness:
    """The step that `train` takes from this state or, with none, from its own start."""
    with tempfile.TemporaryDirectory() as scratch:  # for files that a user's trainer writes
        elsewhere = copy.copy(settings)
        object.__setattr__(elsewhere, "log_dir", Path(scratch))
        with suppress(FileNotFoundError):  # then it reads files of its own from its log folder
            return _take_step(train, _Rehearsal(elsewhere, budget, before))
    return _take_step(train, _Rehearsal(settings, budget, before))


def _take_step(train: Callable[[Any, Any], None], rehearsal: _Rehearsal) -> Witness:
    silence = io.StringIO()
    with redirect_stdout(silence), redirect_stderr(silence), suppress(_Over):
        train(rehearsal.settings, rehearsal)
    return rehearsal.witness


def witness_of(before: State, parts: Parts) -> Witness:
    """`parts` are one step past `before`."""
    after = _sample({name: part.state_dict() for name, part in parts.items()})
    models = [name for name, part in parts.items() if isinstance(part, nn.Module)]
    return {"before": before, "after": after, "models": models}


def difference(then: Witness, now: Witness, first: Witness) -> str | None:
    """What two takes of one step differ in by more than rounding, if anything."""
    old, new = then["after"], now["after"]
    for path in old:
        # Another release of torch may have other settings, so only shared ones count.
        if not isinstance(old[path], Tensor) and new.get(path, old[path]) != old[path]:
            return f"the {_name(path)} was {old[path]} and is now {new[path]}"
    if _shapes(old) != _shapes(new):
        return "other values are trained"

    weights = [path for path in _shapes(old) if path.partition("/")[0] in then["models"]]
    others = [path for path in _shapes(old) if path not in weights]
    if _gradient_differs(old, new, first["after"], others):
        return "the gradient differs"

    # Adam can scale rounding up to a whole step, so a loose limit holds for all weights together.
    move = _move(then, weights)
    if then["before"]["step"] == 0:
        limits = [(weights, _MOVE_TOLERANCE * move)]
    else:
        limits = [(weights, _LATE_MOVE_TOLERANCE * max(move, _move(first, weights)))]
    # But each tensor must move alike, as closely as the optimiser's state came out alike.
    if others:
        error = max(_relative_error(old[path], new[path]) for path in others)
        limits += [([path], (_ERROR_MARGIN * error + _STATE_TOLERANCE) * move) for path in weights]
    for paths, limit in limits:
        gaps = (_joined(new, paths) - _joined(old, paths)).abs()
        if gaps.quantile(0.75) > limit + _WEIGHT_ROUNDING * rms(_joined(old, paths)):
            return "the weights move differently"
    return None


def _gradient_differs(old: Sample, new: Sample, first: Sample, optimizer_paths: list[str]) -> bool:
    for kind in {_name(path) for path in optimizer_paths}:
        paths = [path for path in optimizer_paths if _name(path) == kind]
        floor = _STATE_FLOOR * rms(_joined(first, paths))
        typical = rms(_joined(old, paths))  # since one tensor's gradient may cancel to nearly 0
        for path in paths:
            limit = _STATE_TOLERANCE * max(typical, rms(old[path])) + floor
            if (new[path] - old[path]).abs().median() > limit:
                return True
    return False


def _relative_error(old: Tensor, new: Tensor) -> float:
    """That 99 in 100 entries keep within."""
    return float(
        ((new - old).abs() / torch.maximum(old.abs(), new.abs())).nan_to_num().quantile(0.99)
    )


def _sample(states: Mapping[str, Any]) -> Sample:
    sample = {}
    for path, value in _leaves(states):
        if isinstance(value, Tensor) and value.numel():
            stride = (value.numel() // _ENTRIES) | 1  # odd, so that it meets every column
            sample[path] = value.flatten()[::stride].cpu().float().nan_to_num()
        elif not isinstance(value, Tensor) and not path.endswith(_NO_MATHS):
            sample[path] = value
    return sample


def _leaves(states: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in states.items():
        if key == "param_groups":
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}/")
        elif not isinstance(value, list | tuple) or not any(map(torch.is_tensor, value)):
            yield f"{prefix}{key}", copy.copy(value) if isinstance(value, list) else value


def _name(path: str) -> str:
    return f"{path.partition('/')[0]}'s {path.rpartition('/')[2]}"


def _shapes(sample: Sample) -> dict[str, int]:
    return {path: len(value) for path, value in sample.items() if isinstance(value, Tensor)}


def _joined(sample: Sample, paths: list[str]) -> Tensor:
    return torch.cat([sample[path] for path in paths if path in sample] or [torch.zeros(1)])


def _move(witness: Witness, weights: list[str]) -> float:
    before = _sample(witness["before"]["parts"])
    return rms(_joined(witness["after"], weights) - _joined(before, weights))
