"""What every nGPT study has in common: its runs with their verdicts, and their table."""

import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

import pandas as pd

from normlab.ngpt.settings import Arch, NGPTSettings
from normlab.reports import plot
from normlab.runs.settings import MACHINE_FLAGS, spell
from normlab.studies.ngpt import best_rate, well_behaved
from normlab.studies.runner import Changes, Report, Runs, Study
from normlab.support.tables import Row, cell

COLOURS = dict(zip(get_args(Arch), plot.PALETTE, strict=False))
LOSS = "loss (nats per character)"
_BASELINES = {
    "over_simple": "seed 0 of the simple arch with the same size and other settings",
    "over_best": "the best run here of the same size",
    "over_smaller": "the best other size here that is no wider and no deeper",
}
AFTER_WARMUP = "epoch > epoch.max() / 10"


def study(
    question: str,
    report: Callable[[pd.DataFrame], Report],
    runs: Sequence[Changes] | Callable[[Runs], Sequence[Changes]],
) -> Study:
    """`runs` may depend on those so far. `report` gets a row for each, with its verdict."""
    needs = runs if callable(runs) else lambda _: runs
    return Study(question, needs, lambda so_far: report(judged(needs(so_far), so_far)))


def rate_search(
    run: Changes, start: Sequence[float], so_far: Runs, loss: str = "converged_loss"
) -> tuple[list[Changes], float]:
    """`run` at each rate that the search has come to, and the best rate: NaN until it ends."""

    def at(tried: list[float]) -> list[Changes]:
        return [{**run, "lr": lr} for lr in tried]

    def best_of(tried: list[float]) -> float:
        return best_rate.best(so_far.of(at(tried)), loss)

    tried = best_rate.bracketed(start, best_of)
    return at(tried), best_of(tried)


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


def run_table(runs: pd.DataFrame, gap: str = "over_simple") -> list[str | list[Row]]:
    """With its caption."""
    settings = [name for name in varying(runs) if name not in ("width", "depth")]
    rows: list[Row] = [
        {
            "size": f"{run.width} x {run.depth}",
            **{name: _setting_cell(run, name) for name in settings},
            "nparam": cell(run.nparam, ",.0f"),
            "converged loss": cell(run.converged_loss, ".3f"),
            "least val_loss": cell(run.least_val_loss, ".3f"),
            "training loss": cell(run.converged_train_loss, ".3f"),
            gap.replace("_", " "): cell(getattr(run, gap), "+.3f"),
            "verdict": run.verdict,
        }
        for run in runs.itertuples()
    ]
    if gap == "over_simple" and (runs["arch"] == "simple").all() and (runs["seed"] == 0).all():
        return [[{name: row[name] for name in row if name != "over simple"} for row in rows]]
    return [f"The runs. `{gap.replace('_', ' ')}` is against {_BASELINES[gap]}.", rows]


def _setting_cell(run: Any, name: str) -> str:
    if name == "alpha_init" and run.arch not in ("learned_alpha", "full"):
        return "-"
    return spell(run.config[name])


def table_only(runs: pd.DataFrame) -> Report:
    return Report(runs, run_table(runs))
