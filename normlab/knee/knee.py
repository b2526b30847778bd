"""From grokking times to the knee and its error bars: pure functions over runs, or their pairs."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from normlab.reports.averages import Interval, mean_interval

BASELINE_EPS = 1e-16  # too small to matter
KNEE_RATIO = 1.5
LEAST_SEEDS = 3  # two that fall between the same norms would pass for no spread at all
SCALES = ("wc_50", "wc_99", "init_norm")  # a free run's norms, which the knee might follow


def pair_runs(runs: pd.DataFrame, eps: float, baseline_eps: float) -> pd.DataFrame:
    """Each run at `eps` that has a baseline at `baseline_eps`, whose columns end in `_base`."""
    studied, baseline = (runs[runs["eps"] == value] for value in (eps, baseline_eps))
    return studied.merge(baseline, on=["variant", "N", "seed"], suffixes=("", "_base"))


def ratios(pairs: pd.DataFrame) -> pd.Series:
    return pairs["T"] / pairs["T_base"].where(pairs["T_base"] > 0)


def sides(pairs: pd.DataFrame, threshold: float = KNEE_RATIO) -> tuple[pd.Series, pd.Series]:
    """Which pairs' ratios are known to be below the threshold, and which to reach it."""
    below = (ratios(pairs) < threshold) & (pairs["censored"] == 0)
    return below, (ratios(pairs) >= threshold) & (pairs["censored_base"] == 0)


def brackets(pairs: pd.DataFrame) -> pd.DataFrame:
    """Each seed's `high`, the smallest N known to be slowed, and `low`, the last N below it."""
    below, above = sides(pairs)
    norms = pairs["N"].astype(float)
    seeds = pairs["seed"]
    high = norms.where(above).groupby(seeds).min()
    low = norms.where(below & ~(norms > seeds.map(high))).groupby(seeds).max()
    return pd.DataFrame({"low": low, "high": high})


def pooled(pairs: pd.DataFrame) -> pd.DataFrame:
    """One variant's seeds as if they were one, whose ratio at each N is that of their mean T."""
    how = {"T": "sum", "T_base": "sum", "censored": "max", "censored_base": "max"}
    return pairs.groupby("N", as_index=False).agg(how).assign(seed=0)


def grid_bracket(pairs: pd.DataFrame) -> pd.Series:
    """The bracket of the pooled seeds, whose `high` is the grid knee."""
    return brackets(pooled(pairs)).reindex([0]).iloc[0]


def t_interval(lows: ArrayLike, highs: ArrayLike) -> Interval:
    """The 95% interval of the mean of values that each lie somewhere from a low to a high.

    A value that lacks either leaves no interval: dropping it would drop the extremes.
    """
    ends = np.array([lows, highs], dtype=float)
    if ends.shape[1] < LEAST_SEEDS or np.isnan(ends).any():
        return Interval()
    low, high = mean_interval(ends[0]), mean_interval(ends[1])
    return Interval((low.mean + high.mean) / 2, low.low, high.high)


def knee_interval(by_seed: pd.DataFrame) -> Interval:
    return t_interval(by_seed["low"], by_seed["high"])


def why_none(by_seed: pd.DataFrame) -> str | None:
    """Why these brackets give no interval."""
    if len(by_seed) < LEAST_SEEDS:
        return f"it needs {LEAST_SEEDS} seeds with both eps, and has {len(by_seed)}"
    loose = ", ".join(str(seed) for seed in by_seed.index[by_seed.isna().any(axis=1)])
    return f"the knee of seed {loose} is not bracketed" if loose else None


def estimates(by_seed: pd.DataFrame, free: pd.DataFrame) -> dict[str, float]:
    """The knee, each of `SCALES`, and the knee over each, which pairs a seed with its free run."""
    knee = knee_interval(by_seed)
    free = free.set_index("seed")
    row = {"seeds": len(by_seed), **knee.columns("knee"), "free_seeds": len(free)}
    shared = by_seed.index.intersection(free.index if pd.notna(knee.mean) else [])
    for scale in SCALES:
        row |= t_interval(free[scale], free[scale]).columns(scale)
        over = by_seed.loc[shared].div(free.loc[shared, scale], axis=0)
        row |= knee_interval(over).columns(f"knee_over_{scale}")
    return row
