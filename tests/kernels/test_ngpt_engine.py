"""nGPT's fast engine against autograd."""

import math
import random
from typing import get_args

import pytest
import torch
from small_models import ARCHS, model_with_odd_gains, small_model

from normlab.kernels import compiling, ngpt
from normlab.kernels.ngpt.passes import best_packing
from normlab.ngpt import archs
from normlab.ngpt.model import MLP, PlainEngine, cross_entropy
from normlab.ngpt.settings import Arch
from normlab.support.cli import UserError


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(24))
def test_the_fast_engine_matches_the_plain_one(seed):
    rng = random.Random(seed)
    shape = {"width": [3, 10, 32], "depth": [1, 3], "heads": [1, 3], "head_dim": [2, 6, 8, 20]}
    model = small_model(seed, **{name: rng.choice(sizes) for name, sizes in shape.items()})
    windows = torch.randint(11, (3, 1 + [1, 7, 33, 64, 101, 150][seed % 6]))
    s_qk = [None, 150, -20, 39.9][seed // 6]  # e^150 is past float32
    if s_qk:
        gain = model.layers[0].attention.s_qk
        gain.stored.data.fill_(s_qk / gain.factor)
    engine = ngpt.FastEngine(model, threads=1 + seed % 4)
    loss = engine.backward(windows)
    got = {name: weight.grad for name, weight in model.named_parameters()}
    with torch.no_grad():
        assert float(engine.loss(windows)) == pytest.approx(float(loss))
    assert float(PlainEngine(model.double()).backward(windows)) == pytest.approx(
        float(loss), rel=1e-5
    )
    for name, weight in model.named_parameters():
        assert (got[name] - weight.grad).norm() < (1e-3 if s_qk else 1e-4) * (
            weight.grad.norm() + 0.01
        ), name


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(12))
def test_windows_that_go_through_together_never_see_each_other(seed):
    rng, arch = random.Random(seed), get_args(Arch)[seed % 6]
    torch.manual_seed(seed)
    shape = {"width": 12, "depth": 2, "heads": 2, "head_dim": rng.choice([6, 8, 12])}
    model = archs.build(arch, 0.05, vocab_size=11, context=9, **shape)
    engine, plain = ngpt.FastEngine(model, 1 + seed // 6), PlainEngine(model)
    for _ in range(4):  # one engine meets several shapes, as in validation
        context = rng.choice([rng.randint(1, 20), rng.randint(20, 130)])
        windows = torch.randint(11, (rng.randint(2, 900 // context), context + 1))
        takes = []
        for one in (engine, plain):
            model.zero_grad()
            loss = one.backward(windows)
            takes.append((float(loss), torch.cat([w.grad.flatten() for w in model.parameters()])))
        (loss, grad), (plain_loss, plain_grad) = takes
        assert loss == pytest.approx(plain_loss, rel=1e-5)
        assert (grad - plain_grad).norm() < 1e-4 * plain_grad.norm()


@pytest.mark.parametrize("context", range(8, 400, 7))
def test_little_of_a_batch_is_padding(context):
    windows = math.ceil(750 / context)
    packing = best_packing(context, windows)
    computed = math.ceil(windows / packing.windows) * packing.chunks * 64
    assert windows * context <= computed < 1.2 * windows * context


def test_the_engine_adds_to_gradients_and_repeats_itself():
    model, windows = small_model(), torch.randint(11, (5, 70))
    engine, takes = ngpt.FastEngine(model, 2), []
    for _ in range(2):
        engine.backward(windows)
        takes.append(torch.cat([w.grad.flatten() for w in model.parameters()]))
    assert torch.equal(takes[1], 2 * takes[0])
    model.zero_grad()
    cross_entropy(engine.logits(windows[:, :-1], lambda depth, h: None), windows).backward()
    torch.testing.assert_close(torch.cat([w.grad.flatten() for w in model.parameters()]), takes[0])


def test_an_edited_model_stops_the_fast_engine(monkeypatch):
    windows = torch.arange(10)[None]
    assert isinstance(ngpt.checked_engine(small_model(), windows, 1), ngpt.FastEngine)
    monkeypatch.setattr(MLP, "forward", lambda self, h: self.write(self.read(h).relu()))
    with pytest.raises(UserError, match="--engine plain"):
        ngpt.checked_engine(small_model(), windows, 1)


@pytest.mark.parametrize("seed", range(24))
def test_an_unedited_model_is_never_refused(seed):
    rng, arch = random.Random(seed), get_args(Arch)[seed % 6]
    for width in (1, 2, 8):
        torch.manual_seed(seed)
        shape = {"width": width, "depth": rng.choice([1, 2]), "heads": 1, "head_dim": 2}
        model = archs.build(arch, 0.05, vocab_size=11, context=2, **shape)
        assert ngpt.checked_engine(model, torch.randint(11, (1, 3)), 1).model is model


def test_a_matrix_of_another_shape_never_reaches_the_kernels():
    model = small_model()
    mlp = model.layers[-1].mlp
    mlp.read = torch.nn.Linear(mlp.read.in_features, 3 * mlp.read.out_features, bias=False)
    with pytest.raises(UserError, match="another shape.*--engine plain"):
        ngpt.checked_engine(model, torch.arange(10)[None], 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.kernels
def test_the_fast_engine_matches_each_arch(arch, seed):
    rng = random.Random(seed)
    shape = {"width": [5, 10, 32], "heads": [1, 3], "head_dim": [2, 8, 20]}
    model = model_with_odd_gains(arch, seed, **{name: rng.choice(n) for name, n in shape.items()})
    if seed == 3 and arch != "gpt":  # scores past what e^score can hold
        model.layers[0].attention.s_qk.stored.data *= 4 if arch == "full" else 30
    windows = torch.randint(5, (2, [2, 34, 65, 102][seed]))
    loss = ngpt.FastEngine(model, 1).backward(windows)
    got = {name: weight.grad for name, weight in model.named_parameters()}
    assert float(PlainEngine(model.double()).backward(windows)) == pytest.approx(float(loss), 1e-5)
    for name, weight in model.named_parameters():
        assert (got[name] - weight.grad).norm() < 1e-3 * (weight.grad.norm() + 0.01), name


def test_no_shape_makes_a_kernel_compile_again():
    for size in (1, 3):
        model = small_model(width=size + 2, depth=size, heads=size)
        ngpt.FastEngine(model, 1).backward(torch.randint(11, (size, 1 + size**4)))
    kernels = [one for one in compiling._CACHED_KERNELS if ".ngpt." in one.__module__]
    assert max(len(one.signatures) for one in kernels) == 1
