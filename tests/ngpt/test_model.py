"""The plain model against its formulas, and the fast engine against the plain model."""

import math
import random
from typing import get_args

import numpy as np
import pytest
import torch

from normlab.kernels import ngpt
from normlab.kernels.ngpt.passes import best_packing
from normlab.ngpt import archs, diagnostics
from normlab.ngpt.model import MLP, NGPT, PlainEngine
from normlab.ngpt.settings import Arch
from normlab.support.cli import UserError


def small_model(seed=0, **shape):
    torch.manual_seed(seed)
    return NGPT(11, **{"width": 10, "depth": 2, "heads": 3, "head_dim": 4, "context": 9} | shape)


@pytest.mark.parametrize(("width", "depth", "nparam"), [(32, 4, 67_945), (128, 12, 1_975_705)])
def test_parameter_counts(width, depth, nparam):
    assert sum(w.numel() for w in NGPT(75, width, depth, 8, 8, 512).parameters()) == nparam


def test_logits_and_angles_follow_the_formulas_token_by_token():
    model, tokens = small_model().double(), [3, 1, 4, 1, 5]
    w = {name: weight.detach().numpy() for name, weight in model.named_parameters()}

    def unit(x):
        return x / np.linalg.norm(x)

    def turned(x, position):  # a head of 4 is two complex numbers
        return unit((x[:2] + 1j * x[2:]) * np.exp(1j * position * np.array([1, 10_000**-0.5])))

    def attention(states, prefix):
        qkv = [(w[prefix + "attention.read.weight"] @ h).reshape(3, 3, 4) for h in states]
        for t in range(len(states)):
            heads = []
            for n in range(3):
                q = turned(qkv[t][0, n], t)
                weights = np.exp(
                    [2 * np.vdot(q, turned(qkv[s][1, n], s)).real for s in range(t + 1)]
                )
                heads += [sum(a * qkv[s][2, n] for s, a in enumerate(weights)) / weights.sum()]
            yield w[prefix + "attention.write.weight"] @ np.concatenate(heads)

    def mlp(states, prefix):
        for h in states:
            u = w[prefix + "mlp.read.weight"] @ h * math.sqrt(10)
            yield w[prefix + "mlp.write.weight"] @ [x * (1 + math.erf(x / 2**0.5)) / 2 for x in u]

    states, angles = [unit(w["embedding"][token]) for token in tokens], {}
    for prefix in ("layers.0.", "layers.1."):
        for sub in (attention, mlp):
            new = [
                unit(h + (unit(y) - h) / 2)
                for h, y in zip(states, sub(states, prefix), strict=True)
            ]
            angles[prefix + sub.__name__] = np.degrees(np.arccos(np.vecdot(states, new))).mean()
            states = new
    logits = model(torch.tensor([tokens]))[0].detach()
    np.testing.assert_allclose(logits, states @ w["embedding"].T, atol=1e-6)
    assert diagnostics.turning_angles(model, torch.tensor([[*tokens, 0]])) == pytest.approx(angles)


def test_hidden_states_and_weights_stay_on_the_sphere():
    model, windows, norms = small_model(), torch.randint(11, (2, 10)), {}
    PlainEngine(model).backward(windows)
    torch.optim.AdamW(model.parameters(), lr=0.5).step()
    model.normalize_weights()
    for weight in model.parameters():
        if weight.ndim == 2:
            assert weight.norm(dim=weight.shape.index(10)).allclose(torch.tensor(1.0))
    model(windows, lambda depth, h: norms.update({depth: h.norm(dim=-1)}))
    assert list(norms) == [0, 1, 2] and all(n.allclose(torch.tensor(1.0)) for n in norms.values())


def test_an_edit_replaces_the_hidden_state():
    model = small_model()
    logits = model(torch.tensor([[1, 2]]), lambda depth, h: -h if depth == 2 else None)
    torch.testing.assert_close(logits, -model(torch.tensor([[1, 2]])))


def test_no_later_character_changes_an_earlier_logit():
    model, tokens = small_model(), torch.randint(11, (1, 9))
    for position in range(9):
        other = tokens.clone()
        other[0, position] = (other[0, position] + 1) % 11
        changed = (model(other) != model(tokens)).any(dim=-1)[0]
        assert changed.tolist() == [t >= position for t in range(9)]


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


def test_training_can_follow_inference_mode():
    model, windows = small_model(head_dim=14), torch.randint(11, (1, 6))
    with torch.inference_mode():
        loss = PlainEngine(model).loss(windows)
    assert PlainEngine(model).backward(windows) == loss


def test_an_edited_model_stops_the_fast_engine(monkeypatch):
    windows = torch.arange(10)[None]
    assert isinstance(ngpt.checked_engine(small_model(), windows), ngpt.FastEngine)
    monkeypatch.setattr(MLP, "forward", lambda self, h: self.write(self.read(h).relu()))
    with pytest.raises(UserError, match="--engine plain"):
        ngpt.checked_engine(small_model(), windows)


@pytest.mark.parametrize("seed", range(24))
def test_an_unedited_model_is_never_refused(seed):
    rng, arch = random.Random(seed), get_args(Arch)[seed % 6]
    for width in (1, 2, 8):
        torch.manual_seed(seed)
        shape = {"width": width, "depth": rng.choice([1, 2]), "heads": 1, "head_dim": 2}
        model = archs.build(arch, 0.05, vocab_size=11, context=2, **shape)
        assert ngpt.checked_engine(model, torch.randint(11, (1, 3))).model is model


def test_a_matrix_of_another_shape_never_reaches_the_kernels():
    model = small_model()
    mlp = model.layers[-1].mlp
    mlp.read = torch.nn.Linear(mlp.read.in_features, 3 * mlp.read.out_features, bias=False)
    with pytest.raises(UserError, match="another shape.*--engine plain"):
        ngpt.checked_engine(model, torch.arange(10)[None])
