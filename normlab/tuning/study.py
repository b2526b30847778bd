"""A tuning study in its log folder: its runs, which are due, and what each search knows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from normlab.reports.averages import SEARCH
from normlab.support.cli import UserError, require
from normlab.sweeps import after_an_edit
from normlab.sweeps.job import Job
from normlab.tuning import checks
from normlab.tuning.contenders import Contender
from normlab.tuning.proposals import TRIAL, WINNER, Objective, Proposal, Proposals, Search
from normlab.tuning.ranges import Point
from normlab.tuning.results import Results, costs

MOST_SEEDS = 1_000  # so that two searches' fresh seeds cannot meet
# Columns of a table of runs. No flag can have these names.
CONTENDER = "contender number"
POINT = "tuned values"

_FIRST_FRESH_SEED = 100
_FIRST_TRIAL_SEED = 1_000_000


class Budget(NamedTuple):
    """What each contender gets."""

    searches: int
    trials: int  # in each search
    seeds: int  # fresh ones, for each search's winner

    def fresh_seeds(self, search: Search) -> range:
        """The winner's seeds. Search k of every contender has the same, so that they pair up."""
        first = _FIRST_FRESH_SEED + MOST_SEEDS * (search.number - 1)
        return range(first, first + self.seeds)

    def runs_of(self, contender: Contender) -> int:
        return self.searches * (self.seeds + (self.trials if contender.ranges else 0))


class History(NamedTuple):
    search: Search
    points: list[Point]  # of its trials so far
    costs: np.ndarray


@dataclass(frozen=True)
class Study:
    """The proposals may hold more than the budget asks for, and only those within it count."""

    contenders: Sequence[Contender]
    budget: Budget
    objective: Objective
    proposals: Proposals
    results: Results

    @property
    def folder(self) -> Path:
        return self.proposals.path.parent

    @property
    def searches(self) -> list[Search]:
        """Every search. An untuned contender's have no trials, and only share out its seeds."""
        return [search for contender in self.contenders for search in self.searches_of(contender)]

    def searches_of(self, contender: Contender) -> list[Search]:
        return [Search(contender, number) for number in range(1, self.budget.searches + 1)]

    def trials(self, search: Search) -> list[Proposal]:
        return self.proposals.trials(search)[: self.budget.trials]

    def winner(self, search: Search) -> Point | None:
        written = self.proposals.winners_runs(search, self.budget.trials)
        return written[0].point if written else None

    def fresh_runs(self, search: Search) -> list[Proposal]:
        """The winner's runs that have been written down. With no ranges, none needs to be."""
        seeds = self.budget.fresh_seeds(search)
        trials = self.budget.trials
        if not search.contender.ranges:
            return [Proposal(search, WINNER, trials, {}, seed) for seed in seeds]
        written = {one.seed: one for one in self.proposals.winners_runs(search, trials)}
        return [written[seed] for seed in seeds if seed in written]

    def runs(self) -> list[Proposal]:
        """Every run so far, whether or not it has ended."""
        runs = []
        for search in self.searches:
            runs += self.trials(search) + self.fresh_runs(search)
        return runs

    def due(self) -> list[Job]:
        return self.results.due(self.runs())

    def has_trials_due(self) -> bool:
        return bool(self.results.due([run for run in self.runs() if run.role == TRIAL]))

    @property
    def size(self) -> int:
        """How many runs the study will have had when it is complete."""
        return sum(map(self.budget.runs_of, self.contenders))

    def count_runs_to_come(self) -> int:
        """The runs that are due, and those that have yet to be proposed."""
        return len(self.due()) + self.size - len(self.runs())

    def table(self, runs: Sequence[Proposal]) -> pd.DataFrame:
        """`Results.table`, with each run's contender, search and point.

        It refuses to go on from results that show a mistake, such as a script that always crashes.
        """
        places = [self.contenders.index(run.search.contender) for run in runs]
        # An untuned contender's runs share no search's luck, so each seed counts by itself.
        numbers = [run.search.number if run.point else math.nan for run in runs]
        more = {CONTENDER: places, SEARCH: numbers, POINT: [run.point for run in runs]}
        table = self.results.table(runs).assign(**more)
        for place, own in table.groupby(CONTENDER):
            self._check_contender(self.contenders[place], own)
        checks.check_has_a_value(table, self.objective.y)
        return table

    def histories(self) -> list[History]:
        """The history of each search that has more to propose. No trial may be due."""
        going_on = [one for one in self.searches if len(self.fresh_runs(one)) < self.budget.seeds]
        if not going_on:
            return []
        every_cost = iter(self._costs([run for run in self.runs() if run.role == TRIAL]))
        histories = []
        for search in self.searches:
            points = [trial.point for trial in self.trials(search)]
            own_costs = np.array([next(every_cost) for _ in points])
            if search in going_on:
                histories.append(History(search, points, own_costs))
        return histories

    def next_trials(self, search: Search, points: Sequence[Point]) -> list[Proposal]:
        proposals = []
        for number, point in enumerate(points, len(self.trials(search)) + 1):
            seed = _FIRST_TRIAL_SEED + search.contender.random_number(search.number, number)
            proposals.append(Proposal(search, TRIAL, number, point, seed))
        return proposals

    def next_fresh_runs(self, search: Search, winner: Point) -> list[Proposal]:
        proposed = [run.seed for run in self.fresh_runs(search)]
        seeds = [seed for seed in self.budget.fresh_seeds(search) if seed not in proposed]
        return [Proposal(search, WINNER, self.budget.trials, winner, seed) for seed in seeds]

    def write_down(self, proposals: Sequence[Proposal]) -> None:
        self.proposals.objective = self.objective
        self.proposals.add(self.results.with_refusals(proposals))

    def start_again(self, contenders: Sequence[Contender], *, whole_file: bool = False) -> int:
        """Move these contenders' runs and proposals to old/. Returns how many runs that was."""
        runs = [run for run in self.runs() if run.search.contender in contenders]
        runs += self.proposals.of_contenders(contenders)
        moved = after_an_edit.set_aside(self.results.jobs(runs))
        self.proposals.objective = self.objective
        self.proposals.forget(None if whole_file else contenders)
        return moved

    def _check_contender(self, contender: Contender, runs: pd.DataFrame) -> None:
        """Stop the study if none of a contender's runs has finished."""
        if (runs["status"] == "finished").any():
            return
        failed = runs[runs["status"] == "failed"]
        if failed.empty:  # for an untuned contender, that all seeds diverge is a result
            require(
                not contender.ranges, f"every trial of `{contender}` diverged; try other ranges"
            )
            return
        is_training = self.results.checks_code
        if is_training:  # so that the runs are tried again once the cause is mended
            self.start_again([contender])
        cause = failed["failure cause"].mode().iloc[0]
        raise UserError(f"every run of `{contender}` failed; mend it, and run this again: {cause}")

    def _costs(self, trials: Sequence[Proposal]) -> np.ndarray:
        return costs(self.table(trials), self.objective) if trials else np.array([])
