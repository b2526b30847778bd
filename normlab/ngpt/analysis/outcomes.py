"""From nGPT logs and records to a table with a row per run."""

import sys
from typing import Any

import pandas as pd

from normlab.cli import UserError, require
from normlab.ngpt.analysis import verdicts
from normlab.ngpt.settings import NGPTSettings
from normlab.runs.files import inspect, run_file
from normlab.runs.logs import load

_SETTINGS = ["arch", "width", "depth", "seed", "lr", "alpha_init", "tag"]
MEASURES = ["nparam", "converged_loss", "heldout_loss", "verdict", "status"]
MEASURES += ["least_val_loss", "val_rise", "train_jump", "bigram_loss", "converged_train_loss"]


def read_runs(cells: list[NGPTSettings]) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """A row for each run that was asked for, and the logs that there are, by tag."""
    runs, logs = [], {}
    for settings in cells:
        run: dict[str, Any] = {name: getattr(settings, name) for name in _SETTINGS}
        try:
            state, record = inspect(settings, "ngpt_train.py")
            run["status"] = "missing" if state == "new" else state
            if state != "new" and len(rows := load(run_file(settings, ".csv")).rows):
                lacking = ", ".join(name for name in verdicts.LOSSES if name not in rows)
                require(not lacking, f"the log of {settings.tag} lacks {lacking}")
                logs[settings.tag] = rows
            if state == "finished":
                recorded = isinstance(record["outcome"].get("bigram_loss"), float)
                require(recorded, f"the record of {settings.tag} lacks its bigram_loss")
                measured = verdicts.measure(rows)
                run |= (
                    record["outcome"] | measured if measured["finite"] else {"status": "diverged"}
                )
        except UserError as error:
            print(f"left out: {error}", file=sys.stderr)
            run["status"] = "unreadable"
        runs.append(run)
    table = pd.DataFrame(runs).reindex(columns=[*_SETTINGS, *MEASURES, "gains", "angles"])
    return table.assign(verdict=verdicts.run_verdicts(table)), logs
