"""A run's files: its record, its log and its lock. Free of torch."""

import contextlib
import csv
import fcntl
import glob
import itertools
import json
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from filelock import FileLock

from normlab.runs.provenance.code import UNEDITED
from normlab.runs.settings import Settings
from normlab.support.cli import UserError, require
from normlab.support.disk import lock, make_folder, read_text
from normlab.support.tables import csv_lines, parse_csv

FORMAT = 1
WEIGHTS = ".weights.pt"  # the suffix of a run's final weights, if it keeps them
PREVIOUS_CHECKPOINT = ".previous.ckpt"  # which exists only while a run saves its end
TRAINERS = ("clamp_gen.py", "ngpt_train.py")
UNKNOWN = "unknown"  # the code of a user's run that is older than the record of it
TRY_AGAIN = 75  # an exit status: another process has the run, or it needs a new one

Record = dict[str, Any]
State = Literal["new", "unfinished", "finished", "diverged"]

_RECORD_FIELDS: dict[str, Any] = {
    "format": int,
    "experiment": str,
    "recipe": int,
    "config": dict,
    "status": str,
    "last_step": int,
    "outcome": dict,
    "wall_seconds": int | float,
    "last_row": str | None,
    "script": str | None,
    "script_path": str | None,
    "defaults": dict | None,
    "code": str,
    "rows": int | None,
    "inputs": dict | None,
    "read_back": dict | None,
    "written": list | None,
    "began": int | float | None,
}


def run_file(settings: Settings, suffix: str) -> Path:
    return settings.log_dir / (settings.tag + suffix)


def read_record(path: Path) -> Record:
    damaged = f"the record {path} is damaged"
    try:
        record = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{damaged} ({error})") from None
    require(isinstance(record, dict), damaged)
    record = {"outcome": {}, "wall_seconds": 0} | record  # reports can do without these
    is_our_trainers = record.get("script") in (None, *TRAINERS)
    record.setdefault("code", UNEDITED if is_our_trainers else UNKNOWN)  # version 0.1 had none
    for name, kind in _RECORD_FIELDS.items():
        require(isinstance(record.get(name), kind), f"{damaged} (bad `{name}`)")
        require(record["format"] <= FORMAT, f"the record {path} needs a newer normlab")
    require(isinstance(record["config"].get("steps", 0), int), f"{damaged} (bad `steps`)")
    require(record["code"].isalnum(), f"{damaged} (bad `code`)")
    require(record["status"] in ("running", "finished", "diverged"), f"{damaged} (bad `status`)")
    return record


def records_of(folder: Path, script: str) -> list[Record]:
    """A script's records in a folder, the latest first. Damaged ones are left out."""
    found = []
    for path in folder.glob("*.json"):
        with contextlib.suppress(UserError):
            record = read_record(path)
            if (record.get("script") or script) == script:  # the oldest records name no script
                found.append(record)
    return sorted(found, key=lambda record: -record.get("began", 0))


def read_log(path: Path, record: Record | None = None) -> pd.DataFrame:
    """A log's whole rows, as written or as a spreadsheet saved them again.

    In `attrs`, `cut` tells whether the file ends in the middle of a row, `count` how many rows it
    has, and `ends_in_nan` which columns' last value is NaN, rather than an empty cell.
    """
    text = read_text(path)
    if record and "\n" not in text:  # the run has not written a row yet
        rows = pd.DataFrame({"step": []})
        rows.attrs = {"cut": bool(text), "count": 0, "ends_in_nan": []}
        return rows
    lines, separator = csv_lines(text, "step", path)
    last = lines[-1]
    as_written = (record or {}).get("last_row") or ""
    lacks_cells = last.count(separator) < lines[0].count(separator)
    lacks_digits = as_written.startswith(last) and as_written != last
    # A missing line end alone is no cut: editors and spreadsheets drop it.
    cut = len(lines) > 1 and text.endswith(last) and (lacks_cells or lacks_digits)
    rows = _numbers(parse_csv(lines[:-1] if cut else lines, separator, path), path)
    require((rows["step"] % 1 == 0).all(), f"{path} has a row whose step is not a whole number")
    about = {"cut": cut, "count": len(rows), "ends_in_nan": _ending_in_nan(lines, separator)}
    rows = rows.sort_values("step", kind="stable", ignore_index=True)
    if rows["step"].duplicated().any():  # a loop may log several times in one step
        rows = rows.groupby("step", as_index=False).last()
    rows.attrs = about
    return rows


def _ending_in_nan(lines: list[str], separator: str) -> list[str]:
    """The columns whose last filled cell says `nan`. pandas reads an empty cell as NaN too."""
    if not any("nan" in line.lower() for line in lines[1:]):
        return []
    columns = itertools.zip_longest(*csv.reader(lines, delimiter=separator), fillvalue="")
    names = []
    for column in columns:
        filled = [cell.strip().lower() for cell in column if cell.strip()]
        if filled and filled[-1] == "nan":
            names.append(filled[0].replace(" ", "_"))
    return names


def _numbers(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The table as floats, without its columns of notes. Text among numbers is refused."""
    for name, column in table.select_dtypes(exclude="number").items():
        cells = column.dropna().astype(str)
        if cells.empty:
            continue
        is_number = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").notna()
        if name == "step" or is_number.any():
            oddest_first = [*cells[~is_number], *cells[cells.str.contains(",")], *cells]
            raise UserError(f"{path}: `{oddest_first[0]}` in column {name} is not a plain number")
        table = table.drop(columns=name)
    return table.astype(float)


def state_of(record: Record, rows: pd.DataFrame) -> State:
    """The record's status, unless the log has lost some of the rows that the record counted."""
    if record.get("rows") is None:  # version 0.1 always logged a run's last step
        is_long_enough = rows["step"].max() >= record["last_step"]
    else:
        is_long_enough = rows.attrs["count"] >= record["rows"]
    is_whole = is_long_enough and not rows.attrs["cut"]
    return record["status"] if is_whole and record["status"] != "running" else "unfinished"


def set_aside(log: Path) -> None:
    """Move whatever an earlier run left into old/, under a name that is free."""
    tag = log.stem
    old = log.parent / "old"
    snapshots = log.parent.glob(f"{glob.escape(tag)}.step*{WEIGHTS}")
    # The log goes first, so that a stop on the way leaves a run that is simply new.
    suffixes = [".csv", ".json", WEIGHTS, ".ckpt", PREVIOUS_CHECKPOINT]
    suffixes += [path.name.removeprefix(tag) for path in snapshots]
    for number in itertools.count():
        name = f"{tag}.{number}" if number else tag
        if not any((old / (name + suffix)).exists() for suffix in suffixes):
            break
    for suffix in suffixes:
        path = log.with_name(tag + suffix)
        if path.exists():
            make_folder(old, "--log_dir")
            path.replace(old / (name + suffix))


def keep_as_snapshot(settings: Settings, step: int) -> None:
    """Once a finished run is extended, its weights are no longer the final ones."""
    if run_file(settings, WEIGHTS).exists():
        run_file(settings, WEIGHTS).replace(run_file(settings, f".step{step}{WEIGHTS}"))


def run_lock(log: Path) -> FileLock:
    return lock(log.with_suffix(".lock"), "use a --log_dir")


def is_running(log: Path) -> bool:
    """Whether some process holds the run's lock. This writes nothing, so any reader may ask."""
    try:
        with log.with_suffix(".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # the call that filelock makes
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
