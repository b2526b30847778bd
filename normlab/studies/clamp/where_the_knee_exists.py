"""The study of where the knee exists: each set-up runs at some norms, at both eps."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from normlab.knee.knee import BASELINE_EPS
from normlab.knee.search import Changes
from normlab.reports import effect_report, paired
from normlab.reports.output import Page
from normlab.studies.clamp.one_run_alarms import SIGNS, SPIKE_RULE, signs, spikes
from normlab.studies.runner import Report, Runs, Study
from normlab.support.tables import Row

_EARLY_ACC = 0.9  # a second threshold, added when the transformer was seen to linger under 0.99


class SetUp(NamedTuple):
    name: str
    changes: Changes
    norms: Sequence[float | None] = (None,)  # None is a run with no clamp
    seeds: int = 3
    studied: Changes = {}  # sets the studied run apart; the baseline is AdamW at BASELINE_EPS

    @property
    def runs(self) -> list[Changes]:
        clamps = [{"clamp": "total", "norm": norm} if norm else {} for norm in self.norms]
        arms = {"eps": BASELINE_EPS}, self.studied
        every = itertools.product(clamps, arms, range(self.seeds))
        return [clamp | self.changes | arm | {"seed": seed} for clamp, arm, seed in every]


def ratios(question: str, set_ups: Sequence[SetUp]) -> Study:
    def report(so_far: Runs) -> Report:
        parts = [so_far.of(one.runs).assign(**{"set-up": one.name}) for one in set_ups]
        return _report(pd.concat(parts, ignore_index=True))

    return Study(question, lambda _: [run for one in set_ups for run in one.runs], report)


def _report(runs: pd.DataFrame) -> Report:
    runs["eps"] = runs["eps"].mask(runs["optimizer"] == "atan2")  # which has none
    logs = runs["log"][runs["status"] == "finished"]
    early = logs.map(lambda log: log.rows["step"][log.rows["test_acc"] >= _EARLY_ACC].min())
    early_runs = runs.assign(T=early, censored=early.isna())
    page: Page = [
        f"Each baseline is AdamW at eps {BASELINE_EPS:g}. {SIGNS} The last column counts only "
        f"spikes that cost training accuracy. {SPIKE_RULE}",
        effect_report.table(_comparison(runs), more=_measure),
        f"## With T read at a test accuracy of {_EARLY_ACC}",
        effect_report.table(_comparison(early_runs)),
    ]
    table = runs[["set-up", "norm", "eps", "seed", "T", "censored", "tag"]]
    return Report(runs, page, csv={"table": table})


def _comparison(runs: pd.DataFrame) -> paired.Comparison:
    return paired.comparison(runs, "eps", BASELINE_EPS, "T", within=["set-up", "norm"])


def _measure(runs: pd.DataFrame) -> Row:
    return signs(runs) | {"spiked": sum(spikes(log.rows)[1] for log in runs["log"].dropna())}
