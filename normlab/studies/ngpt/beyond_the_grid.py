"""Does alpha = 1 / L hold beyond the grid?"""

import pandas as pd

from normlab.reports import plot
from normlab.studies.ngpt import figures
from normlab.studies.ngpt.reports import AFTER_WARMUP, LOSS, run_table
from normlab.studies.runner import Report


def over_best_smaller(runs: pd.DataFrame) -> list[float]:
    """Each run's loss less the least among the other sizes that are no wider and no deeper."""
    gaps = []
    for run in runs.itertuples():
        within = (runs["width"] <= run.width) & (runs["depth"] <= run.depth)
        smaller = within & ((runs["width"] < run.width) | (runs["depth"] < run.depth))
        gaps.append(run.converged_loss - runs["converged_loss"][smaller].min())
    return gaps


def report(runs: pd.DataFrame) -> Report:
    """Training loss beside validation loss, which tells overfitting from instability."""
    figure, axes = plot.panels(2, size=(3.8, 3.2))
    for run, colour in zip(figures.with_rows(runs), plot.PALETTE, strict=False):
        rows = run.log.rows.query(AFTER_WARMUP)
        axes[0].plot(rows["step"], rows["train_loss"], color=colour)
        axes[1].plot(
            "step", "val_loss", data=rows, color=colour, label=f"{run.width} x {run.depth}"
        )
    for ax, name in zip(axes, ("training", "validation"), strict=True):
        ax.set(xlabel="step, after the warm-up", ylabel=f"{name} {LOSS}")
    axes[1].sharey(axes[0])
    axes[0].autoscale()
    if axes[1].lines:
        figure.legend(loc="outside lower center", ncols=5)
    runs = runs.assign(over_smaller=over_best_smaller(runs))
    return Report(runs, run_table(runs, gap="over_smaller"), {"figure": figure})
