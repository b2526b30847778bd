"""The transformer, atan2, the losses, division and snapshots, each against its formula."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY, stop_at
from torch import nn
from torch.nn import functional as F

import clamp_gen
import ngpt_sample
import normlab
from normlab import MLP, ClampSettings, load_weights
from normlab.clamp.atan2 import AdamAtan2
from normlab.clamp.diagnostics import exact_cross_entropy, fourier_gini
from normlab.clamp.model import make_task, mean_loss
from normlab.clamp.transformer import Transformer

CHOICES = ["--model transformer", "--optimizer atan2", "--loss mse", "--loss stablemax"]
CHOICES += ["--op div", "--save_every 20"]


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_transformer_is_torchs_attention_over_three_tokens(activation):
    settings = ClampSettings(
        model="transformer", p=5, d_emb=8, d_hid=12, activation=activation, temp=2
    )
    model, pairs = Transformer(settings).double(), torch.cartesian_prod(*[torch.arange(5)] * 2)
    attention = nn.MultiheadAttention(8, 4, bias=False, batch_first=True).double()
    attention.in_proj_weight.data = torch.cat([model.q.weight, model.k.weight, model.v.weight])
    attention.out_proj.weight.data = model.o.weight
    h = model.emb(F.pad(pairs, (0, 1), value=5)) + model.positions.weight
    h = h + attention(h, h, h)[0]
    h = h + model.back(getattr(F, activation)(model.hidden(h)))
    torch.testing.assert_close(model(pairs), model.out(h[:, -1]) / 2)
    assert settings.nparam == sum(weight.numel() for weight in model.parameters())


def test_the_transformers_fan_in_init():
    torch.manual_seed(0)
    model = Transformer(ClampSettings(model="transformer", d_emb=256, d_hid=1024, init="fan_in"))
    spreads = {name: weight.std().item() for name, weight in model.named_parameters()}
    expected = dict.fromkeys(spreads, 1 / 16) | {"back.weight": 1 / 32, "positions.weight": 1 / 160}
    assert spreads == pytest.approx(expected, rel=0.1)


def test_atan2_by_hand_at_any_scale_of_gradient():
    weight = nn.Parameter(torch.ones(3, dtype=torch.float64))
    optimizer = AdamAtan2([weight], lr=0.1, betas=(0.5, 0.75), weight_decay=2)
    for gradient in (1, -3):
        weight.grad = gradient * torch.tensor([1, 1e-30, 0], dtype=torch.float64)
        optimizer.step()
    # First m = sqrt(v), a step of 1. Then m = -1.25 / 0.75, and v = 2.4375 / 0.4375.
    moved = 0.8 * (0.8 - 0.1) - 0.1 * 4 / math.pi * math.atan2(-5 / 3, math.sqrt(39 / 7))
    assert weight.tolist() == pytest.approx([moved, moved, 0.64])


def test_the_losses_by_hand():
    logits = torch.tensor([[2.0, 0, -1], [1, 1, -3]], requires_grad=True)
    labels = torch.tensor([0, 2])
    assert mean_loss(logits, labels, "mse").item() == pytest.approx((2 + 18) / 2)
    loss = mean_loss(logits, labels, "stablemax")  # s is 3, 1, 1/2 and 2, 2, 1/4
    assert loss.item() == pytest.approx(-(math.log(3 / 4.5) + math.log(0.25 / 4.25)) / 2)
    loss.backward()
    assert logits.grad[0].tolist() == pytest.approx([(1 / 4.5 - 1 / 3) / 2, 1 / 9, 1 / 36])


@pytest.mark.parametrize("loss", ["mse", "stablemax"])
def test_the_logged_losses_are_those_of_the_flag(loss):
    assert clamp_gen.main(f"{TINY} --loss {loss} --steps 30 --save_every 99".split()) == 0
    settings = ClampSettings(p=7, d_hid=16, d_emb=4, log_every=10, loss=loss)
    model, vocabulary = load_weights(f"logs/{settings.tag}.weights.pt")
    last = pd.read_csv(f"logs/{settings.tag}.csv").iloc[-1]
    for name, split in zip(("train", "test"), make_task(settings, torch.add), strict=True):
        expected = mean_loss(model(split.pairs), split.labels, loss).item()
        assert last[f"{name}_loss"] == pytest.approx(expected, rel=1e-5)
    assert vocabulary is None and math.isnan(last["frac_sat"]) == (loss == "mse")


def test_division_undoes_multiplication():
    settings = ClampSettings(p=11, op="div")
    train, test = make_task(settings)
    (a, b), labels = torch.cat([train.pairs, test.pairs]).T, torch.cat([train.labels, test.labels])
    assert (len(train.labels), len(test.labels)) == (55, 55) and b.all()
    assert (labels * b % 11).equal(a) and len(set((11 * a + b).tolist())) == 110


def test_fourier_gini_by_hand():
    model, angles = MLP(ClampSettings(p=9, d_emb=2)), torch.arange(9) * 2 * math.pi / 9
    model.emb.weight.data = 5 + torch.stack([angles.cos(), angles.sin()], 1)
    assert fourier_gini(model, 9) == pytest.approx(3 / 4)  # one of four frequencies
    model.emb.weight.data = torch.eye(9, 2)
    assert fourier_gini(model, 9) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("choice", [*CHOICES, "--optimizer atan2 --engine plain"])
def test_each_choice_goes_on_byte_for_byte(choice, capsys):
    flags = f"{TINY} --clamp total --norm 9 --steps 70 {choice}"
    stop_at(55, clamp_gen.main, flags)
    assert clamp_gen.main(flags.split()) == clamp_gen.main(f"{flags} --log_dir twin".split()) == 0
    for path in [*Path("twin").glob("*.csv"), *Path("twin").glob("*.pt")]:
        assert path.read_bytes() == Path("logs", path.name).read_bytes()


def test_snapshots_are_in_no_tag_and_are_set_aside_with_their_run(capsys):
    flags = f"{TINY} --model transformer --steps 50 --save_every 20".split()
    assert clamp_gen.main(flags) == clamp_gen.main(flags[:-2]) == 0
    (log,) = Path("logs").glob("*.csv")
    norms = pd.read_csv(log).set_index("step")["norm_total"]
    for step, name in {0: ".step0", 20: ".step20", 40: ".step40", 50: ""}.items():
        model, _ = load_weights(path := f"logs/{log.stem}{name}.weights.pt")
        assert nn.utils.parameters_to_vector(model.parameters()).norm().item() == pytest.approx(
            norms[step]
        )
    assert ngpt_sample.main([path]) == 2 and "clamp run" in capsys.readouterr().err
    assert clamp_gen.main([*flags[:-2], "--force"]) == 0
    assert (
        len(list(Path("logs").glob("*.pt"))) == 1 and len(list(Path("logs/old").glob("*.pt"))) == 4
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--op div --p 9", "prime"),
        ("--optimizer atan2 --eps 1e-16", "no eps"),
        ("--optimizer atan2 --eps_switch_step 5 --eps_after 1e-8", "no eps"),
        ("--p 7 --batch_size 25", "--batch_size"),
        ("--loss mse --exact_grad", "--loss ce"),
        ("--model transformer --d_emb 6", "heads"),
        ("--save_every 0", "--save_every"),
    ],
)
def test_refusals(flags, cause, capsys):
    assert clamp_gen.main(flags.split()) == 2 and cause in capsys.readouterr().err


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_minibatches_follow_a_textbook_loop_and_resume(engine):
    flags = f"{TINY} --batch_size 5 --steps 30 --lr 0.01 --engine {engine}"
    stop_at(13, clamp_gen.main, flags)
    assert clamp_gen.main(flags.split()) == 0
    settings = ClampSettings(p=7, d_hid=16, d_emb=4)
    torch.manual_seed(0)
    model, ((pairs, labels), _) = normlab.MLP(settings), normlab.make_task(settings)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.98), weight_decay=1)
    for step in range(30):
        rows = np.random.default_rng([0, step]).choice(24, 5, replace=False)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(pairs[rows]), labels[rows]).backward()
        optimizer.step()
    trained, _ = normlab.load_weights(next(Path("logs").glob("*.weights.pt")))
    torch.testing.assert_close(trained.state_dict(), model.state_dict())


def test_the_start_by_width_is_the_same_for_every_matrix():
    model = normlab.Transformer(ClampSettings(model="transformer", d_emb=256, init="width"))
    assert [w.std().item() for w in model.parameters()] == pytest.approx([0.05] * 9, rel=0.1)


def test_the_exact_loss_keeps_its_digits():
    logits, labels = torch.tensor([[60.0, 0, 0], [0, 1, 0]]), torch.tensor([0, 1])
    assert exact_cross_entropy(logits[:1], labels[:1]) == pytest.approx(2 * math.exp(-60), 1e-6, 0)
    assert exact_cross_entropy(logits[1:], labels[1:]) == pytest.approx(math.log(1 + 2 / math.e))
