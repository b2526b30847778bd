"""The study of where the knee exists: each set-up climbs a ladder of norms, at both eps."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from normlab.knee.knee import BASELINE_EPS
from normlab.knee.search import Changes
from normlab.reports import effect_figure, sweep_table
from normlab.studies.clamp import against_baselines
from normlab.studies.clamp.one_run_alarms import SIGNS, SPIKE_RULE, signs, spikes
from normlab.studies.runner import Report, Runs, Study
from normlab.support.tables import Row

_SEEDS = range(3)
_EARLY_ACC = 0.9  # a second threshold, added when the transformer was seen to linger under 0.99
_WITHIN = ["set-up", "norm"]


class SetUp(NamedTuple):
    name: str
    changes: Changes
    norms: Sequence[float | None] = (None,)  # rising; None is a run with no clamp
    studied: Changes = {}  # sets the studied run apart; the baseline is AdamW at BASELINE_EPS

    def pair(self, norm: float | None, seed: int) -> tuple[Changes, Changes]:
        clamp = {"clamp": "total", "norm": norm} if norm else {}
        shared = clamp | self.changes | {"seed": seed}
        return shared | self.studied, shared | {"eps": BASELINE_EPS}


def study(question: str, set_ups: Sequence[SetUp]) -> Study:
    def needs(so_far: Runs) -> list[Changes]:
        return [run for one in set_ups for run in _climb(one, so_far)]

    def report(so_far: Runs) -> Report:
        parts = [so_far.of(_climb(one, so_far)).assign(**{"set-up": one.name}) for one in set_ups]
        return _report(pd.concat(parts, ignore_index=True))

    return Study(question, needs, report)


def _climb(set_up: SetUp, so_far: Runs) -> list[Changes]:
    """Seed 0 goes first, and stops where its baseline no longer groks."""
    runs: list[Changes] = []
    has_grokked = False
    for norm in set_up.norms:
        runs += set_up.pair(norm, 0)
        baseline = so_far.find(so_far.settings(runs[-1]))
        if baseline["status"] != "finished" or (baseline["censored"] and has_grokked):
            break
        if not baseline["censored"]:  # a norm can also be too small to grok at
            has_grokked = True
            runs += [run for seed in _SEEDS[1:] for run in set_up.pair(norm, seed)]
    return runs


def _report(runs: pd.DataFrame) -> Report:
    runs["eps"] = runs["eps"].mask(runs["optimizer"] == "atan2")  # which has none
    found = against_baselines.comparison(runs, _WITHIN)
    logs = runs["log"][runs["status"] == "finished"]
    early = logs.map(lambda log: log.rows["step"][log.rows["test_acc"] >= _EARLY_ACC].min())
    early_runs = runs.assign(T=early, censored=early.isna())
    page: list[str | list[Row]] = [
        f"Each baseline is AdamW at eps {BASELINE_EPS:g}. {SIGNS} The last column counts only "
        f"spikes that cost training accuracy. {SPIKE_RULE}",
        against_baselines.table(found, runs, _measure),
        f"## With T read at a test accuracy of {_EARLY_ACC}",
        sweep_table.effects(against_baselines.comparison(early_runs, _WITHIN)),
    ]
    table = runs[[*found.keys, "seed", "T", "censored", "tag"]]
    return Report(runs, page, {"figure": effect_figure.draw(found)}, {"table": table})


def _measure(runs: pd.DataFrame) -> Row:
    return signs(runs) | {"spiked": sum(spikes(log.rows)[1] for log in runs["log"])}
