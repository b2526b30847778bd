"""The versions of the code and of its inputs that a log folder has seen, and which are the same.

The folder's `code/` has a subfolder with each version's source. Its `history.json` has a **join**
for each --same_code, which says that two versions count as one. There, and wherever a version may
be an input's, that of an input is written NAME=VERSION.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from normlab.runs.files import UNKNOWN, Record
from normlab.runs.provenance import ledger
from normlab.runs.provenance.code import UNEDITED, Code, version_of
from normlab.support.cli import UserError
from normlab.support.disk import lock, make_folder, read_text, write_atomically

Joins = list[list[str]]  # each is a script, a version, and an earlier version that is the same

_HISTORY = "code/history.json"


class Edit(NamedTuple):
    """Two versions of the code, or two of one input."""

    now: str
    then: str

    @property
    def input(self) -> str:
        """The input's name, or empty for an edit to the code."""
        return self.then.rpartition("=")[0]


def joins(folder: Path, others: Iterable[Path] = ()) -> Joins:
    """The joins that hold for this folder's runs: its own, and those of the other folders."""
    theirs: Joins = []
    for other in others:
        # Another folder's unknown code need not be this one's.
        theirs += [join for join in _history(other)["same"] if UNKNOWN not in join]
    return theirs + _history(folder)["same"]


def same_as(script: str, version: str, joined: Joins) -> set[str]:
    """This version, and all that a chain of joins leads to."""
    pairs = [{now, then} for owner, now, then in joined if owner == script]
    found = {version}
    while True:
        leading_further = [pair for pair in pairs if pair & found and not pair <= found]
        if not leading_further:
            return found
        found.update(*leading_further)


def labels(runs: Sequence[tuple[str, Record, Joins]]) -> list[str]:
    """The name under which reports group each run, from its script, its record and its joins.

    A label is the latest version that is the same as the run's code. If the run read a file of
    which a later run of that code read another version, then `+` and a hash follow.
    """
    found = [_latest_of_same(script, record["code"], joined) for script, record, joined in runs]
    inputs: set[tuple[str, str]] = set()  # without files that are only ever read back
    for script, record, _ in runs:
        inputs.update((script, name) for name in record.get("inputs", {}))

    last_read: dict[tuple[str, str, str], str] = {}  # a version, by script, code and file
    latest_first = sorted(range(len(runs)), key=lambda n: -runs[n][1].get("began", 0))
    for number in latest_first:
        script, record, joined = runs[number]
        outdated = []
        for name, recorded in (record.get("inputs", {}) | record.get("read_back", {})).items():
            if (script, name) not in inputs:
                continue
            version = _latest_of_same(script, f"{name}={recorded}", joined)
            latest = last_read.setdefault((script, found[number], name), version)
            if version != latest:
                outdated.append(version)
        if outdated:
            found[number] += "+" + hashlib.sha256(ascii(outdated).encode()).hexdigest()[:6]
    return found


def files_of(folder: Path, version: str) -> dict[str, bytes]:
    """A version's own files. UNEDITED has normlab's, which every other version shares."""
    top = folder / "code" / version
    return {path.relative_to(top).as_posix(): path.read_bytes() for path in top.rglob("*.py")}


def keep(folder: Path, code: Code, same: Iterable[Edit] = ()) -> None:
    """Put the code's source beside the logs, and join the two versions of each of these edits."""
    make_folder(folder / "code", "--log_dir")
    with lock(folder / ledger.LOCK, "use a --log_dir"):
        to_join = list(same)
        if not (folder / "code" / code.version).exists():
            to_join += [Edit(code.version, older) for older in older_names_of(folder, code)]
        _copy_source(folder, code)
        if to_join:
            history = _history(folder)
            history["same"] += [[code.script, edit.now, edit.then] for edit in to_join]
            write_atomically(folder / _HISTORY, json.dumps(history, indent=1).encode())


@functools.lru_cache(maxsize=64)
def older_names_of(folder: Path, code: Code) -> set[str]:
    """The versions under which release 0.3 has recorded this very code in the folder.

    That release took a library from `pip install --target` for a part of the user's code.
    """
    if not code.targets:
        return set()
    found = set()
    for path in folder.glob("code/v*"):
        kept = files_of(folder, path.name)
        own = {name: source for name, source in kept.items() if not code.is_of_a_library(name)}
        if own != kept and version_of(own) == code.version:
            found.add(path.name)
    return found


def _copy_source(folder: Path, code: Code) -> None:
    for name, source in code.files.items():
        if name in code.own_files:
            path = folder / "code" / code.version / name
            is_due = not path.exists()
        else:  # our own file, of which an upgrade brings a newer copy
            path = folder / "code" / UNEDITED / name
            is_due = not path.exists() or path.read_bytes() != source
        if is_due:
            make_folder(path.parent, "--log_dir")
            write_atomically(path, source)


def _latest_of_same(script: str, version: str, joined: Joins) -> str:
    same = same_as(script, version, joined)
    if UNEDITED in same:
        return UNEDITED
    later = [now for owner, now, _ in joined if owner == script and now in same]
    return later[-1] if later else version


def _history(folder: Path) -> dict[str, Any]:
    path = folder / _HISTORY
    if not path.exists():
        return {"same": []}
    try:
        history = json.loads(read_text(path))
        return history | {"same": list(history["same"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged; restore it, or delete it") from None
