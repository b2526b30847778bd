"""Each arch against its formula, worked token by token, and the fast engine against each arch."""

import math

import numpy as np
import pytest
import torch
from small_models import ARCHS, SHAPE, model_with_odd_gains

from normlab.ngpt import archs, diagnostics


def unit(x):
    return x / np.linalg.norm(x)


def by_hand(arch, w, tokens):
    """The logits, and each sub-module's mean angle. With width 4, sqrt(d) is 2."""

    def reading(h, prefix):
        return h / np.sqrt(np.mean(h**2)) * w[prefix + "rms_norm.stored"] if arch == "gpt" else h

    def score(q, k, gap, head, prefix):  # a head of 2 turns by one radian a position
        turned = [complex(*x) * np.exp(1j * place) for x, place in ((q, gap[0]), (k, gap[1]))]
        q, k = (np.array([x.real, x.imag]) for x in turned)
        if arch == "gpt":
            return q @ k / math.sqrt(2)
        if arch == "full":
            s_qk = 2 * w[prefix + "s_qk.stored"].reshape(2, 2)[head]
            return (unit(q) * s_qk) @ (unit(k) * s_qk) * math.sqrt(2)
        return unit(q) @ unit(k) * w[prefix + "s_qk.stored"] * 2 * math.sqrt(2)

    def attention(states, prefix):
        qkv = [(w[prefix + "read.weight"] @ reading(h, prefix)).reshape(3, 2, 2) for h in states]
        for t, (q, _, _) in enumerate(qkv):
            heads = []
            for n in range(2):
                p = np.exp([score(q[n], qkv[s][1, n], (t, s), n, prefix) for s in range(t + 1)])
                heads += [sum(a * qkv[s][2, n] for s, a in enumerate(p)) / p.sum()]
            yield w[prefix + "write.weight"] @ np.concatenate(heads)

    def mlp(states, prefix):
        for h in states:
            u = w[prefix + "read.weight"] @ reading(h, prefix)
            if arch == "full":
                u, v = u[:16] * 2 * w[prefix + "s_u.stored"], u[16:] * 2 * w[prefix + "s_v.stored"]
                yield w[prefix + "write.weight"] @ (u * v / (1 + np.exp(-v)))
            else:
                u = u if arch == "gpt" else u * 2 * w[prefix + "s_u.stored"]
                yield w[prefix + "write.weight"] @ [x * (1 + math.erf(x / 2**0.5)) / 2 for x in u]

    def update(h, y, layer, n):
        g, alpha = w.get(f"{layer}g.{n}.stored"), 0.05 * 2 * w.get(f"{layer}alphas.{n}.stored", 0)
        return {
            "simple": lambda: unit(h + (unit(y) - h) / 2),
            "output_gain": lambda: unit(h + (g * unit(y) - h) / 2),
            "learned_alpha": lambda: unit(h + alpha * (unit(y) - h)),
            "full": lambda: unit(h + abs(alpha) * (unit(y) - h)),
            "raw_residual": lambda: unit(h + y / 2),
            "gpt": lambda: h + y,
        }[arch]()

    states, angles = [w["embedding"][t] for t in tokens], {}
    for layer in ("layers.0.", "layers.1."):
        for n, sub in enumerate((attention, mlp)):
            outputs = sub(states, f"{layer}{sub.__name__}.")
            new = [update(h, y, layer, n) for h, y in zip(states, outputs, strict=True)]
            cosines = [unit(a) @ unit(b) for a, b in zip(states, new, strict=True)]
            angles[layer + sub.__name__], states = np.degrees(np.arccos(cosines)).mean(), new
    output = w["output" if arch == "full" else "embedding"]
    s_z = 1 if arch == "gpt" else 2 * w["s_z.stored"]
    return [output @ reading(h, "") * s_z for h in states], angles


@pytest.mark.parametrize("arch", ARCHS)
def test_an_arch_follows_its_formula(arch):
    model, tokens = model_with_odd_gains(arch).double(), [3, 1, 4, 1, 0]
    model.normalize_weights()
    weights = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    logits, angles = by_hand(arch, weights, tokens)
    np.testing.assert_allclose(model(torch.tensor([tokens]))[0].detach(), logits, atol=1e-9)
    assert diagnostics.turning_angles(model, torch.tensor([[*tokens, 0]])) == pytest.approx(angles)
    on_sphere = [
        np.allclose(np.linalg.norm(w, axis=int("write" not in name)), 1)
        for name, w in weights.items()
        if w.ndim == 2
    ]
    assert set(on_sphere) == {arch != "gpt"}


@pytest.mark.parametrize(
    ("arch", "starts"),
    [
        ("output_gain", {"s_qk": 2**0.5, "s_u": 1, "g": 1, "s_z": 1}),
        ("learned_alpha", {"s_qk": 2**0.5, "s_u": 1, "alphas": 0.3, "s_z": 1}),
        ("full", {"s_qk": 1, "s_u": 1, "s_v": 1, "alphas": 0.3, "s_z": 1}),
        ("gpt", {"rms_norm": 1}),
    ],
)
def test_where_the_gains_start(arch, starts):
    gains = diagnostics.gains(archs.build(arch, 0.3, **SHAPE))
    by_kind = {name.rstrip(".01").split(".")[-1]: value for name, value in gains.items()}
    assert by_kind == pytest.approx(starts)
