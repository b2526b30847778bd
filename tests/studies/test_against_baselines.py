"""The studies `batch`, `canonical` and `scope`, on made-up logs whose answers are known."""

from pathlib import Path

import pandas as pd
import pytest
from conftest import made_up_log

import knee_controls
from normlab.clamp.outcomes import nparam
from normlab.clamp.settings import ClampSettings
from normlab.reports import plot
from normlab.studies.clamp import canonical_run, minibatches, where_the_knee_exists
from normlab.studies.clamp.where_the_knee_exists import SetUp
from normlab.support.flag_by_flag import parse_each_flag
from normlab.sweeps import worker


@pytest.fixture
def report(monkeypatch):
    """Train a study in a world that gives each run's T and logged columns, and return its page."""

    def run(name, world):
        def train(lines, *_):
            for line in lines:
                settings = ClampSettings(**parse_each_flag(ClampSettings, line.split()))
                steps, columns = world(settings)
                last = steps or settings.steps
                path = made_up_log(steps, last=last, folder=settings.log_dir, **settings.config())
                pd.read_csv(path).assign(**columns).to_csv(path, index=False)
            return 0

        monkeypatch.setattr(worker, "train", train)
        assert knee_controls.main(["--studies", name]) == 0
        return page(name)

    monkeypatch.setattr(knee_controls, "_score_claims", lambda *_: None)  # which is of other runs
    monkeypatch.setattr(plot, "save", lambda figure, path: path.touch())  # rendering is slow
    return run


def page(name):
    return " ".join(Path(f"results/knee_controls/{name}/table.md").read_text().split())


def verdicts(text):
    return [words.split()[-1].rstrip(".") for words in text.split("**")[1::2]]


def test_batch(report, monkeypatch):
    monkeypatch.setattr(minibatches, "RUNS", [run for run in minibatches.RUNS if run["seed"] < 2])

    def world(run):
        ratio = {None: 2, 384: 1.5, 128: 0.5, 32: 0.25}[run.batch_size]
        ratio = ratio if run.norm > 44 and run.eps > 1e-16 else 1
        columns = {"train_acc": lambda rows: (rows["step"] != 50) * 1.0}
        columns["step_share"] = 0.45 if ratio > 1 else 1
        return int(1000 * ratio * (0.5 if run.lr < 0.003 else 1)), columns

    text = report("batch", world)
    effects = pd.read_csv("results/knee_controls/batch/table.csv").query("norm == 56 and n > 0")
    assert effects["effect"].tolist() == pytest.approx([2, 1.5, 0.5, 0.25])
    assert "| slower | 0.45 | 2 | 2.4% |" in text  # one of the 41 rows is a setback
    assert "the baseline's T by 0.5 [" in text
    assert "slowed 1.1 times or more: 4, with a median error of -10%" in text  # 2 x 0.45 - 1
    assert verdicts(text) == ["holds"] * 6

    next(Path("logs/knee_controls/batch").glob("*.csv")).unlink()
    assert knee_controls.main(["--studies", "batch", "--report_only"]) == 0
    assert (
        not verdicts(page("batch")) and not Path("results/knee_controls/batch/figure.png").exists()
    )


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([2, 3, 0.5, 0.4], [False, True]),
        ([2, 1.5, 0.5, None], [None, None]),
        ([2, 1.5, 1.1, None], [None, False]),
    ],
)
def test_a_hidden_ratio_leaves_a_prediction_undecided_unless_another_refutes_it(ratios, expected):
    effects = pd.DataFrame({"norm": 56, "batch_size": [768, 384, 128, 32], "effect": ratios})
    assert minibatches._holds(effects.assign(low=0, high=9))[1:] == expected


def test_canonical(report, monkeypatch):
    monkeypatch.setattr(canonical_run, "RUNS", canonical_run.RUNS[:6])

    def world(run):
        columns = {"exact_train_loss": 30 * run.eps, "step_share": 0.15, "frac_eps": 0.5}
        columns["norm_total"] = 0.1 * nparam(run.config()) ** 0.5
        return (1000 if run.eps == 1e-6 else 2000) * (1 + run.seed), columns

    text = report("canonical", world)
    assert "| faster | 1000, 2000 | 3.0e-05 | 50.0% | 0.150 | 0.100 |" in text
    assert "to the power 1.00" in text and "all: 4, with a median error of -89%" in text
    assert verdicts(text) == ["holds", "holds", "fails", "fails"]
    assert "| 4000 | 3.3e-07 | 1 | 3.0e-07 to 3.0e-07 |" in text and "| 6000 |" not in text


def test_a_run_that_two_folders_have_counts_in_the_first(report):
    made_up_log(2000, norm=100, steps=16_000)
    made_up_log(3000, norm=100, steps=16_000, folder="logs/knee_controls/law")
    assert "| 1e-08 throughout | 2000, 1000, 1000 |" in report("switch", lambda _: (1000, {}))


def test_scope(report, monkeypatch):
    shared = {"steps": 3000}
    set_ups = [
        SetUp("ladder", shared, [20]),
        SetUp("ladder", shared, (10, 30), seeds=1),
        SetUp("atan2", shared, [20], studied={"optimizer": "atan2"}),
    ]
    monkeypatch.setitem(knee_controls._STUDIES, "scope", where_the_knee_exists.ratios("?", set_ups))

    def world(run):
        is_slowed = run.eps > 1e-16 and run.optimizer != "atan2"
        steps = (2000 if is_slowed else 1000) if run.norm == 20 else None
        spike = {"train_loss": lambda rows: (rows["step"] == 500) * 1.0, "train_acc": 0.5}
        early = {"test_acc": lambda rows: rows["test_acc"].clip(lower=0.9 * (rows["step"] >= 500))}
        return steps, early | ({"step_share": 0.2, **spike} if is_slowed else {"step_share": 1})

    text, at_early_accuracy = report("scope", world).split("## With T read")
    runs = pd.read_csv("results/knee_controls/scope/table.csv").query("`set-up` == 'ladder'")
    assert runs.groupby("norm")["seed"].nunique().to_dict() == {10: 1, 20: 3, 30: 1}
    assert "| 3 | 2 [1.95, 2.11] | slower | 0.20 | 3 | 3 |" in text
    assert "| atan2 | 20 | none | 3 | 3 | 1,000 |" in text and text.count("slower") == 1
    assert "| ladder | 20 | 1e-08 | 3 | 3 | 500 |" in at_early_accuracy
