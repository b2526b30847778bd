"""Compare the contenders by their winners' fresh runs. Pure functions.

Each fresh run is paired with the baseline's run of the same seed. The pairs' differences, or for T
the logs of their ratios, are averaged within each search. The verdict is clear if the 95%
t-interval over those averages excludes 0. `reports/paired.py` computes that, for any sweep.
"""

import numpy as np
import pandas as pd

from normlab.reports import paired
from normlab.reports.averages import SEARCH, searches_of
from normlab.tuning.naming import Labels
from normlab.tuning.study import CONTENDER

_NEEDED = ["seed", "steps", "status", "T", "T_spacing", "censored", "last_step", SEARCH]


def compare(fresh: pd.DataFrame, labels: Labels, y: str) -> paired.Comparison:
    """Compare the fresh runs on `y`. The result has an arm for each contender, in order.

    Each arm also has `reached`, its runs that have a value, and `within`, the --steps at which it
    counted any runs that did not reach their goal.
    """
    *set_up, by = labels.table.columns
    runs = fresh.reindex(columns=list(dict.fromkeys([*_NEEDED, y])))
    label_of_each_run = labels.table.loc[fresh[CONTENDER]].set_axis(fresh.index)
    runs = runs.assign(**label_of_each_run)
    runs["has_reached"] = (runs["status"] == "finished") & runs[y].notna()
    runs["within"] = np.nan
    if y == "T":
        runs = _with_steps_for_misses(runs, fresh["steps"], set_up)

    found = paired.comparison(runs, by, labels.baseline, y, set_up)
    arms = found.arms.assign(
        reached=[own["has_reached"].sum() for own in found.runs],
        within=[own["within"].iloc[0] for own in found.runs],
    )
    if y == "T":
        _undecide_where_neither_reached(arms, set_up)
    return found._replace(arms=arms)


def _with_steps_for_misses(runs: pd.DataFrame, steps: pd.Series, set_up: list[str]) -> pd.DataFrame:
    """A run that missed its goal, diverged or failed gets its --steps as T.

    That is fair only if all that it is compared with had the same --steps. If not, it stays as is.
    """
    groups = [runs[name] for name in set_up] or np.zeros(len(runs))
    has_shared_steps = steps.groupby(groups).transform("nunique") == 1
    is_counted = has_shared_steps & ~runs["has_reached"]
    return runs.assign(
        within=steps.where(has_shared_steps),
        T=runs["T"].mask(is_counted, steps),
        censored=runs["censored"].mask(is_counted, False),
        status=runs["status"].mask(is_counted, "finished"),
    )


def _undecide_where_neither_reached(arms: pd.DataFrame, set_up: list[str]) -> None:
    """If an arm and its baseline both count only their --steps, their ratio of 1 means nothing."""
    baselines = arms[arms["verdict"] == "baseline"]
    for index, arm in arms.drop(baselines.index).iterrows():
        its_baseline = baselines[(baselines[set_up] == arm[set_up]).all(axis=1)]
        if not arm["reached"] and not its_baseline["reached"].any():
            arms.loc[index, ["effect", "low", "high"]] = np.nan
            arms.loc[index, "bound"] = "undecided"
            arms.loc[index, "verdict"] = "undecided: neither reached the goal"


def what_would_narrow(pairs: pd.DataFrame, y: str) -> str:
    """The flag to raise: `--seeds` if their noise makes most of the spread between searches."""
    searches = searches_of(pairs)
    if searches is None:
        return "--seeds"
    effects = np.log(pairs["effect"]) if y == "T" else pairs["effect"]
    by_search = effects.groupby(searches)
    variance = by_search.mean().var()
    from_seeds = (by_search.var() / by_search.size()).mean()  # NaN with one seed for each search
    return "--seeds" if from_seeds > variance / 2 else "--searches"
