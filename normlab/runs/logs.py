"""Read whole folders of logs, for reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from normlab.runs.files import Record, State, read_log, read_record, state_of
from normlab.support.cli import UserError, require
from normlab.support.disk import trying_to


@dataclass(frozen=True, eq=False)
class Log:
    path: Path
    rows: pd.DataFrame
    record: Record | None
    state: State | None  # without a record, known only for a log that is cut off


def load(path: Path) -> Log:
    record_path = path.with_suffix(".json")
    record = read_record(record_path) if record_path.exists() else None
    rows = read_log(path, record)
    if record:
        return Log(path, rows, record, state_of(record, rows))
    return Log(path, rows, None, "unfinished" if rows.attrs["cut"] else None)


def mean_share(log: Log, grok_step: float) -> float:
    """A run's mean step share up to T, or throughout if T is NaN. NaN if it logged none."""
    rows = log.rows.reindex(columns=["step", "step_share"])
    return rows["step_share"][~(rows["step"] > grok_step)].mean()


def scan(folders: Iterable[Path]) -> tuple[list[Log], dict[Path, str]]:
    """The logs in these folders (not their subfolders), and why other CSV files were left out."""
    logs = []
    unreadable = {}
    distinct = {folder.resolve(): folder for folder in folders}
    for folder in distinct.values():
        require(folder.is_dir(), f"--log_dir {folder} is not a folder")
        with trying_to("read", folder):
            paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".csv")
        is_bookkeeping = folder.name in ("code", "old", "reports", "slurm")  # as logs/*/ matches
        if not paths and not is_bookkeeping:
            advice = "train some runs first, or name another --log_dir"
            if any(folder.glob("*/*.csv")):
                advice = f"to read the folders in it, name them, as in {folder}/*/"
            raise UserError(f"no logs in {folder}; {advice}")
        for path in paths:
            try:
                logs.append(load(path))
            except UserError as error:
                unreadable[path] = str(error).replace(f"{folder}/", "")
    return logs, unreadable
