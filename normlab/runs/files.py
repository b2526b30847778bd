"""Read a run's record and log, and tell from them what state the run is in. Free of torch."""

import fcntl
import json
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from filelock import FileLock

from normlab.runs.settings import MACHINE_FLAGS, Settings
from normlab.support.cli import UserError, require
from normlab.support.disk import lock, read_text
from normlab.support.tables import csv_lines, parse_csv

FORMAT = 1
WEIGHTS = ".weights.pt"  # the suffix of a run's final weights, if it keeps them
BUSY = 75  # a trainer's exit status when another process has its run

Record = dict[str, Any]
State = Literal["new", "unfinished", "finished", "diverged"]

_RECORD_FIELDS: dict[str, Any] = {
    **dict(format=int, experiment=str, recipe=int, config=dict, status=str, last_step=int),
    **dict(outcome=dict, wall_seconds=int | float, last_row=str | None, script=str | None),
    **dict(script_path=str | None, defaults=dict | None),
}


def run_file(settings: Settings, suffix: str) -> Path:
    return settings.log_dir / (settings.tag + suffix)


def read_record(path: Path) -> Record:
    try:
        record = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"the record {path} is damaged ({error})") from None
    require(isinstance(record, dict), f"the record {path} is damaged")
    record = {"outcome": {}, "wall_seconds": 0} | record  # reports can do without these
    for name, kind in _RECORD_FIELDS.items():
        require(isinstance(record.get(name), kind), f"the record {path} is damaged (bad `{name}`)")
        require(record["format"] <= FORMAT, f"the record {path} needs a newer normlab")
    require(
        isinstance(record["config"].get("steps", 0), int),
        f"the record {path} is damaged (bad `steps`)",
    )
    statuses = ("running", "finished", "diverged")
    require(record["status"] in statuses, f"the record {path} is damaged (bad `status`)")
    return record


def read_log(path: Path, record: Record | None = None) -> pd.DataFrame:
    """A log's whole rows, as written or as a spreadsheet saved them again.

    `attrs["cut"]` tells whether the file ends in the middle of a row.
    """
    text = read_text(path)
    if record and "\n" not in text:  # the run has not written a row yet
        rows = pd.DataFrame({"step": []})
        rows.attrs["cut"] = True
        return rows
    lines, separator = csv_lines(text, "step", path)
    last, as_written = lines[-1], (record or {}).get("last_row") or ""
    # A missing line end alone is no cut: editors and spreadsheets drop it.
    cut = (
        len(lines) > 1
        and text.endswith(last)
        and (
            last.count(separator) < lines[0].count(separator)
            or (as_written.startswith(last) and as_written != last)
        )
    )
    rows = _numbers(parse_csv(lines[:-1] if cut else lines, separator, path), path)
    require((rows["step"] % 1 == 0).all(), f"{path} has a row whose step is not a whole number")
    rows = rows.sort_values("step", kind="stable", ignore_index=True)
    rows.attrs["cut"] = cut
    return rows


def _numbers(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Without columns of notes. Text among numbers is refused."""
    for name, column in table.select_dtypes(exclude="number").items():
        if (cells := column.dropna().astype(str)).size:
            plain = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").notna()
            if name == "step" or plain.any():
                odd = [*cells[~plain], *cells[cells.str.contains(",")], *cells][0]
                raise UserError(f"{path}: `{odd}` in column {name} is not a plain number")
            table = table.drop(columns=name)
    return table.astype(float)


def state_of(record: Record, rows: pd.DataFrame) -> State:
    whole = not rows.attrs["cut"] and rows["step"].max() >= record["last_step"]
    return record["status"] if whole and record["status"] != "running" else "unfinished"


def inspect(settings: Settings, script: str) -> tuple[State, Record]:
    """What is on disk for this run. Refuses what it could only destroy, or be mistaken for."""
    log, record_path = run_file(settings, ".csv"), run_file(settings, ".json")
    if not log.exists():
        return "new", {}
    try:
        require(record_path.exists(), f"{log} has no record")
        record = read_record(record_path)
        check_origin(record, settings, script, log)
        if record["status"] == "running":
            return "unfinished", record
        # Parsing takes 5 ms a log, and is needed only for one that is not as its run left it.
        as_left = read_text(log).endswith(f"\n{record.get('last_row')}\n")
        state = record["status"] if as_left else state_of(record, read_log(log, record))
    except UserError as error:
        raise UserError(f"{error}; use --force to start again, or another --log_dir") from None
    return ("unfinished" if state == "finished" and settings.extends(record) else state), record


def check_origin(record: Record, settings: Settings, script: str, log: Path) -> None:
    require(
        (record["experiment"], record["recipe"]) == (settings.experiment, settings.recipe),
        f"{log} comes from {record['experiment']} recipe {record['recipe']}, "
        f"and this code is {settings.experiment} recipe {settings.recipe}",
    )
    author = record.get("script") or script
    require(author == script, f"{log} was written by {author}, and this is {script}")
    # Tags leave out defaults, so runs on both sides of an edited default share one.
    config = json.loads(json.dumps(settings.config()))
    for name, then in record["config"].items():
        now = config.get(name, "no such setting")
        if name not in {*MACHINE_FLAGS, "steps"}:
            require(then == now, f"{log} was run with {name} {then}, and this run has {now}")


def run_lock(settings: Settings) -> FileLock:
    return lock(run_file(settings, ".lock"), "use a --log_dir")


def is_running(settings: Settings) -> bool:
    """Asks without writing, so that anyone who may read a log folder can."""
    try:
        with run_file(settings, ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # the call that filelock makes
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
