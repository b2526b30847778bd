"""The versions of the code and its inputs that a log folder has seen, and which are the same.

The folder's `code/` has a subfolder with each version's source. Its `history.json` has a **join**
for each --same_code: a script, a version, and an earlier version that is the same. In a join, the
version of an input is written NAME=VERSION.
"""

import ast
import contextlib
import difflib
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from normlab.runs.files import UNKNOWN, Record, read_record
from normlab.runs.provenance import inputs, ledger
from normlab.runs.provenance.code import UNEDITED, Code, version_of
from normlab.support.cli import UserError, require
from normlab.support.disk import lock, make_folder, read_text, write_atomically
from normlab.support.syntax import meaning_hash, parsed

Joins = list[list[str]]

_HISTORY = "code/history.json"


class CodeHasChanged(UserError):
    """A refusal whose message already offers another --log_dir."""


class Edit(NamedTuple):
    """Two versions of the code, or two of one input."""

    now: str
    then: str

    @property
    def input(self) -> str:
        """The input's name, or empty for an edit to the code."""
        return self.then.rpartition("=")[0]


def _history(folder: Path) -> dict[str, Any]:
    path = folder / _HISTORY
    try:
        history = json.loads(read_text(path)) if path.exists() else {"same": []}
        return history | {"same": list(history["same"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged; restore it, or delete it") from None


def joins(folder: Path, others: Iterable[Path] = ()) -> Joins:
    """The joins that hold for this folder's runs: its own, and those of the other folders."""
    theirs = [join for other in others for join in _history(other)["same"]]
    # Another folder's unknown code need not be this one's.
    return [join for join in theirs if UNKNOWN not in join] + _history(folder)["same"]


def same_as(script: str, version: str, joined: Joins) -> set[str]:
    """This version, and all that a chain of joins leads to."""
    pairs = [set(pair) for owner, *pair in joined if owner == script]
    found = {version}
    while more := [pair for pair in pairs if pair & found and pair - found]:
        found.update(*more)
    return found


def _label(script: str, version: str, joined: Joins) -> str:
    """The latest of the versions that are the same as this one."""
    same = same_as(script, version, joined)
    if UNEDITED in same:
        return UNEDITED
    later = [now for owner, now, _ in joined if owner == script and now in same]
    return later[-1] if later else version


def labels(runs: Sequence[tuple[str, Record, Joins]]) -> list[str]:
    """For each script's record, the name under which reports group its run.

    That is the latest version that is the same as its code. A mark follows if the run read a file
    that a later run of that code found edited.
    """
    found = [_label(script, record["code"], joined) for script, record, joined in runs]
    true_inputs = {
        (script, name) for script, record, _ in runs for name in record.get("inputs", {})
    }
    latest: dict[tuple[str, str, str], str] = {}  # by script, code and file
    for number in sorted(range(len(runs)), key=lambda n: -runs[n][1].get("began", 0)):
        script, record, joined = runs[number]
        outdated = []
        for name, version in (record.get("inputs", {}) | record.get("read_back", {})).items():
            if (script, name) in true_inputs:
                label = _label(script, f"{name}={version}", joined)
                if latest.setdefault((script, found[number], name), label) != label:
                    outdated.append(label)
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
        if not (folder / "code" / code.version).exists():
            same = [*same, *(Edit(code.version, one) for one in _with_libraries(folder, code))]
        for name, source in code.files.items():
            is_own = name in code.own_files
            path = folder / "code" / (code.version if is_own else UNEDITED) / name
            if not path.exists() or (not is_own and path.read_bytes() != source):
                make_folder(path.parent, "--log_dir")
                write_atomically(path, source)
        if more := [[code.script, *edit] for edit in same]:
            history = _history(folder)
            history["same"] += more
            write_atomically(folder / _HISTORY, json.dumps(history, indent=1).encode())


@functools.lru_cache(maxsize=64)
def _with_libraries(folder: Path, code: Code) -> set[str]:
    """The folder's versions that are today's code and some libraries.

    Release 0.3 took a library from `pip install --target` for a part of the user's code.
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


def _edits(record: Record, folder: Path, code: Code, joined: Joins) -> list[Edit]:
    """Where today's code and inputs differ from the record's, and have not been joined."""
    edits = []
    if record["code"] not in (code.version, *_with_libraries(folder, code)):
        edits.append(Edit(code.version, record["code"]))
    for name, then in inputs.read_by(record, folder, code).items():
        now = inputs.version_today(folder, code, name)
        if now and now != then:
            edits.append(Edit(f"{name}={now}", f"{name}={then}"))
    return [edit for edit in edits if not _is_joined(edit, folder, code, joined)]


def _is_joined(edit: Edit, folder: Path, code: Code, joined: Joins) -> bool:
    todays = {edit.now} if edit.input else {edit.now, *_with_libraries(folder, code)}
    return bool(todays & same_as(code.script, edit.then, joined))


def check(folder: Path, record: Record, code: Code) -> None:
    """Refuse to skip or go on with a run that other code, or other inputs, made."""
    if record["code"] == UNKNOWN:  # all that is known of it is where its script lay
        author = Path(record.get("script_path") or "")
        source = code.files.get(code.script)
        is_other = source and author.is_file() and author.read_bytes() != source
        require(not is_other, f"this run was written by {author}, which is another {code.script}")
    elif _edits(record, folder, code, joins(folder)):
        raise refusal(folder, record, code)


def refusal(folder: Path, record: Record, code: Code) -> UserError:
    """The error for a run of other code. It names no run, so that it can be said once for all."""
    names: list[str] = []
    for edit in _edits(record, folder, code, joins(folder)):
        names += [edit.input] if edit.input else _differences(folder, edit.then, code)
    what = "its version is unknown" if record["code"] == UNKNOWN else f"see {', '.join(names)}"
    return CodeHasChanged(
        f"the code has changed since {code.script} made its runs in {os.path.relpath(folder)} "
        f"({what}). Undo it, use another --log_dir or, if it changes no number, give --same_code"
    )


def records_of(folder: Path, script: str) -> list[Record]:
    """A script's records in a folder, the latest first."""
    found = []
    for path in folder.glob("*.json"):
        with contextlib.suppress(UserError):
            record = read_record(path)
            if (record.get("script") or script) == script:
                found.append(record)
    return sorted(found, key=lambda record: -record.get("began", 0))


def join_latest(folder: Path, code: Code, in_a_new_folder: Sequence[Record] = ()) -> None:
    """For --same_code, which is the user's word that the latest edit changed no number."""
    records = records_of(folder, code.script) or in_a_new_folder
    edits = _edits_to_inputs(records, folder, code)
    # If today's code has run here, the latest edit may have been to an input or to a comment.
    has_run = any(record["code"] == code.version for record in records)
    is_retouched = has_run and not files_of(folder, code.version).items() <= code.files.items()
    if not (has_run and (edits or is_retouched)):
        edits += _edits_since_nearest(records, folder, code)

    joined = joins(folder)
    edits = sorted({edit for edit in edits if not _is_joined(edit, folder, code, joined)})
    if not edits:
        print(f"--same_code: nothing new to join for {code.script} in {folder}")
        if is_retouched:
            print("its latest edit changed no meaning, so undo that to join an earlier one")
        return
    for edit in edits:
        print(f"--same_code: in {folder}, {code.script}'s runs of {edit.then} now count as today's")
        if not edit.input:
            _print_differences(folder, edit.then, code)
    keep(folder, code, edits)


def _edits_to_inputs(records: Sequence[Record], folder: Path, code: Code) -> list[Edit]:
    """Each input that has been edited since the latest run that read it."""
    last_read: dict[str, str] = {}
    for record in reversed(records):
        last_read |= inputs.read_by(record, folder, code)
    return _edits({"code": code.version, "inputs": last_read}, folder, code, [])


def _edits_since_nearest(records: Sequence[Record], folder: Path, code: Code) -> list[Edit]:
    """The edits since the run whose code is the nearest to today's, of those that differ at all."""
    lines_changed = {}
    for version in {record["code"] for record in records}:
        lines_changed[version] = sum(map(len, _differences(folder, version, code).values()))
    candidates = []
    for record in records:
        if edits := _edits(record, folder, code, []):
            candidates.append(((lines_changed[record["code"]], len(edits)), edits))
    if not candidates:
        return []
    _, edits = min(candidates, key=lambda candidate: candidate[0])
    return edits


def _print_differences(folder: Path, earlier: str, code: Code) -> None:
    for name, lines in _differences(folder, earlier, code).items():
        is_new = lines[2].startswith("@@ -0,0")
        print(f"{name} is new, or its source was not kept" if is_new else "\n".join(lines))


def _differences(folder: Path, earlier: str, code: Code) -> dict[str, list[str]]:
    """A diff for each file that has changed since that version, without comments or formatting."""
    own = {} if earlier == UNEDITED else files_of(folder, earlier)
    before, found = files_of(folder, UNEDITED) | own, {}
    for name in sorted(own.keys() | code.own_files.keys()):
        old, new = before.get(name, b""), code.files.get(name, b"")
        if meaning_hash(old) != meaning_hash(new) and not code.is_of_a_library(name):
            diff = difflib.unified_diff(
                _plain_lines(old), _plain_lines(new), f"{earlier}/{name}", name, lineterm=""
            )
            found[name] = list(diff)
    return found


def _plain_lines(source: bytes) -> list[str]:
    return ast.unparse(parsed(source)).splitlines()
