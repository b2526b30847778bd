"""--same_code, which is the user's word that their latest edit changed no number.

A log folder may hold many versions, and the user names none. So we must tell which edit they mean,
show it to them, and join only that one.
"""

from collections.abc import Sequence
from pathlib import Path

from normlab.runs.files import Record, records_of
from normlab.runs.provenance import edits, inputs, versions
from normlab.runs.provenance.code import Code
from normlab.runs.provenance.versions import Edit


def join_latest(folder: Path, code: Code, in_a_new_folder: Sequence[Record] = ()) -> None:
    """Join the latest edit. `in_a_new_folder` stands for the records if the folder has none."""
    records = records_of(folder, code.script) or in_a_new_folder
    to_join = sorted(set(edits.without_joined(_edits_meant(records, folder, code), folder, code)))
    if not to_join:
        print(f"--same_code: nothing new to join for {code.script} in {folder}")
        if _has_run_with_other_comments(records, folder, code):
            print("its latest edit changed no meaning, so undo that to join an earlier one")
        return
    for edit in to_join:
        print(f"--same_code: in {folder}, {code.script}'s runs of {edit.then} now count as today's")
        if not edit.input:
            _print_differences(folder, edit.then, code)
    versions.keep(folder, code, to_join)


def _edits_meant(records: Sequence[Record], folder: Path, code: Code) -> list[Edit]:
    """The user's latest edits. We must not join an earlier one, which they may have forgotten."""
    to_inputs = _edits_to_inputs(records, folder, code)
    if to_inputs and _has_run(records, code):  # then the inputs' edits are the later ones
        return to_inputs
    if _has_run_with_other_comments(records, folder, code):  # that edit needs no join
        return []
    return to_inputs + _edits_since_nearest_run(records, folder, code)


def _has_run(records: Sequence[Record], code: Code) -> bool:
    return any(record["code"] == code.version for record in records)


def _has_run_with_other_comments(records: Sequence[Record], folder: Path, code: Code) -> bool:
    """Whether today's code has run here, but with other comments or formatting."""
    if not _has_run(records, code):
        return False
    as_it_ran = versions.files_of(folder, code.version)
    return not as_it_ran.items() <= code.files.items()


def _edits_to_inputs(records: Sequence[Record], folder: Path, code: Code) -> list[Edit]:
    """Each input that has been edited since the latest run that read it."""
    last_read: dict[str, str] = {}
    for record in reversed(records):  # so that the latest comes last
        last_read |= inputs.read_by(record, folder, code)
    return edits.edited_inputs(last_read, folder, code)


def _edits_since_nearest_run(records: Sequence[Record], folder: Path, code: Code) -> list[Edit]:
    """Of the runs that differ from today's code or inputs, the edits since the nearest one."""
    lines_changed = {}
    for version in {record["code"] for record in records}:
        diffs = edits.differences(folder, version, code).values()
        lines_changed[version] = sum(map(len, diffs))

    candidates = []
    for record in records:
        if found := edits.edits_since(record, folder, code):
            distance = lines_changed[record["code"]], len(found)
            candidates.append((distance, found))
    if not candidates:
        return []
    _, nearest = min(candidates, key=lambda candidate: candidate[0])
    return nearest


def _print_differences(folder: Path, earlier: str, code: Code) -> None:
    for name, lines in edits.differences(folder, earlier, code).items():
        if not lines:
            print(f"{name} holds no code, and has been added or removed")
        elif lines[2].startswith("@@ -0,0"):  # after the two lines that name the files
            print(f"{name} is new, or its source was not kept")
        else:
            print("\n".join(lines))
