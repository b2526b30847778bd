"""Training, resuming, sampling and the grid, on a text that the tests make."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pandas as pd
import pytest
import torch
from conftest import ROOT, edit_record, stop_at

import fig_curves
import ngpt_grid
import ngpt_sample
import ngpt_train
from normlab import read_logs
from normlab.ngpt.settings import Arch
from normlab.sweeps import worker
from normlab.weights import load_weights

TEXT = "the naïve cat sat on a mat.\n" * 40
SHARED = "--text text --heads 2 --context 24 --batch_size 4 --epochs 10 --steps_per_epoch 3"
NEW_MATHS = "the maths changed: if that is meant, raise `recipe` in normlab/ngpt/settings.py"


@pytest.fixture(autouse=True)
def text(in_scratch_folder):
    Path("text").write_text(TEXT, encoding="utf-8")


def argv(flags="", folder="logs"):
    return f"{SHARED} --width 16 --depth 2 --log_dir {folder} {flags}".split()


def train(flags="", folder="logs", status=0):
    assert ngpt_train.main(argv(flags, folder)) == status
    (log,) = Path(folder).glob("*.csv")
    return log


def test_wd_decays_the_matrices_and_its_default_is_the_archs_own():
    flags = {"usual": "", "same": "--wd 0.1", "none": "--wd 0"}
    logs = {name: train(f"--arch gpt {own}", name) for name, own in flags.items()}
    assert logs["usual"].read_bytes() == logs["same"].read_bytes() != logs["none"].read_bytes()
    assert "wd" not in logs["usual"].name and "_wd0_" in logs["none"].name
    groups = json.loads(logs["same"].with_suffix(".json").read_text())["optimizers"]["optimizer"]
    assert [group["weight_decay"] for group in groups["groups"]] == [0.1, 0]


def test_a_run_logs_its_schedule_and_records_its_outcome():
    log = train()
    rows, record = pd.read_csv(log), json.loads(log.with_suffix(".json").read_text())
    released = "epoch step lr train_loss val_loss max_train_loss max_grad_norm"
    assert " ".join(rows) == f"{released} step_share"
    assert rows["step"].tolist() == list(range(3, 31, 3)) == (3 * rows["epoch"]).tolist()
    # Update 2 is two thirds of the way up, and update 5 is 2 / 27 along the cosine.
    assert rows["lr"][:2].tolist() == pytest.approx([0.0067, 0.00986657])
    assert rows["val_loss"].iloc[-1] == pytest.approx(1.8077, abs=1e-3), NEW_MATHS
    assert (
        not {"text", "encoding"} & set(record["config"])
        and record["config"]["text_sha256"][:12] in log.name
    )

    model, vocabulary = load_weights(log.with_suffix(".weights.pt"))
    tokens = vocabulary.encode(TEXT[len(TEXT) * 4 // 5 :])
    pieces = zip(tokens[:-1].split(24), tokens[1:].split(24), strict=True)
    losses = [
        torch.nn.functional.cross_entropy(model(x[None])[0], y, reduction="none") for x, y in pieces
    ]
    assert record["outcome"]["heldout_loss"] == pytest.approx(
        torch.cat(losses).mean().item(), rel=1e-5
    )
    assert record["outcome"]["gains"]["s_z"] == pytest.approx(4 * model.s_z.stored.item())
    assert model.embedding.norm(dim=1).allclose(torch.tensor(1.0))
    assert len(record["outcome"]["angles"]) == 4
    assert read_logs("logs")["lr"].tolist() == rows["lr"].tolist()


def test_both_engines_train_alike():
    fast, plain = (pd.read_csv(train(f"--engine {engine}", engine)) for engine in ("fast", "plain"))
    pd.testing.assert_frame_equal(fast, plain, rtol=1e-3)


def test_a_killed_run_resumes_to_the_same_bytes_in_an_ascii_locale(capsys):
    code = """
import os, sys, ngpt_train
from normlab.runs.resume import proof
from normlab.runs import run
proof.STRETCH_SECONDS, steps = 0, run.Run.steps
run.Run.steps = lambda r, **k: (os.kill(os.getpid(), 9) if n == 14 else n for n in steps(r, **k))
ngpt_train.main(sys.argv[1:])
"""
    env = os.environ | {
        "PYTHONPATH": str(ROOT),
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
    }
    assert subprocess.run([sys.executable, "-c", code, *argv()], env=env).returncode == -9
    resumed, twin = train(), train(folder="twin")
    assert "going on from step" in capsys.readouterr().out
    for suffix in (".csv", ".weights.pt"):
        assert resumed.with_suffix(suffix).read_bytes() == twin.with_suffix(suffix).read_bytes()


@pytest.mark.parametrize("arch", get_args(Arch)[1:])
def test_each_arch_resumes_to_the_same_bytes_and_samples(arch, capsys):
    twin = train(f"--arch {arch}", "twin")
    stop_at(14, ngpt_train.main, " ".join(argv(f"--arch {arch}")), signal.SIGINT)
    resumed = train(f"--arch {arch}")
    for suffix in (".csv", ".weights.pt"):
        assert resumed.with_suffix(suffix).read_bytes() == twin.with_suffix(suffix).read_bytes()
    capsys.readouterr()
    assert ngpt_sample.main([str(twin.with_suffix(".weights.pt")), "--length", "9"]) == 0
    assert len(text := capsys.readouterr().out) == 11 and set(text) <= set(TEXT)


def test_only_gpts_matrices_decay():
    for arch, decay in (("gpt", 0.1), ("full", 0)):
        saved = torch.load(train(f"--arch {arch} --epochs 1", arch).with_suffix(".ckpt"))
        optimizer = saved["parts"]["optimizer"]
        decays = {
            (optimizer["state"][n]["exp_avg"].ndim, group["weight_decay"])
            for group in optimizer["param_groups"]
            for n in group["params"]
        }
        assert decays == {(2, decay), (1, 0)}


def test_weights_that_name_no_arch_are_the_simple_ones():
    saved = torch.load(path := train("--epochs 1").with_suffix(".weights.pt"))
    del saved["config"]["arch"], saved["config"]["alpha_init"]
    torch.save(saved, path)
    assert load_weights(path)[0].embedding.equal(saved["weights"]["embedding"])


def test_one_step_trains_and_force_keeps_the_old_weights():
    for _ in range(2):
        assert len(pd.read_csv(train("--epochs 1 --steps_per_epoch 1 --force"))) == 1
    assert len(list(Path("logs").rglob("*.weights.pt"))) == 2


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_a_loss_that_is_not_finite_ends_the_run(engine, capsys, monkeypatch):
    def spoil(optimizer):
        optimizer.param_groups[0]["params"][1].data[0, 0] = torch.nan

    monkeypatch.setattr(torch.optim.AdamW, "step", spoil)
    log = train(f"--engine {engine}", status=1)
    assert pd.read_csv(log)["step"].tolist() == [2]
    assert json.loads(log.with_suffix(".json").read_text())["status"] == "diverged"
    assert "not finite" in capsys.readouterr().out


def test_sampling(capsys):
    weights = str(train("--steps_per_epoch 20 --lr 0.03").with_suffix(".weights.pt"))

    def sample(*flags, status=0):
        capsys.readouterr()
        assert ngpt_sample.main([weights, "--length", "30", *flags]) == status
        return capsys.readouterr()

    greedy = sample("--prompt", "the nai\u0308ve", "--temperature", "0").out
    assert greedy == TEXT[:39] + "\n" == sample("--prompt", "the naïve", "--top_k", "1").out
    wild = [sample("--temperature", "9", "--seed", seed).out for seed in "001"]
    assert wild[0] == wild[1] != wild[2]
    assert "last 24" in sample("--prompt", TEXT[:99]).err
    assert "'Z'" in sample("--prompt", "Zoo", status=2).err
    assert "locale" in sample("--prompt", "na\udcc3\udcafve", status=2).err
    for change in ({"recipe": 2}, {"weights": {}}):
        torch.save(torch.load(weights) | change, "other.pt")
        assert ngpt_sample.main(["other.pt"]) == 2 and "another version" in capsys.readouterr().err
    Path(weights).write_bytes(Path(weights).read_bytes()[:-99])
    assert "damaged" in sample(status=2).err


def test_the_example_in_the_docs_runs():
    example = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/ngpt.md").read_text("utf-8"), re.DOTALL
    )[1]
    Path("text").write_text("It is a truth universally acknowledged\n" * 20)
    path = Path(re.search(r'load_weights\("(.*)"\)', example)[1])
    path.parent.mkdir(parents=True)
    shutil.copy(train("--context 64").with_suffix(".weights.pt"), path)
    exec(example, names := {})
    assert list(names["states"]) == [0, 1, 2] and names["flipped"].allclose(-names["logits"])


def test_the_grid_trains_what_is_missing_and_reports_the_rest(monkeypatch, capsys):
    def train_here(planned, *_):
        return max(ngpt_train.main(line.split()[1:]) for line in planned)

    monkeypatch.setattr(worker, "train", train_here)
    grid = f"{SHARED} --log_dir logs --widths 8 16 --depths 2".split()
    log = train()
    train("--epochs 2", "other").rename(log.with_name("ngpt_w8_d2_seed0_epochs2.csv"))
    capsys.readouterr()
    assert ngpt_grid.main([*grid, "--dry_run"]) == 0
    assert capsys.readouterr().out.startswith(
        f"ngpt_train.py --width 8 --depth 2 --seed 0 {SHARED}"
    )

    def report(*flags):
        assert ngpt_grid.main([*grid, *flags, "--out_dir", "results"]) == 0
        return pd.read_csv("results/ngpt_grid.csv"), Path("results/ngpt_tables.md").read_text()

    table, markdown = report("--report_only", "--format", "svg")
    assert table["status"].tolist() == ["missing", "finished"] and ": pass" not in markdown
    assert "missing" in Path("results/fig_ngpt_depth.svg").read_text()
    table, markdown = report()
    assert table["converged_loss"][1] == pytest.approx(pd.read_csv(log)["val_loss"].iloc[-1])
    assert "width helps: pass" in markdown and "no spike: pass" in markdown
    assert "context 24" in markdown
    for damage in ({"outcome": {}}, {"recipe": 2}):
        edit_record(log, **damage)
        assert report("--report_only")[0]["verdict"][1] == "unreadable"
    assert fig_curves.main([str(log), "--format", "svg"]) == 0
    assert "learning rate" in Path("logs/reports/fig_curves.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--width 8", "--widths"), ("--report_only", "no logs"), ("--force", "--force")],
)
def test_grid_refusals(flags, cause, capsys):
    assert ngpt_grid.main(flags.split()) == 2
    assert cause in capsys.readouterr().err and not Path("results").exists()


def test_a_run_that_overfits_says_so(capsys):
    train()
    assert "overfitted" not in capsys.readouterr().out
    Path("text").write_text("abcdefgh" * 100 + "abdcefhg" * 25)
    rows = pd.read_csv(train("--epochs 30", folder="other"))
    assert f"overfitted from epoch {rows.val_loss.idxmin() + 1}," in capsys.readouterr().out
