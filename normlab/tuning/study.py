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
from normlab.tuning.proposals import FRESH, TRIAL, Objective, Proposal, Proposals, Search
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
    seeds_per_winner: int  # fresh ones

    def fresh_seeds(self, search: Search) -> range:
        """The winner's seeds. Search k of every contender has the same, so that they pair up."""
        first = _FIRST_FRESH_SEED + MOST_SEEDS * (search.number - 1)
        return range(first, first + self.seeds_per_winner)

    def runs_of(self, contender: Contender) -> int:
        return self.searches * (self.seeds_per_winner + (self.trials if contender.is_tuned else 0))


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

    def __post_init__(self) -> None:
        self.proposals.objective = self.objective  # which is saved with the next proposals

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
        if not search.contender.is_tuned:
            return [Proposal(search, FRESH, number=trials, point={}, seed=seed) for seed in seeds]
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
        """`Results.table`, with each run's contender, search and point."""
        indices = [self.contenders.index(run.search.contender) for run in runs]
        # An untuned contender's runs share no search's luck, so each seed counts by itself.
        numbers = [run.search.number if run.search.contender.is_tuned else math.nan for run in runs]
        more = {CONTENDER: indices, SEARCH: numbers, POINT: [run.point for run in runs]}
        return self.results.table(runs).assign(**more)

    def stop_and_clear_if_broken(self, table: pd.DataFrame) -> None:
        """Raise an error if no run has the outcome, or if none of a contender's has finished.

        If that contender has mostly crashed, and never finished a run, its runs are first moved to
        old/. So they are tried again once the user has mended the cause.
        """
        for index, runs in table.groupby(CONTENDER):
            if not (runs["status"] == "finished").any():
                self._stop_at_unfinished(self.contenders[index], runs)
        checks.check_has_a_value(table, self.objective.y)

    def histories(self) -> list[History]:
        """The history of each search that has more to propose. No trial may be due.

        This may `stop_and_clear_if_broken`.
        """
        going_on = [
            one for one in self.searches if len(self.fresh_runs(one)) < self.budget.seeds_per_winner
        ]
        if not going_on:
            return []
        cost_of = self._costs_of_trials()
        histories = []
        for search in going_on:
            trials = self.trials(search)
            its_costs = np.array([cost_of[search, trial.number] for trial in trials])
            histories.append(History(search, [trial.point for trial in trials], its_costs))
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
        return [Proposal(search, FRESH, self.budget.trials, winner, seed) for seed in seeds]

    def write_down(self, proposals: Sequence[Proposal]) -> None:
        self.proposals.add(self.results.with_refusals(proposals))

    def start_again(self, contenders: Sequence[Contender], *, whole_file: bool = False) -> int:
        """Move these contenders' runs and proposals to old/. Returns how many runs that was."""
        runs = [run for run in self.runs() if run.search.contender in contenders]
        runs += self.proposals.of_contenders(contenders)
        moved = after_an_edit.set_aside(self.results.jobs(runs))
        self.proposals.forget(None if whole_file else contenders)
        return moved

    def _costs_of_trials(self) -> dict[tuple[Search, int], float]:
        """Each trial's cost, by its search and number."""
        trials = [run for run in self.runs() if run.role == TRIAL]
        if not trials:
            return {}
        table = self.table(trials)
        self.stop_and_clear_if_broken(table)
        keys = [(trial.search, trial.number) for trial in trials]
        return dict(zip(keys, costs(table, self.objective), strict=True))

    def _stop_at_unfinished(self, contender: Contender, runs: pd.DataFrame) -> None:
        """None of these runs finished. Blame the ranges if most diverged, and else the script."""
        crashed = runs[runs["status"] == "failed"]  # they raised, or the script refused them
        if len(crashed) < len(runs) / 2:
            ended = "diverged" if crashed.empty else "diverged or failed"
            advice = "try other ranges"
            require(not contender.is_tuned, f"every trial of `{contender}` {ended}; {advice}")
            return  # for an untuned contender, that its seeds diverge is a result

        is_training = self.results.checks_code
        if is_training and not self._has_ever_finished_a_run(contender):
            self.start_again([contender])
        cause = crashed["failure cause"].mode().iloc[0]
        raise UserError(f"every run of `{contender}` failed; mend it, and run this again: {cause}")

    def _has_ever_finished_a_run(self, contender: Contender) -> bool:
        """An earlier, larger budget may have given it runs that lie outside today's."""
        every = self.proposals.of_contenders([contender])
        return bool(every) and (self.results.table(every)["status"] == "finished").any()
