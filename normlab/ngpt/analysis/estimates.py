"""What the nGPT control studies estimate: pure functions over a table with a row per run."""

import itertools
import math

import numpy as np
import pandas as pd
from scipy.special import stdtrit


def seed_noise(runs: pd.DataFrame) -> tuple[float, int]:
    """Converged loss's standard deviation within a size, pooled, and its degrees of freedom."""
    losses = runs.dropna(subset="converged_loss").groupby(["width", "depth"])["converged_loss"]
    freedom = int((losses.count() - 1).sum())
    squares = (losses.var(ddof=0) * losses.count()).sum()
    return math.sqrt(squares / freedom) if freedom else math.nan, freedom


def depth_differences(runs: pd.DataFrame) -> pd.DataFrame:
    """Each deeper size's mean loss less a shallower one's, with the margin of a 95% t-interval."""
    noise, freedom = seed_noise(runs)
    rows = []
    for width, own in runs.dropna(subset="converged_loss").groupby("width"):
        by_depth = own.groupby("depth")["converged_loss"]
        for (shallow, base), (deep, losses) in itertools.combinations(by_depth, 2):
            margin = stdtrit(freedom, 0.975) * noise * math.sqrt(1 / len(base) + 1 / len(losses))
            rows.append((width, shallow, deep, losses.mean() - base.mean(), margin))
    return pd.DataFrame(rows, columns=["width", "shallow", "deep", "difference", "margin"])


def over_best_smaller(runs: pd.DataFrame) -> list[float]:
    """Each run's loss less the least among the other sizes that are no wider and no deeper."""
    gaps = []
    for run in runs.itertuples():
        within = (runs["width"] <= run.width) & (runs["depth"] <= run.depth)
        smaller = within & ((runs["width"] < run.width) | (runs["depth"] < run.depth))
        gaps.append(run.converged_loss - runs["converged_loss"][smaller].min())
    return gaps


def alphas(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each learned alpha of each finished run."""
    rows = [
        (run.alpha_init, run.depth, ("attention", "mlp")[int(name[-1])], value)
        for run in runs[runs["status"] == "finished"].itertuples()
        for name, value in run.log.record["outcome"].get("gains", {}).items()
        if ".alphas." in name
    ]
    return pd.DataFrame(rows, columns=["alpha_init", "depth", "sub", "alpha"])


def depth_exponent(alphas: pd.DataFrame) -> float:
    """The power of the depth that fits the mean absolute alpha best."""
    means = alphas["alpha"].abs().groupby(alphas["depth"]).mean()
    return np.polyfit(np.log(means.index), np.log(means), 1)[0] if len(means) > 1 else math.nan
