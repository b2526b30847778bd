"""A user's own flags, task, model, optimiser, loss and logged values, and the two examples."""

import ast
import importlib
import inspect
import json
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import ROOT, SQUARES, TINY, TINY_NGPT, stop_at
from torch import nn

import clamp_gen
import fig_sweep
import ngpt_train
import width_summarize
from normlab import (
    MLP,
    NGPT,
    ClampSettings,
    NGPTSettings,
    command,
    load_weights,
    parse_flags,
    read_logs,
    read_runs,
)
from normlab.support.cli import UserError

CLAMP = ClampSettings(p=7, d_hid=16, d_emb=4, log_every=10, steps=60)
SMALL = {"width": 8, "depth": 1, "heads": 2, "head_dim": 4, "context": 16}


def ngpt(**changes):
    return NGPTSettings(text=SQUARES, epochs=3, log_dir="logs", **SMALL, **changes)


def log_of(settings):
    return pd.read_csv(settings.log_dir / f"{settings.tag}.csv")


def example(name):
    return importlib.import_module(f"examples.{name.removesuffix('.py')}").main


@dataclass(frozen=True, kw_only=True)
class Mine(ClampSettings):
    table: Path = Path("a")
    sizes: tuple[int, ...] = (1,)
    tied: bool = True


def test_a_run_with_no_parts_is_ours_under_its_own_name():
    assert (
        clamp_gen.train(own := replace(CLAMP))
        == clamp_gen.main([*TINY.split(), "--steps", 60])
        == 0
    )
    assert own.tag == f"{CLAMP.tag}_test_own" and log_of(own).equals(log_of(CLAMP))
    assert read_runs()["script"].tolist() == ["clamp_gen.py", "test_own.py"]
    assert width_summarize.main([]) == 0
    assert len(pd.read_csv("results/width_knees.csv")) == 2


def test_own_flags_of_any_type_reach_the_tag_the_record_and_suggestions(capsys):
    settings = parse_flags(Mine, f"{TINY} --steps 9 --table ../x/y --sizes 2 3 --no_tied".split())
    assert clamp_gen.train(settings) == clamp_gen.train(settings) == 0
    assert "already finished" in capsys.readouterr().out
    assert "_sizes2,3_" in settings.tag and "/" not in settings.tag
    run = read_runs().iloc[0]
    assert (run["table"], run["sizes"], run["tied"]) == ("../x/y", (2, 3), False)
    assert len(read_logs()) == 2 and fig_sweep.main(["--y", "final_test_acc"]) == 0
    capsys.readouterr()
    assert width_summarize.main(["--suggest"]) == 0
    script, *flags = shlex.split(capsys.readouterr().out.splitlines()[2])
    again = parse_flags(Mine, flags)
    assert Path(script).samefile(__file__)
    assert (again.table, again.sizes, again.tied, again.p) == (settings.table, (2, 3), False, 7)


def test_an_extra_loss_is_trained_on_and_logged_apart():
    settings = replace(CLAMP, steps=1, wd=0)

    def extra_loss(model, pairs, labels, logits):
        return 1000 * model.out.bias.sum()

    assert clamp_gen.train(settings, extra_loss=extra_loss) == 0
    assert read_runs()["engine"].item() == "fast"
    torch.manual_seed(0)
    start, log = MLP(CLAMP).out.bias.sum().item(), log_of(settings)
    assert log["extra_loss"].tolist() == pytest.approx([1000 * start, 1000 * start - 7], abs=1e-3)
    assert log["train_loss"].between(1.5, 2.5).all()  # near ln 7


def test_ngpts_extra_loss_stays_out_of_the_scores():
    plain, extra = ngpt(engine="plain"), replace(ngpt(engine="plain"), log_dir="b")
    assert ngpt_train.train(plain) == 0
    assert ngpt_train.train(extra, extra_loss=lambda m, w, states: 5 + 0 * states[1].sum()) == 0
    log = log_of(extra)
    assert (log.pop("extra_loss") == 5).all() and log.equals(log_of(plain))


def with_dropout():
    layers = nn.Embedding(7, 4), nn.Flatten(), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 7)
    return nn.Sequential(*layers)


def test_another_model_and_optimiser_go_on_and_leave_cells_empty():
    @command
    def main(argv):
        parts = {"model": with_dropout, "measure": lambda model: {"mode": model.training}}
        parts["optimizer"] = lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return clamp_gen.train(parse_flags(ClampSettings, argv), **parts)

    flags = f"{TINY} --steps 70 --clamp total --norm 9"
    stop_at(55, main, flags)
    assert main(flags.split()) == main(f"{flags} --log_dir twin".split()) == 0
    (path,) = Path("logs").glob("*.csv")
    assert path.read_bytes() == Path("twin", path.name).read_bytes()
    log = pd.read_csv(path)
    assert log[["norm_emb", "norm_out", "frac_eps"]].isna().all(axis=None) and not log["mode"].any()
    assert width_summarize.main([]) == 0
    assert pd.read_csv("results/width_knees.csv")["nparam"].tolist() == [28 + 16 + 63]
    assert (
        main(f"{flags} --eps 1e-16".split()) == main(f"{flags} --engine fast --seed 1".split()) == 2
    )


def test_an_own_models_weights_are_not_taken_for_ours():
    class Sharp(NGPT):
        def logits(self, h):
            return 2 * super().logits(h)

    settings = ngpt()
    assert ngpt_train.train(settings, model=lambda: Sharp(len(settings.characters), **SMALL)) == 0
    (path,) = Path("logs").glob("*.weights.pt")
    with pytest.raises(UserError, match="own model"):
        load_weights(path)
    model, vocabulary = load_weights(path, model=Sharp(len(settings.characters), **SMALL))
    assert vocabulary.characters == settings.characters and model.s_z() != 1


@pytest.mark.parametrize(
    ("changes", "parts", "cause"),
    [
        ({"engine": "fast"}, {"model": print}, "--engine fast"),
        ({"op": "mul"}, {"task": torch.sub}, "--op"),
        ({}, {"optimizer": lambda m: [torch.optim.SGD(m.parameters())]}, "loop of your own"),
        ({}, {"model": nn.ReLU()}, "function"),
        ({}, {"task": torch.true_divide}, "whole number"),
        ({}, {"extra_loss": lambda *_: torch.tensor(1.0)}, "gradient"),
        ({}, {"measure": lambda _: {"test_acc": 1}}, "test_acc"),
        ({"eps": 1e-16}, {"optimizer": lambda m: torch.optim.Adam(m.parameters())}, "eps="),
    ],
)
def test_what_would_give_a_wrong_number_is_refused(changes, parts, cause):
    with pytest.raises(UserError, match=cause):
        clamp_gen.train(replace(CLAMP, **changes), **parts)


def test_a_subclass_that_is_no_dataclass_is_refused():
    class Forgotten(ClampSettings):
        strength: float = 1

    with pytest.raises(UserError, match="@dataclass"):
        clamp_gen.train(Forgotten())


@pytest.mark.parametrize(
    ("name", "most_lines"),
    [("anchor.py", 100), ("own_task.py", 40), ("own_loop.py", 70), ("colours.py", 160)],
)
def test_an_example_is_short_has_help_and_uses_public_names(name, most_lines, capsys):
    source = (ROOT / "examples" / name).read_text()
    imported = [n.module for n in ast.walk(ast.parse(source)) if isinstance(n, ast.ImportFrom)]
    assert source.count("\n") <= most_lines and not any("normlab." in one for one in imported)
    with pytest.raises(SystemExit):
        example(name)(["--help"])
    assert "--seed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("own_task.py", "--power -1"),
        ("anchor.py", f"{TINY_NGPT} --at_depth 9"),
        ("anchor.py", f"{TINY_NGPT} --concept Z"),
    ],
)
def test_bad_input_to_an_example_does_not_pass_for_a_diverged_run(name, flags, capsys):
    assert example(name)(flags.split()) == 2
    assert flags.split()[-2] in capsys.readouterr().err


def test_the_own_task_groks_on_the_fast_engine():
    flags = "--p 41 --train_frac 0.8 --lr 0.003 --clamp total --norm 45"
    assert example("own_task.py")(f"{flags} --power 3 --steps 3000".split()) == 0
    (run,) = read_runs().itertuples()
    assert (run.engine, run.power, run.script, run.censored) == ("fast", 3, "own_task.py", False)


def test_the_anchor_aligns_its_concept(capsys):
    flags = f"{TINY_NGPT} --concept 0123 --epochs 6 --log_dir logs"
    assert example("anchor.py")(flags.split()) == 0
    runs = read_runs().set_index("weight")
    assert runs["final_alignment"][1] > 0.8 > runs["final_alignment"][0]
    assert runs["final_val_loss_removed"][1] != runs["final_val_loss"][1]
    assert "no anchor" in capsys.readouterr().out


SCRIPT = """
import enum, sys
from dataclasses import dataclass
import clamp_gen, helper
from normlab import ClampSettings, command, parse_flags

Kind = enum.Enum("Kind", "l1 l2")

@dataclass(frozen=True, kw_only=True)
class Settings(ClampSettings):
    lr: float = 0.01
    clip: float | None = 5.0
    kind: Kind = Kind.l1
    # more

@command
def main(argv):
    return helper.train(parse_flags(Settings, argv))
"""


@pytest.fixture
def script(monkeypatch):
    """Writes a script that reaches the trainer through a helper, and returns its names."""
    Path("helper.py").write_text("import clamp_gen\ndef train(s): return clamp_gen.train(s)")
    monkeypatch.syspath_prepend(Path.cwd())

    def write(path, more=""):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(SCRIPT.replace("# more", more))
        exec(compile(Path(path).read_text(), path, "exec"), names := {"__file__": path})
        return names

    return write


def test_scripts_that_share_a_helper_or_a_name_do_not_share_runs(script, capsys):
    flags = f"{TINY} --steps 9".split()
    assert script("plus.py")["main"](flags) == script("times.py")["main"](flags) == 0
    assert read_runs()["script"].tolist() == ["plus.py", "times.py"]
    assert script("other/plus.py", "another_task = True")["main"](flags) == 2
    assert "the code has changed since plus.py" in capsys.readouterr().err


def test_a_scripts_own_defaults_reach_older_runs_and_suggestions(script, capsys):
    flags = f"{TINY} --steps 9 --lr 0.001 --clip None --kind l2"
    assert script("mine.py")["main"](flags.split()) == 0
    later = script("mine.py", "smooth: float = 0.5")
    assert later["main"](f"{flags} --seed 1".split()) == 0
    assert read_runs()["smooth"].isna().tolist() == [True, False]
    assert later["main"](f"{flags} --same_code".split()) == 0
    assert read_runs()["smooth"].tolist() == [0.5, 0.5]
    capsys.readouterr()
    assert width_summarize.main(["--suggest"]) == 0
    again = parse_flags(later["Settings"], shlex.split(capsys.readouterr().out.splitlines()[2])[1:])
    assert (again.lr, again.clip, again.kind.name, again.p) == (0.001, None, "l2", 7)


def clamp_main(**parts):
    @command
    def main(argv):
        return clamp_gen.train(parse_flags(ClampSettings, argv), **parts)

    return main


def the_log(folder="logs"):
    (path,) = Path(folder).glob("*.csv")
    return path


def test_a_part_that_asks_for_the_step_keeps_its_schedule_over_a_resume():
    main = clamp_main(
        extra_loss=lambda step, model, pairs, labels, logits: step + 0 * logits.sum(),
        measure=lambda *_, step: {"seen": step},
    )
    stop_at(15, main, f"{TINY} --steps 30")
    assert main(f"{TINY} --steps 30".split()) == 0
    log = pd.read_csv(the_log())
    assert log["extra_loss"].tolist() == log["seen"].tolist() == [0, 10, 20, 30]


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_frozen_layers_and_hooks_on_gradients_hold(engine):
    def optimizer(model):
        model.emb.requires_grad_(False)
        model.out.weight.register_hook(torch.zeros_like)
        return torch.optim.SGD(model.parameters(), 0.1)

    settings = replace(CLAMP, engine=engine)
    assert clamp_gen.train(settings, optimizer=optimizer) == 0
    torch.manual_seed(0)
    start, (end, _) = MLP(CLAMP), load_weights(the_log().with_suffix(".weights.pt"))
    assert end.emb.weight.equal(start.emb.weight) and end.out.weight.equal(start.out.weight)
    assert not end.hidden.weight.equal(start.hidden.weight)


def test_a_parameter_outside_the_model_settles_and_is_resumed():
    @command
    def main(argv):
        w = nn.Parameter(torch.zeros(()))
        return clamp_gen.train(
            parse_flags(ClampSettings, argv),
            optimizer=lambda model: torch.optim.SGD([*model.parameters(), w], 0.05),
            extra_loss=lambda *_: (w - 1) ** 2,
            measure=lambda _: {"w": w},
        )

    stop_at(15, main, f"{TINY} --steps 60")
    assert main(f"{TINY} --steps 60".split()) == 0
    by_hand = [1 - 0.9**step for step in range(0, 61, 10)]
    assert pd.read_csv(the_log())["w"].tolist() == pytest.approx(by_hand, abs=1e-6)


@pytest.mark.parametrize("flag", ["lr", "wd", "beta1", "beta2"])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_an_optimiser_may_not_ignore_what_was_asked_for(flag, kind):
    with pytest.raises(UserError, match=f"ignores --{flag}"):
        clamp_gen.train(replace(CLAMP, **{flag: 0.1}), optimizer=lambda m: kind(m.parameters()))


@pytest.mark.parametrize("wd", [0, 0.001, 1])
def test_no_weight_decay_passes_for_adamws_own(wd):
    with pytest.raises(UserError, match="ignores --wd"):
        clamp_gen.train(
            replace(CLAMP, wd=wd), optimizer=lambda m: torch.optim.AdamW(m.parameters(), 0.001)
        )


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muons_eps_is_not_adams():
    def muon(model):
        return torch.optim.Muon([w for w in model.parameters() if w.ndim == 2], weight_decay=1)

    assert clamp_gen.train(replace(CLAMP, steps=2), optimizer=muon) == 0
    with pytest.raises(UserError, match="--eps has no effect"):
        clamp_gen.train(replace(CLAMP, eps=1e-7), optimizer=muon)


def test_the_hooks_are_in_the_signatures():
    hooks = ["model", "optimizer", "extra_loss", "measure"]
    assert list(inspect.signature(clamp_gen.train).parameters) == ["settings", "task", *hooks]
    assert list(inspect.signature(ngpt_train.train).parameters) == ["settings", *hooks]


def test_the_optimisers_real_settings_are_recorded():
    settings = replace(CLAMP, lr=0.1, beta1=0.5)

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), settings.lr, momentum=settings.beta1)

    assert clamp_gen.train(settings, optimizer=optimizer) == 0
    real = json.loads(the_log().with_suffix(".json").read_text())["optimizers"]["optimizer"]
    assert (real["class"], real["groups"][0]["lr"]) == ("SGD", 0.1)


def test_measuring_does_not_change_the_run():
    quiet, noisy = replace(CLAMP), replace(CLAMP, log_dir="b")
    assert clamp_gen.train(quiet, model=with_dropout) == 0
    assert clamp_gen.train(noisy, model=with_dropout, measure=lambda _: {"x": torch.rand(())}) == 0
    assert log_of(noisy).drop(columns="x").equals(log_of(quiet))


def test_a_longer_budget_with_dropout_and_batch_norm_gives_the_unbroken_run():
    main = clamp_main(model=with_dropout)
    for flags in ("--steps 25", "--steps 60", "--steps 60 --log_dir twin"):
        assert main(f"{TINY} {flags}".split()) == 0
    assert the_log().read_bytes() == the_log("twin").read_bytes()


def test_a_model_of_another_vocabulary_is_refused():
    assert ngpt_train.train(ngpt()) == 0
    (weights,) = Path("logs").glob("*.weights.pt")
    Path("other.txt").write_text(SQUARES.read_text().replace("0", "z"))
    other = replace(ngpt(), text=Path("other.txt"))
    assert len(other.characters) == len(ngpt().characters)
    for model in (lambda: load_weights(weights)[0], lambda: NGPT(99, **SMALL)):
        with pytest.raises(UserError, match="vocabulary"):
            ngpt_train.train(other, model=model)
    assert ngpt_train.train(ngpt(seed=1), model=lambda: load_weights(weights)[0]) == 0


def test_a_missing_decorator_is_found_however_python_keeps_annotations(monkeypatch):
    """Python 3.14 no longer has them in a class's `__dict__`."""

    class Lazy(ClampSettings):
        strength = 1

    real = inspect.get_annotations
    lazily = lambda kind, **how: {"strength": float} if kind is Lazy else real(kind, **how)  # noqa: E731
    monkeypatch.setattr(inspect, "get_annotations", lazily)
    with pytest.raises(UserError, match="@dataclass"):
        clamp_gen.train(Lazy(p=7, steps=1))
