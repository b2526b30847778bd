"""Error bars on the knee, the search that narrows them, and the scores of the claims."""

import math
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import made_up_log
from scipy import stats

import fig_width_knee
import knee_controls
import width_summarize
from benchmarks.interval_coverage import sweeps_with_an_interval
from normlab.clamp.settings import ClampSettings
from normlab.knee.knee import brackets, t_interval, why_none
from normlab.knee.search import Condition, Search, complete
from normlab.studies.clamp import original_claims
from normlab.support.flag_by_flag import parse_each_flag
from normlab.sweeps import worker

NO_RUNS = pd.DataFrame(
    columns=["variant", "N", "eps", "seed", "T", "censored", "status", "wc_50", "init_norm"]
).assign(clamp="total", wd=0)


def test_the_t_interval_is_scipys_from_each_end():
    lows, highs = [80, 83, 84, 88], [82, 84, 90, 89]
    low, high = (stats.ttest_1samp(ends, 0).confidence_interval() for ends in (lows, highs))
    assert t_interval(lows, highs) == pytest.approx((85, low.low, high.high))
    assert math.isnan(t_interval(lows[:2], highs[:2]).mean)
    assert math.isnan(t_interval(lows, [*highs[:3], math.nan]).mean)


def test_hand_worked_brackets():
    rows = [  # seed, N, T, censored, and the same of the baseline
        *[(0, 80, 149, 0, 100, 0), (0, 82, 150, 0, 100, 0), (0, 84, 100, 0, 100, 0)],
        *[(1, 78, 100, 0, 100, 1), (1, 80, 140, 1, 100, 0), (1, 86, 150, 1, 100, 0)],
        *[(2, 80, 100, 0, 100, 0), (2, 82, 300, 0, 100, 1), (2, 84, 300, 1, 100, 1)],
        *[(3, 80, 200, 0, 100, 0), (3, 70, 50, 0, 0, 0)],
    ]
    names = ["seed", "N", "T", "censored", "T_base", "censored_base"]
    by_seed = brackets(pd.DataFrame(rows, columns=names))
    np.testing.assert_equal(by_seed.to_numpy(), [[80, 82], [78, 86], [80, np.nan], [np.nan, 80]])
    assert "seed 2, 3 is not bracketed" in why_none(by_seed)


def test_the_interval_covers_a_known_knee():
    sweeps = sweeps_with_an_interval(300)
    assert len(sweeps) > 200 and sweeps["covered"].mean() >= 0.94


def test_the_summary_gives_intervals_and_the_figure_draws_them(capsys):
    for seed, knee in enumerate([84, 86, 88]):
        made_up_log(2000 + 1000 * seed, seed=seed)  # so W_c is 82, 83 and 84
        for norm, slow in ((knee - 1, 1300), (knee + 1, 1800)):
            made_up_log(1000, norm=norm, eps=1e-16, seed=seed)
            made_up_log(slow, norm=norm, seed=seed)
    made_up_log(50, seed=1, wd=3)
    assert width_summarize.main([]) == fig_width_knee.main(["--format", "svg"]) == 0
    row, margin = pd.read_csv("results/width_knees.csv").iloc[0], 4.302653 / math.sqrt(3)
    expected = {"knee_mean": 86, "knee_low": 85 - 2 * margin, "knee_high": 87 + 2 * margin}
    expected |= {"wc_50": 82, "wc_50_mean": 83, "wc_50_low": 83 - margin}
    expected["knee_over_wc_50_mean"] = (84 / 82 + 86 / 83 + 88 / 84) / 3
    assert row[list(expected)].to_dict() == pytest.approx(expected)
    assert "86.0 [80.0, 92.0]" in capsys.readouterr().out.splitlines()[2]
    assert "knee 86.0 [80.0, 92.0]" in Path("results/fig_width_knee.svg").read_text()
    page = " ".join(Path("results/width_tables.md").read_text().split())
    assert page.count("| ref | 83 to 85 | 85 to 87 | 87 to 89 |") == 2


def test_the_knee_is_also_read_at_an_earlier_accuracy():
    for norm, slow in ((80, 1000), (85, 2000), (90, 4000)):
        made_up_log(1000, norm=norm, eps=1e-16)
        rows = pd.read_csv(log := made_up_log(slow, norm=norm))
        rows["test_acc"] = rows["test_acc"].clip(lower=0.9 * (rows["step"] >= slow / 2))
        rows.to_csv(log, index=False)
    assert width_summarize.main([]) == 0
    page = Path("results/width_tables.md").read_text()
    assert re.findall(r"\d+ to \d+", page) == ["80 to 85", "85 to 90"]


def settings_of(changes):
    return ClampSettings(**complete(changes, {"clamp": "total"}))


def pretend_to_run(settings, knee_of, groks_below=140):
    """The settings, and T if the budget allows it."""
    slowed = settings.eps > 1e-16 and (settings.norm or 0) > knee_of(settings)
    steps = 1000 * (4 if slowed else 1) if (settings.norm or 0) < groks_below else math.inf
    return settings, steps if steps <= settings.steps else None


@pytest.mark.parametrize("case", range(12))
def test_the_search_ends_with_every_knee_bracketed(case):
    rng = random.Random(case)
    centre = [rng.uniform(20, 130), rng.uniform(80, 90), 500][case % 3]
    knees = [rng.gauss(centre, 2) for _ in range(3)]
    width, cap = rng.choice([1, 3]), rng.choice([None, 3])
    search = Search(width=width, cap=cap)
    runs, done = NO_RUNS, []
    while lines := search.needs(runs[runs["N"] > 0], runs[runs["N"] == 0]):
        assert len(done) < 80
        for line in lines:
            run, steps = pretend_to_run(settings_of(line), lambda run: knees[run.seed])
            row = {"variant": "ref", "N": run.norm or 0, "eps": run.eps, "seed": run.seed}
            row |= {
                "T": steps or run.steps,
                "censored": int(not steps),
                "status": "finished",
                "clamp": "total",
            }
            done.append(row | {"wc_50": 85, "init_norm": 80})
        runs = pd.DataFrame(done).assign(clamp="total")
    assert not runs.duplicated(["N", "eps", "seed"]).any()
    for knee, (low, high) in zip(knees, brackets(search.pair_up(runs)).values, strict=True):
        assert (140 - width <= low < 140 and math.isnan(high)) if knee > 140 else low <= knee < high
        assert not high - low > width


@pytest.mark.parametrize("init_norm", [39.6, 40, 40.5])
@pytest.mark.parametrize("groks_under", [36, 0])
def test_the_search_goes_down_from_a_guess_at_which_nothing_groks(init_norm, groks_under):
    search = Search(seeds=2, width=1, cap=None)
    runs, done = NO_RUNS, []
    while lines := search.needs(runs[runs["N"] > 0], runs[runs["N"] == 0]):
        for line in lines:
            run = settings_of(line)
            norm = run.norm or 0
            groks, slowed = 0 < norm < groks_under, norm > 30.3 and run.eps == 1e-8
            row = {"variant": "ref", "N": norm, "eps": run.eps, "seed": run.seed}
            row |= {"T": 2000 + 4000 * slowed if groks else run.steps, "censored": int(not groks)}
            done.append(
                row
                | {
                    "status": "finished",
                    "clamp": "total",
                    "wc_50": math.nan,
                    "init_norm": init_norm,
                }
            )
        runs = pd.DataFrame(done).assign(clamp="total")
    if groks_under:
        assert brackets(search.pair_up(runs)).values.tolist() == [[30, 31]] * 2
    else:
        assert set(runs["seed"]) == {0} and len(runs) < 40


def write_logs(lines, knee_of):
    for line in lines:
        settings = ClampSettings(**parse_each_flag(ClampSettings, line.split()))
        run, steps = pretend_to_run(settings, knee_of)
        flags = run.config() | {"folder": run.log_dir}
        made_up_log(steps, last=None if steps else run.steps, **flags)
    return 0


def test_suggestions_go_from_a_free_run_to_five_seeds(capsys):
    made_up_log(2000, d_hid=64, exact_grad=True)
    for _ in range(20):
        assert width_summarize.main(["--suggest"]) == 0
        if not (text := capsys.readouterr().out):
            break
        lines = [line for line in text.splitlines() if line.startswith("--")]
        write_logs(lines, lambda run: 82.5 + run.seed % 2)
    assert not Path("results").exists() and width_summarize.main([]) == 0
    (row,) = pd.read_csv("results/width_knees.csv").itertuples()
    assert (row.seeds, row.free_seeds, row.knee_mean) == (5, 5, pytest.approx(82.9))
    assert pd.read_csv("results/width_knees_to_quote.csv")["knee_mean"].tolist() == [82.9]


def test_the_controls_find_each_conditions_knee(monkeypatch, capsys):
    def train(lines, *_):
        return write_logs(lines, lambda run: 80 + 2 * run.temp + 0.5)

    monkeypatch.setattr(worker, "train", train)
    monkeypatch.setattr("normlab.reports.plot.save", lambda *_: None)  # rendering is slow
    studies = ["--studies", "temp", "protocol"]
    assert knee_controls.main([*studies, "--report_only"]) == 2
    assert knee_controls.main([*studies, "--dry_run"]) == 0 and not list(Path().iterdir())
    assert len(capsys.readouterr().out.splitlines()) == 3 + 9 * 3
    assert knee_controls.main(studies) == 0
    table = pd.read_csv("results/knee_controls/temp/table.csv")
    for knee, row in zip([81.5, 82.5, 84.5], table.itertuples(), strict=True):
        assert row.knee_low < knee < row.knee_high and row.seeds == 3
    page = Path("results/knee_controls/temp/table.md").read_text()
    ends = np.array(re.findall(r"(\d+) to (\d+)", page), int).reshape(3, 3, 2)
    assert (ends[..., 0].T < [81.5, 82.5, 84.5]).all() and (np.diff(ends) <= 3).all()
    assert (ends[..., 1].T > [81.5, 82.5, 84.5]).all()
    slowed = pd.concat(map(pd.read_csv, Path("logs/knee_controls/temp").glob("total*wd0.csv")))
    assert slowed["step"].max() == 3000  # three times its baseline's T
    protocol = Path("results/knee_controls/protocol/table.md").read_text()
    assert (protocol.count("yes |"), protocol.count("no |")) == (1, 8)  # T is 1000 throughout
    claims = " ".join(Path("results/knee_controls/claims.md").read_text().split())
    # Every free run has one W_c and one initial norm, so each predicts as a constant does.
    knees = table["knee_mean"]
    error = math.sqrt(((knees - (knees.sum() - knees) / 2) ** 2).mean())
    assert "| temperatures and moduli | 3 |" + f" {error:.1f} |" * 4 in claims
    # A slowed run's log is longer, and its gradient crosses at the baseline's T in every run.
    assert "| temp 2 | 1.8 | 3.5 |" in claims
    assert re.search(r"moduli \| near \| (\d+) \| (\d+) of \1 \| 0.50 \| 1.00 \|", claims)

    monkeypatch.setattr(knee_controls, "_score_claims", lambda *_: None)  # which is slow
    next(Path("logs/knee_controls/protocol").glob("*.csv")).unlink()
    assert knee_controls.main(["--report_only"]) == 0  # most studies have no runs yet
    assert "Incomplete: 1 run is" in Path("results/knee_controls/protocol/table.md").read_text()
    assert "It is undecided" in Path("results/knee_controls/law/table.md").read_text()
    assert knee_controls.main(["--studies", "tmep"]) == 2


def test_a_condition_takes_its_eps_and_budget_from_its_settings():
    (free,) = Condition("", {"eps": 1e-6, "steps": 99}).next_runs(NO_RUNS)
    assert (free["eps"], free["steps"], free["clamp"]) == (1e-6, 99, "none")


def test_scores_by_hand():
    knees = pd.Series([2.0, 4, 6])
    assert original_claims.prediction_error(knees, knees / 2) == pytest.approx(0)
    assert original_claims.prediction_error(knees, knees * 0 + 1) == pytest.approx(
        math.sqrt(6)
    )  # 3, 0, 3

    pairs = pd.DataFrame({"T": [1] * 4 + [2] * 5, "T_base": 1, "censored": 0, "censored_base": 0})
    values = pd.Series([2, 3, 3, np.inf, 1, 1, 3, 4, np.inf])  # wins: 2, 2.5, 2.5 and 4.5
    assert original_claims.separation(pairs, values) == pytest.approx(11.5 / 20)
