"""Score the original study's claims: pure functions over tables of conditions, or of pairs."""

import itertools
import math

import numpy as np
import pandas as pd
from scipy import stats

from normlab.knee import intervals, knee
from normlab.reports.averages import Interval


def prediction_error(knees: pd.Series, predictor: pd.Series) -> float:
    """Root mean square, of each knee as a multiple of its predictor that fits all the others."""
    products, squares = knees * predictor, predictor**2
    factors = (products.sum() - products) / (squares.sum() - squares)
    return math.sqrt(((knees - factors * predictor) ** 2).mean())


def slope(x: pd.Series, y: pd.Series) -> Interval:
    """Of the least-squares line, with its 95% interval."""
    if len(x) < 3 or x.nunique() < 2:
        return Interval()
    fit = stats.linregress(x.astype(float), y.astype(float))
    margin = stats.t.ppf(0.975, len(x) - 2) * fit.stderr
    return Interval(fit.slope, fit.slope - margin, fit.slope + margin)


def ordering(x: pd.Series, y: pd.Series) -> tuple[int, int]:
    """How many pairs `x` puts in the order of `y`, and how many there are that both order."""
    pairs = itertools.combinations(zip(x, y, strict=True), 2)
    signs = [np.sign((x1 - x2) * (y1 - y2)) for (x1, y1), (x2, y2) in pairs]
    return signs.count(1), len(signs) - signs.count(0)


def separation(pairs: pd.DataFrame, values: pd.Series) -> float:
    """The chance that a slowed run has a smaller value than one that is not. Ties count half."""
    below, above = intervals.sides(pairs)
    if not below.any() or not above.any():
        return math.nan
    wins = stats.mannwhitneyu(values[below].astype(float), values[above].astype(float)).statistic
    return wins / (below.sum() * above.sum())


def timing_scores(pairs: pd.DataFrame) -> dict[str, float]:
    """From rows of `knee.timing`. The rule allows no ratio from 1.4 to 2; its side of 1.5 does."""
    scored = pairs[pairs["rule"].notna()]
    below, above = intervals.sides(scored)
    return {
        "pairs": len(pairs),
        "scored": len(scored),
        "holds": (scored["rule"] == "holds").sum(),
        "right_side": above.where(scored["lateness"] <= knee.EARLY, below).sum(),
        "by_lateness": separation(pairs, pairs["lateness"].astype(float).fillna(np.inf)),
        "by_least_grad": separation(pairs, pairs["min_grad_rms"] / pairs["eps"]),
    }
