"""A checkpoint is proved by the stretch of training that followed it, which a resume repeats."""

import hashlib
import re
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from normlab.runs.parts import OUTCOME, State
from normlab.runs.tensors import packed

STRETCH_SECONDS = 10.0  # tests shorten it
_QUICK_SAVE_SECONDS = 0.2  # 2% of that; a slower save makes the stretch longer in proportion
_ROW_SECONDS = 60.0

_CLOCK_WORDS = {
    *("time", "timer", "runtime", "walltime", "timestamp", "clock", "elapsed", "duration", "dt"),
    *("hour", "minute", "second", "sec", "s", "ms", "speed", "throughput", "mfu"),
}

Proof = dict[str, Any]


class Stretch:
    """The training since a state was captured."""

    def __init__(
        self, state: State, sketches: dict[str, int], rows_before: int, seconds_to_save: float
    ) -> None:
        self.state, self.sketches, self.rows_before = state, sketches, rows_before
        self._least_seconds = STRETCH_SECONDS * max(1, seconds_to_save / _QUICK_SAVE_SECONDS)
        self._began = time.monotonic()

    def is_long_enough(self, rows: int) -> bool:
        seconds = time.monotonic() - self._began
        has_logged = rows > self.rows_before
        return seconds >= self._least_seconds and (has_logged or seconds >= _ROW_SECONDS)


def evidence(states: State, columns: dict[str, list[str]]) -> Proof:
    """Of a stretch that has logged these cells, and left the parts in these states."""
    digest = hashlib.sha256()

    def add(tensor: Tensor) -> Tensor:
        flat = tensor.detach().cpu().to_dense().contiguous().flatten()
        digest.update(flat.view(torch.uint8).numpy().tobytes())
        return tensor

    packed([state for name, state in states.items() if name != OUTCOME], add)
    numbers = hashlib.sha256(repr(sorted(_numbers(states, ""))).encode())
    return {"hash": digest.hexdigest(), "numbers": numbers.hexdigest(), "columns": columns}


def difference(then: Proof, now: Proof) -> str | None:
    """What a repeated stretch has not reproduced. The proofs of version 0.2 have only a hash."""
    for name, cells in then.get("columns", {}).items():
        if name != "step" and not is_clock(name) and now["columns"].get(name, cells) != cells:
            return f"the logged `{name}`"
    for name, sketch in then.get("sketches", {}).items():
        if now["sketches"].get(name, sketch) != sketch and then["hash"] == now["hash"]:
            return f"`{name}`"
    if then["hash"] != now["hash"]:
        return "the parts' tensors"
    if then.get("numbers", now["numbers"]) != now["numbers"]:
        return "the numbers in the parts and the outcome"
    return None


def is_clock(name: str) -> bool:
    """Such values differ between any two runs."""
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    return any({word, word.removesuffix("s")} & _CLOCK_WORDS for word in words)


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
