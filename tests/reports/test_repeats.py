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
    runs["seed"] = [0, 0, 1]
    assert list(is_repeat(runs, ["seed"])) == [False, True, False]
    assert list(is_repeat(runs[::-1], ["seed"])) == [False, True, False]


def test_of_two_equal_runs_the_first_counts():
    runs = pd.DataFrame({"status": "finished", "last_step": 100, "seed": [0, 0]})
    assert list(is_repeat(runs, ["seed"])) == [False, True]
