"""What did one setting do? Compare each run with its seed's baseline. Pure functions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from normlab.reports.averages import (
    SEARCH,
    Interval,
    independent,
    mean_interval,
    mean_of,
    searches_of,
    unrounded,
    with_values,
)
from normlab.reports.reader import SETTING, doubtful_columns, outcome_column, set_up_columns
from normlab.support.cli import UserError, require, suggestion

_EFFECT = ["n", "effect", "low", "high", "bound", "verdict"]
# Columns that this folder adds to a table of runs. A user's flag may have any of these names.
_ADDED = [*_EFFECT, "value", "value_low", "value_high", "is_bound", "why_none", "seeds", "reached"]
_ADDED += ["line", "place", "note", "trials", "searches", "failed"]  # of figures and of tuning
NO_BASELINE = "undecided: no baseline has the same"


def unshadowed(name: str) -> str:
    return name + SETTING if name in _ADDED else name


class Comparison(NamedTuple):
    """An arm is the runs of one set-up at one value of `by`."""

    arms: pd.DataFrame  # the `keys`, `mean_of` and `effect_of`; a baseline's verdict is `baseline`
    runs: list[pd.DataFrame]  # of each arm, with the `effect` of each that has a baseline
    keys: list[str]  # the columns of a set-up, and last `by`
    baseline: Any
    y: str

    @property
    def effects(self) -> pd.DataFrame:
        """The arms that are no baseline."""
        return self.arms[self.arms["verdict"] != "baseline"]


def compare(
    runs: pd.DataFrame,
    by: str = "eps",
    baseline: Any = 1e-16,
    y: str = "T",
    within: Sequence[str] | str | None = None,
) -> pd.DataFrame:
    """The effect on `y` of each value of `by`, against `baseline`, from runs that share a seed.

    `runs` has a row per run, and `within` names the columns of a set-up. The result has a row for
    each set-up and value, with the number of pairs `n`, `effect` with its 95% interval from `low`
    to `high`, and a `verdict`. For T the effect is the geometric mean of the ratios, and otherwise
    the mean difference. `bound` is `exact`, `lower` or `upper` if censored runs limit it, or
    `undecided`.
    """
    found = comparison(runs, by, baseline, outcome_column(runs, y), within)
    require(len(found.effects), f"every run has {by} {baseline}; train some with another")
    return found.effects[[*found.keys, *_EFFECT]].reset_index(drop=True)


def comparison(
    runs: pd.DataFrame, by: str, baseline: Any, y: str, within: Sequence[str] | str | None
) -> Comparison:
    """What `compare` finds, with each arm's own outcome and its runs, in the order of `runs`."""
    names = _set_up(runs, by, y, within)
    _check_censoring(runs, y)
    # As plain objects, since pandas would group by categories that no run has.
    runs = runs.assign(**{unshadowed(name): runs[name].astype(object) for name in (*names, by)})
    names = list(map(unshadowed, names))
    by = unshadowed(by)
    runs = with_values(runs, y).reset_index(drop=True)
    repeats = runs.duplicated([*names, by, "seed"])
    if repeats.any():
        run = runs[repeats].iloc[0]
        message = f"seed {run['seed']} occurs twice with {by} {run[by]} in one set-up"
        raise UserError(f"{message}; drop one run, or name what sets them apart in `within`")
    is_baseline = runs[by].map(lambda value: _is_same(value, baseline)).astype(bool)
    require(is_baseline.any(), f"no run has {by} {baseline}, to compare the others with")

    shared = [*names, "seed"]
    values = ["value", "is_bound", "why_none", "T_spacing"]
    baselines = runs[is_baseline][[*shared, *values, *runs.filter([SEARCH])]]
    runs = runs.merge(baselines, "left", shared, suffixes=("", "_base"))
    with np.errstate(all="ignore"):
        runs["effect"] = (np.divide if y == "T" else np.subtract)(runs["value"], runs["value_base"])
    arms = []
    groups = [own for _, own in runs.groupby([*names, by], dropna=False, sort=False)]
    for own in groups:
        arm = {name: own[name].iloc[0] for name in (*names, by)} | mean_of(own, y)
        if is_baseline[own.index[0]]:
            arm |= {"n": 0, "effect": math.nan, "verdict": "baseline"}
        else:
            arm |= effect_of(own[own["is_bound_base"].notna()], y)  # the seeds that have both runs
            apart = [name for name in names if not own[name].isin(baselines[name]).any()]
            if apart and not arm["n"]:
                arm["verdict"] = f"{NO_BASELINE} {', '.join(apart)}"
        arms.append(arm)
    return Comparison(pd.DataFrame(arms), groups, [*names, by], baseline, y)


def _set_up(runs: pd.DataFrame, by: str, y: str, within: Sequence[str] | str | None) -> list[str]:
    """The columns in which the two runs of a pair must agree."""
    within = [within] if isinstance(within, str) else within
    named = [] if within is None else list(within)
    for name in (by, y, "seed", *named):
        known = map(str, runs.columns)
        require(name in runs, f"these runs have no column `{name}`{suggestion(name, known)}")
    require(by not in ("seed", y), f"{by} cannot be compared with itself; name a setting")
    if within is None:
        doubtful = [str(name) for name in doubtful_columns(runs, y) if name != by]
        require(
            not doubtful,
            f"cannot tell which of these columns are settings: {', '.join(doubtful)}; name those "
            "that a pair must share in `within`, or give `within=[]` for none",
        )
        within = [name for name in set_up_columns(runs, y) if runs[name].nunique(dropna=False) > 1]
    return [name for name in dict.fromkeys(within) if name not in (by, y, "seed")]


def _check_censoring(runs: pd.DataFrame, y: str) -> None:
    """A mark that went unseen would pass a budget off as a result."""
    marks = runs.reindex(columns=["censored"])["censored"].dropna()
    require(marks.isin([True, False]).all(), "the column `censored` must hold True or False")
    require(
        "T" in runs or not marks.any(),
        f"`censored` is about T; rename `{y}` to T if it is a time, or else drop `censored`",
    )


def _is_same(value: Any, wanted: Any) -> bool:
    if pd.isna(value) is True or pd.isna(wanted) is True:
        return pd.isna(value) is pd.isna(wanted)
    if isinstance(value, float) and isinstance(wanted, int | float):
        return math.isclose(value, wanted, rel_tol=1e-12)  # a CSV parser may be off in a last digit
    return bool(value == wanted)


def effect_of(pairs: pd.DataFrame, y: str) -> dict[str, Any]:
    """An arm's effect and verdict, from the columns of `with_values` and the baselines' `_base`."""
    values = pairs["value"].to_numpy()
    baselines = pairs["value_base"].to_numpy()
    may_be_larger = pairs["is_bound"].any()
    may_be_smaller = pairs["is_bound_base"].any()
    with np.errstate(all="ignore"):
        gaps = np.log(values / baselines) if y == "T" else values - baselines
    searches = searches_of(pairs)
    gaps = independent(gaps, searches)
    # Dropping a pair that has no value would drop the extremes.
    has_values = len(gaps) > 0 and np.isfinite(gaps).all()
    found = Interval()
    bound = "undecided"
    if has_values and not (may_be_larger and may_be_smaller):
        found = mean_interval(gaps)
        bound = "exact"
        if y == "T":
            # Seeds that round alike show no spread, so allow for all that rounding could do.
            early, late = unrounded(pairs)
            early_base, late_base = unrounded(pairs, "_base")
            low = np.minimum(found.low, early - late_base)
            high = np.maximum(found.high, late - early_base)
            found = Interval(found.mean, low, high)
        if may_be_larger:
            found = found._replace(high=math.inf)
            bound = "lower"
        if may_be_smaller:
            found = found._replace(low=-math.inf)
            bound = "upper"

    if len(pairs) < 2:
        verdict = "undecided: it needs two seeds that have both runs"
    elif len(gaps) < 2:
        verdict = "undecided: one search cannot show its own luck, so give more --searches"
    elif not has_values:
        verdict = "undecided: a run has no usable value"
    else:
        verdict = _verdict(found, bound, y)
    effect, low, high = np.exp(found) if y == "T" else found
    return dict(n=len(gaps), effect=effect, low=low, high=high, bound=bound, verdict=verdict)


def _verdict(gap: Interval, bound: str, y: str) -> str:
    if bound == "undecided":
        return "undecided: runs are censored on both sides"
    if gap.low > 0:
        return "slower" if y == "T" else "higher"
    if gap.high < 0:
        return "faster" if y == "T" else "lower"
    if bound == "exact":
        return "no clear effect"
    # Once the bound itself shows an effect, a longer run would only widen the interval.
    is_past = gap.mean > 0 if bound == "lower" else gap.mean < 0
    return f"undecided: it needs more {'seeds' if is_past else 'steps'}"


def effect_text(row: Mapping[str, Any]) -> str:
    """The effect in one of `compare`'s rows, as in `1.52 [1.31, 1.76]`."""
    if pd.isna(row["effect"]):
        return "-"
    sign = {"lower": ">= ", "upper": "<= "}.get(row["bound"], "")
    ends = f" [{row['low']:.3g}, {row['high']:.3g}]" if row["n"] > 1 else ""
    return f"{sign}{row['effect']:.3g}{ends}"
