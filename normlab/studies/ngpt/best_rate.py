"""The search for a model's best learning rate, and what it shows. Pure functions."""

import math
from collections.abc import Callable, Sequence

import pandas as pd

# Rates rise by about half a decade, so a difference of places here is a ratio of rates.
LADDER = (1e-5, 3e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
FIVE = (0.003, 0.01, 0.03, 0.1, 0.3)


def has_ended(runs: pd.DataFrame) -> bool:
    return bool(runs["status"].isin(["finished", "diverged"]).all())


def best(runs: pd.DataFrame, loss: str = "converged_loss") -> float:
    """The rate with the least loss. NaN until all have ended, or if all diverged."""
    losses = runs.set_index("lr").reindex(columns=[loss])[loss].dropna()
    return float(losses.idxmin()) if len(losses) and has_ended(runs) else math.nan


def bracketed(start: Sequence[float], best_of: Callable[[list[float]], float]) -> list[float]:
    """`start`, and further rungs for as long as the best rate is at an end."""
    low, high = LADDER.index(start[0]), LADDER.index(start[-1])
    while True:
        rates = list(LADDER[low : high + 1])
        found = best_of(rates)
        if found == rates[0] and low > 0:
            low -= 1
        elif found == rates[-1] and high < len(LADDER) - 1:
            high += 1
        else:
            return rates


def predicted(small: float, wide: float, deep: float) -> float:
    """For a model that is both wide and deep: each moves the best rate as it did alone."""
    if math.isnan(small + wide + deep):
        return math.nan
    rung = LADDER.index(wide) + LADDER.index(deep) - LADDER.index(small)
    return LADDER[min(max(rung, 0), len(LADDER) - 1)]


def sensitivity(runs: pd.DataFrame, vocabulary_size: int) -> float:
    """That of arXiv 2309.14322: the mean loss over the five rates, less the best of any rate.

    No loss counts for more than a uniform guess's, and a diverged run counts as that.
    """
    if not has_ended(runs):
        return math.nan
    ceiling = math.log(vocabulary_size)
    losses = runs.set_index("lr")["converged_loss"].fillna(ceiling).clip(upper=ceiling)
    return float(losses[list(FIVE)].mean() - losses.min())
