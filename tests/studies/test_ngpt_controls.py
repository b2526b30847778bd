"""The control studies, on made-up logs whose answers are known."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import SQUARES
from scipy import stats

import ngpt_controls
from normlab import read_runs
from normlab.ngpt import outcomes
from normlab.ngpt.settings import NGPTSettings
from normlab.ngpt.text import corpus, datasets
from normlab.reports import plot
from normlab.studies.ngpt import does_it_scale, reports
from normlab.support.flag_by_flag import parse_each_flag
from normlab.sweeps import worker


@pytest.fixture
def drawn(monkeypatch):
    """Each figure by its path. Rendering them would take most of these tests' time."""
    figures = {}
    monkeypatch.setattr(plot, "save", lambda figure, path: figures.update({path: figure}))
    return figures


def made_up_runs(planned, *_):
    for line in planned:
        run = NGPTSettings(**parse_each_flag(NGPTSettings, shlex.split(line)[1:]))
        loss = 1.2 + 0.01 * run.seed + (run.arch == "gpt") * abs(run.lr - 0.003) / 10
        loss += (run.arch != "gpt") * abs(run.lr - 0.01) / 10
        loss += (
            1 / run.heads
            - 1 / 8
            + (run.arch == "raw_residual") * {4: 0.14, 12: 2}.get(run.depth, 0)
        )
        rows = pd.DataFrame({"epoch": range(1, 101), "step": range(10, 1001, 10)})
        rows[outcomes.LOSSES] = loss
        run.log_dir.mkdir(parents=True, exist_ok=True)
        rows.to_csv(run.log_dir / f"{run.tag}.csv", index=False)
        layers = [f"layers.{n}" for n in range(run.depth)]
        alphas = {f"{layer}.alphas.{n}": run.depth**-0.5 for layer in layers for n in range(2)}
        outcome = {"nparam": 1, "bigram_loss": 2.5, "heldout_loss": loss}
        outcome["angles"] = {
            f"{layer}.{sub}": 9 for layer in layers for sub in ("attention", "mlp")
        }
        outcome["gains"] = alphas if run.arch == "learned_alpha" else {}
        record = {"format": 1, "experiment": "ngpt", "recipe": 1, "config": run.config()}
        record |= {"status": "finished", "last_step": 1000, "outcome": outcome, "wall_seconds": 1}
        (run.log_dir / f"{run.tag}.json").write_text(json.dumps(record))
    return 0


def page(study):
    return " ".join(Path(f"results/ngpt_controls/{study}/table.md").read_text().split())


def test_the_studies_train_what_they_need_and_report_it(monkeypatch, capsys, drawn):
    monkeypatch.setattr(worker, "train", made_up_runs)
    assert ngpt_controls.main(["--report_only"]) == 2
    first_five = ["--studies", "gpt_lr", "archs", "alpha", "seeds", "scale"]
    assert ngpt_controls.main(["--dry_run", *first_five]) == 0 and not list(Path().iterdir())
    assert len(capsys.readouterr().out.splitlines()) == 9 + 6 + 9 + 5 + 5 + 2
    made_up_runs(["ngpt_train.py --width 32 --depth 4"])
    assert ngpt_controls.main(first_five) == 0
    assert len(list(Path("logs/ngpt").glob("*.csv"))) == 1  # it is read, and never written
    table = pd.read_csv("results/ngpt_controls.csv")
    assert len(table) == len(list(Path("logs").rglob("*.csv"))) == 37
    flagged = table[table["verdict"] != "ok"][["arch", "depth", "verdict"]]
    assert flagged.to_numpy().tolist() == [["raw_residual", 12, "stall behind"]]
    assert table.query("arch == 'gpt' and width == 128")["lr"].tolist() == [0.003, 0.01]
    assert page("alpha").count("-0.50 |") == 6 and "| 0.3 | 4 | 0.500 | 2.0 |" in page("alpha")
    assert "| gpt | 0.3 | 1 | 1.230 | 1.230 | 1.230 | +0.030 | ok |" in page("gpt_lr")
    assert "| 3.200 | +2.000 | stall behind |" in page("archs")
    assert "| the smallest | 0.061 |" in page("seeds")  # 4.303 sqrt(2) times a deviation of 0.01
    assert "| 256 x 8 | 1 | 1.200 |" in page("scale")
    (angles,) = [figure for path, figure in drawn.items() if path.stem == "angles"]
    assert {turn for ax in angles.axes for line in ax.lines for turn in line.get_ydata()} == {9}

    Path("logs/ngpt/ngpt_w32_d4_seed0.csv").unlink()
    assert ngpt_controls.main(["--report_only", "--studies", "gpt_lr"]) == 0
    after = pd.read_csv("results/ngpt_controls.csv")
    assert after["tag"].tolist() == table["tag"].tolist()
    search = after.query("width == 32 and depth == 4 and seed == 0")
    assert set(search["verdict"]) == {"missing", "no baseline"}


def test_the_rates_are_extended_and_then_carried_to_the_large_size(monkeypatch, drawn):
    monkeypatch.setattr(worker, "train", made_up_runs)
    assert ngpt_controls.main(["--studies", "lr"]) == 0
    # The five rates' mean is 0.443 / 5, so gpt's sensitivity is (0.0886 - 0.003) / 10.
    assert len(re.findall(r"gpt \| \d+ x \d+ \| 0.003 \| 1.200 \| 0.009", page("lr"))) == 3
    gpt = pd.read_csv("results/ngpt_controls.csv").query("arch == 'gpt'")
    assert gpt.query("depth == 12 and width == 32")["lr"].min() == 0.001
    assert gpt.query("depth == 12 and width == 128")["lr"].tolist() == [0.003]


def test_the_studies_on_other_texts_report_without_them(monkeypatch, capsys):
    monkeypatch.setattr(worker, "train", made_up_runs)
    known = datasets.Known(corpus.sha256(SQUARES.read_text()), 0)
    monkeypatch.setitem(datasets.NAMED, "shakespeare", known)
    both = ["--studies", "text", "yardstick"]
    assert ngpt_controls.main(both) == 2 and "karpathy/char-rnn" in capsys.readouterr().err
    assert ngpt_controls.main([*both, "--shakespeare", __file__]) == 2
    assert "is not the text of" in capsys.readouterr().err
    assert ngpt_controls.main([*both, "--text", str(SQUARES)]) == 2
    assert ngpt_controls.main([*both, "--shakespeare", str(SQUARES)]) == 0
    pages = {path: path.read_bytes() for path in Path("results").rglob("*.*")}
    assert ngpt_controls.main([*both, "--report_only"]) == 0
    assert pages == {path: path.read_bytes() for path in pages}
    gpt = pd.read_csv("results/ngpt_controls.csv").query("arch == 'gpt'")
    assert gpt.groupby("lr")["seed"].count().to_dict() == {0.001: 1, 0.003: 3, 0.01: 1}
    assert "| gpt | 0.003 | 3 | 1.335 |" in page("yardstick")
    assert page("text").count("| 128 x 12 | 1 | 1.200 |") == 2 and "On six novels" in page("text")
    # A default filled in for these would claim that the runs were on the novel.
    runs = read_runs("logs/ngpt_controls/yardstick")
    assert {"text", "dataset", "encoding"}.isdisjoint(runs.columns)
    assert (runs["text_sha256"] == known.sha256).all()


def test_a_new_study_may_vary_any_setting(monkeypatch):
    runs = [{"arch": arch, "heads": n, "seed": 0} for arch in ("simple", "gpt") for n in (2, 8)]
    new = reports.study("Do heads matter?", reports.table_only, runs)
    monkeypatch.setitem(ngpt_controls._STUDIES, "heads", new)
    monkeypatch.setattr(worker, "train", made_up_runs)
    made_up_runs(["ngpt_train.py --heads 8"])
    assert ngpt_controls.main(["--studies", "heads"]) == 0
    table = pd.read_csv("results/ngpt_controls.csv").sort_values(["over_simple", "heads"])
    assert table["heads"].tolist() == [2, 8, 2, 8]
    assert table["over_simple"].tolist() == pytest.approx([0, 0, 0.0007, 0.0007])
    assert ngpt_controls.main(["--studies", "heads", "--heads", "4"]) == 2
    assert "heads |" in page("heads") and "logs/ngpt, logs/ngpt_controls/heads." in page("heads")


def test_another_studys_logs_make_no_report(capsys):
    made_up_runs(["ngpt_train.py --width 32 --depth 8"])
    assert ngpt_controls.main(["--report_only", "--studies", "scale"]) == 2
    assert "no logs of these studies" in capsys.readouterr().err and not Path("results").exists()


@pytest.mark.parametrize("flags", ["--studies tmep", "--arch gpt", "--alpha-init=0.1", "--force"])
def test_refusals(flags, capsys):
    assert ngpt_controls.main(flags.split()) == 2
    assert flags[:5] in capsys.readouterr().err


def test_the_least_gap_is_that_of_scipys_t_test():
    losses = np.random.default_rng(0).normal(size=7)
    runs = pd.DataFrame({"size": ["8 x 1"] * 3 + ["8 x 2"] * 4, "converged_loss": losses})
    low, high = stats.ttest_ind(losses[3:], losses[:3]).confidence_interval()
    for_single_runs = (high - low) / 2 * np.sqrt(2 / (1 / 3 + 1 / 4))
    assert does_it_scale.least_gap(runs) == pytest.approx(for_single_runs)
