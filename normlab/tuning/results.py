"""What has become of the proposed runs: their jobs, whether they have ended, and their outcomes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from normlab.reports.averages import with_values
from normlab.reports.reader import outcome_column, setting_names, table_of
from normlab.runs.logs import Log, load
from normlab.runs.where import check_name
from normlab.support.cli import UserError, require
from normlab.sweeps import failures, trainers
from normlab.sweeps.job import Job
from normlab.tuning.proposals import Objective, Proposal

TRIES = 2  # a run that has raised this often has failed, which is a result


class Results:
    """The logs of a study's runs. It remembers what the script has answered, and the ended logs."""

    def __init__(self, folder: Path, *, checks_code: bool) -> None:
        """With `checks_code`, a run that other code has made is refused, as for training."""
        self._folder = folder
        self.checks_code = checks_code
        self._answers: dict[str, Job | str] = {}  # the script's, by queue line
        self._logs: dict[str, Log] = {}  # of the runs that have finished or diverged, by tag

    def with_refusals(self, runs: Sequence[Proposal]) -> list[Proposal]:
        """The same runs, each with the reason if its script does not take its values."""
        pairs = zip(runs, self._ask(runs), strict=True)
        return [replace(run, refusal=one) if isinstance(one, str) else run for run, one in pairs]

    def jobs(self, runs: Sequence[Proposal]) -> list[Job]:
        """The jobs of these runs, but for those that their script has refused."""
        runs = [run for run in runs if not run.refusal]
        jobs = []
        for run, answer in zip(runs, self._ask(runs), strict=True):
            if isinstance(answer, str) or not answer.wanted:
                cause = answer if isinstance(answer, str) else "it fails before parse_flags"
                raise UserError(f"the script no longer takes `{run.line(self._folder)}`: {cause}")
            jobs.append(answer)
        return jobs

    def due(self, runs: Sequence[Proposal]) -> list[Job]:
        """The jobs of the runs that have no result yet."""
        jobs = {job.name: job for job in self.jobs(runs)}.values()
        return [job for job in jobs if not self._log_of(job) and not _failure_of(job)]

    def table(self, runs: Sequence[Proposal]) -> pd.DataFrame:
        """A row for each of these ended runs, as in `read_runs`. Its status may also be `failed`.

        The column `failure cause` says why a run failed.
        """
        jobs = self.jobs(runs)
        jobs_left = iter(jobs)
        tags: list[str | None] = []
        steps = []
        causes = []
        for run in runs:
            if run.refusal:
                tags.append(None)
                steps.append(run.search.contender.settings.get("steps", math.nan))
                causes.append(run.refusal)
            else:
                job = next(jobs_left)
                tags.append(job.name)
                steps.append(job.steps)
                causes.append(_failure_of(job))

        # A run that has failed has no log, and so gets an empty row.
        table = self._table_of_logs(jobs).set_index("tag", drop=False)
        table = table.reindex(tags).reset_index(drop=True)
        table["status"] = table["status"].fillna("failed")
        table["seed"] = [run.seed for run in runs]
        table["steps"] = steps
        table["failure cause"] = causes
        return table

    def _table_of_logs(self, jobs: list[Job]) -> pd.DataFrame:
        logs = {job.name: self._log_of(job) for job in jobs}
        table = table_of([log for log in logs.values() if log])
        if unreadable := list(table.attrs["left_out"].values()):
            raise UserError(f"{unreadable[0]}; mend it, or train it again with --force")
        if (table.groupby("script")["code"].nunique() > 1).any():
            advice = "use another --log_dir or, if the edit changes no number, --same_code"
            raise UserError(f"the code was edited between these runs; {advice}")
        return table

    def _ask(self, runs: Sequence[Proposal]) -> list[Job | str]:
        """For each run, its job or why its script refuses it. No line is asked about twice."""
        lines = [run.line(self._folder) for run in runs]
        new = {}
        for line, run in zip(lines, runs, strict=True):
            if line not in self._answers:
                contender = run.search.contender
                new[line] = contender.script, contender.words_at(run.point, run.seed, self._folder)
        self._answers.update(zip(new, trainers.jobs_of(list(new.values())), strict=True))
        return [self._answers[line] for line in lines]

    def _log_of(self, job: Job) -> Log | None:
        """The log of a run that has finished or diverged, and None for any other."""
        assert job.wanted
        if job.name in self._logs or not job.wanted.log.exists():
            return self._logs.get(job.name)
        if self.checks_code and job.state() not in ("finished", "diverged"):
            return None
        log = load(job.wanted.log)
        if not log.record:
            return None
        last_step = log.record["last_step"]
        if not job.wanted.is_met_by(log.state, log.record["outcome"], last_step):
            return None
        is_longer = "steps" in job.wanted.may_differ and last_step > job.steps
        require(not is_longer, f"{job.name} has run past its --steps; use another --log_dir")
        self._logs[job.name] = log
        return log


def _failure_of(job: Job) -> str:
    """Why the run failed, once it has had all its tries. Until then this is empty."""
    causes = failures.causes(job)
    return causes[-1] if len(causes) >= TRIES else ""


def column_for(runs: pd.DataFrame, flag: str, name: str) -> str:
    """The column of an outcome that --y or --report names. A setting is never one."""
    column = outcome_column(runs, name)
    settings = setting_names(runs)
    advice = "name a value that the script logs, or keeps in run.outcome"
    require(column not in settings, f"--{flag} {name} is a setting, and no outcome; {advice}")
    numbers = runs.infer_objects().select_dtypes(["number", "bool"])
    check_name(flag, column, [one for one in numbers if one not in settings])
    return column


def costs(runs: pd.DataFrame, objective: Objective) -> np.ndarray:
    """What a search minimises, for each row of `Results.table`. See `search.py`."""
    has_finished = (runs["status"] == "finished").to_numpy()
    if not has_finished.any():
        return np.full(len(runs), math.nan)
    runs = with_values(runs, column_for(runs, "y", objective.y))
    values = runs["value"].mask(runs["is_bound"]).to_numpy()
    values = np.where(np.isnan(values), math.inf, -values if objective.maximize else values)
    return np.where(has_finished, values, math.nan)
