"""One log never holds two experiments, whatever was edited between a stop and the next start."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY, TINY_NGPT, edit_record, edited_main, snapshot, stop_at, train_until
from torch.nn import functional as F

import clamp_gen
import ngpt_train
from normlab.clamp.model import MLP
from normlab.ngpt import model as ngpt_model
from normlab.runs.writer import LogWriter
from normlab.support.cli import UserError

CLAMP = f"{TINY} --clamp total --norm 9 --steps 120"
NGPT = f"{TINY_NGPT} --epochs 12 --log_dir logs"
TRAINERS = {"clamp_gen.py": (clamp_gen.main, CLAMP), "ngpt_train.py": (ngpt_train.main, NGPT)}
ONE_MORE_VALUE = ("run.log(row)", "run.log({**row, 'mine': torch.tensor(step)})")


def the_log(folder="logs"):
    (path,) = Path(folder).glob("*.csv")
    return path


def assert_refused(main, flags, capsys, *words):
    before, _ = snapshot(), capsys.readouterr()
    assert main(flags.split()) == 2
    error = capsys.readouterr().err
    assert all(word in error for word in ("--force", "--log_dir", *words)), error
    assert snapshot() == before


@pytest.mark.parametrize("engine", ["fast", "plain"])
@pytest.mark.parametrize(
    ("script", "old", "new"),
    [
        ("clamp_gen.py", "a + b", "a + 2 * b"),
        ("clamp_gen.py", ": settings.lr", ": settings.lr * 1.01"),
        ("clamp_gen.py", "settings.beta2)", "0.999)"),
        ("clamp_gen.py", "fused=", "amsgrad=True, fused="),
        ("clamp_gen.py", "settings.eps_at(step)", "1e-7"),
        ("clamp_gen.py", "held, settings.norm", "held, settings.norm * 1.01"),
        ("clamp_gen.py", "settings.eps_at(step)", "1e-8 if step < 80 else 1e-6"),
        ("clamp_gen.py", "step += 1", "step += 1; model.out.bias.data.zero_()"),
        ("clamp_gen.py", "step >= settings.clamp_from", "step < 50"),
        ("ngpt_train.py", "(0.9, 0.95)", "(0.9, 0.99)"),
        ("ngpt_train.py", "settings.seed, step)", "settings.seed + 1, step)"),
        ("ngpt_train.py", "(1 + math.cos(", "(1 + math.sin("),
        ("ngpt_train.py", "model.normalize_weights()", "pass"),
    ],
)
def test_an_edited_trainer_is_refused_until_forced(script, old, new, engine, capsys):
    main, flags = TRAINERS[script]
    flags += f" --engine {engine}"
    stop_at(105, main, flags)
    edited = edited_main(script, (old, new))
    assert_refused(edited, flags, capsys, "code has changed")
    assert edited([*flags.split(), "--force"]) == 0


@pytest.mark.parametrize("script", TRAINERS)
@pytest.mark.parametrize("edit", ["loss", "model", "optimiser"])
def test_an_edited_part_is_refused(script, edit, monkeypatch, capsys):
    main, flags = TRAINERS[script]
    flags += " --engine plain" + (" --wd 1" if script == "clamp_gen.py" else " --arch gpt")
    stop_at(35, main, flags)
    cross_entropy = F.cross_entropy
    if edit == "loss":
        monkeypatch.setattr(F, "cross_entropy", lambda *a: cross_entropy(*a, label_smoothing=0.02))
    elif edit == "model":
        monkeypatch.setattr(F, "relu", F.leaky_relu)
        monkeypatch.setattr(F, "gelu", F.silu)
    else:
        monkeypatch.setattr(torch.optim, "AdamW", torch.optim.Adam)
    assert_refused(main, flags, capsys)


def test_a_run_that_used_up_its_budget_is_checked_too(capsys):
    assert clamp_gen.main(f"{CLAMP} --steps 50".split()) == 0
    assert_refused(edited_main("clamp_gen.py", ("a + b", "a * b")), CLAMP, capsys)


def test_a_released_checkpoint_is_checked_once_it_has_gone_on(capsys):
    stop_at(20, clamp_gen.main, CLAMP)
    path = the_log().with_suffix(".ckpt")
    content = torch.load(path)
    del content["witnesses"], content["random"]
    torch.save(content, path)
    stop_at(20, clamp_gen.main, CLAMP)
    assert_refused(edited_main("clamp_gen.py", ("a + b", "a * b")), CLAMP, capsys)


@pytest.mark.parametrize("script", TRAINERS)
def test_a_comment_other_threads_and_foreach_go_on(script, capsys):
    main, flags = TRAINERS[script]
    stop_at(105, main, f"{flags} --engine plain")
    edited = edited_main(script, ("import sys", "import sys  # why"), ("fused=", "foreach=1 or "))
    assert edited(f"{flags} --engine plain --threads 2".split()) == 0
    assert "going on from step 105" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--eps 1e-16", "--eps 1e-8", "--temp 0.1"])
def test_a_saturated_run_goes_on_with_other_rounding(flags, monkeypatch, capsys):
    flags = f"--p 13 --clamp total --norm 200 --beta2 0.9 --engine plain --steps 400 {flags}"
    assert clamp_gen.main(flags.split()) == 0
    assert pd.read_csv(the_log())["grad_rms"].iloc[-1] < 1e-7
    forward = MLP.forward
    monkeypatch.setattr(MLP, "forward", lambda self, pairs: forward(self, pairs) * 3.3 / 3.3)
    assert clamp_gen.main([*flags.split(), "--steps", "410"]) == 0
    assert "going on from step 400" in capsys.readouterr().out


def test_a_model_with_dropout_goes_on_byte_for_byte(monkeypatch):
    monkeypatch.setattr(ngpt_model.MLP, "forward", lambda m, h: m.write(F.dropout(m.read(h))))
    flags = f"{NGPT} --engine plain"
    stop_at(55, ngpt_train.main, flags)
    assert ngpt_train.main(flags.split()) == 0
    assert ngpt_train.main(f"{flags} --log_dir twin".split()) == 0
    assert the_log().read_bytes() == the_log("twin").read_bytes()


def test_the_check_leaves_a_trainers_own_files_alone():
    note = "print(step, file=open(settings.log_dir / 'steps.txt', 'a')); step += 1"
    main = edited_main("clamp_gen.py", ("step += 1", note))
    assert main(f"{CLAMP} --steps 60".split()) == main(CLAMP.split()) == 0
    assert Path("logs/steps.txt").read_text().split() == [str(step) for step in range(120)]


def test_an_edited_default_is_not_already_finished(capsys):
    assert clamp_gen.main(CLAMP.split()) == 0
    config = json.loads(the_log().with_suffix(".json").read_text())["config"]
    edit_record(the_log(), config=config | {"beta2": 0.99})  # as if that had been the default
    assert_refused(clamp_gen.main, CLAMP, capsys, "beta2")
    del config["beta2"]
    edit_record(the_log(), config=config | {"threads": 4, "engine": "plain", "device": "cuda"})
    assert clamp_gen.main(CLAMP.split()) == 0
    assert "already finished" in capsys.readouterr().out


def test_another_scripts_run_is_refused(capsys):
    assert clamp_gen.main(CLAMP.split()) == 0
    copy = edited_main("clamp_gen.py", name="mine.py")
    assert_refused(copy, CLAMP, capsys, "clamp_gen.py", "mine.py")
    edit_record(the_log(), script=None)
    assert copy(CLAMP.split()) == 0


@pytest.mark.parametrize("killed", [False, True])
def test_one_more_logged_value_widens_the_log(killed, monkeypatch, capsys):
    stop_at(35, ngpt_train.main, NGPT)
    wider = edited_main("ngpt_train.py", ONE_MORE_VALUE)
    if killed:  # after the log was widened, and before a checkpoint knows of it
        with pytest.raises(ZeroDivisionError):
            train_until(55, lambda: 1 / 0, wider, NGPT)
    assert wider(NGPT.split()) == 0 and "starting again" not in capsys.readouterr().out
    assert ngpt_train.main(f"{NGPT} --log_dir twin".split()) == 0
    log = pd.read_csv(the_log())
    assert log.pop("mine").fillna(0).tolist() == [0, 0, 0, *range(40, 121, 10)]
    pd.testing.assert_frame_equal(log, pd.read_csv(the_log("twin")))


def test_scalars_and_bools_are_numbers():
    values = "{'a': torch.tensor(0.5), 'b': np.float32(2), 'c': True, 'd': np.bool_(0)}"
    main = edited_main(
        "ngpt_train.py",
        ("run.log(row)", f"run.log(row | {values})"),
        ("**geometry}", f"**{values}}}"),
    )
    assert main(NGPT.split()) == 0
    assert the_log().read_text().endswith(",0.5,2,1,0\n")
    outcome = json.loads(the_log().with_suffix(".json").read_text())["outcome"]
    assert [outcome[name] for name in "abcd"] == [0.5, 2, True, False]


@pytest.mark.parametrize("row", [{"a": "text"}, {"a": np.ones(2)}, {"a,b": 1}, {"a": 1, "A": 2}])
def test_what_a_log_cannot_hold_is_refused(row):
    with pytest.raises(UserError, match="`[aA]"):
        LogWriter(Path("log.csv")).append(row)


@pytest.mark.parametrize("seed", range(10))
def test_rows_are_written_by_name(seed):
    rng, writer = random.Random(seed), LogWriter(Path("log.csv"))
    rows = [
        {"step": step} | {name: rng.randrange(99) for name in rng.sample("abcdef", k=3)}
        for step in range(8)
    ]
    for row in rows[:4]:
        writer.append(row)
    mark, lines = writer.mark(5), list(writer.lines)
    for row in rows[4:]:
        writer.append(row)
    pd.testing.assert_frame_equal(pd.read_csv("log.csv"), pd.DataFrame(rows))
    assert writer.go_back_to(mark) and writer.lines == lines
