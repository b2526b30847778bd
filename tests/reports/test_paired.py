"""`compare`, against scipy, by hand, and on made-up runs whose true effect is known."""

import math

import numpy as np
import pandas as pd
import pytest
from conftest import made_up_log
from scipy import stats

from normlab import compare, read_runs
from normlab.reports.paired import comparison
from normlab.support.cli import UserError


def runs_of(studied, baseline, budget=math.inf, y="T"):
    values = pd.Series([*studied, *baseline], dtype=float)
    runs = pd.DataFrame({"eps": [1e-8] * len(studied) + [1e-16] * len(baseline)})
    runs["seed"] = [*range(len(studied)), *range(len(baseline))]
    return runs.assign(T_spacing=0).assign(
        **{y: values.mask(values > budget)}, censored=values > budget, last_step=budget
    )


@pytest.mark.parametrize("y", ["T", "loss"])
def test_the_interval_is_scipys_paired_one(y):
    studied, baseline = np.array([300, 410, 290, 500]), np.array([100, 250, 200, 180])
    (row,) = compare(
        runs_of(studied, baseline, y=y).sample(frac=1, random_state=0), y=y
    ).itertuples()
    there, back = (np.log, np.exp) if y == "T" else (np.array, np.array)
    ends = stats.ttest_rel(there(studied), there(baseline)).confidence_interval()
    expected = back([np.mean(there(studied) - there(baseline)), *ends])
    assert row.n == 4 and [row.effect, row.low, row.high] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("studied", "baseline", "expected"),
    [
        ([999, 200], [200, 100], ("lower", 2, 2, math.inf)),
        ([200, 100], [999, 200], ("upper", 0.5, 0, 0.5)),
        ([999, 100], [100, 999], ("undecided", math.nan, math.nan, math.nan)),
    ],
)
def test_censored_runs_make_a_bound_and_are_never_dropped(studied, baseline, expected):
    (row,) = compare(runs_of(studied, baseline, budget=400)).itertuples()
    assert (row.n, row.bound) == (2, expected[0])
    assert [row.effect, row.low, row.high] == pytest.approx(expected[1:], nan_ok=True)


@pytest.mark.parametrize("budget", [math.inf, 3000, 2000])
def test_the_interval_covers_the_true_ratio(budget):
    rng, trials = np.random.default_rng(0), 400
    of_seed = 1000 * rng.lognormal(0, 0.3, 5 * trials)
    studied, baseline = (ratio * of_seed * rng.lognormal(0, 0.2, 5 * trials) for ratio in (2, 1))
    runs = runs_of(studied, baseline, budget)
    found = compare(runs.assign(trial=runs["seed"] // 5), within=["trial"])
    covered = 1 - ((found["low"] > 2) | (found["high"] < 2)).mean()
    assert len(found) == trials and 0.925 < covered <= (0.975 if budget == math.inf else 1)


@pytest.mark.parametrize(("spread", "ratio"), [(0.03, 1.1), (0.1, 1), (0.3, 1.5)])
def test_the_intervals_allow_for_a_t_that_is_logged_every_200_steps(spread, ratio):
    rng, trials = np.random.default_rng(0), 200
    centres = rng.uniform(900, 1100, trials)
    times = (
        np.repeat(centres, 3) * one * rng.lognormal(0, spread, 3 * trials) for one in (ratio, 1)
    )
    runs = runs_of(*(200 * np.ceil(one / 200) for one in times)).drop(columns="T_spacing")
    arms = comparison(runs.assign(trial=runs["seed"] // 3), "eps", 1e-16, "T", "trial").arms
    effects, baselines = arms[arms["eps"] == 1e-8], arms[arms["eps"] == 1e-16]
    assert ((effects["low"] <= ratio) & (ratio <= effects["high"])).mean() >= 0.9
    assert (
        (baselines["value_low"] <= centres) & (centres <= baselines["value_high"])
    ).mean() >= 0.9
    assert (effects["high"] / effects["low"]).min() > 1.1


def test_settings_may_be_categories():
    runs = runs_of([200, 800], [100, 100]).assign(size="small")
    kinds = {"eps": [1e-16, 1e-8, 1], "size": ["small", "large"]}
    runs = runs.astype({name: pd.CategoricalDtype(values) for name, values in kinds.items()})
    assert compare(runs, within="size")["effect"].tolist() == pytest.approx([4])


def test_set_ups_are_kept_apart_and_a_repeated_seed_is_refused():
    for norm, seed in ((50, 0), (50, 1), (90, 0), (90, 1)):
        made_up_log(1000, norm=norm, seed=seed, eps=1e-16, threads=1 + seed)
        made_up_log(20 * norm, norm=norm, seed=seed, steps=9000)
    made_up_log(None, last=100, norm=90, seed=2, status="diverged")
    runs = read_runs()
    found = compare(runs)
    assert found[["norm", "n"]].values.tolist() == [[50, 2], [90, 2]]
    assert found["effect"].tolist() == pytest.approx([1, 1.8])
    with pytest.raises(UserError, match="seed 0 occurs twice"):
        compare(runs, within=[])
    made_up_log(1000, norm=90, seed=2, eps=1e-16)
    assert compare(read_runs())["bound"].tolist() == ["exact", "undecided"]


def test_a_mark_of_censoring_never_goes_unseen():
    runs = runs_of([999, 200], [200, 100], budget=400).fillna(400)
    assert compare(runs.astype({"censored": int}))["bound"].item() == "lower"
    with pytest.raises(UserError, match="True or False"):
        compare(runs.assign(censored=runs["censored"].map({True: "yes", False: "no"})))
    with pytest.raises(UserError, match="rename `steps_to_goal` to T"):
        compare(runs.rename(columns={"T": "steps_to_goal"}), y="steps_to_goal")
    with pytest.raises(UserError, match="name a setting"):
        compare(runs, by="seed", baseline=0)


@pytest.mark.parametrize(
    ("studied", "budget", "advice"),
    [([200, 230, 235, 10**6], 10_000, "seeds"), ([50, 60, 70, 10**6], 140, "steps")],
)
def test_an_undecided_bound_asks_for_what_would_decide_it(studied, budget, advice):
    (row,) = compare(runs_of(studied, [100, 110, 120, 130], budget)).to_dict("records")
    assert row["verdict"] == f"undecided: it needs more {advice}"
