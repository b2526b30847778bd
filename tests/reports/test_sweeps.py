"""A row per run, and a figure of any sweep."""

import math
import shutil
from dataclasses import make_dataclass
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, edit_record, made_up_log

import fig_curves
import fig_sweep
import fig_width_knee
import width_summarize
from normlab import RunSettings, execute, read_runs
from normlab.knee import figures as knee_figures
from normlab.reports import plot


@pytest.fixture
def sweep():
    for wd in (0, 1):
        made_up_log(1000, lr=0.001, wd=wd)
        made_up_log(3000, lr=0.001, wd=wd, seed=1)
        made_up_log(500, lr=0.01, wd=wd)
        made_up_log(None, last=4000, lr=0.01, wd=wd, seed=1)
    made_up_log(None, last=100, lr=1, wd=1, status="diverged")
    made_up_log(None, last=100, lr=0.1, wd=1, status="running")


@pytest.fixture
def draw(monkeypatch):
    """Returns the panels of the figure, and its table."""

    def draw(flags=""):
        figures = []
        monkeypatch.setattr("normlab.reports.plot.save", lambda figure, *_: figures.append(figure))
        assert fig_sweep.main([*flags.split(), "--out_dir", "out"]) == 0
        return figures[0].axes, pd.read_csv("out/fig_sweep.csv", dtype={"variant": str})

    return draw


def points(panel, marker):
    lines = [line for line in panel.lines if line.get_marker() == marker]
    return {(x, round(y, 1)) for line in lines for x, y in line.get_xydata() if y > 0}


def test_a_row_per_run_keeps_censored_diverged_and_unfinished_runs(sweep):
    runs = read_runs("logs").query("wd == 1").sort_values(["lr", "seed"])
    assert runs["T"].tolist() == pytest.approx([1000, 3000, 500, *[math.nan] * 3], nan_ok=True)
    assert runs["censored"].tolist() == [False, False, False, True, False, False]
    assert runs["status"].tolist() == ["finished"] * 4 + ["unfinished", "diverged"]
    assert runs["final_step"].tolist() == [1250, 3250, 750, 4000, 100, 100]


def test_both_experiments_of_format_1_share_a_table():
    runs = read_runs(ROOT / "tests/format_1")
    assert runs["experiment"].tolist() == ["ngpt", "ngpt", "clamp", "clamp"]
    done, log = runs.iloc[0], pd.read_csv(ROOT / f"tests/format_1/{runs.tag[0]}.csv")
    assert (done["lr"], done["final_lr"]) == (0.01, log["lr"].iloc[-1])
    assert done["converged_loss"] == pytest.approx(log["val_loss"].iloc[-1])
    assert done["heldout_loss"] > 0 and "gains" not in runs and pd.isna(runs["converged_loss"][1])


def test_a_mean_with_a_censored_run_is_a_bound(sweep, draw, capsys):
    (panel,), table = draw()
    assert (panel.get_xlabel(), panel.get_xscale()) == ("learning rate", "log")
    assert points(panel, "o") == {(0.001, 1000), (0.001, 1732.1), (0.001, 3000), (0.01, 500)}
    assert points(panel, "^") == {(0.01, 4000), (0.01, 1414.2)}
    assert {x for x, _ in points(panel, "x")} == {0.1, 1}
    assert len(table) == 10 and table["censored"].sum() == 2 and {"lr", "wd", "seed"} <= set(table)
    assert "unfinished" in capsys.readouterr().out


def test_a_map_shows_means_bounds_and_divergence(sweep, draw):
    (panel, _), _ = draw("--map")
    texts = sorted(text.get_text() for text in panel.texts)
    assert texts == [*["1,732"] * 2, *[">1,414\n1 of 2"] * 2, "diverged", "unfinished"]


def test_other_settings_make_panels_and_budgets_do_not(sweep, draw):
    made_up_log(9000, p=59, steps=99_999, threads=2, wd=0)
    shutil.copytree("logs", "copy")
    panels, table = draw("--log_dir logs --log_dir copy --x lr --by wd")
    assert [panel.get_title() for panel in panels] == ["p 59", "p 97"] and len(table) == 11
    panels, table = draw("--x wd --y final_test_acc --where p=97.0 --where lr=1e-2,1")
    assert set(table["lr"]) == {0.01, 1} and not points(panels[0], "^")


def test_another_script_or_recipe_is_never_averaged_in(draw):
    made_up_log(1000)
    edit_record(made_up_log(3000, seed=1), script="mine.py")
    edit_record(made_up_log(5000, seed=2), recipe=2)
    panels, _ = draw("--x lr")
    assert {y for panel in panels for _, y in points(panel, "o")} == {1000, 3000, 5000}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--x rl", "did you mean lr?"),
        ("--y final_test_ac", "did you mean final_test_acc?"),
        ("--where wdd=1", "did you mean wd?"),
        ("--where wd=7", "`wd` is 0, 1"),
        ("--where wd", "NAME=VALUE"),
        ("--map --where wd=1", "--by"),
        ("--x lr --by lr", "differ"),
        ("--x norm", "no run is left"),
    ],
)
def test_refusals(sweep, flags, cause, capsys):
    assert fig_sweep.main(flags.split()) == 2
    assert cause in capsys.readouterr().err and not Path("results").exists()


def test_too_many_panels_ask_for_where(capsys):
    for p in range(5, 18):
        made_up_log(50, p=p)
    assert fig_sweep.main(["--x", "lr", "--by", "wd"]) == 2 and "--where" in capsys.readouterr().err


def test_any_logged_columns_are_drawn(capsys):
    log = str(made_up_log(1000))
    assert fig_curves.main([log, "--columns", "logit_std", "--format", "svg"]) == 0
    assert "logit_std" in Path("logs/reports/fig_curves.svg").read_text()
    assert fig_curves.main([log, "--columns", "logit_sd"]) == 2
    assert "did you mean logit_std?" in capsys.readouterr().err


@pytest.mark.parametrize(("budget", "words"), [(1200, "knee undecided"), (None, "no knee")])
def test_an_undecided_knee_is_not_called_none(budget, words):
    made_up_log(1000, norm=85, eps=1e-16)
    made_up_log(None if budget else 1000, last=budget, norm=85)
    assert width_summarize.main([]) == fig_width_knee.main(["--format", "svg"]) == 0
    assert words in Path("results/fig_width_knee.svg").read_text()


def own_sweep(name, values):
    kind = make_dataclass(
        "S", [(name, object, None)], bases=(RunSettings,), frozen=True, kw_only=True
    )
    for rank, value in enumerate(values):
        execute(kind(**{name: value}), lambda _, run, loss=rank + 1: run.log(loss=loss))


@pytest.mark.parametrize(
    ("values", "ticks"),
    [
        ([None, 0.5, 10.0], "none 0.5 10"),
        ([2, 4, 16, 128, "full"], "2 4 16 128 full"),
        (["2", "16", "full"], "2 16 full"),
        ([(2, 2), (2, 16), (16, 2), (128,)], "2 2 2 16 16 2 128"),
    ],
)
def test_every_value_of_an_own_flag_is_on_the_axis_in_order(values, ticks, draw):
    own_sweep("mine", values)
    (panel,), table = draw()
    assert " ".join(label.get_text() for label in panel.get_xticklabels()) == ticks
    assert table["final_loss"].tolist() == list(range(1, len(values) + 1))
    assert read_runs().groupby("mine", dropna=False, sort=False).ngroups == len(values)


@pytest.mark.parametrize(("wanted", "loss"), [("1.1", 1), ("1.10", 2)])
def test_where_takes_text_as_text(wanted, loss, draw):
    own_sweep("variant", ["1.1", "1.10"])
    assert draw(f"--where variant={wanted}")[1]["final_loss"].tolist() == [loss]


def test_runs_that_budgets_cut_off_at_different_steps_are_not_seeds(draw):
    made_up_log(None, last=100, steps=100)
    made_up_log(None, last=2000, steps=2000, seed=1)
    panels, _ = draw("--x lr --by wd --y final_logit_std")
    assert [points(panel, "o") for panel in panels] == [{(0.001, 0.6)}, {(0.001, 2.5)}]
    assert len(draw("--x lr --by wd")[0]) == 1  # as bounds on T, they are


def test_versus_gives_a_verdict_and_says_when_the_baseline_is_throttled(draw, capsys):
    for seed, steps in enumerate([1000, 2000, 4000]):
        made_up_log(2 * steps, seed=seed)
        path = made_up_log(steps, seed=seed, eps=1e-16)
        pd.read_csv(path).assign(step_share=0.2).to_csv(path, index=False)
    draw("--versus eps=1e-16")
    out, error = capsys.readouterr()
    assert "2 [2, 2.0" in out and "slower" in out and "not free of eps" in error


def test_no_legend_lies_on_the_curves(monkeypatch):
    figures = []
    monkeypatch.setattr("normlab.reports.plot.save", lambda figure, *_: figures.append(figure))
    assert fig_curves.main([str(made_up_log(1000))]) == 0
    assert not any(panel.get_legend() for panel in figures[0].axes)


def test_a_line_joins_only_the_runs_of_one_seed():
    runs = pd.DataFrame({"N": [88, 89, 90, 88, 90], "seed": [3, 3, 3, 0, 0], "censored": 0})
    _, (panel,) = plot.panels(1)
    knee_figures.draw_seeds(panel, runs.assign(T=[3, 7, 8, 2, 3]), "T", "black")
    lines = [list(line.get_ydata()) for line in panel.lines if line.get_linestyle() == "-"]
    assert lines == [[2, 3], [3, 7, 8]]


@pytest.mark.parametrize("name", ["n", "value", "line", "low"])
def test_an_own_flag_may_have_the_name_of_a_column_of_ours(name, draw, capsys):
    own_sweep(name, [8, 64])
    (panel,), _ = draw()
    assert points(panel, "o") == {(8, 1), (64, 2)}
    capsys.readouterr()
    draw(f"--versus {name}=8")
    assert capsys.readouterr().out.splitlines()[3].split()[:6] == ["64", "1", "2", "-", "1", "1"]
