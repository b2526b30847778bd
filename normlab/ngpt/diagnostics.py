"""What an nGPT run measures."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from normlab.ngpt.data import Data
from normlab.ngpt.model import NGPT, Gain, PlainEngine, norm
from normlab.runs.own import logged_step_share


def measure(
    engine: PlainEngine,
    optimizer: Optimizer,
    steps: list[list[float]],
    validation: Tensor,
    batch_size: int,
) -> dict[str, Any]:
    """A row of the log. `steps` has each one's loss, gradient norm and any extra loss."""
    losses, grad_norms, *extra_losses = np.array(steps).T
    row = {
        "train_loss": losses.mean(),
        "val_loss": mean_loss(engine, [validation], batch_size),
        "max_train_loss": losses.max(),
        "max_grad_norm": grad_norms.max(),
        "step_share": logged_step_share(optimizer),
    }
    return row | ({"extra_loss": extra_losses[0].mean()} if extra_losses else {})


def at_the_end(
    engine: PlainEngine, data: Data, validation: Tensor, batch_size: int
) -> dict[str, Any]:
    held_out = [windows.to(validation.device) for windows in data.held_out_windows()]
    return {
        "heldout_loss": mean_loss(engine, held_out, batch_size),
        "gains": gains(engine.model),
        "angles": turning_angles(engine.model, validation[::4]),
    }


@torch.no_grad()
def mean_loss(engine: PlainEngine, groups: Iterable[Tensor], batch_size: int) -> float:
    """Per character, over groups of windows that may differ in length."""
    batches = [batch for windows in groups for batch in windows.split(batch_size)]
    total = sum(float(engine.loss(batch)) * batch[:, 1:].numel() for batch in batches)
    return total / sum(batch[:, 1:].numel() for batch in batches)


@torch.no_grad()
def gains(model: NGPT) -> dict[str, float]:
    """Of a gain per channel, the mean absolute value."""
    values = {name: part() for name, part in model.named_modules() if isinstance(part, Gain)}
    return {name: float(gain.abs().mean() if gain.ndim else gain) for name, gain in values.items()}


@torch.no_grad()
def turning_angles(model: NGPT, windows: Tensor) -> dict[str, float]:
    """The mean angle, in degrees, by which each sub-module turns the hidden state."""
    subs = {name: sub for name, sub in model.named_modules() if name.endswith(("attention", "mlp"))}
    if not subs:
        return {}
    states: list[Tensor] = []  # what each sub-module reads, then what the last layer returns
    hooks = [
        sub.register_forward_pre_hook(lambda _, h: states.append(h[0])) for sub in subs.values()
    ]
    hooks.append(model.layers[-1].register_forward_hook(lambda _, __, h: states.append(h)))
    chords = []
    for window in windows.to(model.embedding.device):
        states.clear()
        model(window[None, :-1])
        chords.append(norm(torch.cat(states)).diff(dim=0).norm(dim=-1))
    for hook in hooks:
        hook.remove()
    if len(states) != len(subs) + 1:  # a user's layers, which call theirs in some other way
        return {}
    angles = 2 * (torch.cat(chords, dim=1) / 2).clamp(max=1).asin().rad2deg()
    return dict(zip(subs, angles.mean(dim=1).tolist(), strict=True))
