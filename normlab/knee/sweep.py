"""Sort a table of clamp runs into variants, and add what the knee's statistics need.

In the result, `N` is the norm (0 when free), and a censored run's `T` is its last step.
"""

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from normlab.clamp import outcomes
from normlab.clamp.outcomes import Config
from normlab.clamp.settings import ClampSettings
from normlab.reports.repeats import is_repeat
from normlab.runs.logs import Log
from normlab.runs.provenance.code import UNEDITED
from normlab.runs.settings import MACHINE_FLAGS
from normlab.runs.tags import spell
from normlab.support.cli import UserError, require
from normlab.support.disk import read_text
from normlab.support.tables import csv_lines, parse_csv

DOSE_COLUMNS = [
    *("variant", "d_hid", "d_emb", "N", "eps", "seed", "T", "censored", "min_grad_rms"),
    *("logit_std_at_min_grad", "step_frac_sat", "step_grad_cross", "final_max_logit"),
    *("final_test_acc", "last_step", "tag", "step_test_90", "step_test_95"),
]
FREE_COLUMNS = ["init_norm", "step_test_50", "wc_50", "step_test_99", "wc_99", "max_norm"]
NAMED_VARIANTS = {(256, 64): "ref", (128, 64): "A", (512, 64): "B", (256, 32): "C", (256, 128): "D"}
WITHIN_A_VARIANT = {"norm", "eps", "seed", "steps", "stop_after", *MACHINE_FLAGS}

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(ClampSettings)}
_REF = _DEFAULTS | {"clamp": "total", "wd": 0, "recipe": 1}
_Run = dict[str, Any]
_NO_VALUES = dict.fromkeys(
    [*DOSE_COLUMNS, *FREE_COLUMNS, "clamp", "wd", "status", "folder", "log"], np.nan
)


def differences(config: Config) -> Config:
    """The settings that set this run's variant apart from ref."""
    if config["clamp"] == "none":
        config = config | {"clamp": "total", "wd": 0, "clamp_from": 0}
    names = sorted(config.keys() - WITHIN_A_VARIANT)
    return {name: config[name] for name in names if config[name] != _REF.get(name)}


def variant_name(config: Config, script: str = ClampSettings.script) -> str:
    d_hid = config["d_hid"]
    d_emb = config["d_emb"]
    name = NAMED_VARIANTS.get((d_hid, d_emb), f"h{d_hid}_e{d_emb}")
    for flag, value in differences(config).items():
        if flag not in ("d_hid", "d_emb"):
            name += f"_{flag}{spell(value)}"
    if script != ClampSettings.script:
        name += f"_{Path(script).stem}"
    return quote(name, safe="+")


def by_variant(table: pd.DataFrame, eps: float | None) -> tuple[pd.DataFrame, list[str]]:
    """The clamp runs of a `run_table`, and notes on all that is not a finished run with a record.

    A free run has a row in each variant that it matches. A crossing is of `eps`, or the run's own.
    """
    is_clamp = table["experiment"] == ClampSettings.experiment
    runs = table[is_clamp].to_dict("records")
    notes = [note for run in runs for note in _doubts(run)]
    if older := sum(not run["log"].record for run in runs):
        notes.append(f"{older} logs have no record; their settings come from their file names")
    for tag, experiment in table.loc[~is_clamp, ["tag", "experiment"]].to_numpy():
        notes.append(f"left out: {tag}.csv is a log of another experiment, {experiment}")
    for path, cause in table.attrs["left_out"].items():
        notes.append(f"left out: {cause}")
        with contextlib.suppress(UserError):
            runs.append(_as_unfinished(path))

    codes = table[is_clamp].groupby("script")["code"].nunique()
    runs = [_described(run, eps, has_edits=codes.get(run["script"], 0) > 1) for run in runs]
    others = [run["tag"] for run in runs if not run["N"] and eps not in (None, run["eps"])]
    notes += [f"left out: {tag} is a free run at another eps" for tag in others]
    runs = [run for run in runs if run["tag"] not in others]
    if not runs:
        return pd.DataFrame(columns=list(_NO_VALUES)), notes
    return _without_repeats(pd.DataFrame(_with_free_runs_placed(runs)), notes), notes


def _doubts(run: _Run) -> list[str]:
    tag = run["tag"]
    record = run["log"].record
    if run["status"] != "finished":
        return [f"{run['status']}, and left out: {tag}"]
    if run["censored"] and not record:
        return [f"possibly unfinished, and used as a lower bound: {tag}"]
    if record and (recorded := record["outcome"].get("T")) and recorded != run["T"]:
        logged = "no T" if run["censored"] else f"T = {run['T']:.0f}"
        advice = "was the log rounded or edited?"
        return [f"{tag}: its log, which counts, gives {logged} and its record {recorded}; {advice}"]
    return []


def _as_unfinished(path: Path) -> _Run:
    """An unreadable log that is named as a run may hide a knee, just as an unfinished run may."""
    config = outcomes.settings_in_tag(path.stem)
    run = {"tag": path.stem, "folder": str(path.parent), "script": ClampSettings.script}
    log = Log(path, pd.DataFrame(), None, "unfinished")
    return config | run | {"code": UNEDITED, "status": log.state, "log": log, "config": config}


def _described(run: _Run, eps: float | None, has_edits: bool) -> _Run:
    config = run["config"]
    script = run["script"]
    run = _NO_VALUES | run | config
    edit = f"_{run['code']}" if has_edits and run["code"] != UNEDITED else ""
    run["variant"] = variant_name(config, script) + edit
    run["free_variant"] = variant_name(config | {"clamp": "none"}, script) + edit
    run["N"] = float(config["norm"] or 0)
    recorded = run.get("nparam")  # by a run with a model of its own
    run["nparam"] = int(recorded) if pd.notna(recorded) else outcomes.nparam(config)
    if run["status"] != "finished":
        return run | {"censored": np.nan}
    run |= outcomes.landmarks(outcomes.complete_columns(run["log"].rows, config), eps or run["eps"])
    if run["censored"]:
        run["T"] = run["last_step"]
    return run | {"censored": int(run["censored"])}


def _with_free_runs_placed(runs: list[_Run]) -> list[_Run]:
    placed = [run for run in runs if run["clamp"] != "none"]
    free_variant_of = {run["variant"]: run["free_variant"] for run in placed}
    for run in runs:
        if run["clamp"] == "none":
            names = [name for name, free in free_variant_of.items() if free == run["variant"]]
            placed += [run | {"variant": name} for name in names or [run["variant"]]]
    return placed


def _without_repeats(runs: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Keep one run of each, and sort them."""
    repeats = is_repeat(runs, ["variant", "clamp", "wd", "N", "eps", "seed"])
    for tag in runs["tag"][repeats & (runs["status"] == "finished")].unique():
        notes.append(f"left out: {tag} repeats a run at least as long")
    order = {name: rank for rank, name in enumerate(NAMED_VARIANTS.values())}
    runs["rank"] = runs["variant"].map(order).fillna(len(order))
    keys = ["rank", "variant", "N", "eps", "seed", "wd"]
    runs = runs[~repeats].sort_values(keys, ascending=[key != "eps" for key in keys])
    return runs.drop(columns="rank").reset_index(drop=True)


def finished(runs: pd.DataFrame, *, free: bool = False) -> pd.DataFrame:
    return runs[(runs["status"] == "finished") & ((runs["clamp"] == "none") == free)]


def read_result(path: Path, columns: Iterable[str]) -> pd.DataFrame:
    """A table of variants or of runs: one that the summary wrote, or the original study's."""
    advice = "run width_summarize.py with the same --log_dir or --out_dir"
    require(path.exists(), f"{path} is missing; {advice}")
    table = parse_csv(*csv_lines(read_text(path), "variant", path), path)
    table = table.rename(columns={"n": "N", "t": "T"})
    for name in columns:
        numeric = name in table and (table.empty or pd.api.types.is_numeric_dtype(table[name]))
        require(numeric, f"{path} needs numbers in a column `{name}`; {advice}")
    for name in table.filter(["N", "eps", "baseline_eps"]):  # a parser may be off in the last digit
        table[name] = [float(f"{number:.12g}") for number in table[name]]
    return table.assign(variant=table["variant"].astype(str).str.strip())
