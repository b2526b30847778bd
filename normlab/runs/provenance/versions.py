"""The versions of the code and its inputs that a log folder has seen, and which are the same.

Its `code/` has a folder for each version's files, and `history.json` for each --same_code. There,
a version of an input is written PATH=HASH.
"""

import ast
import contextlib
import difflib
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from normlab.runs.files import UNKNOWN, Record, read_record
from normlab.runs.provenance import inputs
from normlab.runs.provenance.code import UNEDITED, Code
from normlab.support.cli import UserError, require
from normlab.support.disk import lock, make_folder, read_text, write_atomically
from normlab.support.syntax import meaning_hash, parsed

Joins = list[list[str]]  # each is a script, a version, and an earlier one that is the same


def _history(folder: Path) -> dict[str, Any]:
    path = folder / "code/history.json"
    try:
        history = json.loads(read_text(path)) if path.exists() else {"same": []}
        return history | {"same": list(history["same"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged; restore it, or delete it") from None


def joins(folder: Path, others: Iterable[Path] = ()) -> Joins:
    """Those that hold for this folder's runs. Another folder's unknown code is not this one's."""
    theirs = [one for other in others for one in _history(other)["same"] if UNKNOWN not in one]
    return theirs + _history(folder)["same"]


def same_as(script: str, version: str, joined: Joins) -> set[str]:
    """This version, and all that a chain of joins leads to."""
    found, pairs = {version}, [set(pair) for owner, *pair in joined if owner == script]
    while more := [pair for pair in pairs if pair & found and pair - found]:
        found.update(*more)
    return found


def _label(script: str, version: str, joined: Joins) -> str:
    same = same_as(script, version, joined)
    later = [new for owner, new, _ in joined if owner == script and new in same]
    return UNEDITED if UNEDITED in same else [version, *later][-1]


def labels(runs: Sequence[tuple[str, Record, Joins]]) -> list[str]:
    """For each script's record, the latest version that is the same as its code.

    A mark follows if it read a file that a later run of that code found changed.
    """
    codes = [_label(script, record["code"], joined) for script, record, joined in runs]
    latest, marked = dict[tuple[str, ...], str](), list(codes)
    for n in sorted(range(len(runs)), key=lambda n: -runs[n][1].get("began", 0)):
        script, record, joined = runs[n]
        read = {k: _label(script, f"{k}={v}", joined) for k, v in record.get("inputs", {}).items()}
        if old := [v for k, v in read.items() if latest.setdefault((script, codes[n], k), v) != v]:
            marked[n] += "+" + hashlib.sha256(ascii(old).encode()).hexdigest()[:6]
    return marked


def files_of(folder: Path, version: str) -> dict[str, bytes]:
    """Its own files. Those of UNEDITED are ours, which every other version shares."""
    top = folder / "code" / version
    return {path.relative_to(top).as_posix(): path.read_bytes() for path in top.rglob("*.py")}


def keep(folder: Path, code: Code, same: Iterable[tuple[str, str]] = ()) -> None:
    """Put its source beside the logs, and join these pairs of versions."""
    make_folder(folder / "code", "--log_dir")
    with lock(folder / "code/history.lock", "use a --log_dir"):
        for name, source in code.files.items():
            is_own = name in code.own_files
            path = folder / "code" / (code.version if is_own else UNEDITED) / name
            if not path.exists() or (not is_own and path.read_bytes() != source):
                make_folder(path.parent, "--log_dir")
                write_atomically(path, source)
        if more := [[code.script, *pair] for pair in same]:
            history = _history(folder)
            history["same"] += more
            write_atomically(folder / "code/history.json", json.dumps(history, indent=1).encode())


def _edits(record: Record, code: Code, joined: Joins) -> list[tuple[str, str]]:
    """Today's version and the record's, wherever they differ and have not been joined."""
    pairs = [(code.version, record["code"])]
    for name, then in record.get("inputs", {}).items():
        pairs.append((f"{name}={inputs.hash_today(code, name) or then}", f"{name}={then}"))
    return [(now, then) for now, then in pairs if then not in same_as(code.script, now, joined)]


def check(folder: Path, record: Record, code: Code) -> None:
    """Refuse to skip or go on with a run that other code, or other inputs, made."""
    if record["code"] == UNKNOWN:  # all that is known of it is where its script lay
        author = Path(record.get("script_path") or "")
        source = code.files.get(code.script)
        is_other = source and author.is_file() and author.read_bytes() != source
        require(not is_other, f"this run was written by {author}, which is another {code.script}")
    elif _edits(record, code, joins(folder)):
        raise refusal(folder, record, code)


def refusal(folder: Path, record: Record, code: Code) -> UserError:
    """It names no run, so that it can be said once for them all."""
    names: list[str] = []
    for _, then in _edits(record, code, joins(folder)):
        names += [then.rpartition("=")[0]] if "=" in then else _differences(folder, then, code)
    what = "its version is unknown" if record["code"] == UNKNOWN else f"see {', '.join(names)}"
    return UserError(
        f"the code has changed since {code.script} made its runs in {os.path.relpath(folder)} "
        f"({what}). Undo it, use another --log_dir or, if it changes no number, give --same_code"
    )


def records_of(folder: Path, script: str) -> list[Record]:
    """The latest first."""
    found = []
    for path in folder.glob("*.json"):
        with contextlib.suppress(UserError):
            if ((record := read_record(path)).get("script") or script) == script:
                found.append(record)
    return sorted(found, key=lambda record: -record.get("began", 0))


def join_latest(folder: Path, code: Code, in_a_new_folder: Sequence[Record] = ()) -> None:
    """For --same_code: the latest edit changed no number."""
    records = records_of(folder, code.script) or in_a_new_folder
    last_read = {k: v for record in reversed(records) for k, v in record.get("inputs", {}).items()}
    pairs = _edits({"code": code.version, "inputs": last_read}, code, [])
    has_run = any(record["code"] == code.version for record in records)
    is_retouched = has_run and not files_of(folder, code.version).items() <= code.files.items()
    if not is_retouched and not (has_run and pairs):
        sizes = {
            version: sum(map(len, _differences(folder, version, code).values()))
            for version in {record["code"] for record in records}
        }
        others = [
            (sizes[one["code"]], edits) for one in records if (edits := _edits(one, code, []))
        ]
        pairs += min(others, key=lambda one: (one[0], len(one[1])), default=(0, []))[1]
    joined = joins(folder)
    pairs = sorted({one for one in pairs if one[1] not in same_as(code.script, one[0], joined)})
    if not pairs:
        print(f"--same_code: nothing new to join for {code.script} in {folder}")
        if is_retouched:
            print("its latest edit changed no meaning, so undo that to join an earlier one")
        return
    for _, then in pairs:
        print(f"--same_code: in {folder}, {code.script}'s runs of {then} now count as today's")
        for name, lines in ({} if "=" in then else _differences(folder, then, code)).items():
            is_new = lines[2].startswith("@@ -0,0")
            print(f"{name} is new, or its source was not kept" if is_new else "\n".join(lines))
    keep(folder, code, pairs)


def _differences(folder: Path, earlier: str, code: Code) -> dict[str, list[str]]:
    """By file, without comments or formatting."""
    own = {} if earlier == UNEDITED else files_of(folder, earlier)
    before, found = files_of(folder, UNEDITED) | own, {}
    for name in sorted(own.keys() | code.own_files.keys()):
        old, new = (one.get(name, b"") for one in (before, code.files))
        if meaning_hash(old) != meaning_hash(new):
            a, b = (ast.unparse(parsed(source)).splitlines() for source in (old, new))
            found[name] = [*difflib.unified_diff(a, b, f"{earlier}/{name}", name, lineterm="")]
    return found
