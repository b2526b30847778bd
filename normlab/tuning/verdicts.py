"""Compare the contenders by their winners' fresh runs. Searches are the units. Pure functions."""

import numpy as np
import pandas as pd

from normlab.reports import paired
from normlab.reports.averages import SEARCH, searches_of
from normlab.tuning.naming import Labels
from normlab.tuning.study import CONTENDER

_NEEDED = ["seed", "steps", "status", "T", "T_spacing", "censored", "last_step", SEARCH]


def compare(fresh: pd.DataFrame, labels: Labels, y: str) -> paired.Comparison:
    """The result has an arm for each contender, in the queue's order.

    Its column `within` is the budget at which a run that missed its goal was counted, if one is.
    """
    *set_up, by = labels.table
    runs = fresh.reindex(columns=list(dict.fromkeys([*_NEEDED, y])))
    runs = runs.assign(**labels.table.loc[fresh[CONTENDER]].set_axis(fresh.index))
    runs["has_reached"] = (runs["status"] == "finished") & runs[y].notna()
    runs["within"] = np.nan
    if y == "T":
        # A set-up's name is taken from the labels, since `steps` may be one of its settings.
        budgets = fresh["steps"].groupby([runs[name] for name in set_up] or np.zeros(len(runs)))
        runs["within"] = fresh["steps"].where(budgets.transform("nunique") == 1)
        at_budget = runs["within"].notna() & ~runs["has_reached"]
        runs["T"] = runs["T"].mask(at_budget, runs["within"])
        runs["censored"] = runs["censored"].mask(at_budget, False)
        runs["status"] = runs["status"].mask(at_budget, "finished")

    found = paired.comparison(runs, by, labels.baseline, y, set_up)
    arms = found.arms.assign(
        reached=[own["has_reached"].sum() for own in found.runs],
        within=[own["within"].iloc[0] for own in found.runs],
    )
    for place, arm in arms.iterrows():
        is_its_baseline = (arms[set_up] == arm[set_up]).all(axis=1) & (arms[by] == labels.baseline)
        neither_reached = not arm["reached"] and not arms["reached"][is_its_baseline].any()
        if y == "T" and neither_reached and arm["verdict"] != "baseline":
            arms.loc[place, ["effect", "low", "high"]] = np.nan
            arms.loc[place, ["bound", "verdict"]] = (
                "undecided",
                "undecided: neither reached the goal",
            )
    return found._replace(arms=arms)


def what_would_narrow(pairs: pd.DataFrame, y: str) -> str:
    """`--seeds` if their noise makes most of the variance between the searches' effects."""
    searches = searches_of(pairs)
    if searches is None:
        return "--seeds"
    effects = (np.log(pairs["effect"]) if y == "T" else pairs["effect"]).groupby(searches)
    from_seeds = (effects.var() / effects.size()).mean()  # NaN with one seed for each search
    return "--seeds" if from_seeds > effects.mean().var() / 2 else "--searches"
