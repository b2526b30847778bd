"""Predict a knee from short runs well below it: pure functions over a variant's runs.

Logits grow as N³ through three layers, so the least gradient up to T falls as
log10 grad_rms = INTERCEPT - slope N³. The knee is where that line comes down to LEVEL eps.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from normlab.clamp.settings import ClampSettings
from normlab.knee.knee import BASELINE_EPS

# Fitted to the width sweep, and fixed before the study `law` was run. See `fit`.
INTERCEPT = -2.1
LEVEL = 0.4
FLOOR = 1e-9  # rounding keeps grad_rms near this, unless the gradient is exact
_CLEAR_OF_FLOOR = 3 * FLOOR
_SATURATED = 1e-6  # a run that does not grok, with a gradient under this, has too large a norm
_PILOTS = 2
_MOST_TRIES = 6


class Prediction(NamedTuple):
    knee: float  # NaN while there is none, and infinite if the law expects no knee
    pilots: pd.DataFrame  # every run that was tried
    next_norm: float | None  # of the pilot that is still needed


def predict(baselines: pd.DataFrame, settings: ClampSettings) -> Prediction:
    """`baselines` are one seed's runs at the baseline eps, and `settings` the variant's at its own.

    The pilots are those of them that this rule picks, so later runs never change the prediction.
    """
    ended = baselines[baselines["status"] != "unfinished"].drop_duplicates("N").set_index("N")
    tried: list[float] = []
    usable: list[float] = []
    norm = _tidy(0.75 * rough_knee(settings))
    while len(usable) < _PILOTS and len(tried) < _MOST_TRIES:
        if norm not in ended.index:
            return Prediction(math.nan, ended.loc[tried], norm)
        tried.append(norm)
        run = ended.loc[norm]
        if run["censored"] == 0 and _CLEAR_OF_FLOOR < least_gradient(run) < 10**INTERCEPT:
            usable.append(norm)
        if usable:  # where the gradient should end near 1e-6: far down the line, yet off the floor
            line = _slope(ended.loc[usable])
            norms = [share * _norm_at(1e-6, line) for share in (1, 0.9, 1.1, 0.8, 1.2, 0.7, 1.3)]
        else:
            factor = 0.8 if run["min_grad_rms"] < _SATURATED else 1.25
            norms = [norm * factor**power for power in range(1, _MOST_TRIES + 2)]
        norm = next((one for one in map(_tidy, norms) if one not in tried), norm)

    if not usable:
        return Prediction(math.nan, ended.loc[tried], None)
    if LEVEL * settings.eps < FLOOR and not settings.exact_grad:
        return Prediction(math.inf, ended.loc[tried], None)
    return Prediction(knee_from(ended.loc[usable], settings.eps), ended.loc[tried], None)


def knee_from(pilots: pd.DataFrame, eps: float) -> float:
    """The predicted knee, from baseline runs that grokked, indexed by their norms."""
    return _norm_at(LEVEL * eps, _slope(pilots))


def fit(runs: pd.DataFrame, knee_norm: float, eps: float) -> tuple[float, float]:
    """One variant's own intercept and level, from all of its baseline runs above the floor."""
    grokked = runs[(runs["eps"] == BASELINE_EPS) & (runs["censored"] == 0)]
    gradients = pd.Series([least_gradient(run) for _, run in grokked.iterrows()], grokked.index)
    clear = gradients > _CLEAR_OF_FLOOR
    if grokked["N"][clear].nunique() < 2:
        return math.nan, math.nan
    line = np.polyfit(grokked["N"][clear] ** 3, np.log10(gradients[clear]), 1)
    return line[1], 10 ** float(np.polyval(line, knee_norm**3)) / eps


def least_gradient(run: pd.Series) -> float:
    """Up to T. At a small norm the gradient swings, and its least value is the steadier."""
    rows = run["log"].rows.reindex(columns=["step", "grad_rms"])  # older logs may lack it
    return rows["grad_rms"][rows["step"] <= run["T"]].min()


def _slope(pilots: pd.DataFrame) -> float:
    """The slope of the least-squares line that starts at `INTERCEPT`."""
    cubes = pilots.index.to_numpy(float) ** 3
    falls = INTERCEPT - np.log10(pilots.apply(least_gradient, axis="columns").to_numpy(float))
    return cubes @ falls / (cubes @ cubes)


def _norm_at(gradient: float, slope: float) -> float:
    return max(0, (INTERCEPT - math.log10(gradient)) / slope) ** (1 / 3)


def rough_knee(settings: ClampSettings) -> float:
    """Ref's at eps 1e-8, scaled as the studies `modulus` and `temp` found. It places one pilot."""
    return 85 * (settings.p / 97) ** 0.55 * settings.temp ** (1 / 3)


def _tidy(norm: float) -> float:
    return float(round(norm) if norm >= 10 else f"{norm:.2g}")
