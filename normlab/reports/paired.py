"""What did one setting do? Compare each run with its seed's baseline. Pure functions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from normlab.reports.reader import set_up_columns
from normlab.support.cli import require, suggestion

# Columns that this folder adds to a table of runs. A user's flag may have any of these names.
_ADDED = ["n", "effect", "low", "high", "bound", "value", "is_bound", "diverged", "seeds"]
_ADDED += ["line", "row", "column", "place"]  # of a figure


def unshadowed(name: str) -> str:
    return f"{name} (setting)" if name in _ADDED else name


class Interval(NamedTuple):
    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def columns(self, name: str) -> dict[str, float]:
        return {f"{name}_{end}": value for end, value in self._asdict().items()}


def mean_interval(values: ArrayLike) -> Interval:
    """The mean, with its 95% t-interval if there are two values or more."""
    numbers = np.asarray(values, dtype=float)
    if len(numbers) < 2:
        return Interval(numbers.mean() if len(numbers) else math.nan)
    margin = stdtrit(len(numbers) - 1, 0.975) * numbers.std(ddof=1) / math.sqrt(len(numbers))
    return Interval(numbers.mean(), numbers.mean() - margin, numbers.mean() + margin)


def compare(
    runs: pd.DataFrame,
    by: str = "eps",
    baseline: Any = 1e-16,
    y: str = "T",
    within: Sequence[str] | str | None = None,
) -> pd.DataFrame:
    """The effect on `y` of each value of `by`, against `baseline`, from runs that share a seed.

    `runs` has a row per run, and `within` names the columns of a set-up. The result has a row for
    each set-up and value, with the number of pairs `n`, and `effect` with its 95% interval from
    `low` to `high`. For T the effect is the geometric mean of the ratios, and otherwise the mean
    difference. `bound` is `exact`, `lower` or `upper` if censored runs limit it, or `undecided`.
    """
    is_named = within is not None
    within = [within] if isinstance(within, str) else within
    names = [one for one in within or [] if one != by] if is_named else set_up_columns(runs, y)
    names = [name for name in names if name not in (by, y, "seed")]
    for name in (by, y, "seed", *names):
        known = map(str, runs.columns)
        require(name in runs, f"these runs have no column `{name}`{suggestion(name, known)}")
    require(by not in ("seed", y), f"{by} cannot be compared with itself; name a setting")
    _check_censoring(runs, y)
    if not is_named:
        names = [name for name in names if runs[name].nunique(dropna=False) > 1]

    runs = runs.assign(**{unshadowed(name): runs[name] for name in (*names, by)})
    names, by = list(map(unshadowed, names)), unshadowed(by)
    runs = with_values(runs, y).reset_index(drop=True)
    if (repeats := runs.duplicated([*names, by, "seed"])).any():
        run = runs[repeats].iloc[0]
        message = f"seed {run['seed']} occurs twice with {by} {run[by]} in one set-up"
        require(False, f"{message}; drop one run, or name what sets them apart in `within`")
    is_baseline = runs[by].map(lambda value: _is_same(value, baseline)).astype(bool)
    require(is_baseline.any(), f"no run has {by} {baseline}, to compare the others with")
    require(not is_baseline.all(), f"every run has {by} {baseline}; train some with another")

    # A run with no partner stays, so that a set-up with no pairs is shown as such.
    keys, values = [*names, "seed"], ["value", "is_bound"]
    pairs = runs[~is_baseline][[*keys, by, *values]].merge(
        runs[is_baseline][[*keys, *values]], "left", keys, suffixes=("", "_base"), indicator=True
    )
    rows = []
    for _, own in pairs.groupby([*names, by], dropna=False, sort=False):
        set_up = {name: own[name].iloc[0] for name in (*names, by)}
        rows.append(set_up | effect_of(own[own["_merge"] == "both"], is_ratio=y == "T"))
    return pd.DataFrame(rows)


def _check_censoring(runs: pd.DataFrame, y: str) -> None:
    """A mark that went unseen would pass a budget off as a result."""
    marks = runs.reindex(columns=["censored"])["censored"].dropna()
    require(marks.isin([True, False]).all(), "the column `censored` must hold True or False")
    require(
        "T" in runs or not marks.any(),
        f"`censored` is about T; rename `{y}` to T if it is a time, or else drop `censored`",
    )


def with_values(runs: pd.DataFrame, y: str) -> pd.DataFrame:
    """Adds `value`, which for a censored run's T is its last step, and `is_bound`.

    A run that diverged or has not finished has no value.
    """
    others = runs.reindex(columns=["censored", "last_step", "status"])
    values = runs[y].astype(float)
    is_bound = others["censored"].eq(True) & (y == "T")
    values = values.mask(is_bound & values.isna(), others["last_step"].astype(float))
    has_none = others["status"].isin(["diverged", "unfinished"]) | ~np.isfinite(values)
    return runs.assign(value=values.mask(has_none), is_bound=is_bound)


def effect_of(pairs: pd.DataFrame, *, is_ratio: bool) -> dict[str, Any]:
    """From `value` and `is_bound`, and the baselines' `value_base` and `is_bound_base`."""
    values, baselines = pairs["value"], pairs["value_base"]
    with np.errstate(all="ignore"):
        gaps = np.log(values / baselines) if is_ratio else values - baselines
    may_be_larger, may_be_smaller = pairs["is_bound"].any(), pairs["is_bound_base"].any()
    # Dropping a pair that has no value would drop the extremes.
    if pairs.empty or not np.isfinite(gaps).all() or (may_be_larger and may_be_smaller):
        found, bound = Interval(), "undecided"
    elif may_be_larger:
        found, bound = mean_interval(gaps)._replace(high=math.inf), "lower"
    elif may_be_smaller:
        found, bound = mean_interval(gaps)._replace(low=-math.inf), "upper"
    else:
        found, bound = mean_interval(gaps), "exact"
    effect, low, high = np.exp(found) if is_ratio else found
    return {"n": len(pairs), "effect": effect, "low": low, "high": high, "bound": bound}


def _is_same(value: Any, wanted: Any) -> bool:
    if wanted is None:
        return pd.isna(value) is True
    if isinstance(value, float) and isinstance(wanted, int | float):
        return math.isclose(value, wanted, rel_tol=1e-12)  # a CSV parser may be off in a last digit
    return value is not pd.NA and bool(value == wanted)


def effect_text(row: Mapping[str, Any]) -> str:
    """Of one of `compare`'s rows, as in `1.52 [1.31, 1.76]`."""
    if row["bound"] == "undecided":
        return "-"
    sign = {"lower": ">= ", "upper": "<= "}.get(row["bound"], "")
    ends = f" [{row['low']:.3g}, {row['high']:.3g}]" if row["n"] > 1 else ""
    return f"{sign}{row['effect']:.3g}{ends}"


def verdict(row: Mapping[str, Any], y: str) -> str:
    if row["n"] < 2:
        return "undecided: it needs two seeds that have both runs"
    if row["bound"] == "undecided":
        return "undecided: runs are censored on both sides, or one has no usable value"
    level, more, less = (1, "slower", "faster") if y == "T" else (0, "higher", "lower")
    if row["low"] > level:
        return more
    if row["high"] < level:
        return less
    if row["bound"] == "exact":
        return "no clear effect"
    # Once the bound itself shows an effect, a longer run would only widen the interval.
    is_past = row["effect"] > level if row["bound"] == "lower" else row["effect"] < level
    return f"undecided: it needs more {'seeds' if is_past else 'steps'}"
