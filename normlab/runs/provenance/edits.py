"""Compare a run's record with today's code and inputs, and refuse the run if either was edited."""

import ast
import difflib
import os
from pathlib import Path

from normlab.runs.files import UNKNOWN, Record
from normlab.runs.provenance import inputs, versions
from normlab.runs.provenance.code import UNEDITED, Code
from normlab.runs.provenance.syntax import meaning_hash, parsed
from normlab.runs.provenance.versions import Edit, Joins
from normlab.support.cli import UserError, require


class CodeHasChanged(UserError):
    """A refusal whose message already offers another --log_dir."""


def check(folder: Path, record: Record, code: Code) -> None:
    """Refuse to skip or go on with a run that other code, or other inputs, made."""
    if record["code"] == UNKNOWN:
        _check_record_without_a_version(record, code)
    elif _unjoined_edits(record, folder, code):
        raise refusal(folder, record, code)


def edits_since(record: Record, folder: Path, code: Code) -> list[Edit]:
    """Every edit to the code or to an input since the record was written."""
    edits = []
    if record["code"] not in _versions_of(code, folder):
        edits.append(Edit(code.version, record["code"]))
    return edits + edited_inputs(inputs.read_by(record, folder, code), folder, code)


def edited_inputs(read: dict[str, str], folder: Path, code: Code) -> list[Edit]:
    """An edit for each of these files that no longer has this version. A deletion is no edit."""
    edits = []
    for name, then in read.items():
        now = inputs.version_today(folder, code, name)
        if now and now != then:
            edits.append(Edit(f"{name}={now}", f"{name}={then}"))
    return edits


def without_joined(edits: list[Edit], folder: Path, code: Code) -> list[Edit]:
    """The edits among these that no --same_code has declared to be harmless."""
    joined = versions.joins(folder)
    return [edit for edit in edits if not _is_joined(edit, folder, code, joined)]


def refusal(folder: Path, record: Record, code: Code) -> UserError:
    """The error for a run of other code. It names no run, so that it can be said once for all."""
    edits = _unjoined_edits(record, folder, code)
    names: list[str] = []
    for edit in edits:
        names += [edit.input] if edit.input else differences(folder, edit.then, code)
    what = "an input" if edits and all(edit.input for edit in edits) else "the code"
    where = "its version is unknown" if record["code"] == UNKNOWN else f"see {', '.join(names)}"
    return CodeHasChanged(
        f"{what} has changed since {code.script} made its runs in {os.path.relpath(folder)} "
        f"({where}). Undo it, use another --log_dir or, if it changes no number, give --same_code"
    )


def differences(folder: Path, earlier: str, code: Code) -> dict[str, list[str]]:
    """A diff for each file that has changed since that version, without comments or formatting."""
    own_then = {} if earlier == UNEDITED else versions.files_of(folder, earlier)
    all_then = versions.files_of(folder, UNEDITED) | own_then
    found = {}
    for name in sorted(own_then.keys() | code.own_files.keys()):
        old = all_then.get(name, b"")
        new = code.files.get(name, b"")
        is_added_or_removed = (name in all_then) != (name in code.files)  # even if it is empty
        has_changed = is_added_or_removed or meaning_hash(old) != meaning_hash(new)
        if has_changed and not code.is_of_a_library(name):
            diff = difflib.unified_diff(
                _plain_lines(old), _plain_lines(new), f"{earlier}/{name}", name, lineterm=""
            )
            found[name] = list(diff)
    return found


def _unjoined_edits(record: Record, folder: Path, code: Code) -> list[Edit]:
    return without_joined(edits_since(record, folder, code), folder, code)


def _check_record_without_a_version(record: Record, code: Code) -> None:
    """Release 0.1 recorded only where a user's script lay. Refuse the run of another such file."""
    its_script = Path(record.get("script_path") or "")
    source = code.files.get(code.script)
    is_other = source and its_script.is_file() and its_script.read_bytes() != source
    require(not is_other, f"this run was written by {its_script}, which is another {code.script}")


def _versions_of(code: Code, folder: Path) -> set[str]:
    """Today's version, and any that release 0.3 gave to the same code."""
    return {code.version, *versions.versions_in_release_0_3(folder, code)}


def _is_joined(edit: Edit, folder: Path, code: Code, joined: Joins) -> bool:
    todays = {edit.now} if edit.input else _versions_of(code, folder)
    return bool(todays & versions.same_as(code.script, edit.then, joined))


def _plain_lines(source: bytes) -> list[str]:
    return ast.unparse(parsed(source)).splitlines()
