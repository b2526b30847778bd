"""How do we compare with nanoGPT, on its own benchmark?"""

import math
from pathlib import Path

import pandas as pd

from normlab.reports import averages, plot, sweep_figure, sweep_table
from normlab.studies.ngpt import best_rate, reports
from normlab.studies.runner import Changes, Report, Runs, Study

# The CPU example in the README of karpathy/nanoGPT, and the loss that it gives there.
_NANOGPT_SHAPE = dict(width=128, depth=4, heads=4, head_dim=32, context=64, batch_size=12)
_NANOGPT_DATA = dict(dataset="shakespeare", val_frac=0.1, steps_per_epoch=20)
_NANOGPT_LR, _NANOGPT_LOSS = 0.001, 1.88
_FIRST_RATES = {"simple": (0.003, 0.01, 0.03), "gpt": (_NANOGPT_LR, 0.003, 0.01)}
_SEEDS = range(3)


def study(question: str, shakespeare: Path | None) -> Study:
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

    return reports.study(question, _report, needs)


def _report(runs: pd.DataFrame) -> Report:
    valued = averages.with_values(runs, "heldout_loss")
    axes = sweep_figure.Axes("lr", "heldout_loss", by="arch", panels=[])
    figure, point = sweep_figure.curves(valued, axes), (_NANOGPT_LR, _NANOGPT_LOSS)
    figure.axes[0].plot(*point, "s", color=plot.GREY)
    figure.axes[0].annotate("nanoGPT's README", point, (7, -3), textcoords="offset points")
    caption = (
        "Tiny shakespeare at the shape and length of nanoGPT's CPU example, whose README gives "
        f"{_NANOGPT_LOSS} at a rate of {_NANOGPT_LR}. The loss is over the whole last tenth of the "
        "text. Seed 0 chose each arch's best rate."
    )
    means = sweep_table.points(valued, axes)
    return Report(runs, [caption, means, reports.run_table(runs)], {"figure": figure})
