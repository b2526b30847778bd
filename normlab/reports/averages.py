"""What each run counts as, and the mean over seeds with its interval. Pure functions."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import stdtrit

# A column of tuned runs: the search that chose each one's settings. No flag can have this name.
SEARCH = "search number"
_STOPPED = ["diverged", "failed", "unfinished", "missing", "unreadable"]


class Interval(NamedTuple):
    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def columns(self, name: str) -> dict[str, float]:
        return {f"{name}_{end}": value for end, value in self._asdict().items()}


def standard_errors_in_margin(count: int) -> float:
    """How far a 95% interval reaches to each side of the mean of this many values."""
    return stdtrit(count - 1, 0.975)


def mean_interval(values: ArrayLike) -> Interval:
    """The mean, with its 95% t-interval if there are two values or more."""
    numbers = np.asarray(values, dtype=float)
    if len(numbers) < 2:
        return Interval(numbers.mean() if len(numbers) else math.nan)
    margin = standard_errors_in_margin(len(numbers)) * numbers.std(ddof=1) / math.sqrt(len(numbers))
    return Interval(numbers.mean(), numbers.mean() - margin, numbers.mean() + margin)


def searches_of(runs: pd.DataFrame) -> pd.Series | None:
    """The search behind each of these runs, or else behind its baseline. None if neither is tuned.

    The runs of one search share its luck, so they are averaged, and then count as one.
    """
    for name in (SEARCH, f"{SEARCH}_base"):
        if name in runs and len(runs) and runs[name].notna().all():
            return runs[name]
    return None


def independent(values: np.ndarray, searches: pd.Series | None) -> np.ndarray:
    """The values that an interval rests on: each search's mean, or with no searches each seed's."""
    if searches is None:
        return values
    return np.array([values[(searches == one).to_numpy()].mean() for one in searches.unique()])


def with_values(runs: pd.DataFrame, y: str) -> pd.DataFrame:
    """The runs with each one's `value` of `y`. A censored T is its last step, and `is_bound`.

    `why_none` is empty, or says why a run has no value. Where no log has given a `T_spacing`, it
    is the largest that the values allow.
    """
    others = runs.reindex(columns=["censored", "last_step", "status", "T_spacing"])
    values = runs[y].astype(float)
    is_bound = others["censored"].isin([True]) & (y == "T")
    values = values.mask(is_bound & values.isna(), others["last_step"].astype(float))
    has_stopped = others["status"].isin(_STOPPED)
    why_none = np.select([has_stopped, ~np.isfinite(values)], [others["status"], "no value"], "")
    values = values.where(why_none == "")
    spacing = others["T_spacing"].astype(float).fillna(_divisor(values[~is_bound]))
    return runs.assign(value=values, is_bound=is_bound, why_none=why_none, T_spacing=spacing)


def unrounded(runs: pd.DataFrame, suffix: str = "") -> tuple[float, float]:
    """The least and the most that the mean of log T may be, for one arm's seeds.

    A run met its goal in the gap before its T. If all seeds have one T, that may be anywhere in the
    gap. The fewer of them share one, the nearer to its middle they are on average.
    """
    times, is_bound, spacing = (
        runs[name + suffix].to_numpy(float) for name in ("value", "is_bound", "T_spacing")
    )
    reached = is_bound == 0
    # Times that are not whole rows of the log apart show that the loop checked more often.
    gap = _divisor([*spacing[reached], *np.diff(times[reached])])
    share = max(Counter(times[reached]).values(), default=0) / max(1, reached.sum())
    ends = (times - reached * gap * (1 + side * share) / 2 for side in (1, -1))
    early, late = (np.log(np.maximum(end, np.minimum(times, 1))).mean() for end in ends)
    return early, late


def _divisor(numbers: Iterable[float]) -> int:
    """The greatest common divisor of these numbers, or 0 unless they are whole."""
    known = [number for number in numbers if not math.isnan(number)]
    return 0 if any(number % 1 for number in known) else math.gcd(*map(int, known))


def mean_of(runs: pd.DataFrame, y: str) -> dict[str, Any]:
    """The mean over one arm's seeds, given the result of `with_values`. For T it is geometric.

    A censored run makes it a bound. A run with no value leaves none, since the mean of the others
    would be that of the survivors.
    """
    values = runs["value"].to_numpy()
    is_bound = runs["is_bound"].to_numpy()
    searches = searches_of(runs.filter([SEARCH]))
    mean, low, high = mean_interval(independent(values, searches))
    if y == "T":
        with np.errstate(all="ignore"):
            mean, low, high = np.exp(mean_interval(independent(np.log(values), searches)))
            low = np.minimum(low, np.exp(unrounded(runs)[0]))
    if is_bound.any() or math.isclose(low, high):  # seeds that agree give no measure of the error
        low = high = math.nan
    return {
        "seeds": len(runs),
        "reached": (~is_bound & ~np.isnan(values)).sum(),
        "value": mean,
        "value_low": low,
        "value_high": high,
        "is_bound": is_bound.any(),
        "why_none": ", ".join(sorted(set(runs["why_none"]) - {""})),
    }


def means(runs: pd.DataFrame, keys: list[str], y: str) -> pd.DataFrame:
    """A row for each combination of the `keys`, with its `mean_of`."""
    rows = []
    for _, own in runs.groupby(keys, dropna=False, sort=False):
        rows.append({name: own[name].iloc[0] for name in keys} | mean_of(own, y))
    return pd.DataFrame(rows)
