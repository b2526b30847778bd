"""The plain model against its formulas, and the fast engine against the plain model."""

import math

import numpy as np
import pytest
import torch
from small_models import small_model

from normlab.ngpt import diagnostics
from normlab.ngpt.model import NGPT, PlainEngine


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


def test_training_can_follow_inference_mode():
    model, windows = small_model(head_dim=14), torch.randint(11, (1, 6))
    with torch.inference_mode():
        loss = PlainEngine(model).loss(windows)
    assert PlainEngine(model).backward(windows) == loss
