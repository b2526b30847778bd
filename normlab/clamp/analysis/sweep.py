"""From folders of clamp logs to one table with a row per run, sorted into variants."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from normlab.clamp.analysis.variants import (
    NAMED_VARIANTS,
    Config,
    config_of,
    queue_flags,
    variant_name,
)
from normlab.clamp.settings import count_parameters
from normlab.cli import UserError, require
from normlab.disk import read_text
from normlab.runs.logs import Log, scan
from normlab.runs.settings import spell
from normlab.tables import csv_lines, parse_csv

DOSE_COLUMNS = [
    *("variant", "d_hid", "d_emb", "N", "eps", "seed", "T", "censored", "min_grad_rms"),
    *("logit_std_at_min_grad", "step_frac_sat", "step_grad_cross", "final_max_logit"),
    *("final_test_acc", "last_step", "tag", "step_test_90", "step_test_95"),
]
FREE_COLUMNS = ["init_norm", "step_test_50", "wc_50", "step_test_99", "wc_99", "max_norm"]

_MEASURED = ["norm_total", "grad_rms", "logit_std", "max_logit", "frac_sat"]


def read_sweep(folders: Iterable[Path], eps: float | None) -> tuple[pd.DataFrame, list[str]]:
    """The runs, and notes on all that is not a finished run with a record.

    A free run at `eps` has a row in each variant that it matches. With no `eps`, that holds
    for every free run, and each run's crossing is of its own eps.
    """
    logs, unreadable = scan(folders)
    runs: list[dict[str, Any]] = []
    notes: list[str] = []
    for log in logs:
        try:
            runs.append(_describe(log, eps, notes))
        except UserError as error:
            unreadable[log.path] = f"{log.path.name} {error}"
    if older := sum(not run["has_record"] for run in runs):
        notes.append(f"{older} logs have no record; their settings come from their file names")
    for path, cause in unreadable.items():
        notes.append(f"left out: {cause}")
        # One that is named as a run may hide a knee, just as an unfinished run may.
        with contextlib.suppress(UserError):
            empty = pd.DataFrame({"step": []})
            runs.append(_describe(Log(path, empty, None, "unfinished"), eps, []))

    return _tabulate(runs, eps, notes), notes


def _tabulate(runs: list[dict[str, Any]], eps: float | None, notes: list[str]) -> pd.DataFrame:
    """Give free runs their variants, keep the longest of repeated runs, and sort."""
    clamped = [run for run in runs if run["clamp"] != "none"]
    variants = {run["variant"]: run for run in clamped}
    free = []
    for run in runs:
        if run["clamp"] == "none" and eps in (None, run["eps"]):
            homes = [home for home in variants.values() if home["model"] == run["model"]] or [run]
            free += [run | {"variant": home["variant"]} for home in homes]
        elif run["clamp"] == "none":
            notes.append(f"left out: {run['tag']} is a free run at another eps than {spell(eps)}")
    require(clamped or free, "\n".join(["found no clamp runs; name another --log_dir", *notes]))

    table = pd.DataFrame(clamped + free)
    table["done"] = table["status"] == "finished"
    same_run = ["variant", "clamp", "wd", "N", "eps", "seed"]
    table = table.sort_values(["done", "last_step", "has_record"], ascending=False, kind="stable")
    doubles = table.duplicated(same_run)
    notes += [
        f"left out: {tag} repeats a run at least as long"
        for tag in table["tag"][doubles & table["done"]].unique()
    ]
    order = {name: rank for rank, name in enumerate(NAMED_VARIANTS.values())}
    table["rank"] = table["variant"].map(order).fillna(len(order))
    keys = ["rank", "variant", "N", "eps", "seed", "wd"]
    table = table[~doubles].sort_values(keys, ascending=[key != "eps" for key in keys])
    return table.drop(columns=["rank", "done"]).reset_index(drop=True)


def no_runs() -> pd.DataFrame:
    """What `read_sweep` would give before the first log."""
    return pd.DataFrame(columns=[*DOSE_COLUMNS, *FREE_COLUMNS, "clamp", "wd", "status"])


def finished(runs: pd.DataFrame, *, free: bool = False) -> pd.DataFrame:
    return runs[(runs["status"] == "finished") & ((runs["clamp"] == "none") == free)]


def read_result(path: Path, columns: Iterable[str]) -> pd.DataFrame:
    """A table of variants or of runs: one that the summary wrote, or the original study's."""
    require(path.exists(), f"{path} is missing; run width_summarize.py with the same --out_dir")
    table = parse_csv(*csv_lines(read_text(path), "variant", path), path)
    table = table.rename(columns={"n": "N", "t": "T"})
    for name in columns:
        numeric = name in table and (table.empty or pd.api.types.is_numeric_dtype(table[name]))
        require(numeric, f"{path} needs numbers in a column `{name}`; run width_summarize.py again")
    return table.assign(variant=table["variant"].astype(str).str.strip())


def complete_columns(rows: pd.DataFrame, config: Config) -> pd.DataFrame:
    """Older logs lack columns: `grad_rms` follows from `grad_norm`, and the rest stay empty."""
    if "grad_rms" not in rows and "grad_norm" in rows:
        rows = rows.assign(grad_rms=rows["grad_norm"] / np.sqrt(_nparam(config)))
    return rows.assign(**{name: np.nan for name in _MEASURED if name not in rows})


def _nparam(config: Config) -> int:
    return count_parameters(config["p"], config["d_hid"], config["d_emb"])


def _describe(log: Log, eps: float | None, notes: list[str]) -> dict[str, Any]:
    config, tag = config_of(log), log.path.stem
    require("test_acc" in log.rows or log.rows.empty, "has no `test_acc` column")
    rows = complete_columns(log.rows, config)
    losses = rows.filter(["train_loss", "test_loss"]).dropna(axis="columns", how="all")
    status = log.state or ("finished" if np.isfinite(losses).all(axis=None) else "diverged")
    if rows.empty:
        status = "unfinished"
    run = {
        "tag": tag,
        "status": status,
        "has_record": log.record is not None,
        "variant": variant_name(config),
        "model": variant_name(config | {"clamp": "none"}),
        "flags": queue_flags(config),
        "free_flags": queue_flags(config, free_wd=1),
        "nparam": _nparam(config),
        "N": float(config["norm"] or 0),
        **{name: config[name] for name in ("d_hid", "d_emb", "clamp", "wd", "eps", "seed")},
        **{"log_every": config["log_every"], "last_step": rows["step"].max()},
    }
    if status != "finished":
        notes.append(f"{status}, and left out: {tag}")
        return dict.fromkeys([*DOSE_COLUMNS, *FREE_COLUMNS], np.nan) | run
    require(rows["test_acc"].between(0, 1).all(), "has a `test_acc` that is not from 0 to 1")
    run |= _measure(rows, eps or config["eps"], config["stop_acc"])
    if run["censored"] and not log.record:
        notes.append(f"possibly unfinished, and used as a lower bound: {tag}")
    recorded = log.record and log.record["outcome"].get("T")
    if recorded and recorded != run["T"]:
        notes.append(
            f"{tag}: its log, which counts, gives T = {run['T']:.0f} and its record {recorded}; "
            "was the log rounded or edited?"
        )
    return run


def _measure(rows: pd.DataFrame, eps: float, goal: float) -> dict[str, Any]:
    def first(reached: pd.Series, column: str = "step") -> float:
        return rows[column][reached].iloc[0] if reached.any() else np.nan

    half, grokked = rows["test_acc"] >= 0.5, rows["test_acc"] >= goal
    least_grad = rows["grad_rms"].min()
    return {
        "T": first(grokked) if grokked.any() else rows["step"].max(),
        "censored": int(not grokked.any()),
        "min_grad_rms": least_grad,
        "logit_std_at_min_grad": first(rows["grad_rms"] == least_grad, "logit_std"),
        "step_frac_sat": first(rows["frac_sat"] >= 0.99),
        "step_grad_cross": first(rows["grad_rms"] < eps / 10),
        "final_max_logit": rows["max_logit"].iloc[-1],
        "final_test_acc": rows["test_acc"].iloc[-1],
        "init_norm": first(rows["step"] == 0, "norm_total"),
        "step_test_50": first(half),
        "wc_50": first(half, "norm_total"),
        "step_test_90": first(rows["test_acc"] >= 0.9),
        "step_test_95": first(rows["test_acc"] >= 0.95),
        "step_test_99": first(rows["test_acc"] >= 0.99),
        "wc_99": first(rows["test_acc"] >= 0.99, "norm_total"),
        "max_norm": rows["norm_total"].max(),
    }
