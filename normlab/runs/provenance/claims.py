"""A claim says that a process of a study may be writing a file, so that a change is no edit.

Each process keeps its claims in a file of its own, under the log folder's `code/`. It holds a lock
on that file, and deletes it once the ledger knows what the process has left. So a file of claims
that is not locked is that of a process that was killed.
"""

import contextlib
import fcntl
import json
import math
import os
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from normlab.support import listings
from normlab.support.sights import Sight

ANY_SCRIPT = ""  # a run's log is its own to write, whichever script has read it

_PATTERN = "code/claims_*.tmp"
_CLOCK_LAG_SECONDS = 0.02  # files are stamped by a clock that moves in ticks
_LAST_WRITE_SECONDS = 1.0  # how long a killed process may have written after its last sign of life


class Claim(NamedTuple):
    script: str
    path: str  # of a file, a folder or a listing, without links
    since: float
    until: float = math.inf

    def covers(self, script: str, path: str) -> bool:
        """Whether this claim bears on a script's input, whose path has no links."""
        if self.script not in (script, ANY_SCRIPT):
            return False
        return (
            path == self.path
            or path.startswith(os.path.join(self.path, ""))
            or self.path in listings.listings_with(path)
            or path in listings.listings_with(self.path)
        )

    def explains(self, sight: Sight) -> bool:
        """Whether the file's latest change, as of that sight, was made while this claim held."""
        is_in_time = self.since - _CLOCK_LAG_SECONDS <= sight.changed_at <= self.until
        return is_in_time and self.since < sight.at


class OwnClaims:
    """This process's file of claims in one log folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _PATTERN.replace("*", uuid.uuid4().hex)
        self._file = self._path.open("xb", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.made: set[Claim] = set()

    def add(self, claim: Claim) -> None:
        """A later line with the same start takes the place of an earlier one."""
        if claim not in self.made:
            self.made.add(claim)
            self._file.write(json.dumps(claim).encode() + b"\n")
        self.show_life()

    def show_life(self) -> None:
        os.utime(self._file.fileno())

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def in_folder(folder: Path) -> list[Claim]:
    return [claim for path in folder.glob(_PATTERN) for claim in _read(path)[0]]


def abandoned(folder: Path, script: str) -> list[Path]:
    """The files of this script's killed processes, whose claims can explain nothing new."""
    found = []
    for path in folder.glob(_PATTERN):
        claims, ended_at = _read(path)
        if ended_at < time.time() and {one.script for one in claims} <= {script, ANY_SCRIPT}:
            found.append(path)
    return found


def _read(path: Path) -> tuple[list[Claim], float]:
    """A process's claims, and the time by which it had ended, which is infinite if it lives."""
    try:
        with path.open("rb") as file:
            *lines, _unfinished = file.read().split(b"\n")
            ended_at = math.inf
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                ended_at = os.fstat(file.fileno()).st_mtime + _LAST_WRITE_SECONDS
        every = [Claim(*json.loads(line)) for line in lines]
    except (OSError, ValueError):  # it has just been released, or a power cut has garbled it
        return [], math.inf
    latest = {(claim.script, claim.path, claim.since): claim for claim in every}
    return [_ending_by(claim, ended_at) for claim in latest.values()], ended_at


def _ending_by(claim: Claim, ended_at: float) -> Claim:
    if claim.script == ANY_SCRIPT:  # a run adds rows to its log without showing life
        return claim
    return claim._replace(until=min(claim.until, ended_at))
