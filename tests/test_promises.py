"""What every release keeps: the public names, and the files of format 1. Never rewrite those."""

import importlib
import inspect
import json
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import ship
import torch
from conftest import ROOT, TINY, TINY_NGPT, edit_record, stop_at

import clamp_gen
import fig_sweep
import ngpt_train
import normlab
import width_summarize
from examples import own_task
from normlab.runs.provenance.code import SHIPPED
from normlab.support.cli import UserError
from normlab.sweeps import worker

FILES = ROOT / "tests/format_1"
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
MACHINE = "engine device threads log_dir force"
STUDY = "dry_run report_only jobs gpus out_dir format table_format"
LATER_COLUMNS = ["step_share", "fourier_gini"]
FLAGS = {
    "clamp_gen": "p op train_frac d_hid d_emb activation init temp seed clamp norm clamp_from wd "
    "no_decay_biases lr beta1 beta2 eps eps_switch_step eps_after exact_grad steps stop_acc "
    f"stop_after log_every {MACHINE}",
    "fig_curves": "columns out_dir format",
    "fig_sweep": "log_dir x y by map where out_dir format",
    "fig_width_knee": "out_dir format",
    "knee_controls": f"studies log_dir {STUDY}",
    "knee_find": f"seeds predict_only trainer log_dir {STUDY}",
    "ngpt_controls": f"studies log_dir {STUDY}",
    "ngpt_grid": f"widths depths seeds {STUDY}",
    "ngpt_sample": "prompt length temperature top_k seed",
    "ngpt_train": "arch alpha_init width depth heads head_dim context batch_size lr epochs "
    f"steps_per_epoch seed text encoding keep_boilerplate {MACHINE}",
    "tune": f"trials seeds versus y maximize log_dir same_code {STUDY}",
    "width_reproduction": "out_dir table_format",
    "width_summarize": "log_dir out_dir eps baseline_eps table_format suggest",
    "width_worker": "jobs log_dir status dry_run gpus slurm partition time gres sbatch where force",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_command_keeps_its_flags(name, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(SCRIPTS[name].removesuffix(":main")).main(["--help"])
    assert {f"--{flag}" for flag in FLAGS[name].split()} <= set(capsys.readouterr().out.split())


def test_the_public_names_keep_their_arguments():
    kept = {
        "MLP": "settings",
        "NGPT": "vocab_size width depth heads head_dim context",
        "ClampSettings": FLAGS["clamp_gen"],
        "NGPTSettings": FLAGS["ngpt_train"],
        "load_weights": "path",
        "read_logs": "folders",
        "read_runs": "folders",
        "parse_flags": "kind argv",
        "command": "main",
        "require": "condition message",
        "step_share": "optimizer",
        "RunSettings": "seed steps device threads log_dir force",
        "execute": "settings train",
        "Run": "",
        "Transformer": "settings",
        "make_task": "settings task",
        "fast": "model",
        "compare": "runs by baseline y within",
        "watch_eps": "optimizer every",
    }
    assert set(normlab.__all__) == set(kept)
    for name, arguments in kept.items():
        now = inspect.signature(getattr(normlab, name)).parameters
        assert set(arguments.split()) <= set(now)
        positional = [one for one in arguments.split() if now[one].kind != now[one].KEYWORD_ONLY]
        assert list(now)[: len(positional)] == positional
        assert positional == ([] if name.endswith("Settings") else arguments.split())


@pytest.mark.parametrize("name", ["op", "activation", "init", "clamp", "stop_after", "arch"])
@pytest.mark.parametrize("value", ["tanh", None, True])
def test_settings_made_in_python_refuse_an_unknown_choice(name, value):
    kind = normlab.NGPTSettings if name == "arch" else normlab.ClampSettings
    with pytest.raises(UserError, match=f"--{name} {value} is unknown"):
        kind(**{name: value})


def test_the_engine_may_be_none_but_not_unknown():
    assert normlab.ClampSettings(engine=None).tag == normlab.ClampSettings(engine="plain").tag
    for value in ("tanh", True):
        with pytest.raises(UserError, match=f"--engine {value} is unknown"):
            normlab.ClampSettings(engine=value)


def test_logs_and_records_of_format_1_open():
    runs = normlab.read_logs(FILES).groupby("tag")
    assert list(runs.size()) == [4, 2, 3, 3]
    assert list(runs["status"].first()) == ["finished", "unfinished", "finished", "finished"]
    assert list(runs.last().iloc[-1][["norm", "eps", "train_loss"]]) == [9, 1e-16, 2.91523242]


def test_a_record_that_is_older_than_a_flag_means_its_default():
    shutil.copytree(FILES, "logs")
    for path in Path("logs").glob("*.json"):
        config = json.loads(path.read_text())["config"]
        edit_record(path, config={k: config[k] for k in config.keys() - {"arch", "activation"}})
    runs = normlab.read_logs().groupby("tag").first()
    assert runs["arch"].fillna(runs["activation"]).tolist() == ["simple"] * 2 + ["relu"] * 2


def test_a_queue_of_format_1_goes_on_from_its_checkpoints(capsys):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    assert worker.main(["queue.txt", "--dry_run"]) == 0
    clamp, ngpt = (shlex.split(n, comments=True)[1:] for n in capsys.readouterr().out.splitlines())
    for main, argv, start in ((clamp_gen.main, clamp, 20), (ngpt_train.main, ngpt, 7)):
        assert main(argv) == 0 and f"going on from step {start}" in capsys.readouterr().out
        assert main([*argv, "--log_dir", "unbroken"]) == 0
    for log in Path("unbroken").glob("*.csv"):
        resumed, unbroken = (
            pd.read_csv(one).drop(columns=LATER_COLUMNS, errors="ignore") for one in (log.name, log)
        )
        pd.testing.assert_frame_equal(resumed, unbroken, rtol=1e-4)


@pytest.mark.parametrize(
    "arch", ["simple", "output_gain", "learned_alpha", "full", "raw_residual", "gpt"]
)
def test_weights_of_format_1_give_their_recorded_loss(arch):
    (path,) = FILES.glob("*.weights.pt" if arch == "simple" else f"archs/*_arch{arch}_*.weights.pt")
    model, vocabulary = normlab.load_weights(path)
    text = (FILES / "squares.txt").read_text()
    tokens = vocabulary.encode(text[len(text) * 4 // 5 :])
    logits = torch.cat([model(window[None])[0] for window in tokens[:-1].split(16)])
    record = json.loads(Path(str(path).replace(".weights.pt", ".json")).read_text())
    loss = torch.nn.functional.cross_entropy(logits, tokens[1:]).item()
    assert loss == pytest.approx(record["outcome"]["heldout_loss"], rel=1e-5)


def test_val_frac_moves_the_split():
    flags = f"{TINY_NGPT} --epochs 1 --val_frac 0.5".split()
    assert ngpt_train.main(flags) == 0
    model, vocabulary = normlab.load_weights(next(Path("logs/ngpt").glob("*val_frac0.5*.pt")))
    text = (FILES / "squares.txt").read_text()
    tokens = vocabulary.encode(text[len(text) // 2 :])
    logits = torch.cat([model(window[None])[0] for window in tokens[:-1].split(16)])
    loss = torch.nn.functional.cross_entropy(logits, tokens[1:]).item()
    assert loss == pytest.approx(normlab.read_runs("logs/ngpt")["heldout_loss"].item(), rel=1e-5)


@pytest.mark.parametrize(
    ("main", "flags", "pattern", "step"),
    [
        (clamp_gen.main, f"{TINY} --clamp total --norm 9 --steps 60", "total*", 25),
        (ngpt_train.main, f"{TINY_NGPT} --epochs 4 --steps_per_epoch 3", "ngpt*", 7),
        (own_task.main, f"{TINY} --power 3 --steps 60", "*own_task", 25),
    ],
)
def test_a_run_that_version_0_1_stopped_ends_as_it_would_have(main, flags, pattern, step, capsys):
    shutil.copytree(FILES / "0.1/stopped", "stopped")
    assert main(f"{flags} --log_dir stopped".split()) == 0
    assert f"going on from step {step}" in capsys.readouterr().out
    assert main(f"{flags} --log_dir afresh".split()) == 0
    (released,) = (FILES / "0.1/unbroken").glob(f"{pattern}.csv")
    for folder in ("stopped", "afresh"):
        now = pd.read_csv(Path(folder, released.name))
        pd.testing.assert_frame_equal(now, pd.read_csv(released), rtol=1e-4)


@pytest.mark.parametrize(
    ("script", "flags", "said"),
    [
        (ROOT / "clamp_gen.py", f"{TINY} --steps 60", "going on from step 25"),
        (ROOT / "clamp_gen.py", f"{TINY} --steps 60 --seed 1", "going on from step 25"),
        (ROOT / "ngpt_train.py", f"{TINY_NGPT} --epochs 4 --steps_per_epoch 3", "from step 7"),
        ("fit.py", "", "going on from step 12"),
        ("fit.py", "--forgets", "starting again"),
    ],
)
def test_a_run_that_version_0_2_left_keeps_its_proof(script, flags, said, capsys, monkeypatch):
    shutil.copytree(FILES / "0.2", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "shapes", raising=False)
    main, argv = runpy.run_path(str(script))["main"], flags.split()
    assert main([*argv, "--log_dir", "afresh"]) == 0
    (log,) = Path("afresh").glob("*.csv")
    if "--forgets" in argv:  # only where the rounding is the same does a failed proof count
        stop_at(5, main, f"{flags} --log_dir here")
        saved = torch.load(path := Path("logs", log.stem + ".ckpt"))
        by = torch.load(Path("here", path.name))["proof"]["by"]
        saved["one_step_later"]["by"] = repr([*by, "the hash of our files"])
        torch.save(saved, path)
        assert main(argv) == 75
    assert main([*argv, "--log_dir", "logs"]) == 0 and said in capsys.readouterr().out
    pd.testing.assert_frame_equal(pd.read_csv(Path("logs", log.name)), pd.read_csv(log), rtol=1e-4)


@pytest.mark.parametrize(
    ("script", "flags", "said"),
    [
        (ROOT / "clamp_gen.py", f"{TINY} --steps 60", "going on from step 21"),
        (ROOT / "ngpt_train.py", f"{TINY_NGPT} --epochs 4 --steps_per_epoch 3", "from step 7"),
        ("fit.py", "", "going on from step 12"),
        ("fit.py", "--forgets object", "`counter` came out differently"),
    ],
    ids=["clamp", "ngpt", "a sound loop", "a loop that forgets"],
)
def test_a_run_that_version_0_3_stopped_keeps_its_proof(script, flags, said, capsys):
    shutil.copytree(FILES / "0.3/stopped", ".", dirs_exist_ok=True)
    main, argv = runpy.run_path(str(script))["main"], flags.split()
    stop_at(11, main, f"{flags} --log_dir here")
    (here,) = Path("here").glob("*.ckpt")
    path, log = Path("logs", here.name), here.stem + ".csv"
    saved, by = torch.load(path), torch.load(here)["proof"]["by"]
    rounds_alike = saved["proof"]["by"][:4] == by[:4]  # the processor, threads and libraries
    if "--forgets" in argv:  # only where the rounding is the same does a failed proof count
        saved["proof"]["by"] = by
        torch.save(saved, path)
        assert main([*argv, "--log_dir", "logs"]) == 75
    assert main([*argv, "--log_dir", "logs"]) == 0
    output = capsys.readouterr().out
    assert said in output and ("--forgets" in argv or not rounds_alike or "note" not in output)
    now, released = (pd.read_csv(Path(folder, log)) for folder in ("logs", "unbroken"))
    pd.testing.assert_frame_equal(now, released, rtol=1e-4)


def test_a_finished_run_of_version_0_2_is_found_under_its_tag_and_opens(capsys, monkeypatch):
    shutil.copytree(FILES / "0.2", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "shapes", raising=False)
    main = runpy.run_path("fit.py")["main"]
    assert main(["--n_embd2", 32]) == 0 and "already finished" in capsys.readouterr().out
    assert main(["--n_embd", 232]) == 0 and "finished at step" in capsys.readouterr().out
    assert normlab.read_runs().query("script == 'fit.py'")["code"].nunique() == 1
    model = importlib.import_module("shapes").build(8)
    normlab.load_weights("logs/seed1_fit.ckpt", model=model)
    assert model[0].bias.equal(torch.load("logs/seed1_fit.ckpt")["parts"]["model"]["0.bias"])


def test_a_snapshot_of_version_0_1_gives_its_logged_norm():
    (path,) = FILES.glob("0.1/stopped/*.step20.weights.pt")
    model, _ = normlab.load_weights(path)
    row = normlab.read_logs(path.parent).query("norm == 9 and step == 20")
    assert model.emb.weight.norm().item() == pytest.approx(row["norm_emb"].item())


def test_the_logs_of_a_copied_trainer_are_read_under_its_name():
    shutil.copytree(FILES / "0.1/copy", "logs")
    assert normlab.read_runs()["script"].tolist() == ["mine.py"] * 2
    assert fig_sweep.main(["--y", "final_test_acc"]) == width_summarize.main([]) == 0
    assert pd.read_csv("results/width_knees.csv")["variant"].item().endswith("_mine")


@pytest.mark.parametrize("record", sorted(ship.RELEASED.glob("*.json")), ids=lambda path: path.stem)
def test_our_trainers_write_the_numbers_of_version_0_1(record):
    ship.reproduce(record, "logs")


def test_the_shipped_hashes_are_todays():
    advice = "our training files are edited; if that changes no number, run `make ship`"
    shipped, now = (
        {name: hashes["meaning"] for name, hashes in files.items()}
        for files in (json.loads(SHIPPED.read_text()), ship.hashes())
    )
    assert shipped == now, advice


def test_a_real_edit_cannot_be_shipped(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "relu", torch.nn.functional.relu6)
    with pytest.raises(AssertionError, match="plain engine"):
        ship.reproduce(next(ship.RELEASED.glob("total40*.json")), "logs")
