"""The versions of the code and of its inputs that a log folder has seen, and which are the same.

The folder's `code/` has a subfolder with each version's source. Its `history.json` has a **join**
for each --same_code, which says that two versions count as one. There, and wherever a version may
be an input's, that of an input is written NAME=VERSION.
"""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from normlab.runs.files import UNKNOWN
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
            to_join += [
                Edit(code.version, older) for older in versions_in_release_0_3(folder, code)
            ]
        _copy_source(folder, code)
        if to_join:
            history = _history(folder)
            history["same"] += [[code.script, edit.now, edit.then] for edit in to_join]
            write_atomically(folder / _HISTORY, json.dumps(history, indent=1).encode())


@functools.lru_cache(maxsize=64)
def versions_in_release_0_3(folder: Path, code: Code) -> set[str]:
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


def _history(folder: Path) -> dict[str, Any]:
    path = folder / _HISTORY
    if not path.exists():
        return {"same": []}
    try:
        history = json.loads(read_text(path))
        return history | {"same": list(history["same"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged; restore it, or delete it") from None
