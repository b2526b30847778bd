"""Ranges, one search, and the verdict over several, with no training."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.tuning_problems import Copy, problem
from normlab.reports.averages import SEARCH
from normlab.support.cli import UserError
from normlab.tuning import naming, ranges, search, verdicts
from normlab.tuning.contenders import Contender, split_off_ranges, typed_words
from normlab.tuning.ranges import Choice, Range
from normlab.tuning.study import CONTENDER


def labels_of(settings, versus="", own_ranges=None):
    pairs = zip(settings, own_ranges or [{}] * len(settings), strict=True)
    return naming.label(
        [Contender(Path("a.py"), [], own, one) for one, own in pairs], versus.split()
    )


TWO = labels_of([{"method": "a"}, {"method": "b"}])


def fresh_runs(*times, searches=5, steps=10**9):
    """Each contender's T on its seeds: inf if it missed the goal, and NaN if it diverged."""
    frames = []
    for place, own in enumerate(map(np.array, times)):
        budget = steps[place] if isinstance(steps, list) else steps
        runs = {CONTENDER: place, "seed": range(len(own)), "steps": budget, "last_step": budget - 1}
        runs |= {"T": np.where(np.isinf(own), np.nan, own), "censored": np.isinf(own)}
        runs |= {"status": np.where(np.isnan(own), "diverged", "finished"), "T_spacing": 0}
        runs[SEARCH] = np.arange(len(own)) // (len(own) // searches) if searches else np.nan
        frames.append(pd.DataFrame(runs))
    return pd.concat(frames, ignore_index=True)


@pytest.mark.parametrize(
    ("own", "middle"),
    [
        (Range(1e-4, 1), 0.01),
        (Range(0.9, 0.999), 0.99),
        (Range(0.999, 0.99999), 0.9999),
        (Range(-1, 3), 1),
        (Range(16, 256, is_integer=True), 64),
    ],
)
def test_the_middle_of_each_scale(own, middle):
    assert [own.at(0), own.at(0.5), own.at(1)] == [own.low, middle, own.high]


def test_any_range_gives_values_inside_it_that_read_back_and_lie_where_they_should():
    rng = np.random.default_rng(0)
    for _ in range(300):
        low = float(rng.choice([0, -1, 1, 1]) * 10 ** rng.uniform(-12, 6))
        own = Range(low, low + (abs(low) or 1) * 10 ** rng.uniform(-6, 6))
        if rng.random() < 0.3:
            own = Range(*sorted((1 - 10 ** rng.uniform(-9, -1, 2)).tolist()))
        assert ranges.parse("x", str(own)) == own
        position = rng.random()
        value = own.at(position)
        assert own.low <= value <= own.high and abs(own.position(value) - position) < 0.002
        assert own.value_of(ranges.word_of(value)) == value


def test_quotes_keep_text_and_a_choice_reads_back():
    line = r"""--a 'x|y' --b "1:2" --c x\|y --d 64|8|16 --e='p q'|"it's" --shift -1:1 --on"""
    fixed, found = split_off_ranges(typed_words(line))
    assert fixed == ["--a", "x|y", "--b", "1:2", "--c", "x|y", "--on"]
    assert found == {
        "d": Choice(("8", "16", "64")),
        "e": Choice(("p q", "it's")),
        "shift": Range(-1, 1),
    }
    assert ranges.parse("e", str(found["e"])) == found["e"]


def test_a_blown_up_trial_flattens_nothing_and_a_failure_is_the_worst():
    assert search.tamed([3, 1, 2, 1e30]).tolist() == search.tamed([3, 1, 2, 4]).tolist()
    assert search.tamed([math.nan, 5, math.inf, -1]).argsort().tolist() == [3, 1, 2, 0]


def test_the_winner_is_not_the_luckiest_trial():
    places = np.linspace(0, 1, 41)
    costs = (places - 0.25) ** 2 + np.random.default_rng(0).normal(0, 0.02, 41)
    costs[34] = -1
    points = [{"x": place} for place in places]
    assert places[search.best_trial({"x": Range(0, 1)}, points, costs)] == pytest.approx(
        0.25, abs=0.12
    )
    assert search.best_trial({"x": Range(0, 1)}, points[:3], [math.nan, math.inf, math.nan]) == 1


def test_a_search_goes_in_rounds_and_learns():
    own, tried, sizes = {"x": Range(0, 1), "y": Range(1e-4, 1)}, [], []

    def cost(point):
        return (point["x"] - 0.3) ** 2 + (math.log10(point["y"]) + 1) ** 2 / 16

    while len(tried) < 18:
        points = search.next_points(own, tried, list(map(cost, tried)), 18, seed=0)
        tried += points
        sizes.append(len(points))
    assert sizes == [8, 4, 4, 2]
    # 18 points at random would come this near about one time in ten.
    assert min(map(cost, tried)) < 0.002


def test_two_copies_of_a_problem_are_seldom_called_different_unless_one_search_decides():
    rng, pools = np.random.default_rng(0), []
    for side in (0, 1):
        copy, pool = Copy.of(problem("cliff_4"), side), []
        for seed in range(1000 * side, 1000 * side + 600, 10):
            tried = search.next_points(copy.ranges, [], [], 8, seed)
            costs = [copy.run(point, seed + n) for n, point in enumerate(tried)]
            pool.append(copy.seeds_at(tried[search.best_trial(copy.ranges, tried, costs)]))
        pools.append(pool)

    def is_called(searches):
        times = []
        for pool in pools:
            winners = rng.choice(len(pool), searches or 1, replace=False)
            times.append(
                np.exp(np.concatenate([rng.choice(pool[n], 10 // len(winners)) for n in winners]))
            )
        found = verdicts.compare(fresh_runs(*times, searches=searches), TWO, "T")
        return found.arms["verdict"][1] in ("faster", "slower")

    assert np.mean([is_called(searches=5) for _ in range(150)]) <= 0.1  # 5%, give or take chance
    assert np.mean([is_called(searches=0) for _ in range(30)]) > 0.3  # with seeds as the units


def test_with_equal_budgets_a_run_that_misses_the_goal_counts_at_its_budget():
    times = [100, math.inf, math.nan, 100], [50, 50, 100, math.inf]
    arms = verdicts.compare(fresh_runs(*times, searches=2, steps=400), TWO, "T").arms
    assert arms["value"].tolist() == pytest.approx([200, 100])
    assert arms[["reached", "within"]].to_numpy().tolist() == [[2, 400], [3, 400]]
    assert (arms["effect"][1], arms["bound"][1]) == (pytest.approx(0.5), "exact")

    runs = fresh_runs([100] * 4, [math.inf] * 4, searches=2, steps=[400, 801])
    arms = verdicts.compare(runs, TWO, "T").arms
    assert (arms["effect"][1], arms["bound"][1]) == (pytest.approx(8), "lower")
    arms = verdicts.compare(fresh_runs(*[[math.inf] * 4] * 2, searches=2), TWO, "T").arms
    assert arms["verdict"][1] == "undecided: neither reached the goal"


@pytest.mark.parametrize(
    ("times", "advice"),
    [([50, 50, 200, 200, 90, 90], "--searches"), ([50, 200, 60, 190, 45, 210], "--seeds")],
)
def test_it_says_what_would_narrow_an_interval(times, advice):
    found = verdicts.compare(fresh_runs([100] * 6, times, searches=3), TWO, "T")
    assert found.arms["verdict"][1] == "no clear effect"
    assert verdicts.what_would_narrow(found.runs[1], "T") == advice


def test_an_untuned_contender_is_paired_by_the_searches_of_a_tuned_baseline():
    runs = fresh_runs([100, 100, 300, 300], [200] * 4, searches=2)
    runs.loc[runs[CONTENDER] == 1, SEARCH] = np.nan
    assert verdicts.compare(runs, TWO, "T").arms["n"][1] == 2


def test_each_set_up_has_its_own_baseline():
    settings = [{"method": method, "width": width} for width in (1, 2) for method in "ab"]
    runs = fresh_runs(*([T] * 2 for T in (100.5, 50.25, 400.5, math.inf)), searches=0, steps=5000)
    arms = verdicts.compare(runs, labels_of(settings, "method=a"), "T").arms
    assert arms["effect"][[1, 3]].tolist() == pytest.approx([0.5, 5000 / 400.5])


def test_contenders_are_named_by_what_differs_and_one_with_no_baseline_is_refused():
    labels = labels_of([{"method": "a", "steps": 50}, {"method": "b", "steps": 300}])
    assert labels.table["method, steps"].tolist() == ["a, 50", "b, 300"]
    settings = [{"method": method, "lr": 0.1} for method in "aab"]
    with pytest.raises(UserError, match="no baseline has the lr"):
        labels_of(settings, "method=a", [{}, {"lr": Range(1, 2)}, {"lr": Range(3, 4)}])
