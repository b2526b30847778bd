"""A checkpoint is proved by the stretch of training that followed it, which a resume repeats."""

import hashlib
import itertools
import re
import sys
import time
import zlib
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from normlab.runs.resume.parts import OUTCOME, State
from normlab.runs.tensors import packed
from normlab.runs.writer import LogWriter
from normlab.support.sources import is_installed

STRETCH_SECONDS = 10.0  # tests shorten it
_QUICK_SAVE_SECONDS = 0.2  # 2% of that; a slower save makes the stretch longer in proportion
_ROW_SECONDS = 60.0
_SAMPLE = 32  # of a tensor's numbers or a container's members, since a dataset may be huge
_DEPTH = 4

_CLOCK_WORDS = {
    *("time", "timer", "runtime", "walltime", "timestamp", "clock", "elapsed", "duration", "dt"),
    *("hour", "minute", "second", "sec", "s", "ms", "speed", "throughput", "mfu"),
}

Proof = dict[str, Any]  # by the words for what was observed. Checkpoints hold them, so keep them
TENSORS = "the parts' tensors"
Visible = list[tuple[FrameType, str]]


class Stretch:
    """The training since a state was captured."""

    def __init__(self, state: State, log: LogWriter, visible: Visible, saving_began: float) -> None:
        self.state, self._log, self._visible = state, log, visible
        self._rows_before, self._sketches_before = log.rows, self._sketches()
        self._began = time.monotonic()
        self._slowness = max(1, (self._began - saving_began) / _QUICK_SAVE_SECONDS)

    def is_long_enough(self) -> bool:
        seconds = time.monotonic() - self._began
        has_waited = self._log.rows > self._rows_before or seconds >= _ROW_SECONDS
        return has_waited and seconds >= STRETCH_SECONDS * self._slowness

    def proof(self, states: State) -> Proof:
        """It has left the parts in these states. An object that it left alone proves nothing."""
        observed = self._observed(states).items()
        return {what: seen for what, seen in observed if seen != self._sketches_before.get(what)}

    def difference(self, then: Proof, states: State) -> str | None:
        """What it has not reproduced, of all that both it and that proof have observed."""
        now = self._observed(states)
        return next((what for what in now if then.get(what, now[what]) != now[what]), None)

    def _observed(self, states: State) -> Proof:
        observed: Proof = {}
        for name, cells in self._log.columns_after(self._rows_before).items():
            if name != "step" and not is_clock(name):
                observed[f"the logged `{name}`"] = cells
        observed[TENSORS] = _hash_of_tensors(states)
        numbers = hashlib.sha256(repr(sorted(_numbers(states, ""))).encode()).hexdigest()
        return observed | self._sketches() | {"the numbers in the parts and the outcome": numbers}

    def _sketches(self) -> Proof:
        return {
            f"`{name}`": zlib.crc32(repr(_sketch(_value(frame, name), _DEPTH)).encode())
            for frame, name in self._visible
        }


def visible_from(frames: list[FrameType]) -> Visible:
    """The objects that a loop can see, so that a proof covers those that are not its parts."""
    return [
        (frame, name)
        for frame in frames
        for name in sorted({*frame.f_locals, *frame.f_code.co_names})
        if not is_clock(name) and not isinstance(_value(frame, name), int | float | None)
    ]


def is_clock(name: str) -> bool:
    """Such values differ between any two runs."""
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    return any({word, word.removesuffix("s")} & _CLOCK_WORDS for word in words)


def _hash_of_tensors(states: State) -> str:
    digest = hashlib.sha256()

    def add(tensor: Tensor) -> Tensor:
        flat = tensor.detach().cpu().to_dense().contiguous().flatten()
        digest.update(flat.view(torch.uint8).numpy().tobytes())
        return tensor

    packed([state for name, state in states.items() if name != OUTCOME], add)
    return digest.hexdigest()


def _numbers(value: Any, place: str) -> Iterator[str]:
    """Without those that are private to a library, as are the seeds of a loader's workers."""
    if isinstance(value, int | float):
        yield f"{place}={value!r}"
    elif isinstance(value, dict):
        for key, member in value.items():
            if not is_clock(str(key)) and not str(key).startswith("_"):
                yield from _numbers(member, f"{place}/{key}")
    elif isinstance(value, list | tuple):
        for number, member in enumerate(value):
            yield from _numbers(member, f"{place}/{number}")


def _value(frame: FrameType, name: str) -> Any:
    return frame.f_locals.get(name, frame.f_globals.get(name))


def _sketch(value: Any, depth: int) -> Any:
    """Plain numbers that would be the same in another process."""
    if isinstance(value, int | float | np.number):
        return value
    if isinstance(value, Tensor):
        is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_meta
        value = value.detach() if is_plain and str(value.layout) == "torch.strided" else None
    if isinstance(value, Tensor | np.ndarray):
        corner = value[(slice(4),) * min(value.ndim, 3)].flatten()[:_SAMPLE]
        return _sketch(corner.tolist(), 1)
    if depth and isinstance(value, list | tuple | deque):
        latest = itertools.islice(reversed(value), _SAMPLE)
        return len(value), [_sketch(member, depth - 1) for member in latest]
    if depth and isinstance(value, dict):
        latest = itertools.islice(reversed(value.items()), _SAMPLE)
        return [_sketch(member, depth - 1) for key, member in latest if not is_clock(str(key))]
    if not depth or not hasattr(value, "__dict__"):
        return None
    state = value.state_dict() if isinstance(value, nn.Module | Optimizer) else {}
    if _is_users(type(value)):
        state = state | {key: one for key, one in vars(value).items() if not key.startswith("_")}
    return _sketch(state, depth)


def _is_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    is_foreign = kind.__module__.partition(".")[0] in ("builtins", "normlab")
    return not is_foreign and not is_installed(getattr(module, "__file__", None) or "")
