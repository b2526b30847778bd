"""Fingerprints, tags, stopping and refusals."""

import json
import random
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from conftest import TINY

import clamp_gen
from normlab.clamp.settings import ClampSettings
from normlab.runs import recorder
from normlab.support.cli import parse_flags
from normlab.support.flag_by_flag import parse_each_flag

NEW_MATHS = "the maths changed: if that is meant, raise `recipe` in normlab/clamp/settings.py"
GROKS = "--p 7 --op mul --train_frac 0.98 --d_hid 32 --d_emb 8 --lr 0.01 --log_every 10"


def train(flags, status=0):
    assert clamp_gen.main(flags.split()) == status
    path = Path("logs", parse_flags(ClampSettings, flags.split()).tag + ".csv")
    return pd.read_csv(path), json.loads(path.with_suffix(".json").read_text())


@pytest.mark.parametrize(
    ("flags", "nparam", "norms"),
    [
        ("", 64161, [79.6]),
        ("--d_hid 128", 35233, [79.4, 80.3]),
        ("--d_hid 512", 122017, [80.2]),
        ("--d_emb 32", 44673, [56.9, 58.1]),
        ("--d_emb 128", 103137, [112.4, 112.5]),
    ],
)
def test_fingerprint_of_initial_norms(flags, nparam, norms):
    assert parse_flags(ClampSettings, flags.split()).nparam == nparam
    for seed, norm in enumerate(norms):
        row = train(f"{flags} --seed {seed} --steps 0")[0].iloc[0]
        assert row["norm_total"] == pytest.approx(norm, abs=0.05), NEW_MATHS
        assert (row["grad_norm"] / row["grad_rms"]) ** 2 == pytest.approx(nparam)


@pytest.mark.parametrize("engine", ["fast", "plain"])
@pytest.mark.parametrize(
    ("seed", "grad_rms", "logit_std"),
    [(0, 1.49e-4, 0.0638), (1, 1.47e-4, 0.0604), (2, 1.51e-4, 0.0628)],
)
def test_fingerprint_of_step_zero(engine, seed, grad_rms, logit_std):
    row = train(f"--clamp total --norm 50 --seed {seed} --steps 0 --engine {engine}")[0].iloc[0]
    assert row["grad_rms"] == pytest.approx(grad_rms, abs=0.005e-4), NEW_MATHS
    assert row["logit_std"] == pytest.approx(logit_std, abs=0.00005), NEW_MATHS


def test_fingerprint_of_training():
    """The start of the committed ref run at N = 88."""
    row = train("--clamp total --norm 88 --steps 50")[0].iloc[1]
    assert list(row[["train_loss", "norm_out"]]) == pytest.approx([3.82808, 9.28705], rel=1e-3), (
        NEW_MATHS
    )


@pytest.mark.parametrize(
    ("flags", "tag"),
    [
        ("", "none0_lr0.001_T1_seed0_wd1"),
        (
            "--d-hid 128 --clamp total --norm 88.0 --seed 1 --eps 1e-16 --steps 5 --engine plain",
            "total88_lr0.001_T1_seed1_wd0_eps1e-16_h128",
        ),
        (
            "--train_frac 0.4 --stop_after never --op mul --d_emb 8 --p 59 --beta2 0.9999999",
            "none0_lr0.001_T1_seed0_wd1_p59_e8_beta20.9999999_opmul_stop_afternever_train_frac0.4",
        ),
        ("--seed 12345678 --wd -0.0", "none0_lr0.001_T1_seed12345678_wd0"),
    ],
)
def test_tags(flags, tag):
    assert parse_flags(ClampSettings, flags.split()).tag == tag


def test_tags_are_equal_exactly_when_settings_are():
    rng = random.Random(0)
    choices = {  # the default first
        "p": [97, 11, 111],
        "d_hid": [256, 1, 11],
        "d_emb": [64, 1, 11],
        "seed": [0, 1_000_000, 1_000_001],
        "log_every": [50, 5],
        "stop_after": [250, 25, "never"],
        "op": ["add", "sub"],
        "lr": [1e-3, 1.0000001e-3, 1.0],
        "eps": [1e-8, 1e-16, 1.0000000000000002e-16],
        "temp": [1.0, 0.1 + 0.2, 0.3],
        "beta1": [0.9, 0.98],
        "beta2": [0.98, 0.9],
        "train_frac": [0.5, 0.5000001],
        "norm": [None, 88.0, 88.00001, 1e6],
    }

    def typed(name, value):
        spellings = (
            [repr(value), f"{value:.17e}", f"{value:.40f}"] if type(value) is float else [value]
        )
        flag = rng.choice([name, name.replace("_", "-")])
        return f"--{flag}{rng.choice(' =')}{rng.choice(spellings)}"

    tags = {}
    for _ in range(3000):
        values = {k: rng.choice(v) if rng.random() < 0.2 else v[0] for k, v in choices.items()}
        words = [
            typed(k, v) for k, v in values.items() if v != choices[k][0] or v and rng.random() < 0.3
        ]
        words += ["--clamp total", rng.choice(["--wd 0", ""])] if values["norm"] else []
        words += rng.sample(["--steps 9", "--threads 2", "--engine plain", "--log_dir x"], 2)
        rng.shuffle(words)
        argv = " ".join(words).split()
        settings = ClampSettings(**parse_each_flag(ClampSettings, argv))
        assert tags.setdefault(tuple(values.values()), settings.tag) == settings.tag
        if rng.random() < 0.02:
            assert settings == parse_flags(ClampSettings, argv)
    assert 500 < len({tag.lower() for tag in tags.values()}) == len(tags) < 2500


def test_a_run_stops_after_it_groks():
    log, record = train(f"{GROKS} --stop_after 25")
    grok_step = log["step"][log["test_acc"] >= 0.99].iloc[0]
    assert record["outcome"] == {"T": grok_step, "censored": False}
    assert log["step"].iloc[-1] == record["last_step"] == grok_step + 25
    assert train(f"{GROKS} --stop_after 25 --steps 99999")[1] == record


def test_stop_acc_sets_the_goal():
    log, record = train(f"{TINY} --stop_acc 0.03 --stop_after 10 --seed 1")
    assert record["outcome"]["T"] == log["step"][log["test_acc"] >= 0.03].iloc[0]
    assert record["last_step"] == record["outcome"]["T"] + 10 and log["test_acc"].max() < 0.99


def test_stop_after_never_uses_any_budget():
    for steps in (300, 400):
        record = train(f"{GROKS} --stop_after never --steps {steps}")[1]
        assert record["outcome"]["T"] < 300 and record["last_step"] == steps


def test_the_record_is_whole_and_names_no_place(tmp_path):
    _, record = train(f"{TINY} --steps 20 --log_dir {tmp_path}/logs")
    assert (record["format"], record["experiment"], record["recipe"]) == (1, "clamp", 1)
    assert (record["status"], record["last_step"], record["engine"]) == ("finished", 20, "fast")
    assert record["outcome"] == {"T": None, "censored": True}
    assert ClampSettings(**record["config"]) == parse_flags(
        ClampSettings, f"{TINY} --steps 20 --engine fast".split()
    )
    assert "torch" in record["versions"] and "/" not in json.dumps(record)


def test_the_record_names_the_commit_of_a_checkout(monkeypatch):
    def git(*words):
        author = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        return subprocess.check_output(["git", *author, *words], text=True).strip()

    def recorded(seed):
        return train(f"{TINY} --steps 0 --engine plain --seed {seed}")[1]["commit"]

    monkeypatch.setattr(recorder, "ROOT", Path.cwd())
    monkeypatch.setattr(recorder, "_commit", recorder._commit.__wrapped__)  # not conftest's cache
    assert recorded(0) is None
    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--no-gpg-sign", "--message", "Start")
    assert recorded(1) == git("rev-parse", "HEAD")
    Path("edit.py").touch()
    assert recorded(2) == git("rev-parse", "HEAD") + "-dirty"


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_a_diverged_run_fails_and_is_not_censored(engine):
    _, record = train(f"{TINY} --lr 1e20 --engine {engine}", status=1)
    assert record["status"] == "diverged" and not record["outcome"]["censored"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((f"--clamp total --norm {norm}", "--norm") for norm in ("0", "-3", "nan", "inf")),
        *((f"--train_frac {share}", "empty") for share in ("0", "1", "0.00001", "nan")),
        ("--clamp total", "needs a --norm"),
        ("--norm 50", "needs --clamp"),
        ("--clamp matrices", "needs a --norm"),
        ("--clamp_from 5", "needs --clamp"),
        ("--eps_after 1e-8", "need each other"),
        ("--eps_switch_step 5 --eps_after 0", "--eps_after"),
        ("--stop_acc 90", "--stop_acc"),
        ("--p 100000", "--p"),
        ("--p 1999", "limit"),
        ("--d_hid 60000 --d_emb 9000", "limit"),
        ("--device cuda:63", "no such device"),
        ("--device cuda:01", "--device"),
        ("--device gpu", "--device"),
        ("--device cuda --engine fast", "--engine plain"),
        ("--eps 0", "--eps"),
        ("--beta2 1", "--beta2"),
        ("--log_every 0", "--log_every"),
    ],
)
def test_mistakes_get_one_line_and_leave_no_files(flags, cause, capsys):
    assert clamp_gen.main(flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(Path().iterdir())
