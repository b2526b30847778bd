"""An outcome with a setting's name, --rename, and means of curves."""

import math
import runpy
from pathlib import Path

import pandas as pd
import pytest
from conftest import edit_record, made_up_log
from matplotlib.text import Text

import fig_curves
import fig_sweep
import normlab
from normlab.reports import plot
from normlab.reports.mean_curves import mean_curve
from normlab.runs.logs import Log

SCRIPT = """
from dataclasses import dataclass
import normlab

@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    lr: float = 1.0
    wd: float = 0.5
    final_loss: float = -1.0

def train(settings, run):
    run.log(loss=7, **({"wd": 9} if settings.lr == 1 else {}))
    run.outcome["lr"] = 10 * settings.lr + settings.seed

@normlab.command
def main(argv=None):
    return normlab.execute(normlab.parse_flags(Settings, argv), train)
"""


@pytest.fixture
def figures(monkeypatch):
    saved = []
    monkeypatch.setattr(plot, "save", lambda figure, _: saved.append(figure))
    return saved


def words_in(figure):
    return {text.get_text() for text in figure.findobj(Text)}


def test_a_setting_never_stands_in_for_an_outcome_of_its_name(figures, capsys):
    Path("mine.py").write_text(SCRIPT)
    main = runpy.run_path("mine.py")["main"]
    assert not any(main(["--lr", lr, "--seed", seed]) for lr in (1, 2) for seed in (0, 1))
    runs = normlab.read_runs().sort_values(["lr", "seed"])
    assert runs["lr"].tolist() == [1, 1, 2, 2] and runs["lr (outcome)"].tolist() == [10, 11, 20, 21]
    assert runs.iloc[0][["final_loss", "final_loss (outcome)"]].tolist() == [-1, 7]
    assert normlab.compare(runs, by="lr", baseline=1, y="lr")["effect"].item() == 10

    rows = normlab.read_logs().sort_values("lr")
    assert rows["wd"].fillna(0).tolist() == [9, 9, 0, 0] and (rows["wd (setting)"] == 0.5).all()
    for flags, mean in [("--y lr", "10.5"), ("", "7"), ("--y wd", "9")]:
        capsys.readouterr()
        assert fig_sweep.main(f"--x lr --where lr=1 {flags}".split()) == 0
        assert capsys.readouterr().out.splitlines()[2].split()[:3] == ["1", "2", mean]


def test_rename_names_values_and_columns_but_not_in_the_csv(figures, capsys):
    for seed in (0, 1):
        for eps in (1e-8, 1e-16):
            made_up_log(500 + 100 * seed, seed=seed, eps=eps)
    rename = ["--rename", "1e-8=$usual$", "T=time", "eps=epsilon", "test_acc=accuracy"]
    for flags in ("--x seed --by eps", "--versus eps=1e-16", "--x seed --by eps --map"):
        assert fig_sweep.main([*flags.split(), *rename]) == 0
        table = capsys.readouterr().out
        assert "epsilon" in table and "$usual$" in table and "mean time" in table
        assert r"\$usual\$" in words_in(figures[-1])
    assert {"eps", "T"} <= set(pd.read_csv("logs/reports/fig_sweep.csv").columns)
    assert fig_curves.main([*Path("logs").glob("*.csv"), "--by", "eps", *rename]) == 0
    assert {r"\$usual\$", "epsilon 1e-16", "accuracy"} <= words_in(figures[-1])
    assert fig_sweep.main(["--rename", "T=validation", "loss"]) == 2


def runs_of(*curves, last_status="finished"):
    logs = [
        Log(Path(), pd.DataFrame(one.items(), columns=["step", "loss"]), None, None)
        for one in curves
    ]
    return pd.DataFrame({"log": logs, "status": ["finished"] * (len(logs) - 1) + [last_status]})


def test_a_mean_is_never_that_of_the_survivors():
    long, short = {0: 8, 10: 4, 20: 2}, {0: 4, 5: 3, 10: 0}
    curve = mean_curve(runs_of(long, short), "loss")
    assert curve["mean"].to_dict() == {0: 6, 5: 4.5, 10: 2, 20: 1}
    assert curve["is_held"].tolist() == [False, False, False, True]
    assert curve["high"][0] == pytest.approx(6 + 12.706 * 2, rel=1e-4)  # Student's t of two
    for status in ("diverged", "unfinished"):
        curve = mean_curve(runs_of(long, short | {20: math.nan}, last_status=status), "loss")
        assert curve.index[-1] == 10


def test_fig_curves_draws_a_mean_of_the_chosen_runs_of_one_code(figures, capsys):
    logs = [made_up_log(500 * (1 + seed), seed=seed, wd=wd) for seed in (0, 1) for wd in (1, 2, 3)]
    flags = [*logs, "--mean", "--by", "wd", "--where", "wd=1,2", "--columns", "test_acc"]
    assert fig_curves.main(flags) == 0
    (ax,) = figures[-1].axes
    solid = [line for line in ax.lines if len(line.get_xdata()) and line.get_linestyle() == "-"]
    assert len(solid) == len(ax.collections) == 2
    assert dict(solid[0].get_xydata())[750] == pytest.approx((0.995 + 0.25) / 2)
    assert (
        fig_curves.main([*logs, "--mean"]) == 0 and "also differ in wd" in capsys.readouterr().err
    )
    edit_record(logs[0], code="v123")
    assert fig_curves.main(flags) == 2 and "several versions" in capsys.readouterr().err
