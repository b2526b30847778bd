"""Is Adam's eps slowing your run? This file needs only torch, so you can copy it anywhere.

    watch_eps(optimizer)  # once, before your training loop

Adam's step is lr m / (sqrt(v) + eps). Once gradients sink toward eps, the step sinks with them.
"""

import inspect
import math
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

LOW_SHARE = 0.5
LOW_CHECKS = 3  # in a row, so that a brief dip is no alarm
_WATCHED = weakref.WeakKeyDictionary[torch.optim.Optimizer, RemovableHandle]()


@torch.no_grad()
def step_share(optimizer: torch.optim.Optimizer) -> float:
    """The norm of Adam's last step, over what it would have been with no eps: from 0 to 1.

    Call it right after `optimizer.step()`, before `zero_grad` or a scheduler. Weight decay is no
    part of either norm. It is NaN before the first step, and where v is 0 throughout.
    """
    _check_is_adam(optimizer)
    groups = optimizer.param_groups
    stepped = [(group, w) for group in groups for w in group["params"] if optimizer.state.get(w)]
    # Adam skips a weight that has no gradient. After `zero_grad` none has, and all are counted.
    stepped = [(group, w) for group, w in stepped if w.grad is not None] or stepped
    rates_are_zero = not any(float(group["lr"]) for group in groups)  # at a schedule's end
    taken = wanted = 0.0
    for group, weight in stepped:
        lr = 1.0 if rates_are_zero else float(group["lr"])
        with_eps, without = _step_norms(optimizer.state[weight], group)
        taken, wanted = math.hypot(taken, lr * with_eps), math.hypot(wanted, lr * without)
    return taken / wanted if wanted else math.nan


def watch_eps(optimizer: torch.optim.Optimizer, every: int = 100) -> RemovableHandle:
    """Warn once if `step_share` is low three times in a row, looking at it every so many steps.

    No update changes. Call `remove` on the result to stop watching. Until then, a second call for
    the same optimiser adds nothing.
    """
    _check_is_adam(optimizer)
    if every < 1:
        raise ValueError(f"`every` must be at least 1, not {every}")
    earlier = _WATCHED.get(optimizer)
    if earlier and earlier.id in (earlier.hooks_dict_ref() or ()):
        return earlier
    steps = low_checks = 0

    def after_step(*_: object) -> None:
        nonlocal steps, low_checks
        steps += 1
        if steps % every or low_checks == LOW_CHECKS:
            return
        share = step_share(optimizer)
        low_checks = low_checks + 1 if share < LOW_SHARE else 0
        if low_checks == LOW_CHECKS:
            eps = max(group["eps"] for group in optimizer.param_groups)
            # Unlike `warn`, this does not hide a repeat of an earlier run's message.
            caller = inspect.stack(context=0)[2]
            warnings.warn_explicit(
                f"Adam's eps of {eps:g} is shrinking its steps: after {steps} of them, the step "
                f"share is {share:.2g}. If you are still waiting for progress, try a smaller eps.",
                UserWarning,
                caller.filename,
                caller.lineno,
            )

    _WATCHED[optimizer] = optimizer.register_step_post_hook(after_step)
    return _WATCHED[optimizer]


def is_adam(optimizer: torch.optim.Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)


def _check_is_adam(optimizer: torch.optim.Optimizer) -> None:
    if not is_adam(optimizer):
        raise TypeError(f"this needs torch.optim.Adam or AdamW, not {type(optimizer).__name__}")


def _step_norms(state: dict[str, Any], group: dict[str, Any]) -> tuple[float, float]:
    """Of one weight's step at a learning rate of 1, with eps and without."""
    mean = _as_floats(state["exp_avg"])
    root = _as_floats(state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]).sqrt()
    first, second = (1 - float(beta) ** float(state["step"]) for beta in group["betas"])
    if not first or not second:  # a gradient scaler skipped every step so far
        return 0.0, 0.0
    root.masked_fill_(root == 0, math.inf)  # so that such an entry counts in neither
    without = float((mean / root).norm())
    with_eps = float((mean / root.add_(group["eps"] * math.sqrt(second))).norm())
    return with_eps * math.sqrt(second) / first, without * math.sqrt(second) / first


def _as_floats(values: Tensor) -> Tensor:
    """Real, and at least as wide as float32."""
    values = torch.view_as_real(values) if values.is_complex() else values
    return values if values.dtype == torch.float64 else values.float()
