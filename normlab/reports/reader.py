"""The one way from folders of logs to data frames: a row per run, or a row per logged step."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from normlab.clamp import outcomes as clamp_outcomes
from normlab.clamp.settings import ClampSettings
from normlab.ngpt import outcomes as ngpt_outcomes
from normlab.ngpt.settings import TEXT_FLAGS, NGPTSettings
from normlab.runs.logs import Log, scan
from normlab.support.cli import UserError, require

_KINDS = {kind.experiment: kind for kind in (ClampSettings, NGPTSettings)}
_NOT_RECORDED = {"log_dir", "force", *TEXT_FLAGS}
_LEADING = ["tag", "folder", "experiment", "script", "status", "log", "config"]
_OUTCOMES = {"T": np.nan, "censored": False, "converged_loss": np.nan, "last_step": np.nan}


def read_runs(*folders: str | Path) -> pd.DataFrame:
    """A row for each run in these folders (`logs` if none), with its settings and outcomes.

    `attrs["left_out"]` says which CSV files could not be read, and why.
    """
    runs = run_table(Path(folder) for folder in folders or ["logs"])
    left_out = list(runs.attrs["left_out"].values())
    require(len(runs), "; ".join(["no readable logs", *left_out]))
    runs = runs.drop(columns=["log", "config"])
    runs.attrs = {"left_out": left_out}
    return runs


def run_table(folders: Iterable[Path]) -> pd.DataFrame:
    """As `read_runs`, and for reports also each run's `log` and its `config`, as a dict.

    `attrs["left_out"]` is by path.
    """
    logs, left_out = scan(folders)
    # A script's runs from before it gained a flag mean that flag's default.
    defaults: dict[str | None, dict[str, Any]] = defaultdict(dict)
    for record in filter(None, (log.record for log in logs)):
        defaults[record.get("script")] |= record.get("defaults") or {}
    rows = []
    for log in logs:
        try:
            rows.append(_row(log, defaults[(log.record or {}).get("script")]))
        except UserError as error:
            left_out[log.path] = f"{log.path.name} {error}"
    runs = pd.DataFrame(rows, columns=None if rows else [*_LEADING, *_OUTCOMES])
    runs.attrs = {"left_out": left_out}
    return runs


def settings_of(log: Log) -> dict[str, Any]:
    """Every setting, and the recipe. An older clamp log has them only in its name."""
    if not log.record:
        return clamp_outcomes.settings_in_tag(log.path.stem)
    # A record that is older than a flag lacks it, and means its default.
    kind = _KINDS.get(log.record["experiment"])
    flags = fields(kind) if kind else ()
    defaults = {flag.name: flag.default for flag in flags if flag.name not in _NOT_RECORDED}
    return defaults | log.record["config"] | {"recipe": log.record["recipe"]}


def _row(log: Log, script_defaults: dict[str, Any]) -> dict[str, Any]:
    record = log.record or {"experiment": ClampSettings.experiment, "outcome": {}}
    kind, config = _KINDS.get(record["experiment"]), settings_of(log)
    config |= {name: value for name, value in script_defaults.items() if name not in config}
    measured: dict[str, Any] = {"status": log.state}
    if kind is ClampSettings:
        config = clamp_outcomes.checked(config)
        measured = clamp_outcomes.outcome(log, config)
    elif kind is NGPTSettings:
        measured = ngpt_outcomes.outcome(log)
    leading = {
        "tag": log.path.stem,
        "folder": str(log.path.parent),
        "experiment": record["experiment"],
        "script": record.get("script") or (kind and kind.script),
        "status": measured["status"],
        "log": log,
        "config": config,
    }
    recorded = {name: value for name, value in record["outcome"].items() if np.isscalar(value)}
    finals = {f"final_{name}": log.rows[name].iloc[-1] for name in log.rows if len(log.rows)}
    outcomes = _OUTCOMES | {"last_step": log.rows["step"].max()} | measured

    # Where two share a name, the log counts before a setting, and a setting before the record.
    row = leading | config | recorded | outcomes | finals
    return row | config | outcomes | leading


def read_logs(*folders: str | Path) -> pd.DataFrame:
    """Every logged row in these folders (`logs` if none), with its run's tag, status and settings.

    `attrs["left_out"]` says which CSV files could not be read, and why.
    """
    logs, unreadable = scan(Path(folder) for folder in folders or ["logs"])
    require(logs, "; ".join(["no readable logs", *unreadable.values()]))
    frames = []
    for log in logs:
        config = {}
        with contextlib.suppress(UserError):  # a renamed log with no record still has rows
            config = settings_of(log)
        about = {"tag": log.path.stem, "folder": str(log.path.parent), "status": log.state} | config
        # A logged value wins over a setting of the same name, such as a scheduled lr.
        more = {
            name: [value] * len(log.rows) for name, value in about.items() if name not in log.rows
        }
        frames.append(log.rows.assign(**more))
    table = pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
    table = table.astype({"step": int})
    table.attrs = {"left_out": list(unreadable.values())}
    return table
