"""What every nGPT study has in common: its runs with their verdicts, and their table."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from normlab.ngpt.settings import NGPTSettings
from normlab.reports.curve_figure import Panel
from normlab.runs.settings import MACHINE_FLAGS
from normlab.runs.tags import spell
from normlab.studies.ngpt import well_behaved
from normlab.studies.runner import Changes, Report, Runs, Study
from normlab.support.tables import Row, cell

VAL_LOSS = [Panel("validation loss (nats per character)", "val_loss")]
BOTH_LOSSES = [*VAL_LOSS, Panel("training loss (nats per character)", "train_loss")]


def study(
    question: str,
    report: Callable[[pd.DataFrame], Report],
    runs: Sequence[Changes] | Callable[[Runs], Sequence[Changes]],
) -> Study:
    """`runs` may depend on those so far. `report` gets a row for each, with its verdict."""
    needs = runs if callable(runs) else lambda _: runs
    return Study(question, needs, lambda so_far: report(judged(needs(so_far), so_far)))


def judged(wanted: Sequence[Changes], so_far: Runs) -> pd.DataFrame:
    """Each run's baseline is seed 0 of the simple arch, with all of its other settings.

    Archs want different learning rates, so it has the usual one, unless the study runs it at this.
    """
    by_tag = {so_far.settings(run).tag: run for run in wanted}
    losses = []
    for run in by_tag.values():
        simple = {name: run[name] for name in run if name not in ("arch", "alpha_init", "seed")}
        if so_far.settings(simple).tag not in by_tag:
            simple.pop("lr", None)
        losses.append(so_far.find(so_far.settings(simple)).get("converged_loss", math.nan))
    return well_behaved.beside_simple(well_behaved.with_verdicts(so_far.of(wanted)), losses)


def varying(runs: pd.DataFrame) -> list[str]:
    """The settings that differ among these runs."""
    configs = pd.DataFrame(list(runs["config"])).drop(columns=MACHINE_FLAGS, errors="ignore")
    return [name for name in configs if configs[name].nunique() > 1]


def is_usual(run: NGPTSettings) -> bool:
    """Whether it has the default text and schedule, and differs at most in its size and seed."""
    return run.tag == f"ngpt_w{run.width}_d{run.depth}_seed{run.seed}"


def choices(base: Changes) -> dict[str, str]:
    """What sets a report on these runs apart from the default one, on the novel."""
    like = NGPTSettings(**base)
    return {} if is_usual(like) else {"runs like": like.tag}


def run_table(runs: pd.DataFrame) -> list[Row]:
    settings = [name for name in varying(runs) if name not in ("width", "depth")]
    rows: list[Row] = []
    for run in runs.itertuples():
        row: Row = {"size": run.size} | {name: _setting_cell(run, name) for name in settings}
        row["nparam"] = cell(run.nparam, ",.0f")
        row["converged loss"] = cell(run.converged_loss, ".3f")
        row["held-out loss"] = cell(run.heldout_loss, ".3f")
        row["training loss"] = cell(run.converged_train_loss, ".3f")
        if runs["arch"].nunique() > 1:
            row["over simple"] = cell(run.over_simple, "+.3f")
        rows.append(row | {"verdict": run.verdict})
    return rows


def _setting_cell(run: Any, name: str) -> str:
    if name == "alpha_init" and run.arch not in ("learned_alpha", "full"):
        return "-"
    return spell(run.config[name])


def table_only(runs: pd.DataFrame) -> Report:
    return Report(runs, [run_table(runs)])
