"""The ledger tells a change that a study's runs made to a file from an edit.

A file's **version** is the hash that it had when the study first saw it, or after the user's latest
edit. Runs may change the file's content, and its version stays. For example:

| what happens                    | content | version |
|---------------------------------|---------|---------|
| a run first reads the file      | A       | A       |
| a run of the study adds a line  | B       | A       |
| the user edits it               | C       | C       |
| the user undoes that edit       | B       | A       |
| the user resets the file        | A       | A_2     |

For each file that a script's runs have read, the ledger holds the version and the latest **sight**,
which is the file's hash and time as they were last seen. A content that differs from that sight's
is an edit, unless a claim of `claims.py` explains it.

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
from normlab.runs.provenance.observing import listings
from normlab.runs.provenance.observing.sights import Sight, look
from normlab.support.cli import UserError
from normlab.support.disk import lock, trying_to, write_atomically

FILE = "code/inputs.json"
LOCK = "code/history.lock"  # of everything in `code/`


@dataclasses.dataclass(frozen=True)
class Entry:
    """What the ledger holds of one file."""

    version: str
    since: float  # when this version was first seen
    latest: Sight
    # From the content that each edit replaced to its version, so that the edit can be undone.
    version_by_content: dict[str, str] = dataclasses.field(default_factory=dict)
    past_versions: list[str] = dataclasses.field(default_factory=list)  # one for each edit
    place: str | None = None  # its absolute path, if it lies outside the script's folder
    is_input: bool = False  # whether some run has read it without having made it first

    def version_of(self, sight: Sight, is_claimed: bool) -> str:
        """The file's version at a sight whose content is not that of `latest`."""
        if self._is_newer_than(sight):
            return self._version_back_then(sight)
        if is_claimed:  # the study's own change
            return self.version
        return self._version_after_edit(sight)

    def _version_back_then(self, sight: Sight) -> str:
        """The version at a sight that is older than `latest`. Runs report their reads late."""
        if sight.at >= self.since:
            return self.version
        return self.version_by_content.get(sight.content, sight.content)

    def _version_after_edit(self, sight: Sight) -> str:
        if sight.content in self.version_by_content:  # an earlier edit has been undone
            return self.version_by_content[sight.content]
        if sight.content in (self.version, *self.past_versions):
            # The user has put back what some runs began with, as by emptying a cache. Those runs
            # had changed it since, so this is a new version, and it needs a new name.
            return f"{sight.content}_{len(self.past_versions)}"
        return sight.content

    def after(self, sight: Sight, version: str) -> "Entry":
        """The entry once the file has been seen to have this version."""
        if self._is_newer_than(sight):
            return self
        if version == self.version:
            return dataclasses.replace(self, latest=sight)
        version_by_content = self.version_by_content | {self.latest.content: self.version}
        version_by_content.pop(sight.content, None)  # an edit is undone only once
        return dataclasses.replace(
            self,
            version=version,
            since=sight.at,
            latest=sight,
            version_by_content=version_by_content,
            past_versions=[*self.past_versions, self.version],
        )

    def _is_newer_than(self, sight: Sight) -> bool:
        return sight.at < self.latest.at <= time.time()  # another host's clock may be ahead


class _Section(NamedTuple):
    """One script's section of the ledger."""

    folder: Path  # the script's folder, as a path from the log folder
    entries: dict[str, Entry]


class Ledger:
    """A log folder's ledger, as one script sees it. A file's name is its path from the script."""

    def __init__(self, folder: Path, script: str, script_folder: Path) -> None:
        self._folder = folder
        self._script = script
        self._script_folder = script_folder
        stored = _read(folder).get(script)
        self.entries = dict(stored.entries) if stored else {}  # by name

    def path_of(self, name: str) -> str:
        """Where a file is now. It may have moved with the project, or have stayed behind."""
        beside = os.path.normpath(self._script_folder / name)
        entry = self.entries.get(name)
        if entry and entry.place and not os.path.exists(listings.top_of(beside)):
            return entry.place
        return beside

    def name_of(self, path: str) -> str:
        """A file's name. One that stayed behind as the project moved keeps its earlier name."""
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
        """The version that a file had at this sight. The ledger stays as it is."""
        entry = self.entries.get(name)
        if not entry:
            return sight.content
        if sight.content == entry.latest.content:
            return entry.version
        changes = _changes_between(entry.latest, sight, os.path.realpath(self.path_of(name)))
        return entry.version_of(sight, self._are_all_claimed(changes))

    def note(self, name: str, sight: Sight) -> str:
        """Take in a sight of a file, and return the version that the file had then."""
        if not sight.content:
            sight = self._with_content(name, sight)
        version = self.version_of(name, sight)
        entry = self.entries.get(name) or Entry(version, sight.at, sight)
        place = self.path_of(name) if name.startswith("../") else None
        self.entries[name] = dataclasses.replace(entry.after(sight, version), place=place)
        return version

    def note_as_it_is(self, name: str) -> None:
        if sight := self.look(name):
            self.note(name, sight)

    def mark_as_input(self, name: str) -> None:
        if entry := self.entries.get(name):
            self.entries[name] = dataclasses.replace(entry, is_input=True)

    def _are_all_claimed(self, changes: dict[str, Sight]) -> bool:
        every_claim = claims.in_folder(self._folder)
        for path, change in changes.items():
            in_time = [claim for claim in every_claim if claim.covers_time(change)]
            if not any(claim.covers_path(self._script, path) for claim in in_time):
                return False
        return True

    def _with_content(self, name: str, sight: Sight) -> Sight:
        """A file that was not hashed as it was opened is hashed now, if it is still the same."""
        entry = self.entries.get(name)
        for other in (self.look(name), entry.latest if entry else None):
            if other and other.stamp == sight.stamp:
                return sight._replace(content=other.content)
        # What was read is gone, so it gets a content that equals no other.
        return sight._replace(content=f"edited{sight.changed_at:.0f}")


def _changes_between(before: Sight, after: Sight, path: str) -> dict[str, Sight]:
    """What has changed between two sights, by path.

    For a listing that is each changed file, so that a run's write to one hides no edit to another.
    """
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
            section = _Section(Path(os.path.relpath(script_folder, folder)), ledger.entries)
            _write(folder, _read(folder) | {script: section})


def version_today(folder: Path, script: str, script_folder: Path, name: str) -> str | None:
    """A file's version, or None if it is absent. This takes no lock and writes nothing."""
    ledger = Ledger(folder, script, script_folder)
    sight = ledger.look(name)
    if not sight:
        return None
    version = ledger.version_of(name, sight)
    entry = ledger.entries.get(name)
    seems_edited = entry and version != entry.version
    if seems_edited:
        # Another process may just have told the ledger of its change, and released its claim.
        return Ledger(folder, script, script_folder).version_of(name, sight)
    return version


def scripts_in(folder: Path) -> dict[str, Path]:
    """The folder of each script whose runs have read some file."""
    return {
        script: (folder / section.folder).resolve() for script, section in _read(folder).items()
    }


def _read(folder: Path) -> dict[str, _Section]:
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
def _parsed(text: bytes) -> dict[str, _Section]:
    """The ledger by script. Its callers share the result, so none may change it."""
    whole = {}
    for script, section in json.loads(text).items():
        entries = {}
        for name, fields in section["files"].items():
            entries[name] = Entry(**fields | {"latest": Sight(*fields["latest"])})
        whole[script] = _Section(Path(section["folder"]), entries)
    return whole


def _write(folder: Path, whole: dict[str, _Section]) -> None:
    plain = {}
    for script, section in whole.items():
        files = {name: vars(entry) for name, entry in section.entries.items()}
        plain[script] = {"folder": str(section.folder), "files": files}
    write_atomically(folder / FILE, json.dumps(plain).encode())
