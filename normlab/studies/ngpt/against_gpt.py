"""Does nGPT beat an ordinary transformer, when each has its best learning rate?"""

import math
from pathlib import Path

import pandas as pd

from normlab.reports import plot, sweep_report
from normlab.reports.sweep_report import Axes, curves
from normlab.studies.ngpt import best_rate, reports
from normlab.studies.runner import Changes, Report, Runs, Study
from normlab.support.tables import Row, cell

_ARCHS = ("simple", "full", "gpt")
_SEARCHED = ((32, 4), (128, 4), (32, 12))  # small, wide and deep
_LARGE = {"width": 128, "depth": 12}

# The CPU example in the README of karpathy/nanoGPT, and the loss that it gives there.
_NANOGPT_SHAPE = dict(width=128, depth=4, heads=4, head_dim=32, context=64, batch_size=12)
_NANOGPT_DATA = dict(dataset="shakespeare", val_frac=0.1, steps_per_epoch=20)
_NANOGPT_LR = 0.001
_NANOGPT_LOSS = 1.88
_FIRST_RATES = {"simple": (0.003, 0.01, 0.03), "gpt": (_NANOGPT_LR, 0.003, 0.01)}
_SEEDS = range(3)


def rates(so_far: Runs) -> list[Changes]:
    """Each arch's best at three sizes, and its transfer to a fourth."""
    runs: list[Changes] = []
    for arch in _ARCHS:
        best_rates = []
        for width, depth in _SEARCHED:
            run = {"width": width, "depth": depth, "arch": arch}
            tried, best = best_rate.search(run, best_rate.FIVE, so_far)
            runs += tried
            best_rates.append(best)
        if not math.isnan(lr := best_rate.predicted(*best_rates)):
            runs.append(_LARGE | {"arch": arch, "lr": lr})
    return runs


def rates_report(so_far: Runs) -> Report:
    runs = reports.judged(rates(so_far), so_far)
    vocabulary_size = so_far.settings({}).vocabulary_size
    searched = runs[runs["size"] != "{width} x {depth}".format(**_LARGE)]
    best: list[Row] = []
    for (arch, size), own in searched.groupby(["arch", "size"], sort=False):
        row: Row = {"arch": arch, "size": size, "best rate": cell(best_rate.best(own))}
        row["converged loss"] = cell(own["converged_loss"].min(), ".3f")
        best.append(row | {"sensitivity": cell(best_rate.sensitivity(own, vocabulary_size), ".3f")})
    caption = (
        f"Sensitivity is the mean loss over the five rates from {best_rate.FIVE[0]} to "
        f"{best_rate.FIVE[-1]}, less the best loss. A loss counts for at most "
        f"ln {vocabulary_size}, as a diverged run does. At 128 x 12 the study tries one rate: "
        "that of 128 x 4, moved by as many steps of the search as lie between those of 32 x 4 and "
        "32 x 12."
    )
    figure = curves(searched, Axes("lr", "converged_loss", by="arch", panels=["size"]))
    return Report(runs, [caption, best, reports.run_table(runs)], {"figure": figure})


def beside_nanogpt(question: str, shakespeare: Path | None) -> Study:
    shared = _NANOGPT_SHAPE | _NANOGPT_DATA | ({"text": shakespeare} if shakespeare else {})

    def tuned(arch: str, so_far: Runs) -> list[Changes]:
        """Seed 0 at each rate, and then the other seeds at the best."""
        run = shared | {"arch": arch}
        tried, lr = best_rate.search(run, _FIRST_RATES[arch], so_far, "heldout_loss")
        if math.isnan(lr):
            return tried
        return [*tried, *(run | {"lr": lr, "seed": seed} for seed in _SEEDS)]

    def needs(so_far: Runs) -> list[Changes]:
        untuned = [shared | {"seed": seed} for seed in _SEEDS]
        return [*untuned, *tuned("simple", so_far), *tuned("gpt", so_far)]

    return reports.study(question, _nanogpt_report, needs)


def _nanogpt_report(runs: pd.DataFrame) -> Report:
    axes = Axes("lr", "heldout_loss", by="arch")
    figure = curves(runs, axes)
    point = (_NANOGPT_LR, _NANOGPT_LOSS)
    figure.axes[0].plot(*point, "s", color=plot.GREY)
    figure.axes[0].annotate("nanoGPT's README", point, (7, -3), textcoords="offset points")
    caption = (
        "Tiny shakespeare at the shape and length of nanoGPT's CPU example, whose README gives "
        f"{_NANOGPT_LOSS} at a rate of {_NANOGPT_LR}. The loss is over the whole last tenth of the "
        "text. Seed 0 chose each arch's best rate."
    )
    means = sweep_report.table(runs, axes)
    return Report(runs, [caption, means, reports.run_table(runs)], {"figure": figure})
