"""The ledger tells a change that a study's runs made to a file from an edit.

A file's **version** is the hash that it had when the study first saw it, or after the user's latest
edit. Runs may change the file's content, and its version stays. For each file that a script's runs
have read, the ledger holds the version and the latest sight. A content that differs from that
sight's is an edit, unless a claim explains it.

The ledger is `code/inputs.json` in the log folder. Without it, a file's version is its hash.
"""

import contextlib
import dataclasses
import functools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from normlab.runs.provenance import claims
from normlab.support import listings
from normlab.support.cli import UserError
from normlab.support.disk import lock, trying_to, write_atomically
from normlab.support.sights import Sight, look

FILE = "code/inputs.json"
LOCK = "code/history.lock"  # of everything in `code/`


@dataclasses.dataclass(frozen=True)
class Entry:
    """What the ledger holds of one file."""

    version: str
    since: float  # when this version was first seen
    latest: Sight
    earlier: dict[str, str]  # each earlier version by its last content, so an edit can be undone
    place: str | None = None  # its absolute path, if it lies outside the script's folder
    is_input: bool = False  # whether some run has read it without having made it first

    def version_of(self, sight: Sight, is_claimed: bool) -> str:
        """The version of a file whose content is not the one that was last seen."""
        if self._is_newer_than(sight):  # then whatever happened since has been judged already
            if sight.at >= self.since:
                return self.version
            return self.earlier.get(sight.content, sight.content)
        if is_claimed:
            return self.version
        version = self.earlier.get(sight.content, sight.content)
        # To put a file back as it was before the runs changed it is an edit too.
        return f"{version}_{self.latest.content[:6]}" if version == self.version else version

    def after(self, sight: Sight, version: str) -> "Entry":
        """The entry once the file has been seen to have this version."""
        if self._is_newer_than(sight):
            return self
        if version == self.version:
            return dataclasses.replace(self, latest=sight)
        earlier = self.earlier | {self.latest.content: self.version}
        return Entry(version, sight.at, sight, earlier, self.place, self.is_input)

    def _is_newer_than(self, sight: Sight) -> bool:
        return sight.at < self.latest.at <= time.time()  # another host's clock may be ahead


class _Part(NamedTuple):
    """One script's part of the ledger."""

    folder: Path  # the script's, from the log folder
    entries: dict[str, Entry]


class Ledger:
    """A log folder's ledger, as one script sees it. A file's name is its path from the script."""

    def __init__(self, folder: Path, script: str, script_folder: Path) -> None:
        self._folder, self._script, self._script_folder = folder, script, script_folder
        stored = _read(folder).get(script)
        self.entries = dict(stored.entries) if stored else {}  # by name

    def path_of(self, name: str) -> str:
        """A file may have moved with the project, or have stayed where it was."""
        beside = os.path.normpath(self._script_folder / name)
        entry = self.entries.get(name)
        if entry and entry.place and not os.path.exists(listings.top_of(beside)):
            return entry.place
        return beside

    def name_of(self, path: str) -> str:
        """A file that stayed behind as the project moved keeps the name that it had."""
        name = os.path.relpath(path, self._script_folder)
        if name.startswith("../") and name not in self.entries:
            for known, entry in self.entries.items():
                if entry.place == path and self.path_of(known) == path:
                    return known
        return name

    def look(self, name: str) -> Sight | None:
        entry = self.entries.get(name)
        return look(self.path_of(name), entry.latest if entry else None)

    def version_of(self, name: str, sight: Sight) -> str:
        if not (entry := self.entries.get(name)):
            return sight.content
        if sight.content == entry.latest.content:
            return entry.version
        changes = _changes_between(entry.latest, sight, os.path.realpath(self.path_of(name)))
        made = claims.in_folder(self._folder)
        is_claimed = all(
            any(claim.explains(change) and claim.covers(self._script, path) for claim in made)
            for path, change in changes.items()
        )
        return entry.version_of(sight, is_claimed)

    def note(self, name: str, sight: Sight) -> str:
        """Take in a sight of a file, and return the version that the file had then."""
        sight = sight if sight.content else self._with_content(name, sight)
        version = self.version_of(name, sight)
        entry = self.entries.get(name) or Entry(version, sight.at, sight, earlier={})
        place = self.path_of(name) if name.startswith("../") else None
        self.entries[name] = dataclasses.replace(entry.after(sight, version), place=place)
        return version

    def note_as_it_is(self, name: str) -> None:
        if sight := self.look(name):
            self.note(name, sight)

    def mark_as_input(self, name: str) -> None:
        if entry := self.entries.get(name):
            self.entries[name] = dataclasses.replace(entry, is_input=True)

    def _with_content(self, name: str, sight: Sight) -> Sight:
        """A file that was not hashed as it was opened is hashed now, if it is still the same."""
        entry = self.entries.get(name)
        for other in (self.look(name), entry.latest if entry else None):
            if other and other.stamp == sight.stamp:
                return sight._replace(content=other.content)
        return sight._replace(content=f"edited{sight.changed_at:.0f}")


def _changes_between(before: Sight, after: Sight, path: str) -> dict[str, Sight]:
    """The file itself, or else each changed file of a listing, so that no write hides an edit."""
    changes = {}
    if listings.is_listing(path):
        for name, status in listings.files_in(path):
            if status.st_ctime > before.changed_at:
                file = os.path.realpath(os.path.join(listings.top_of(path), name))
                changes[file] = Sight(time.time(), changed_at=status.st_ctime)
    return changes or {path: after}


@contextlib.contextmanager
def updating(folder: Path, script: str, script_folder: Path) -> Iterator[Ledger]:
    """A script's ledger to change, which is then saved. One process at a time may have it."""
    with lock(folder / LOCK, "use a --log_dir"):
        ledger = Ledger(folder, script, script_folder)
        before = dict(ledger.entries)
        yield ledger
        if ledger.entries != before:
            part = _Part(Path(os.path.relpath(script_folder, folder)), ledger.entries)
            _write(folder, _read(folder) | {script: part})


def version_today(folder: Path, script: str, script_folder: Path, name: str) -> str | None:
    """A file's version, or None if it is absent. This takes no lock and writes nothing."""
    ledger = Ledger(folder, script, script_folder)
    if not (sight := ledger.look(name)):
        return None
    # A process writes the ledger and then releases its claims. If it has done both since the
    # ledger was read, then a second reading knows of the change.
    first = ledger.version_of(name, sight)
    entry = ledger.entries.get(name)
    if entry and first != entry.version:
        return Ledger(folder, script, script_folder).version_of(name, sight)
    return first


def scripts_in(folder: Path) -> dict[str, Path]:
    """The folder of each script whose runs have read some file."""
    return {script: (folder / part.folder).resolve() for script, part in _read(folder).items()}


def _read(folder: Path) -> dict[str, _Part]:
    path = folder / FILE
    if not path.exists():
        return {}
    with trying_to("read", path):
        text = path.read_bytes()
    try:
        return _parsed(text)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged; restore it, or delete it") from None


@functools.lru_cache(maxsize=4)
def _parsed(text: bytes) -> dict[str, _Part]:
    """The ledger by script. Its callers share the result, so none may change it."""
    whole = {}
    for script, part in json.loads(text).items():
        entries = {}
        for name, fields in part["files"].items():
            entries[name] = Entry(**fields | {"latest": Sight(*fields["latest"])})
        whole[script] = _Part(Path(part["folder"]), entries)
    return whole


def _write(folder: Path, whole: dict[str, _Part]) -> None:
    plain = {}
    for script, part in whole.items():
        files = {name: vars(entry) for name, entry in part.entries.items()}
        plain[script] = {"folder": str(part.folder), "files": files}
    write_atomically(folder / FILE, json.dumps(plain).encode())
