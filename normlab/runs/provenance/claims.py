"""A claim says that a process of a study may be writing a file, so that a change is no edit.

Claims bridge the time from a process's write until it tells the ledger. Without them, a second run
would see the changed file meanwhile, and take that for the user's edit.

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

from normlab.runs.provenance.observing import listings
from normlab.runs.provenance.observing.sights import Sight

# A claim usually holds for one script's study. That on a run's own log holds for every script,
# since any of them may read the log while the run adds rows to it.
EVERY_SCRIPT = ""

_PATTERN = "code/claims_*.tmp"
_CLOCK_LAG_SECONDS = 0.02  # files are stamped by a clock that moves in ticks
_LAST_WRITE_SECONDS = 1.0  # how long a killed process may have written after its last sign of life


class Claim(NamedTuple):
    """From `since` to `until`, a process of this script may have written to this path."""

    script: str
    path: str  # of a file, a folder or a listing, with symbolic links resolved
    since: float
    until: float = math.inf

    def covers_path(self, script: str, path: str) -> bool:
        """Whether this claim is about a script's input, which may be a listing too."""
        if self.script not in (script, EVERY_SCRIPT):
            return False
        is_in_my_folder = path.startswith(os.path.join(self.path, ""))
        if path == self.path or is_in_my_folder:
            return True
        is_in_my_listing = self.path in listings.listings_with(path)
        is_a_listing_with_my_file = path in listings.listings_with(self.path)
        return is_in_my_listing or is_a_listing_with_my_file

    def covers_time(self, sight: Sight) -> bool:
        """Whether the file's latest change, as of that sight, was made while this claim held."""
        is_in_time = self.since - _CLOCK_LAG_SECONDS <= sight.changed_at <= self.until
        # Without this, the allowance for lag would excuse an edit made just before the claim.
        claim_began_before_the_sight = self.since < sight.at
        return is_in_time and claim_began_before_the_sight


class OwnClaims:
    """This process's file of claims in one log folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _PATTERN.replace("*", uuid.uuid4().hex)
        self._file = self._path.open("xb", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.made: set[Claim] = set()

    def add(self, claim: Claim) -> None:
        """Add a claim. To end one, add it again with its `until`: readers take the later line."""
        if claim not in self.made:
            self.made.add(claim)
            self._file.write(json.dumps(claim).encode() + b"\n")
        self.show_life()

    def show_life(self) -> None:
        """Should the process be killed, its claims end soon after its last sign of life."""
        os.utime(self._file.fileno())

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def in_folder(folder: Path) -> list[Claim]:
    """The claims of every process in this log folder, whether it is alive or was killed."""
    every = []
    for path in folder.glob(_PATTERN):
        claims, _ended_at = _read(path)
        every += claims
    return every


def abandoned(folder: Path, script: str) -> list[Path]:
    """The files of claims that this script's killed processes have left."""
    found = []
    for path in folder.glob(_PATTERN):
        claims, ended_at = _read(path)
        is_this_scripts = all(claim.script in (script, EVERY_SCRIPT) for claim in claims)
        if is_this_scripts and ended_at < time.time():
            found.append(path)
    return found


def _read(path: Path) -> tuple[list[Claim], float]:
    """A process's claims, and the time by which it had ended, which is infinite if it lives."""
    try:
        with path.open("rb") as file:
            *lines, _unfinished = file.read().split(b"\n")
            ended_at = math.inf
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # raises if the process lives
                ended_at = os.fstat(file.fileno()).st_mtime + _LAST_WRITE_SECONDS
        every = [Claim(*json.loads(line)) for line in lines]
    except (OSError, ValueError):  # it has just been released, or a power cut has garbled it
        return [], math.inf
    latest = {(claim.script, claim.path, claim.since): claim for claim in every}
    return [_ending_by(claim, ended_at) for claim in latest.values()], ended_at


def _ending_by(claim: Claim, ended_at: float) -> Claim:
    if claim.script == EVERY_SCRIPT:  # a run adds rows to its log without showing life
        return claim
    return claim._replace(until=min(claim.until, ended_at))
