"""What a trainer does with whatever it finds in its log folder."""

import errno
import functools
import itertools
import json
import os
import resource
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import TINY, edit_record, snapshot, stop_at, train_until
from filelock import FileLock

import clamp_gen
from normlab import load_weights
from normlab.runs import files

LOG = Path("logs/none0_lr0.001_T1_seed0_wd1_p7_h16_e4_log_every10.csv")
RECORD, CHECKPOINT = LOG.with_suffix(".json"), LOG.with_suffix(".ckpt")


def train(flags=""):
    return clamp_gen.main(f"{TINY} --steps 100 {flags}".split())


@functools.cache
def unbroken(flags=""):
    assert train(f"{flags} --log_dir twin --force") == 0
    return Path("twin", LOG.name).read_bytes()


def interrupt(step=35, flags="", number=signal.SIGTERM):
    stop_at(step, clamp_gen.main, f"{TINY} --steps 100 {flags}", number)


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_a_signal_costs_only_the_latest_stretches(engine, capsys):
    interrupt(0, f"--engine {engine}", signal.SIGINT)
    assert not CHECKPOINT.exists()
    stops = {35: signal.SIGTERM, 60: signal.SIGHUP, 99: signal.SIGINT}
    for (step, number), saved in zip(stops.items(), [21, 41, 81], strict=True):
        interrupt(step, f"--engine {engine}", number)
        assert torch.load(CHECKPOINT, weights_only=True)["step"] == saved
        assert json.loads(RECORD.read_text())["status"] == "running"
    assert train(f"--engine {engine}") == 0
    assert capsys.readouterr().out.count("going on") == 3
    assert LOG.read_bytes() == unbroken(f"--engine {engine}")


@pytest.mark.parametrize("writes_before", range(7))
def test_a_signal_between_any_two_writes_spoils_nothing(writes_before, monkeypatch):
    interrupt(15)
    writes, replace = itertools.count(), Path.replace

    def replace_or_stop(*paths):
        if next(writes) == writes_before:
            signal.raise_signal(signal.SIGTERM)
        return replace(*paths)

    monkeypatch.setattr(Path, "replace", replace_or_stop)
    assert train_until(0, int, clamp_gen.main, f"{TINY} --steps 100") == 128 + signal.SIGTERM
    assert train() == 0 and not Path("logs/old").exists()
    assert LOG.read_bytes() == unbroken()


def test_a_crash_goes_on_from_the_checkpoint(capsys):
    with pytest.raises(ZeroDivisionError):
        train_until(42, lambda: 1 / 0, clamp_gen.main, f"{TINY} --steps 100")
    with LOG.open("a") as file:
        file.write("50,1.9")
    assert train() == 0
    assert "going on from step 31" in capsys.readouterr().out
    assert LOG.read_bytes() == unbroken()


@pytest.mark.parametrize(("first", "saved"), [(0, 0), (40, 21), (41, 31), (45, 31)])
def test_a_larger_budget_continues_a_censored_run(first, saved, capsys):
    assert train_until(0, int, clamp_gen.main, f"{TINY} --steps {first}") == train() == 0
    assert f"going on from step {saved}" in capsys.readouterr().out
    assert LOG.read_bytes() == unbroken()


def test_an_unfinished_run_keeps_the_larger_budget():
    interrupt()
    assert train("--steps 20") == 0
    assert LOG.read_bytes() == unbroken()


@pytest.mark.parametrize("change", ["none", "smaller budget", "diverged", "spreadsheet"])
def test_an_ended_run_is_skipped(change, capsys):
    train()
    if change == "diverged":
        edit_record(LOG, status="diverged")
    if change == "spreadsheet":
        LOG.write_text(LOG.read_text().replace(",", ";").replace(".", ",").upper())
    before, _ = snapshot(), capsys.readouterr()
    assert train({"smaller budget": "--steps 50", "diverged": "--steps 500"}.get(change, "")) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert "--force" in line and snapshot() == before


def flip_a_weight():
    content = bytearray(CHECKPOINT.read_bytes())
    weights = torch.load(CHECKPOINT)["parts"]["model"]["out.weight"].numpy().tobytes()
    content[content.index(weights)] ^= 1
    CHECKPOINT.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "note"),
    [
        (CHECKPOINT.unlink, "is missing"),
        (lambda: CHECKPOINT.write_bytes(CHECKPOINT.read_bytes()[:999]), "is damaged"),
        (flip_a_weight, "is damaged"),
        (
            lambda: torch.save(torch.load(CHECKPOINT) | {"engine": "plain"}, CHECKPOINT),
            "plain engine",
        ),
        (lambda: torch.save(torch.load(CHECKPOINT) | {"device": "cuda"}, CHECKPOINT), "on cuda"),
        (lambda: LOG.write_text(LOG.read_text().replace("1", "2")), "does not match"),
        (lambda: LOG.write_text(""), "does not match"),
    ],
)
def test_a_useless_checkpoint_means_starting_again(damage, note, capsys):
    interrupt()
    damage()
    earlier = LOG.read_bytes()
    assert train() == 0
    assert note in capsys.readouterr().out
    assert LOG.read_bytes() == unbroken()
    assert Path("logs/old", LOG.name).read_bytes() == earlier


@pytest.mark.parametrize("lost", [3, 400])
def test_a_finished_log_that_was_cut_is_made_whole(lost):
    train()
    LOG.write_bytes(LOG.read_bytes()[:-lost])
    assert train() == 0
    assert LOG.read_bytes() == unbroken()


def test_without_a_log_the_run_starts_whatever_is_left():
    train("--steps 200")
    LOG.unlink()
    RECORD.write_text("rubbish")
    weights = LOG.with_suffix(files.WEIGHTS)
    weights.write_text("precious")
    assert train() == 0
    assert Path("logs/old", RECORD.name).read_text() == "rubbish"
    assert Path("logs/old", weights.name).read_text() == "precious"
    assert LOG.read_bytes() == unbroken()


@pytest.mark.parametrize(
    "damage",
    [
        RECORD.unlink,
        lambda: RECORD.write_text(RECORD.read_text()[:50]),
        lambda: RECORD.write_text("[]"),
        lambda: RECORD.write_bytes(b"\xff\xfe"),
        lambda: edit_record(LOG, last_step="soon"),
        lambda: edit_record(LOG, outcome=None),
        lambda: edit_record(LOG, wall_seconds="long"),
        lambda: edit_record(LOG, config={"steps": None}),
        lambda: edit_record(LOG, recipe=2),
        lambda: edit_record(LOG, format=2),
    ],
)
def test_a_log_of_unknown_origin_is_refused_until_forced(damage, capsys):
    train("--steps 50")
    damage()
    before = snapshot()
    assert train() == 2
    error = capsys.readouterr().err
    assert "--force" in error and "--log_dir" in error and snapshot() == before
    assert train("--force") == 0
    assert Path("logs/old", LOG.name).read_bytes() == before[LOG]
    assert LOG.read_bytes() == unbroken()


def test_force_keeps_every_earlier_log():
    for steps in (30, 20, 10):
        assert train(f"--steps {steps} --force") == 0
    kept = {json.loads(p.read_text())["last_step"] for p in Path("logs/old").glob("*.json")}
    assert kept == {30, 20} and len(list(Path("logs/old").glob("*.csv"))) == 2


def test_a_second_writer_is_turned_away_even_with_force(capsys):
    interrupt()
    with FileLock(LOG.with_suffix(".lock")):
        before = snapshot()
        assert train() == train("--force") == files.TRY_AGAIN
        assert snapshot() == before
    assert "another process" in capsys.readouterr().out


def test_a_read_only_folder_is_named(monkeypatch, capsys):
    train("--steps 20")
    before = snapshot()
    monkeypatch.setattr(os, "access", lambda *_: False)  # permission bits do not bind root
    assert train("--steps 20") == 0 and train() == 2
    assert "logs is read-only; use another --log_dir" in capsys.readouterr().err
    assert snapshot() == before


@pytest.mark.parametrize("room", [300, 1500, 5000])  # ends in the record, log or checkpoint
def test_a_full_disk_is_reported_and_loses_nothing(room, capsys):
    train("--steps 20")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    error = capsys.readouterr().err
    assert status == 2 and os.strerror(errno.EFBIG) in error and LOG.stem in error
    assert not list(Path("logs").glob("*.tmp"))
    assert train() == 0
    assert "going on from step 0" in capsys.readouterr().out
    assert LOG.read_bytes() == unbroken()


def test_the_final_weights_are_always_the_last_steps():
    def norm(suffix):
        return load_weights(LOG.with_suffix(suffix))[0].emb.weight.norm().item()

    assert train("--steps 20") == 0
    interrupt(35)
    assert not LOG.with_suffix(files.WEIGHTS).exists() and train() == 0
    logged = pd.read_csv(LOG).set_index("step")["norm_emb"]
    assert [norm(".step20.weights.pt"), norm(files.WEIGHTS)] == pytest.approx(logged[[20, 100]])
