"""One row of a clamp run's log."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normlab.clamp.model import PlainEngine, Split, log_probabilities, mean_loss, weight_norm
from normlab.runs.own import logged_step_share

_SATURATED = 0.9999


def _share(mask: Tensor) -> float:
    return int(mask.sum()) / mask.numel()


def _share_under_eps(optimizer: torch.optim.Optimizer) -> float | None:
    """Of parameters whose Adam denominator is more eps than gradient; None if there is none."""
    masks = []
    for group in optimizer.param_groups:
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            if "exp_avg_sq" in state and {"betas", "eps"} <= group.keys():
                correction = 1 - group["betas"][1] ** int(state["step"])
                rms = state["exp_avg_sq"].sqrt() / math.sqrt(correction)
                masks.append((rms < group["eps"]).flatten())
    return _share(torch.cat(masks)) if masks else None


def _norm_of_layer(model: nn.Module, layer: str) -> float | None:
    """None for a model that has no layer of this name."""
    weights = [w for name, w in model.named_parameters() if name.partition(".")[0] == layer]
    return float(weight_norm(weights)) if weights else None


def fourier_gini(model: nn.Module, p: int) -> float | None:
    """How unevenly the embedding's power is spread over its frequencies: 0 is evenly."""
    emb = getattr(model, "emb", None)
    if not isinstance(emb, nn.Embedding) or emb.num_embeddings < p:
        return None
    spectrum = np.fft.rfft(emb.weight.detach()[:p].cpu().double().numpy(), axis=0)[1:]
    power = np.sort((abs(spectrum) ** 2).sum(axis=1))
    ranks = 2 * np.arange(1, len(power) + 1) - len(power) - 1
    return float(ranks @ power / (len(power) * power.sum()))


def exact_cross_entropy(logits: Tensor, labels: Tensor) -> float:
    """As log(1 + the odds against the true class), which keeps its digits however small it is."""
    logits, labels = logits.cpu().double(), labels.cpu()[:, None]
    margins = (logits - logits.gather(1, labels)).scatter(1, labels, -math.inf)
    return float(F.softplus(margins.logsumexp(dim=1)).mean())


@torch.no_grad()
@np.errstate(all="ignore")  # the trainer reports a diverged run
def measure(
    engine: PlainEngine,
    optimizer: torch.optim.Optimizer,
    train: Split,
    test: Split,
) -> dict[str, Any]:
    """Call it between the backward pass and `optimizer.step()`."""
    model, loss = engine.model, engine.loss
    logits, test_logits = engine.logits(train.pairs), engine.logits(test.pairs)
    log_p_true = log_probabilities(logits, loss).gather(1, train.labels[:, None])
    has_probabilities = loss != "mse"
    train_loss = -log_p_true.mean() if has_probabilities else mean_loss(logits, train.labels, loss)
    grad = torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None])
    # On the CPU in float64, where the squares of a saturated run's gradient cannot underflow.
    grad_norm = float(grad.cpu().double().norm())
    row = {
        "train_loss": float(train_loss) + 0.0,
        "train_acc": _share(logits.argmax(1) == train.labels),
        "test_loss": float(mean_loss(test_logits, test.labels, loss)),
        "test_acc": _share(test_logits.argmax(1) == test.labels),
        "norm_total": float(weight_norm(model.parameters())),
        **{f"norm_{name}": _norm_of_layer(model, name) for name in ("emb", "hidden", "out")},
        "grad_norm": grad_norm,
        "grad_rms": grad_norm / math.sqrt(grad.numel()),
        "logit_std": float(logits.std()),
        "max_logit": float(logits.abs().max()),
        "frac_sat": _share(log_p_true.exp() > _SATURATED) if has_probabilities else None,
        "frac_collapsed": _share(log_p_true.exp() == 1) if has_probabilities else None,
        "frac_eps": _share_under_eps(optimizer),
        "step_share": logged_step_share(optimizer),
        "fourier_gini": fourier_gini(model, p=logits.shape[1]),
    }
    if engine.exact_grad:  # whose runs go on to losses that `train_loss` rounds to 0
        row["exact_train_loss"] = exact_cross_entropy(logits, train.labels)
    return row
