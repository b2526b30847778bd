"""A tuning study in its log folder: its runs, which are due, and what each search knows."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from normlab.reports.averages import SEARCH, with_values
from normlab.reports.reader import setting_names, table_of
from normlab.runs.logs import load
from normlab.support.cli import UserError, require
from normlab.sweeps import worker
from normlab.sweeps.job import Job
from normlab.tuning.contenders import Contender
from normlab.tuning.proposals import TRIAL, WINNER, Objective, Proposal, Proposals, Search
from normlab.tuning.ranges import Point
from normlab.tuning.results import Results, column_for, costs

MOST_SEEDS = 1_000  # so that two searches' fresh seeds cannot meet
CONTENDER, POINT = "contender number", "tuned values"  # columns, with names that no flag can have

_FIRST_FRESH_SEED, _FIRST_TRIAL_SEED = 100, 1_000_000


class Budget(NamedTuple):
    """What each contender gets."""

    searches: int
    trials: int  # in each search
    seeds: int  # fresh ones, for each search's winner

    def fresh_seeds(self, search: Search) -> range:
        """Search k of every contender has the same ones, and more --seeds keep the earlier."""
        first = _FIRST_FRESH_SEED + MOST_SEEDS * (search.number - 1)
        return range(first, first + self.seeds)

    def runs_of(self, contender: Contender) -> int:
        return self.searches * (self.seeds + (self.trials if contender.ranges else 0))


class History(NamedTuple):
    search: Search
    points: list[Point]  # of its trials so far
    costs: np.ndarray


class Study:
    def __init__(
        self,
        contenders: Sequence[Contender],
        budget: Budget,
        proposals: Proposals,
        results: Results,
        objective: Objective,
    ) -> None:
        self.contenders, self.budget, self.objective = contenders, budget, objective
        self.proposals, self.results = proposals, results
        proposals.objective = objective  # which is saved with the next proposals
        self._has_checked_y = False

    @property
    def folder(self) -> Path:
        return self.proposals.path.parent

    @property
    def searches(self) -> list[Search]:
        """A contender with no ranges has them too. They have no trials, and only hold its seeds."""
        numbers = range(1, self.budget.searches + 1)
        return [Search(contender, number) for contender in self.contenders for number in numbers]

    def trials(self, search: Search) -> list[Proposal]:
        return self.proposals.trials(search)[: self.budget.trials]

    def winner(self, search: Search) -> Point | None:
        written = self.proposals.winners_runs(search, self.budget.trials)
        return written[0].point if written else None

    def fresh_runs(self, search: Search) -> list[Proposal]:
        """The winner's runs that have been written down. With no ranges, none needs to be."""
        seeds, trials = self.budget.fresh_seeds(search), self.budget.trials
        if not search.contender.ranges:
            return [Proposal(search, WINNER, trials, {}, seed) for seed in seeds]
        written = {one.seed: one for one in self.proposals.winners_runs(search, trials)}
        return [written[seed] for seed in seeds if seed in written]

    def runs(self) -> list[Proposal]:
        """Every run so far, whether or not it has ended."""
        return [run for one in self.searches for run in self.trials(one) + self.fresh_runs(one)]

    def due(self) -> list[Job]:
        return self.results.due(self.runs())

    def has_trials_due(self) -> bool:
        return bool(self.results.due([run for run in self.runs() if run.role == TRIAL]))

    @property
    def size(self) -> int:
        """How many runs it will have had when it is complete."""
        return sum(map(self.budget.runs_of, self.contenders))

    def table(self, runs: Sequence[Proposal]) -> pd.DataFrame:
        """`Results.table`, with each run's contender, search and point."""
        places = [self.contenders.index(run.search.contender) for run in runs]
        numbers = [run.search.number if run.point else math.nan for run in runs]
        more = {CONTENDER: places, SEARCH: numbers, POINT: [run.point for run in runs]}
        return self.results.table(runs).assign(**more)

    def histories(self) -> Iterator[History]:
        """Of each search that has more to propose. No trial may be due."""
        searches = [one for one in self.searches if len(self.fresh_runs(one)) < self.budget.seeds]
        runs = [run for run in self.runs() if run.role == TRIAL] if searches else []
        cost_of = dict(zip(map(id, runs), self._costs(runs), strict=True))
        for search in searches:
            trials = self.trials(search)
            own_costs = np.array([cost_of[id(trial)] for trial in trials])
            yield History(search, [trial.point for trial in trials], own_costs)

    def next_trials(self, search: Search, points: Sequence[Point]) -> list[Proposal]:
        proposals = []
        for number, point in enumerate(points, len(self.trials(search)) + 1):
            seed = _FIRST_TRIAL_SEED + search.contender.random_number(search.number, number)
            proposals.append(Proposal(search, TRIAL, number, point, seed))
        return proposals

    def next_fresh_runs(self, search: Search, winner: Point) -> list[Proposal]:
        has = [run.seed for run in self.fresh_runs(search)]
        seeds = [seed for seed in self.budget.fresh_seeds(search) if seed not in has]
        return [Proposal(search, WINNER, self.budget.trials, winner, seed) for seed in seeds]

    def write_down(self, proposals: Sequence[Proposal]) -> None:
        self.proposals.add(self.results.with_refusals(proposals))

    def start_again(self, contenders: Sequence[Contender], *, whole_file: bool = False) -> int:
        """Move their runs and proposals to old/. Returns how many runs that was."""
        runs = [run for run in self.runs() if run.search.contender in contenders]
        runs += self.proposals.of_contenders(contenders)
        moved = worker.set_aside(self.results.jobs(runs))
        self.proposals.forget(None if whole_file else contenders)
        return moved

    def check_y(self, job: Job) -> None:
        """Refuse a mistyped or forgotten --y as soon as one run has ended well."""
        if self._has_checked_y or not (job.wanted and job.code) or job.state() != "finished":
            return
        run = table_of([load(job.wanted.log)])
        if not (run["status"] == "finished").any():
            return
        self._has_checked_y = True
        y = self.objective.y
        # A script may record an outcome only on success. Then the whole round has to show it.
        is_in_the_code = any(
            re.search(rf"\b{re.escape(y)}\b".encode(), source)
            for source in job.code.own_files.values()
        )
        if y in setting_names(run) or not is_in_the_code:
            column_for(run, "y", y)
        if y == "T" and not is_in_the_code:  # which every table of runs has a column for
            self._check_has_a_value(run)

    def check_results(self, table: pd.DataFrame) -> None:
        """Stop if a contender's runs have all failed, or if no run has the outcome."""
        for place, own in table.groupby(CONTENDER):
            contender, failed = self.contenders[place], own[own["status"] == "failed"]
            if (own["status"] == "finished").any() or (failed.empty and not contender.ranges):
                continue
            require(len(failed), f"every trial of `{contender}` diverged; try other ranges")
            if self.results.checks_code:  # so that they are tried again once the cause is mended
                self.start_again([contender])
            cause = failed["failure cause"].mode().iloc[0]
            raise UserError(
                f"every run of `{contender}` failed; mend it, and run this again: {cause}"
            )
        self._check_has_a_value(table)

    def _check_has_a_value(self, table: pd.DataFrame) -> None:
        why_none = with_values(table, column_for(table, "y", self.objective.y))["why_none"]
        advice = "name an outcome with --y, such as final_loss, or give the runs more --steps"
        require((why_none == "").any(), f"no run has a value of {self.objective.y}; {advice}")

    def _costs(self, runs: Sequence[Proposal]) -> np.ndarray:
        if not runs:
            return np.array([])
        table = self.table(runs)
        self.check_results(table)
        return costs(table, self.objective)


def objective_for(
    proposals: Proposals, y: str | None, maximize: bool | None, *, may_change: bool
) -> Objective:
    """A folder remembers its objective, since another would choose new winners in silence.

    None stands for a flag that was left out.
    """
    earlier = proposals.objective or Objective("T", maximize=False)
    asked = earlier
    if y and y.removeprefix("final_") != earlier.y.removeprefix("final_"):
        asked = Objective(y, maximize=False)
    if maximize is not None:
        asked = asked._replace(maximize=maximize)
    require(asked != Objective("T", maximize=True), "--maximize needs a --y other than T")
    if asked != earlier and proposals.has_used_the_objective and not may_change:
        advice = "use another --log_dir to tune afresh"
        if asked.y != earlier.y:
            advice = f"give --report {asked.y} to see it for their winners, or {advice}"
        raise UserError(f"the searches in {proposals.path.parent} were to {earlier}; {advice}")
    return asked
