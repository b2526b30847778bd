"""Does eps shape the field's best-known grokking run, that of Nanda et al. (arXiv 2301.05217)?"""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from normlab.clamp.outcomes import nparam
from normlab.knee.knee import BASELINE_EPS
from normlab.knee.sweep_tables import time_cell
from normlab.reports import averages, paired, plot
from normlab.studies.clamp import summed_share
from normlab.studies.runner import Report, Runs, Study, scored
from normlab.support.tables import Row, cell

# As TransformerLens's grokking demo has it. `exact_grad` stands for its float64 loss.
_SET_UP = dict(model="transformer", p=113, train_frac=0.3, d_emb=128, d_hid=512, init="width")
_SET_UP |= dict(wd=1, exact_grad=True, log_every=100, stop_after=0, steps=25_000)
_EPS, _SEEDS = (1e-6, 1e-8, BASELINE_EPS), range(5)

# Fixed before the runs, but after one run at each of eps 1e-8 and 1e-16. If the step that eps
# leaves just balances the weight decay, all three hold. A run's plateau is its median over the
# rows from a half to three quarters of T.
_PREDICTIONS = [
    "At each eps, the plateau's step share is within a factor of 2 of wd times the weights' "
    "root mean square.",
    "The plateau's loss is in proportion to eps: its power of eps is from 0.9 to 1.1.",
    "T hardly moves: at each eps, the ratio to the baseline is from 0.8 to 1.25.",
]
_RUNS = [_SET_UP | {"eps": eps, "seed": seed} for seed, eps in itertools.product(_SEEDS, _EPS)]
_DEMO = Path(__file__).parent / "original/demo_losses.csv"
_LOSS = "exact_train_loss"


def study(question: str) -> Study:
    return Study(question, lambda _: _RUNS, _report)


def _plateau(run: Any) -> dict[str, float]:
    rows = run.log.rows[run.log.rows["step"].between(run.value / 2, 3 * run.value / 4)]
    rms = rows["norm_total"].median() / math.sqrt(nparam(run.config))
    return {**rows[[_LOSS, "step_share", "frac_eps"]].median(), "decay": run.wd * rms}


def _report(so_far: Runs) -> Report:
    every = averages.with_values(so_far.of(_RUNS), "T")
    has_ended = every["status"].isin(["finished", "diverged"])
    is_whole = has_ended.groupby(every["seed"]).transform("all")
    runs = every[is_whole].reset_index(drop=True)
    if runs.empty:
        return Report(every, ["No seed's runs have ended."], stale=["figure.*", "table.csv"])
    runs = runs.join(pd.DataFrame(map(_plateau, runs.itertuples())))
    effects = paired.compare(runs, "eps", BASELINE_EPS, within=[]).set_index("eps")
    ratios = {eps: paired.effect_text(effect) for eps, effect in effects.iterrows()}
    by_eps = runs.groupby("eps", sort=False)
    plateaus = by_eps[[_LOSS, "step_share", "frac_eps", "decay"]].median()
    measured = runs.dropna(subset=_LOSS)
    power = np.polyfit(np.log(measured["eps"]), np.log(measured[_LOSS]), 1)[0]
    rows: list[Row] = [
        {
            "eps": f"{eps:g}",
            "T by seed": ", ".join(map(time_cell, own["value"], own["is_bound"])),
            "over the baseline's": ratios.get(eps, ""),
            "training loss": cell(plateaus[_LOSS][eps], ".1e"),
            "weights under eps": cell(plateaus["frac_eps"][eps], ".1%"),
            "step share": cell(plateaus["step_share"][eps], ".3f"),
            "wd x rms": cell(plateaus["decay"][eps], ".3f"),
        }
        for eps, own in by_eps
    ]
    holds = [
        (plateaus["step_share"] / plateaus["decay"]).between(0.5, 2).all(),
        0.9 <= power <= 1.1,
        (effects["effect"].between(0.8, 1.25) & (effects["bound"] == "exact")).all(),
    ]
    page: list[str | list[Row]] = [
        "The ratio is paired by seed, with its 95% interval. The last four columns are medians on "
        "the plateau, from a half to three quarters of T. A weight is under eps if its sqrt(v) is.",
        rows,
        f"The plateau's loss goes as eps to the power {power:.2f}.",
        "## Predictions",
        scored(_PREDICTIONS, holds) if is_whole.all() else "The runs have not ended.",
        "## Beside TransformerLens's demo",
        "Its one seed, and the range of our seeds at eps 1e-8 that reached that step.",
        _beside_the_demo(runs[runs["eps"] == 1e-8]),
        *summed_share.section(summed_share.with_baselines(runs, [])),
    ]
    table = runs[["eps", "seed", "T", "censored", *plateaus.columns, "tag"]]
    return Report(every, page, {"figure": _figure(runs)}, {"table": table})


def _beside_the_demo(runs: pd.DataFrame) -> list[Row]:
    ours, rows = pd.concat(log.rows for log in runs["log"]), list[Row]()
    for demo in pd.read_csv(_DEMO).itertuples():
        there = ours[ours["step"] == demo.step + 1]  # it counts from 0
        if there.empty:
            break
        row: Row = {"step": demo.step + 1, "seeds": len(there)}
        for name, column, spec in (("train_loss", _LOSS, ".1e"), ("test_loss", "test_loss", ".3g")):
            row[f"its {name}"] = cell(getattr(demo, name), spec)
            row[f"our {name}"] = (
                f"{cell(there[column].min(), spec)} to {cell(there[column].max(), spec)}"
            )
        rows.append(row)
    return rows


def _figure(runs: pd.DataFrame) -> Figure:
    figure, axes = plot.panels(3, size=(3.3, 3.2))
    panels = {
        "test_acc": "test accuracy",
        _LOSS: "training loss (nats)",
        "step_share": "step share",
    }
    for ax, (column, label) in zip(axes, panels.items(), strict=True):
        for eps, colour in zip(_EPS, (plot.PALETTE[2], plot.BLUE, plot.ORANGE), strict=True):
            for log in runs["log"][runs["eps"] == eps]:
                ax.plot(log.rows["step"], log.rows[column], color=colour, linewidth=0.8)
            ax.plot([], [], color=colour, label=f"eps {eps:g}, a line for each seed")
        ax.set(xlabel="step", ylabel=label, yscale="log" if column == _LOSS else "linear")
        ax.locator_params("x", nbins=4)
    axes[-1].set_ylim(0, 1.05)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
