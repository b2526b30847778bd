"""Each verdict, on made-up logs that deserve it and on ones that just do not."""

import numpy as np
import pandas as pd
import pytest

from normlab.ngpt import outcomes
from normlab.studies.ngpt import well_behaved

HEALTHY = {(32, 4): 1.5, (32, 8): 1.53, (64, 4): 1.3, (64, 8): 1.25}


def run(cell, loss, seed=0, status="finished", **bumps):
    curve = np.r_[np.linspace(4, loss, 10), np.full(30, loss)]
    steps = np.arange(10, 401, 10)
    rows = pd.DataFrame(
        {"step": steps, "val_loss": curve, "train_loss": curve, "max_train_loss": curve}
    )
    for column, bump in bumps.items():
        rows.loc[20 : 19 + len(bump), column] += bump
    about = {"width": cell[0], "depth": cell[1], "seed": seed, "status": status, "bigram_loss": 2.4}
    return about | (outcomes.measure(rows) if status == "finished" else {})


def judge(*changed):
    runs = {(*cell, 0): run(cell, loss) for cell, loss in HEALTHY.items()}
    runs |= {(one["width"], one["depth"], one["seed"]): one for one in changed}
    return [verdict.result for verdict in well_behaved.judge(pd.DataFrame(runs.values()))]


@pytest.mark.parametrize(
    ("changed", "results"),  # depth, width, spike, stall
    [
        ([], "pass pass pass pass"),
        ([run((32, 8), 1.545)], "fail pass pass pass"),
        (
            [run((32, 8), 1.55), run((32, 8), 1.65, seed=1), run((32, 4), 1.52)],
            "inconclusive pass pass pass",
        ),
        ([run((32, 8), 1.9), run((32, 8), 2.0, seed=1)], "fail pass pass pass"),
        ([run((32, 4), 1.9), run((32, 4), 2.0, seed=1)], "pass pass pass pass"),
        (
            [run((32, 8), 1.6), run((32, 12), 1.3), run((32, 12), 1.7, seed=1)],
            "fail pass pass pass",
        ),
        ([run((64, 4), 1.5)], "pass fail pass pass"),
        ([run((64, 4), 1.3, val_loss=[0.06, 0.12, 0.16])], "pass pass fail pass"),
        ([run((64, 4), 1.3, val_loss=[0.04, 0.08, 0.12, 0.16])], "pass pass pass pass"),
        ([run((64, 4), 1.3, max_train_loss=[0.51])], "pass pass fail pass"),
        ([run((64, 4), 1.3, max_train_loss=[0.49])], "pass pass pass pass"),
        ([run((32, 4), 2.41)], "pass pass pass fail"),
        ([run((64, 4), 1, status="diverged")], "incomplete incomplete fail incomplete"),
        ([run((64, 4), 1, status="unfinished")], "incomplete " * 4),
        ([run((64, 4), 1, status="missing"), run((32, 8), 1.6)], "fail" + " incomplete" * 3),
    ],
)
def test_verdicts(changed, results):
    assert judge(*changed) == results.split()


def test_a_run_is_ok_or_names_its_flags():
    runs = [run((1, 1), 1), run((1, 1), 3, val_loss=[1]), run((1, 1), 1, status="missing")]
    assert list(well_behaved.with_verdicts(pd.DataFrame(runs))["verdict"]) == [
        "ok",
        "spike stall",
        "missing",
    ]


def test_one_cell_tests_neither_depth_nor_width():
    assert [v.result for v in well_behaved.judge(pd.DataFrame([run((1, 1), 1)]))][:2] == [
        "not tested"
    ] * 2
