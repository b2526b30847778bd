"""All that a finished study has found, for its tables and figures to show."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from normlab.reports.paired import Comparison
from normlab.support.cli import require
from normlab.tuning import verdicts
from normlab.tuning.contenders import Contender
from normlab.tuning.naming import Labels
from normlab.tuning.proposals import FRESH, Objective, Search
from normlab.tuning.ranges import Choice, Point, Value
from normlab.tuning.results import column_for, costs
from normlab.tuning.search import best_trial
from normlab.tuning.study import CONTENDER, POINT, Budget, Study

_EDGE = 0.1  # the share of a range that counts as its end


class Note(NamedTuple):
    """Something to know before trusting a contender's row."""

    words: str
    flag: str = ""  # that the words are about
    advice: str = ""  # which is for the user, and not for a paper's caption

    def __str__(self) -> str:
        statement = f"{self.flag} {self.words}".strip()
        return f"{statement}, so {self.advice}" if self.advice else statement


class Tuned(NamedTuple):
    """How one contender's tuning went."""

    contender: Contender
    winners: list[Point]  # each search's
    recommended: Point  # the best of all its searches' trials together. It may have no fresh runs
    failed: int  # runs that diverged, were refused or kept raising, among trials and fresh runs
    notes: list[Note]


class Findings(NamedTuple):
    labels: Labels
    budget: Budget
    objective: Objective
    trials: pd.DataFrame  # a row per run, as `Study.table` gives it
    fresh: pd.DataFrame
    comparisons: list[Comparison]  # of --y, and then of each --report
    tuned: list[Tuned]  # in the queue's order


def gather(study: Study, labels: Labels, reported: Sequence[str]) -> Findings:
    """`reported` names the outcomes of --report. Refuses a study that is not complete."""
    to_come = study.count_runs_to_come()
    advice = "leave out --report_only"
    if not study.proposals.path.exists() and any(study.folder.glob("*.csv")):
        advice += ". Its logs are not from these searches, and fig_sweep.py can report on them"
    require(not to_come, f"{to_come} runs have yet to end in {study.folder}; {advice}")

    runs = study.runs()
    table = study.table(runs)
    study.stop_and_clear_if_broken(table)
    is_fresh = pd.Series([run.role == FRESH for run in runs])
    trials = table[~is_fresh]
    fresh = table[is_fresh]
    columns = [column_for(table, "y", study.objective.y)]
    columns += [column_for(table, "report", name) for name in reported]
    comparisons = [verdicts.compare(fresh, labels, column) for column in dict.fromkeys(columns)]

    tuned = []
    for index, contender in enumerate(study.contenders):
        its_trials = trials[trials[CONTENDER] == index]
        searches = study.searches_of(contender)
        winners = [study.winner(search) or {} for search in searches]
        recommended = {}
        if contender.is_tuned:
            points = list(its_trials[POINT])
            best = best_trial(contender.ranges, points, costs(its_trials, study.objective))
            recommended = points[best]
        statuses = table["status"][table[CONTENDER] == index]
        failed = (statuses != "finished").sum()
        notes = _notes(study, searches, winners, its_trials, comparisons[0], index)
        tuned.append(Tuned(contender, winners, recommended, failed, notes))
    return Findings(labels, study.budget, study.objective, trials, fresh, comparisons, tuned)


def _notes(
    study: Study,
    searches: list[Search],
    winners: list[Point],
    trials: pd.DataFrame,
    found: Comparison,
    index: int,
) -> list[Note]:
    missed = "never reached the goal" if found.y == "T" else f"never had a value of {found.y}"
    if trials.empty:
        return [] if found.arms["reached"][index] else [Note(missed)]
    finished = trials[trials["status"] == "finished"]
    if finished[found.y].isna().all():  # then its winners mean nothing
        return [Note(f"{missed} in its trials")]
    if any(study.trials(search)[-1].is_of_narrower_ranges for search in searches):
        return [Note("its ranges were widened after its last trial", advice="give more --trials")]
    return edges(searches[0].contender, winners)


def edges(contender: Contender, winners: list[Point]) -> list[Note]:
    """Name each end that most of the winners lie at, if it could be moved."""
    notes = []
    for flag, span in contender.ranges.items():
        for side, end, position in (("low", span.ends[0], 0), ("high", span.ends[-1], 1)):
            near = [one for one in winners if abs(span.position(one[flag]) - position) <= _EDGE]
            is_most = len(near) > len(winners) / 2
            if is_most and _can_move(contender, near[0], flag, end):
                count = f" in {len(near)} of {len(winners)} searches" if len(winners) > 1 else ""
                notes.append(Note(f"at its {side} edge{count}", flag))
    return notes


def _can_move(contender: Contender, winner: Point, flag: str, end: Value) -> bool:
    """Whether the range could be widened at this end."""
    span = contender.ranges[flag]
    if isinstance(span, Choice):  # of only two numbers, the winner is always at an edge
        return span.is_ordered and len(span.options) > 2 and float(end) != 0
    beyond = span.beyond(end)
    return beyond is not None and contender.accepts(winner | {flag: beyond})
