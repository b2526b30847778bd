"""The one way from folders of logs to data frames: a row per run, or a row per logged step."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from normlab.clamp import outcomes as clamp_outcomes
from normlab.clamp.settings import ClampSettings
from normlab.ngpt import outcomes as ngpt_outcomes
from normlab.ngpt.settings import TEXT_FLAGS, NGPTSettings
from normlab.reports.repeats import is_repeat
from normlab.runs.files import UNKNOWN
from normlab.runs.logs import Log, scan
from normlab.runs.provenance import versions
from normlab.runs.provenance.labels import labels_of
from normlab.runs.settings import NOT_RECORDED, Settings
from normlab.runs.where import frozen
from normlab.support.cli import UserError, require

OUTCOME = " (outcome)"  # ends the name of an outcome that a setting has too
SETTING = " (setting)"  # ends the name of a setting that another column has too

_KINDS = {kind.experiment: kind for kind in (ClampSettings, NGPTSettings)}
_NOT_RECORDED = {*NOT_RECORDED, *TEXT_FLAGS}
_LEADING = ["tag", "folder", "experiment", "script", "code", "status", "log", "config"]
_NO_GOAL = {"T": np.nan, "censored": False, "T_spacing": np.nan}
_OUTCOMES = _NO_GOAL | {"converged_loss": np.nan, "last_step": np.nan}


def read_runs(*folders: str | Path) -> pd.DataFrame:
    """A row for each run in these folders (`logs` if none), with its settings and outcomes.

    `attrs["left_out"]` says which CSV files could not be read, and why.
    """
    runs = run_table(Path(folder) for folder in folders or ["logs"])
    left_out = list(runs.attrs["left_out"].values())
    require(len(runs), "; ".join(["no readable logs", *left_out]))
    runs = runs.drop(columns=["log", "config"])
    runs.attrs["left_out"] = left_out
    return runs


def run_table(folders: Iterable[Path]) -> pd.DataFrame:
    """The table of `read_runs`, with each run's `log` and its `config`, as a dict, for reports.

    `attrs["left_out"]` is by path.
    """
    logs, left_out = scan(folders)
    runs = table_of(logs)
    runs.attrs["left_out"] = left_out | runs.attrs["left_out"]
    return runs


def table_of(logs: list[Log]) -> pd.DataFrame:
    """The table of `run_table`, for logs that have been loaded."""
    left_out = {}
    labels = _code_labels(logs)
    # A run from before its script gained a flag means the default, if that edit changed no number.
    defaults: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for log in logs:
        if log.record and log.record["code"] != UNKNOWN:
            defaults[labels[log]] |= frozen(log.record.get("defaults") or {})
    # A loop may set T only on success, so its other runs tell whether it has a goal.
    with_goal = {labels[log][0] for log in logs if log.record and "T" in log.record["outcome"]}
    described = []
    for log in logs:
        has_goal = labels[log][0] in with_goal
        try:
            described.append(_describe(judged(log), *labels[log], defaults[labels[log]], has_goal))
        except UserError as error:
            left_out[log.path] = f"{log.path.name} {error}"
    # Over all the runs, so that no column holds a setting of some and an outcome of others.
    taken = {name for about, _ in described for name in about}
    rows = []
    for about, found in described:
        outcomes = {name + OUTCOME if name in taken else name: found[name] for name in found}
        rows.append(about | outcomes)
    settings: dict[str, None] = {}
    for row in rows:
        settings |= dict.fromkeys(_telling(_KINDS.get(row["experiment"], Settings), row["config"]))
    runs = pd.DataFrame(rows, columns=None if rows else [*_LEADING, *_OUTCOMES])
    runs.attrs = {"left_out": left_out, "settings": list(settings)}
    return runs


def outcome_column(runs: pd.DataFrame, name: str) -> str:
    """The column that `--y name` means: the outcome of that name, or else its last logged value.

    Only if the runs have neither can it be a setting.
    """
    settings = setting_names(runs)
    for wanted in (name, f"final_{name}"):
        if wanted + OUTCOME in runs:
            return wanted + OUTCOME
        if wanted in runs and wanted not in settings:
            return wanted
    return name


def setting_names(runs: pd.DataFrame) -> set[str]:
    """The names of the runs' settings, as far as a frame of them still tells."""
    configs = runs["config"].dropna() if "config" in runs else []
    listed = {name for config in configs if isinstance(config, dict) for name in config}
    return listed.union(runs.attrs.get("settings", []))


def plain_name(column: str) -> str:
    """The name that the script gave to what is in this column."""
    return column.removesuffix(OUTCOME).removesuffix(SETTING).removeprefix("final_")


def set_up_columns(runs: pd.DataFrame, y: str) -> list[str]:
    """The columns in which two runs must agree, for their `y` to be seeds of one thing."""
    ours = [name for kind in _KINDS.values() for name in _telling(kind, kind.__dataclass_fields__)]
    names = [*runs.attrs.get("settings", []), *ours, "text_sha256", "held_out_sha256", "recipe"]
    names += ["script", "code"]
    if "experiment" in runs and not runs["experiment"].isin(_KINDS).all():
        names.append("steps")
    if y != "T":  # which is the same wherever a run ends after it, unlike a last value
        names.append("stop_after")
    names = [name for name in dict.fromkeys(names) if name in runs]
    if y != "T" and "steps" not in names and _has_uneven_budgets(runs, names):
        names.append("steps")
    return names


def doubtful_columns(runs: pd.DataFrame, y: str) -> list[str]:
    """The columns that vary and may be a user's flags, if the frame does not list its settings."""
    trainers = [kind.script for kind in _KINDS.values()]
    if "settings" in runs.attrs or ("script" in runs and runs["script"].isin(trainers).all()):
        return []
    known = {*set_up_columns(runs, y), *_LEADING, *_OUTCOMES, "seed", y}
    return [name for name in runs if name not in known and len(set(map(str, runs[name]))) > 1]


def _has_uneven_budgets(runs: pd.DataFrame, names: list[str]) -> bool:
    """Whether a budget cut one seed off before the step that another reached."""
    if not names or not {"steps", "last_step", "status"} <= set(runs.columns):
        return False
    ended = runs[runs["status"] == "finished"].reset_index(drop=True)
    longest = ended.groupby(names, dropna=False, sort=False)["last_step"].transform("max")
    was_cut = (ended["last_step"] == ended["steps"]) & ~is_repeat(ended, [*names, "seed"])
    return bool((was_cut & (ended["last_step"] < longest)).any())


def _telling(kind: type[Settings], names: Iterable[str]) -> list[str]:
    """These settings without the seed, the machine's, and those that only end a run."""
    others = {"seed", *kind.machine_flags, *(("steps", "stop_after") if kind.can_extend else ())}
    return [name for name in names if name not in others]


def _code_labels(logs: list[Log]) -> dict[Log, tuple[str, str]]:
    """Each run's script, and one name for all the versions of its code that are the same."""
    folders = {log.path.parent for log in logs}
    joins = {folder: versions.joins(folder, folders) for folder in folders}
    runs = []
    for log in logs:
        record = log.record or {"experiment": ClampSettings.experiment, "code": UNKNOWN}
        script = record.get("script") or _KINDS.get(record["experiment"], Settings).script
        runs.append((script, record, joins[log.path.parent]))
    scripts = [script for script, _, _ in runs]
    return dict(zip(logs, zip(scripts, labels_of(runs), strict=True), strict=True))


def settings_of(log: Log) -> dict[str, Any]:
    """Every setting, and the recipe. An older clamp log has them only in its name."""
    if not log.record:
        return clamp_outcomes.settings_in_tag(log.path.stem)
    # A record that is older than a flag lacks it, and means its default.
    kind = _KINDS.get(log.record["experiment"])
    flags = fields(kind) if kind else ()
    defaults = {flag.name: flag.default for flag in flags if flag.name not in _NOT_RECORDED}
    return defaults | frozen(log.record["config"]) | {"recipe": log.record["recipe"]}


def _describe(
    log: Log, script: str, code: str, script_defaults: dict[str, Any], has_goal: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a run is, with its settings, and what it has found."""
    record = log.record or {"experiment": ClampSettings.experiment, "outcome": {}}
    kind = _KINDS.get(record["experiment"])
    config = settings_of(log)
    config |= {name: value for name, value in script_defaults.items() if name not in config}
    measured: dict[str, Any] = {"status": log.state}
    if kind is ClampSettings:
        config = clamp_outcomes.checked(config)
        measured = clamp_outcomes.outcome(log, config)
    elif kind is NGPTSettings:
        measured = ngpt_outcomes.outcome(log)
    elif log.state == "finished" and (has_goal or record["outcome"].get("censored")):
        measured |= _time_to_goal(log.rows, record["outcome"])
    leading = {
        "tag": log.path.stem,
        "folder": str(log.path.parent),
        "experiment": record["experiment"],
        "script": script,
        "code": code,
        "status": measured.pop("status"),
        "log": log,
        "config": config,
    }
    recorded = {
        name: np.nan if value is None else value
        for name, value in record["outcome"].items()
        if not isinstance(value, list | dict) and name not in (*_NO_GOAL, "last_step")
    }
    finals = {f"final_{name}": value for name, value in _last_values(log.rows).items()}
    last_step = finals.get("final_step", record.get("last_step", np.nan))
    outcomes = _OUTCOMES | {"last_step": last_step} | measured | finals | recorded
    return leading | config | leading, outcomes  # `leading` comes first, and wins


def _last_values(rows: pd.DataFrame) -> dict[str, float]:
    """A loop may log some more often than others, and each counts when it was last logged."""
    last = rows.ffill().iloc[-1].to_dict() if len(rows) else {}
    return last | {name: np.nan for name in rows.attrs["ends_in_nan"] if name in last}


def judged(log: Log) -> Log:
    """The log, marked as diverged if a loss ends non-finite. A loss never used does not count."""
    if log.state in ("finished", None):
        for name, value in _last_values(log.rows).items():
            if "loss" not in name or math.isfinite(value):
                continue
            is_watched = name in Settings.watched_losses and name in log.rows.attrs["ends_in_nan"]
            if is_watched or np.isfinite(log.rows[name]).any():
                return replace(log, state="diverged")
    return log


def _time_to_goal(rows: pd.DataFrame, outcome: dict[str, Any]) -> dict[str, Any]:
    """The T of a user's loop that has finished, or that it is censored."""
    steps = outcome.get("T")
    if outcome.get("censored") or not isinstance(steps, int | float) or not 0 <= steps < np.inf:
        return {"censored": True}
    # The goal is often checked less often than the loss is logged.
    rows = rows[rows["step"] <= steps]
    gaps: list[float] = []
    for name in rows:
        logged_at = rows["step"][rows[name].notna()]
        gaps.extend(np.diff(logged_at)[-1:])
    return {"T": steps, "T_spacing": max(gaps, default=np.nan)}


def read_logs(*folders: str | Path) -> pd.DataFrame:
    """Every logged row in these folders (`logs` if none), with its run's tag, code and settings.

    `attrs["left_out"]` says which CSV files could not be read, and why.
    """
    logs, unreadable = scan(Path(folder) for folder in folders or ["logs"])
    require(logs, "; ".join(["no readable logs", *unreadable.values()]))
    frames = []
    labels = _code_labels(logs)
    logged = {name for log in logs for name in log.rows}
    for log in logs:
        config = {}
        with contextlib.suppress(UserError):  # a renamed log with no record still has rows
            config = settings_of(log)
        about = {"tag": log.path.stem, "folder": str(log.path.parent), "status": judged(log).state}
        about |= dict(zip(("script", "code"), labels[log], strict=True)) | config
        more = {
            name + SETTING if name in logged else name: [value] * len(log.rows)
            for name, value in about.items()
        }
        frames.append(log.rows.assign(**more))
    table = pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
    table = table.astype({"step": int})
    table.attrs = {"left_out": list(unreadable.values())}
    return table
