"""A checkpoint is proved by its stretch: the training that followed it, which a resume repeats.

The proof is what the stretch logged, and the state in which it left the parts.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from normlab.runs.resume.clocks import is_a_timing, names_a_timing
from normlab.runs.resume.parts import OUTCOME
from normlab.runs.resume.state import State
from normlab.runs.tensors import bytes_of, is_packed_array, packed
from normlab.runs.writer import LogWriter

STRETCH_SECONDS = 10.0  # tests shorten it
_QUICK_SAVE_SECONDS = 0.2  # 2% of that; a slower save makes the stretch longer in proportion
_ROW_SECONDS = 60.0  # how long a stretch waits for a row of the log

# Each key of a proof says what was observed, in the words that a note shows to the user.
# Checkpoints hold the keys, so a key's wording must not change.
Proof = dict[str, Any]
TENSORS = "the parts' tensors"
_NUMBERS = "the numbers in the parts and in run.outcome"


class Stretch:
    """The training since a state was captured."""

    def __init__(self, state: State, log: LogWriter, saving_began: float) -> None:
        """`saving_began` shows how long the last checkpoint took, and so how seldom to take one."""
        self.state = state
        self._log = log
        self._rows_before = log.rows
        self._began = time.monotonic()
        self._slowness = max(1, (self._began - saving_began) / _QUICK_SAVE_SECONDS)

    def is_long_enough(self) -> bool:
        seconds = time.monotonic() - self._began
        has_logged = self._log.rows > self._rows_before
        has_waited_for_a_row = has_logged or seconds >= _ROW_SECONDS
        return has_waited_for_a_row and seconds >= STRETCH_SECONDS * self._slowness

    def proof(self, states: State) -> Proof:
        """`states` are those of the parts, now that the stretch ends."""
        proof: Proof = {}
        for name, cells in self._log.columns_after(self._rows_before).items():
            if name != "step" and not names_a_timing(name):
                proof[f"the logged `{name}`"] = cells
        proof[TENSORS] = _hash_of_tensors(states)
        proof[_NUMBERS] = hash_of_numbers(states, is_a_timing)
        return proof


def first_difference(then: Proof, now: Proof) -> str | None:
    """The first thing that both proofs have observed, and that has come out differently."""
    for what, observed in now.items():
        if what in then and then[what] != observed:
            return what
    return None


def _hash_of_tensors(states: State) -> str:
    digest = hashlib.sha256()

    def add(tensor: Tensor) -> Tensor:
        digest.update(bytes_of(tensor.detach().cpu().to_dense()).data)
        return tensor

    # The outcome's numbers are compared, but not its tensors. Stored proofs depend on that.
    of_parts = [state for name, state in states.items() if name != OUTCOME]
    packed(of_parts, add)  # only to visit each tensor
    return digest.hexdigest()


def hash_of_numbers(states: State, is_timing: Callable[[str, Any], bool]) -> str:
    numbers = sorted(_numbers(states, "", is_timing))
    return hashlib.sha256(repr(numbers).encode()).hexdigest()


def _numbers(value: Any, place: str, is_timing: Callable[[str, Any], bool]) -> Iterator[str]:
    """Each number in the value that is no timing, as `place=number`."""
    if isinstance(value, int | float):
        yield f"{place}={value!r}"
    elif is_packed_array(value):
        yield f"{place}={hashlib.sha256(value['bytes']).hexdigest()}"
    elif isinstance(value, dict):
        for key, member in value.items():
            is_private = str(key).startswith("_")  # as are the seeds of a loader's workers
            if not is_private and not is_timing(str(key), member):
                yield from _numbers(member, f"{place}/{key}", is_timing)
    elif isinstance(value, list | tuple):
        for number, member in enumerate(value):
            yield from _numbers(member, f"{place}/{number}", is_timing)
