"""The versions of the code that a log folder has seen, and which of them are said to be the same.

They are kept in its `code/`: a folder for each version's files, and `history.json`.
"""

import contextlib
import difflib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from normlab.runs.code import UNEDITED, Code
from normlab.runs.files import UNKNOWN, Record, read_record
from normlab.support.cli import UserError, require
from normlab.support.disk import lock, make_folder, read_text, write_atomically
from normlab.support.syntax import meaning_hash

EDITED = "the code has changed"  # how every refusal of an edit begins


def _history(folder: Path) -> dict[str, Any]:
    """`used` lists [script, version], latest last. `same` lists [script, version, version]."""
    path = folder / "code/history.json"
    try:
        history = json.loads(read_text(path)) if path.exists() else {"used": [], "same": []}
        return {"used": list(history["used"]), "same": list(history["same"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged; restore it, or delete it") from None


def joins(folder: Path, others: Iterable[Path] = ()) -> list[list[str]]:
    """Those that hold for this folder's runs. Another folder's unknown code is not this one's."""
    theirs = [one for other in others for one in _history(other)["same"] if UNKNOWN not in one]
    return _history(folder)["same"] + theirs


def same_as(script: str, version: str, joined: list[list[str]]) -> set[str]:
    """This version, and all that a chain of joins leads to."""
    found, pairs = {version}, [set(pair) for owner, *pair in joined if owner == script]
    while more := [pair for pair in pairs if pair & found and pair - found]:
        found.update(*more)
    return found


def label(same: set[str]) -> str:
    """The one name by which reports know these versions."""
    return min(same, key=lambda version: (version != UNEDITED, version == UNKNOWN, version))


def files_of(folder: Path, version: str) -> dict[str, bytes]:
    """Its own files. Those of UNEDITED are ours, which every other version shares."""
    top = folder / "code" / version
    return {path.relative_to(top).as_posix(): path.read_bytes() for path in top.rglob("*.py")}


def keep(folder: Path, code: Code, same_as_version: str | None = None) -> None:
    """Put its source beside the logs, and make it the folder's latest version."""
    make_folder(folder / "code", "--log_dir")
    with lock(folder / "code/history.lock", "use a --log_dir"):
        for name, source in code.files.items():
            is_own = name in code.own_files
            path = folder / "code" / (code.version if is_own else UNEDITED) / name
            if not path.exists() or (not is_own and path.read_bytes() != source):
                make_folder(path.parent, "--log_dir")
                write_atomically(path, source)
        before, entry = _history(folder), [code.script, code.version]
        used = [one for one in before["used"] if one != entry] + [entry]
        same = before["same"] + ([[*entry, same_as_version]] if same_as_version else [])
        if (after := {"used": used, "same": same}) != before:
            write_atomically(folder / "code/history.json", json.dumps(after, indent=1).encode())


def check(folder: Path, record: Record, code: Code) -> None:
    """Refuse to skip or go on with a run that other code made."""
    if record["code"] == UNKNOWN:  # all that is known of it is where its script lay
        author = Path(record.get("script_path") or "")
        source = code.files.get(code.script)
        is_other = source and author.is_file() and author.read_bytes() != source
        require(not is_other, f"this run was written by {author}, which is another {code.script}")
    elif record["code"] not in same_as(code.script, code.version, joins(folder)):
        raise refusal(folder, record["code"], code)


class EditedCode(UserError):
    """Its message names no run, so that it can be said once for them all."""


def refusal(folder: Path, earlier: str, code: Code) -> EditedCode:
    changed = ", ".join(_changed(folder, earlier, code)) or "one of its files"
    what = "their records do not say which code" if earlier == UNKNOWN else f"see {changed}"
    message = f"{EDITED} since {code.script} made its runs in {os.path.relpath(folder)} ({what}). "
    message += (
        "Undo the edit, use another --log_dir, or start a run again by giving its script --force"
    )
    if _latest(folder, code) in same_as(code.script, earlier, joins(folder)):
        message += "; if the edit changes no number, say so with --same_code"
    else:
        message += "; --same_code would not reach them, since other code has run there since"
    return EditedCode(message)


def join_latest(folder: Path, code: Code, in_a_new_folder: str | None = None) -> None:
    """For --same_code: today's code does what this folder's latest earlier version did."""
    earlier = _latest(folder, code) if _with_runs(folder, code.script) else in_a_new_folder
    if earlier is None or earlier in same_as(code.script, code.version, joins(folder)):
        print(f"--same_code: nothing new to join for {code.script} in {folder}")
        return
    print(f"--same_code: in {folder}, {code.script}'s runs of {earlier} code now count as today's")
    before = files_of(folder, UNEDITED) | files_of(folder, earlier)
    for name in _changed(folder, earlier, code):
        if name not in before and (earlier in (UNEDITED, UNKNOWN) or name.startswith("normlab/")):
            print(f"{name}: its earlier source is not kept there, so no difference can be shown")
            continue
        old, new = (one.get(name, b"").decode(errors="replace") for one in (before, code.files))
        lines = old.splitlines(), new.splitlines()
        print(*difflib.unified_diff(*lines, f"{earlier}/{name}", name, lineterm=""), sep="\n")
    keep(folder, code, same_as_version=earlier)


def count_different(folder: Path, script: str) -> int:
    """Of the versions that made this script's runs here. Those that are joined count as one."""
    joined = joins(folder)
    return len({label(same_as(script, version, joined)) for version in _with_runs(folder, script)})


def _with_runs(folder: Path, script: str) -> set[str]:
    """The versions of this script that made runs here, and those that are joined to them."""
    found, joined = set(), joins(folder)
    for path in folder.glob("*.json"):
        with contextlib.suppress(UserError):
            record = read_record(path)
            if (record.get("script") or script) == script:
                found |= same_as(script, record["code"], joined)
    return found


def _latest(folder: Path, code: Code) -> str | None:
    others = sorted(_with_runs(folder, code.script) - {code.version})  # in case the history is lost
    used = [version for script, version in _history(folder)["used"] if script == code.script]
    others += [version for version in (UNKNOWN, UNEDITED, *used) if version in others]
    return others[-1] if others else None


def _changed(folder: Path, earlier: str, code: Code) -> list[str]:
    then = {} if earlier == UNEDITED else files_of(folder, earlier)
    old, new = (
        {name: meaning_hash(x) for name, x in one.items()} for one in (then, code.own_files)
    )
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
