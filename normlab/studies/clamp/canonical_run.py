"""Does eps shape the field's best-known grokking run, that of Nanda et al. (arXiv 2301.05217)?"""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from normlab.clamp.outcomes import nparam
from normlab.knee.knee import BASELINE_EPS
from normlab.knee.summary import time_cell
from normlab.reports import averages, curve_figure, effect_report, paired
from normlab.reports.curve_figure import Panel
from normlab.reports.output import Page
from normlab.studies.clamp.one_run_alarms import summed_share
from normlab.studies.runner import Report, Runs, have_ended, scored
from normlab.support.tables import Row, cell

# As TransformerLens's grokking demo has it. `exact_grad` stands for its float64 loss.
_SET_UP = dict(model="transformer", p=113, train_frac=0.3, d_emb=128, d_hid=512, init="width")
_SET_UP |= dict(wd=1, exact_grad=True, log_every=100, stop_after=0, steps=25_000)
_EPS = (1e-6, 1e-8, BASELINE_EPS)
_SEEDS = range(5)

# Fixed before the runs, but after one run at each of eps 1e-8 and 1e-16. If the step that eps
# leaves just balances the weight decay, all three hold. A run's plateau is its median over the
# rows from a half to three quarters of T.
_PREDICTIONS = [
    "At each eps, the plateau's step share is within a factor of 2 of wd times the weights' "
    "root mean square.",
    "The plateau's loss is in proportion to eps: its power of eps is from 0.9 to 1.1.",
    "T hardly moves: at each eps, the ratio to the baseline is from 0.8 to 1.25.",
]
RUNS = [_SET_UP | {"eps": eps, "seed": seed} for seed, eps in itertools.product(_SEEDS, _EPS)]
_DEMO = Path(__file__).parent / "original/demo_losses.csv"
_LOSS = "exact_train_loss"
_CURVES = [
    Panel("test accuracy", "test_acc"),
    Panel("training loss (nats)", _LOSS),
    Panel("step share", "step_share"),
]


def _plateau(run: Any) -> dict[str, float]:
    rows = run.log.rows[run.log.rows["step"].between(run.value / 2, 3 * run.value / 4)]
    rms = rows["norm_total"].median() / math.sqrt(nparam(run.config))
    return {**rows[[_LOSS, "step_share", "frac_eps"]].median(), "decay": run.wd * rms}


def report(so_far: Runs) -> Report:
    runs = averages.with_values(so_far.of(RUNS), "T")
    if not have_ended(runs):
        return Report(runs, ["The runs have not ended."], stale=["figure.*", "table.csv"])
    runs = runs.join(pd.DataFrame(map(_plateau, runs.itertuples())))
    found = paired.comparison(runs, "eps", BASELINE_EPS, "T", within=[])
    plateaus = runs.groupby("eps")[[_LOSS, "step_share", "frac_eps", "decay"]].median()
    measured = runs.dropna(subset=_LOSS)
    power = np.polyfit(np.log(measured["eps"]), np.log(measured[_LOSS]), 1)[0]
    holds = [
        (plateaus["step_share"] / plateaus["decay"]).between(0.5, 2).all(),
        0.9 <= power <= 1.1,
        (found.effects["effect"].between(0.8, 1.25) & (found.effects["bound"] == "exact")).all(),
    ]
    page: Page = [
        "The last four columns are medians on the plateau, from a half to three quarters of T. A "
        "weight is under eps if its sqrt(v) is.",
        effect_report.table(found, more=_measure),
        f"The plateau's loss goes as eps to the power {power:.2f}.",
        "## Predictions",
        scored(_PREDICTIONS, holds),
        summed_share(pd.concat(found.runs)),
        "## Beside TransformerLens's demo",
        "The training loss of its one seed, and of our seeds at eps 1e-8 that reached that step.",
        _beside_the_demo(runs[runs["eps"] == 1e-8]),
    ]
    figure = curve_figure.draw(runs, _CURVES, names=runs["eps"].map("eps {:g}".format))
    table = runs[["eps", "seed", "T", "censored", *plateaus.columns, "tag"]]
    return Report(runs, page, {"figure": figure}, {"table": table})


def _measure(runs: pd.DataFrame) -> Row:
    return {
        "T by seed": ", ".join(map(time_cell, runs["value"], runs["is_bound"])),
        "training loss": cell(runs[_LOSS].median(), ".1e"),
        "weights under eps": cell(runs["frac_eps"].median(), ".1%"),
        "step share": cell(runs["step_share"].median(), ".3f"),
        "wd x rms": cell(runs["decay"].median(), ".3f"),
    }


def _beside_the_demo(runs: pd.DataFrame) -> list[Row]:
    logged = pd.concat(log.rows for log in runs["log"])
    rows = list[Row]()
    for demo in pd.read_csv(_DEMO).itertuples():
        step = demo.step + 1  # it counts from 0
        if len(ours := logged[_LOSS][logged["step"] == step]):
            row: Row = {"step": step, "its loss": f"{demo.train_loss:.1e}", "seeds": len(ours)}
            rows.append(row | {"our losses": f"{ours.min():.1e} to {ours.max():.1e}"})
    return rows
