"""Refuse a mistyped, forgotten or changed --y, before it has cost much training."""

import re

import pandas as pd

from normlab.reports.averages import with_values
from normlab.reports.reader import setting_names, table_of
from normlab.runs.logs import load
from normlab.support.cli import UserError, require
from normlab.sweeps.job import Job
from normlab.tuning.proposals import Objective, Proposals
from normlab.tuning.results import column_for


def objective_for(
    proposals: Proposals, y: str | None, maximize: bool | None, *, may_change: bool
) -> Objective:
    """The objective that the flags ask for. None stands for a flag that was left out.

    A folder remembers its objective and refuses another, which would choose new winners in silence.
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


def check_has_a_value(runs: pd.DataFrame, y: str) -> None:
    why_none = with_values(runs, column_for(runs, "y", y))["why_none"]
    advice = "name an outcome with --y, such as final_loss, or give the runs more --steps"
    require((why_none == "").any(), f"no run has a value of {y}; {advice}")


class FirstRunCheck:
    """Checks --y on the first run that finishes, so that a typo does not cost a whole round."""

    def __init__(self, y: str) -> None:
        self._y = y
        self._is_done = False

    def after_run(self, job: Job) -> None:
        if self._is_done or not (job.wanted and job.code) or job.state() != "finished":
            return
        run = table_of([load(job.wanted.log)])
        if not (run["status"] == "finished").any():  # a report may find that it has diverged
            return
        self._is_done = True

        # A script may record an outcome only on success, so one run without it proves nothing. If
        # the name occurs anywhere in the script's source, the whole round must decide.
        word = re.compile(rf"\b{re.escape(self._y)}\b".encode())
        script_mentions_y = any(word.search(source) for source in job.code.own_files.values())
        if script_mentions_y and self._y not in setting_names(run):
            return
        column_for(run, "y", self._y)  # which refuses a setting, and an unknown name
        if self._y == "T":  # every table of runs has that column, so look for a value in it
            check_has_a_value(run, self._y)
