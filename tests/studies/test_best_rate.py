import math
from types import SimpleNamespace

import pandas as pd
import pytest

from normlab.studies.ngpt import best_rate


def search(losses):
    status = ["diverged" if math.isnan(loss) else "finished" for loss in losses.values()]
    return pd.DataFrame({"lr": losses.keys(), "converged_loss": losses.values(), "status": status})


def test_sensitivity_by_hand():
    runs = search({0.001: 1.0, 0.003: 1.5, 0.01: 2.0, 0.03: 2.5, 0.1: 9.0, 0.3: math.nan})
    # The best rate may lie outside the five, and the last two count as the ceiling.
    expected = (1.5 + 2.0 + 2.5 + 2 * math.log(75)) / 5 - 1.0
    assert best_rate.sensitivity(runs, 75) == pytest.approx(expected)
    assert best_rate.best(runs) == 0.001
    runs.loc[2, "status"] = "missing"
    assert math.isnan(best_rate.sensitivity(runs, 75)) and math.isnan(best_rate.best(runs))


@pytest.mark.parametrize("truth", best_rate.LADDER)
def test_a_search_goes_one_rate_past_the_best_and_no_further(truth):
    so_far = SimpleNamespace(of=lambda runs: search({r["lr"]: abs(r["lr"] - truth) for r in runs}))
    runs, best = best_rate.search({}, best_rate.FIVE, so_far)
    rung = best_rate.LADDER.index(truth)
    beside = best_rate.LADDER[max(rung - 1, 0) : rung + 2]
    low, high = min(*beside, *best_rate.FIVE), max(*beside, *best_rate.FIVE)
    assert best == truth
    assert [run["lr"] for run in runs] == [lr for lr in best_rate.LADDER if low <= lr <= high]


def test_width_and_depth_each_move_the_predicted_rate():
    assert best_rate.predicted(small=0.03, wide=0.03, deep=0.03) == 0.03
    assert best_rate.predicted(small=0.1, wide=0.03, deep=0.03) == 0.01
    assert best_rate.predicted(small=0.03, wide=0.01, deep=0.1) == 0.03
    assert math.isnan(best_rate.predicted(small=0.03, wide=math.nan, deep=0.1))
