"""What one clamp log says: its settings, its T, and the values that the knee's tables quote."""

import dataclasses
import re
from typing import Any

import numpy as np
import pandas as pd

from normlab.clamp.settings import SHORT_NAMES, ClampSettings, count_parameters
from normlab.runs.logs import Log
from normlab.support.cli import UserError, require
from normlab.support.flag_by_flag import parse_each_flag

Config = dict[str, Any]  # not ClampSettings: a user's trainer may have more flags or choices

_MEASURED = ["norm_total", "grad_rms", "logit_std", "max_logit", "frac_sat"]


def settings_in_tag(tag: str) -> Config:
    """The settings that a tag spells out. Older logs have no record of them."""
    problem = "has no record, and its name is not a run's tag"
    names = {short: name for name, short in SHORT_NAMES.items()} | {"T": "temp"}
    known = [field.name for field in dataclasses.fields(ClampSettings)] + list(names)
    setting = f"_({'|'.join(sorted(known, key=len, reverse=True))})([^_]+)"
    match = re.fullmatch(rf"(none|total)([^_]+)(_lr[^_]+_T[^_]+_seed\d+(?:{setting})+)", tag)
    if match is None:
        raise UserError(problem)
    argv = ["--clamp", match[1]] + (["--norm", match[2]] if match[1] != "none" else [])
    argv += [f"--{names.get(name, name)}={value}" for name, value in re.findall(setting, match[3])]
    try:
        return ClampSettings(**parse_each_flag(ClampSettings, argv)).config() | {"recipe": 1}
    except UserError as error:
        raise UserError(f"{problem} ({error})") from None


def checked(config: Config) -> Config:
    is_free = config["clamp"] == "none"
    if config["wd"] is None:
        config = config | {"wd": float(is_free)}
    numbers = ["p", "d_hid", "d_emb", "seed", "eps", "wd", "log_every", "stop_acc"]
    if not is_free:
        numbers.append("norm")
    for name in numbers:
        require(isinstance(config[name], int | float), f"has a damaged record (bad `{name}`)")
    return config


def outcome(log: Log, config: Config) -> dict[str, Any]:
    """The run's status and, if it has finished, its T."""
    rows = log.rows
    if rows.empty:
        return {"status": "unfinished"}
    require("test_acc" in rows, "has no `test_acc` column")
    losses = rows.filter(["train_loss", "test_loss"]).dropna(axis="columns", how="all")
    status = log.state or ("finished" if np.isfinite(losses).all(axis=None) else "diverged")
    if status != "finished":
        return {"status": status}
    require(rows["test_acc"].between(0, 1).all(), "has a `test_acc` that is not from 0 to 1")
    grok_step = rows["step"][rows["test_acc"] >= config["stop_acc"]].min()
    goal = {"T": grok_step, "censored": bool(np.isnan(grok_step)), "T_spacing": config["log_every"]}
    return {"status": status} | goal


def nparam(config: Config) -> int:
    return count_parameters(config["model"], config["p"], config["d_hid"], config["d_emb"])


def complete_columns(rows: pd.DataFrame, config: Config) -> pd.DataFrame:
    """Older logs lack columns: `grad_rms` follows from `grad_norm`, and the rest stay empty."""
    if "grad_rms" not in rows and "grad_norm" in rows:
        rows = rows.assign(grad_rms=rows["grad_norm"] / np.sqrt(nparam(config)))
    missing = [name for name in _MEASURED if name not in rows]
    return rows.assign(**dict.fromkeys(missing, np.nan)) if missing else rows


def landmarks(rows: pd.DataFrame, eps: float) -> dict[str, float]:
    """What the knee's tables quote of a finished run, from the rows of `complete_columns`."""

    def first(reached: pd.Series, column: str = "step") -> float:
        return rows[column].to_numpy()[reached.argmax()] if reached.any() else np.nan

    accuracy = rows["test_acc"]
    least_grad = rows["grad_rms"].min()
    return {
        "min_grad_rms": least_grad,
        "logit_std_at_min_grad": first(rows["grad_rms"] == least_grad, "logit_std"),
        "step_frac_sat": first(rows["frac_sat"] >= 0.99),
        "step_grad_cross": first(rows["grad_rms"] < eps / 10),
        "init_norm": first(rows["step"] == 0, "norm_total"),
        "wc_50": first(accuracy >= 0.5, "norm_total"),
        "wc_99": first(accuracy >= 0.99, "norm_total"),
        "max_norm": rows["norm_total"].max(),
        **{f"step_test_{n}": first(accuracy >= n / 100) for n in (50, 90, 95, 99)},
    }
