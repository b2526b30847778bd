"""The two kinds of control study: one finds knees, and one only measures T."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from normlab.knee import summary
from normlab.knee.figures import knee_figure
from normlab.knee.search import Changes, Condition
from normlab.knee.summary import bracket_rows, interval_row, time_cell
from normlab.knee.sweep import finished
from normlab.reports import averages
from normlab.reports.sweep_report import Axes, curves
from normlab.studies.runner import Report, Runs, Study
from normlab.support.tables import Row

_SEEDS = range(3)


class Arm(NamedTuple):
    """Runs at one setting, for their T alone."""

    name: str
    changes: Changes
    published: tuple[int, int, int] | None = None  # T's median, least and largest


def knees(question: str, conditions: Sequence[Condition]) -> Study:
    """A study that finds each condition's knee and W_c."""

    def needs(so_far: Runs) -> list[Changes]:
        return [run for condition in conditions for run in condition.next_runs(so_far.by_variant)]

    def report(so_far: Runs) -> Report:
        found = []
        drawn = []
        brackets = []
        for one in conditions:
            runs = one.paired(so_far.by_variant).assign(variant=one.name)
            if len(finished(runs)):
                found.append(summary.of_variant(runs, one)[0])
                brackets += bracket_rows(one.pair_up(runs))
            drawn.append(runs)
        runs = pd.concat(drawn, ignore_index=True)
        table = pd.DataFrame(found)
        if not found:
            return Report(runs, ["No pair of runs has ended."], stale=["figure.*", "table.csv"])
        page = [list(map(interval_row, table.itertuples())), brackets]
        return Report(runs, page, {"figure": knee_figure(finished(runs), table)}, {"table": table})

    return Study(question, needs, report)


def times(question: str, arms: Sequence[Arm]) -> Study:
    """A study that measures each arm's T, with three seeds."""

    def seeds_of(arm: Arm) -> list[Changes]:
        return [arm.changes | {"seed": seed} for seed in _SEEDS]

    def report(so_far: Runs) -> Report:
        parts = [so_far.of(seeds_of(arm)).assign(arm=arm.name) for arm in arms]
        runs = pd.concat(parts, ignore_index=True)
        table = runs[["arm", "seed", "tag", "status", "T", "censored"]]
        page = [list(map(_arm_row, arms, parts))]
        return Report(runs, page, {"figure": curves(runs, Axes("arm", "T"))}, {"table": table})

    return Study(question, lambda _: [run for arm in arms for run in seeds_of(arm)], report)


def _arm_row(arm: Arm, runs: pd.DataFrame) -> Row:
    runs = averages.with_values(runs, "T")
    median = runs["value"].median(skipna=False)
    is_bound = runs["is_bound"][runs["value"] <= median].any()
    by_seed = ", ".join(map(time_cell, runs["value"], runs["is_bound"]))
    row: Row = {"set-up": arm.name, "T by seed": by_seed, "median T": time_cell(median, is_bound)}
    if arm.published:
        theirs, low, high = arm.published
        inside = "yes" if low <= median <= high and not is_bound else "no"
        row |= {"published median": theirs, "published range": f"{low} to {high}"}
        row["inside it"] = inside if pd.notna(median) else "-"
    return row
