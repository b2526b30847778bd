"""Of a run that was trained twice, every report counts the same one."""

from types import SimpleNamespace

import pandas as pd
import pytest

from normlab.reports.repeats import is_repeat


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (("finished", 100, True), ("unfinished", 900, True)),
        (("diverged", 100, True), ("unfinished", 900, True)),
        (("finished", 900, False), ("finished", 100, True)),
        (("diverged", 900, True), ("finished", 100, True)),
        (("finished", 100, True), ("finished", 100, False)),
    ],
)
def test_an_ended_run_counts_and_then_the_longest_in_either_order(better, worse):
    runs = pd.DataFrame([better, worse, worse], columns=["status", "last_step", "log"])
    runs["log"] = [SimpleNamespace(record=has_record) for has_record in runs["log"]]
    runs["seed"], runs["steps"] = [0, 0, 1], runs["last_step"]
    assert list(is_repeat(runs, ["seed"])) == [False, True, False]
    assert list(is_repeat(runs[::-1], ["seed"])) == [False, True, False]


def test_of_two_runs_with_one_budget_the_first_counts_whichever_went_on_longer():
    runs = pd.DataFrame({"status": "finished", "last_step": [100, 300], "steps": 900, "seed": 0})
    assert list(is_repeat(runs, ["seed"])) == [False, True]
