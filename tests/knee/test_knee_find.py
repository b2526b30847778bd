"""The law, its study and knee_find.py, in a made-up world whose knee is known."""

import math
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, TINY, made_up_log

import knee_controls
import knee_find
from examples import own_task
from normlab import ClampSettings, read_runs
from normlab.knee import law
from normlab.support.flag_by_flag import parse_each_flag
from normlab.sweeps import worker


@pytest.fixture
def world(monkeypatch):
    """Runs obey the law exactly, and are three times slower above the knee."""

    class World:
        knee, groks_under, slow_down, rounds = 60.4, math.inf, 3, []

    def train(lines, *_):
        World.rounds.append(lines)
        for line in lines:
            words = shlex.split(line)
            run = ClampSettings(**parse_each_flag(ClampSettings, words))
            norm = run.norm or 0
            is_slowed = run.eps > 1e-16 and norm > World.knee
            steps = 1000 * World.slow_down if is_slowed else 1000
            steps = steps if steps <= run.steps and norm < World.groks_under else None
            last = steps + run.stop_after if steps else run.steps
            path = made_up_log(steps, last=last, **run.config(), folder=run.log_dir)
            fall = (law.INTERCEPT - math.log10(law.LEVEL * 1e-8)) * (norm / World.knee) ** 3
            rows = pd.read_csv(path).assign(train_loss=1, train_acc=1, test_loss=1)
            rows["grad_rms"] = max(10 ** (law.INTERCEPT - fall), 1e-9)
            rows["step_share"] = 0.1 if is_slowed else 1
            rows.to_csv(path, index=False)
        return 0

    monkeypatch.setattr(worker, "train", train)
    return World


@pytest.mark.parametrize("knee", [31.5, 140.2])
def test_the_knee_is_predicted_from_baselines_alone(world, knee, capsys):
    world.knee = knee
    assert knee_find.main(["--p", "59", "--predict_only"]) == 0
    assert f"Predicted knee: {knee}" in capsys.readouterr().out
    assert set(read_runs("logs/knee_find")["eps"]) == {1e-16}


def test_the_knee_is_predicted_and_then_bracketed(world, capsys):
    knee = world.knee = 31.5
    assert knee_find.main(["--p", "59", "--seeds", "3", "--engine", "plain"]) == 0
    out = capsys.readouterr().out
    assert f"Predicted knee: {knee}" in out and f"Knee: {math.floor(knee) + 0.5} [" in out
    (row,) = pd.read_csv("logs/knee_find/reports/ref_p59/width_knees.csv").itertuples()
    assert (row.seeds, row.knee_low, row.provisional) == (3, math.floor(knee), 0)
    assert all("--engine plain" in line for line in world.rounds[-1])
    rounds = len(world.rounds)
    assert knee_find.main(["--p", "59", "--seeds", "3"]) == 0 and len(world.rounds) == rounds


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"groks_under": 0}, "nothing groks"),
        ({"slow_down": 1}, "No knee up to N = 120"),
        ({"groks_under": 56}, "No knee up to N = 55"),
    ],
)
def test_a_search_that_finds_nothing_says_why(world, changes, reason, capsys):
    for name, value in changes.items():
        setattr(world, name, value)
    assert knee_find.main(["--p", "59"]) == 0
    assert reason in capsys.readouterr().out
    assert set(read_runs("logs/knee_find")["seed"]) == {0}


def test_a_larger_budget_goes_on_and_no_stale_table_stays(world, capsys):
    assert knee_find.main(["--p", "59", "--seeds", "1", "--steps", "500"]) == 0
    assert "nothing groks" in capsys.readouterr().out
    assert knee_find.main(["--p", "59", "--seeds", "1"]) == 0
    assert "60 to 61" in capsys.readouterr().out
    assert knee_find.main(["--p", "61", "--seeds", "1", "--steps", "500"]) == 0
    (table,) = Path().rglob("width_knees.csv")
    assert table.parent.name == "ref_p59" and not Path("results").exists()
    assert knee_find.main(["--p", "61", "--predict_only", "--out_dir", table.parent]) == 0
    assert sorted(path.name for path in table.parent.glob("[!.]*")) == ["old", "prediction.md"]
    assert {"knee.md", table.name} < {path.name for path in table.parent.glob("old/*")}


def test_a_scripts_own_clamp_is_kept(capsys):
    own = '    clamp: str = "matrices"\n    norm: float | None = 30.0\n    power: int'
    source = (ROOT / "examples/own_task.py").read_text()
    Path("mine.py").write_text(source.replace("    power: int", own))
    assert knee_find.main(["--trainer", "mine.py", "--dry_run"]) == 0
    clamped, free = capsys.readouterr().out.splitlines()
    assert "--clamp matrices" in clamped and "--norm None" in free


def test_a_users_script_is_asked_for_its_settings_and_trains(capsys):
    flags = f"--trainer {ROOT}/examples/own_task.py {TINY} --power 3 --steps 20".split()
    assert knee_find.main([*flags, "--dry_run", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert all("own_task.py" in n and "--power 3" in n and "--device cpu" in n for n in lines)
    assert len(lines) == 2 and not list(Path().iterdir())
    assert own_task.main(shlex.split(lines[0])[1:]) == 0
    capsys.readouterr()
    assert knee_find.main([*flags, "--dry_run", "--clamp", "total"]) == 0
    pilot = re.search(r"--norm \S+ ", lines[0])[0]
    assert pilot not in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags",
    [
        "--norm 5",
        "--seed 1",
        "--seeds 0",
        "--eps 1e-16",
        "--trainer absent.py",
        "--pp 3",
        "--eps_after 1",
        "--clamp none",
        "--optimizer atan2",
    ],
)
def test_refusals(flags, capsys):
    assert knee_find.main(flags.split()) == 2
    assert flags.split()[0].replace("--trainer", "absent") in capsys.readouterr().err


def test_the_study_predicts_before_it_searches(world, monkeypatch):
    world.knee = 79.4  # near W_c, where the search starts, so that it takes few rounds
    set_ups = {"a": {"p": 41, "op": "mul"}}
    study = knee_controls.predicting_the_knee.study("?", set_ups, [{"clamp": "total", "norm": 9}])
    monkeypatch.setitem(knee_controls._STUDIES, "law", study)
    assert knee_controls.main(["--studies", "law"]) == 0
    searches = ["--clamp total" in n and "1e-08" in n for lines in world.rounds[:2] for n in lines]
    assert not any(searches)
    table = pd.read_csv("results/knee_controls/law/table.csv")
    assert table["law"].tolist() == pytest.approx([79.4]) and (table["knee_mean"] == 79.5).all()
    assert table["wc"].tolist() == pytest.approx([0.98 * 81])
    page = " ".join(Path("results/knee_controls/law/table.md").read_text().split())
    assert "| the law | 0.1% | 0.1% |" in page and "under 5%. **It holds.**" in page
    assert re.search(r"1\.5 or more \| (\d+) \| 0\.10 \| \1 \|", page)  # each one is warned
    assert re.search(r"up to 1\.1 \| \d+ \| 1\.00 \| 0 \|", page)
    assert "| 1e-08 | 1 | 0 | 0 |" in page  # the long run, which has no spike
