"""The search for a model's best learning rate, and what it shows."""

import math
from collections.abc import Sequence

import pandas as pd

from normlab.studies.runner import Changes, Runs, have_ended

# Rates rise by about half a decade, so a difference of places here is a ratio of rates.
LADDER = (1e-5, 3e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
FIVE = (0.003, 0.01, 0.03, 0.1, 0.3)


def best(runs: pd.DataFrame, loss: str = "converged_loss") -> float:
    """The rate with the least loss. NaN until all have ended, or if all diverged."""
    losses = runs.set_index("lr").reindex(columns=[loss])[loss].dropna()
    return float(losses.idxmin()) if len(losses) and have_ended(runs) else math.nan


def search(
    run: Changes, start: Sequence[float], so_far: Runs, loss: str = "converged_loss"
) -> tuple[list[Changes], float]:
    """`run` at the rates of `start`, and at more while the best is at an end; and that `best`."""
    low, high = LADDER.index(start[0]), LADDER.index(start[-1])
    while True:
        tried: list[Changes] = [{**run, "lr": lr} for lr in LADDER[low : high + 1]]
        found = best(so_far.of(tried), loss)
        if found == LADDER[low] and low > 0:
            low -= 1
        elif found == LADDER[high] and high < len(LADDER) - 1:
            high += 1
        else:
            return tried, found


def predicted(small: float, wide: float, deep: float) -> float:
    """The best rate of a wide and deep model, if width and depth each move it as they did alone."""
    if math.isnan(small + wide + deep):
        return math.nan
    rung = LADDER.index(wide) + LADDER.index(deep) - LADDER.index(small)
    return LADDER[min(max(rung, 0), len(LADDER) - 1)]


def sensitivity(runs: pd.DataFrame, vocabulary_size: int) -> float:
    """The mean loss over the five rates, less the best of any rate, as in arXiv 2309.14322.

    No loss counts for more than a uniform guess's, and a diverged run counts as that.
    """
    if not have_ended(runs):
        return math.nan
    ceiling = math.log(vocabulary_size)
    losses = runs.set_index("lr")["converged_loss"].fillna(ceiling).clip(upper=ceiling)
    return float(losses[list(FIVE)].mean() - losses.min())
