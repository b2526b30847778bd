import math

import pandas as pd
import pytest

from normlab.ngpt.analysis import rates


def search(losses):
    status = ["diverged" if math.isnan(loss) else "finished" for loss in losses.values()]
    return pd.DataFrame({"lr": losses.keys(), "converged_loss": losses.values(), "status": status})


def test_sensitivity_by_hand():
    runs = search({0.001: 1.0, 0.003: 1.5, 0.01: 2.0, 0.03: 2.5, 0.1: 9.0, 0.3: math.nan})
    # The best rate may lie outside the five, and the last two count as the ceiling.
    expected = (1.5 + 2.0 + 2.5 + 2 * math.log(75)) / 5 - 1.0
    assert rates.sensitivity(runs, 75) == pytest.approx(expected)
    assert rates.best(runs) == 0.001
    runs.loc[2, "status"] = "missing"
    assert math.isnan(rates.sensitivity(runs, 75)) and math.isnan(rates.best(runs))


@pytest.mark.parametrize("truth", rates.LADDER)
def test_a_search_goes_one_rate_past_the_best_and_no_further(truth):
    tried = rates.bracketed(rates.FIVE, lambda tried: min(tried, key=lambda lr: abs(lr - truth)))
    rung = rates.LADDER.index(truth)
    beside = rates.LADDER[max(rung - 1, 0) : rung + 2]
    low, high = min(*beside, *rates.FIVE), max(*beside, *rates.FIVE)
    assert tried == [lr for lr in rates.LADDER if low <= lr <= high]


def test_width_and_depth_each_move_the_predicted_rate():
    assert rates.predicted(small=0.03, wide=0.03, deep=0.03) == 0.03
    assert rates.predicted(small=0.1, wide=0.03, deep=0.03) == 0.01
    assert rates.predicted(small=0.03, wide=0.01, deep=0.1) == 0.03
    assert math.isnan(rates.predicted(small=0.03, wide=math.nan, deep=0.1))
