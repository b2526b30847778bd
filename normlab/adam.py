"""Is Adam's eps shrinking your steps? This file needs only torch, so you can copy it anywhere.

    watch_eps(optimizer)  # once, before your training loop

Adam's step is lr m / (sqrt(v) + eps). Once gradients sink toward eps, the step sinks with them.
The same holds for AdamW, NAdam, RAdam, RMSprop and Adagrad.
"""

import inspect
import math
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

LOW_SHARE = 0.5
LOW_CHECKS = 3  # in a row, so that a brief dip is no alarm
_KINDS = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad)
_LIBRARIES = ("torch", "accelerate", "transformers")  # whose lines a warning should not point at
_WATCHED = weakref.WeakKeyDictionary[optim.Optimizer, "Watch"]()


@torch.no_grad()
def step_share(optimizer: optim.Optimizer) -> float:
    """The norm of the last step, over what it would have been with no eps: from 0 to 1.

    Call it right after `optimizer.step()`, before `zero_grad` or a scheduler. Weight decay is no
    part of either norm. It is NaN before the first step, and where v is 0 throughout.
    """
    optimizer = _checked(optimizer)
    groups = optimizer.param_groups
    stepped = [(group, w) for group in groups for w in group["params"] if optimizer.state.get(w)]
    # Adam skips a weight that has no gradient. After `zero_grad` none has, and all are counted.
    stepped = [(group, w) for group, w in stepped if w.grad is not None] or stepped
    rates_are_zero = not any(float(group["lr"]) for group in groups)  # at a schedule's end
    taken = wanted = 0.0
    for group, weight in stepped:
        if float(optimizer.state[weight]["step"]):  # a gradient scaler may have skipped them all
            lr = 1.0 if rates_are_zero else float(group["lr"])
            with_eps, without = _norms(_last_step(optimizer, group, weight), weight.dtype)
            taken, wanted = math.hypot(taken, lr * with_eps), math.hypot(wanted, lr * without)
    return taken / wanted if wanted else math.nan


def watch_eps(optimizer: optim.Optimizer, every: int = 100) -> "Watch":
    """Warn once if `step_share` is low three times in a row, looking at it every so many steps.

    No update changes. Call `remove` on the result to stop watching. Until then, a second call for
    the same optimiser adds nothing.
    """
    optimizer = _checked(optimizer)
    if every < 1:
        raise ValueError(f"`every` must be at least 1, not {every}")
    if optimizer not in _WATCHED or not _WATCHED[optimizer].hooks:
        _WATCHED[optimizer] = Watch(optimizer, every)
    return _WATCHED[optimizer]


class Watch:
    def __init__(self, optimizer: optim.Optimizer, every: int) -> None:
        self._every, self._steps, self._low_checks, self._is_stepping = every, 0, 0, False
        self.hooks = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
        ]

    def remove(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def _before_step(self, *_: object) -> None:
        self._is_stepping = True

    def _after_step(self, optimizer: optim.Optimizer, *_: object) -> None:
        if not self._is_stepping:  # a subclass that calls `super().step()` comes here twice
            return
        self._is_stepping = False
        self._steps += 1
        if self._steps % self._every or self._low_checks == LOW_CHECKS:
            return
        share = step_share(optimizer)
        self._low_checks = self._low_checks + 1 if share < LOW_SHARE else 0
        if self._low_checks == LOW_CHECKS:
            eps = max(group["eps"] for group in optimizer.param_groups)
            _warn(
                f"An eps of {eps:g} is shrinking the optimiser's steps: after {self._steps} "
                f"of them, the step share is {share:.2g}. That may be making the run slower or "
                "faster. To find out, train the same seeds again at eps 1e-16, and compare each "
                "pair: normlab's `fig_sweep.py --versus eps=1e-16` does that."
            )


def _warn(message: str) -> None:
    for caller in inspect.stack(context=0):
        module = caller.frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] not in _LIBRARIES:
            break
    # Unlike `warn`, this does not hide a repeat of an earlier run's message.
    warnings.warn_explicit(message, UserWarning, caller.filename, caller.lineno)


def has_step_share(optimizer: optim.Optimizer) -> bool:
    return isinstance(_unwrapped(optimizer), _KINDS)


def _unwrapped(optimizer: Any) -> Any:
    """accelerate, and so Hugging Face's `Trainer`, keeps the real one in `optimizer`."""
    while not isinstance(optimizer, _KINDS) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _checked(optimizer: optim.Optimizer) -> optim.Optimizer:
    if not has_step_share(optimizer):
        names = ", ".join(kind.__name__ for kind in _KINDS)
        raise TypeError(f"this needs one of {names}, not {type(_unwrapped(optimizer)).__name__}")
    return _unwrapped(optimizer)


class _Step(NamedTuple):
    """At a learning rate of 1, it is `scale * mean / (root + eps)`."""

    mean: Tensor
    root: Tensor
    eps: float
    scale: float = 1.0


def _last_step(optimizer: optim.Optimizer, group: dict[str, Any], weight: Tensor) -> _Step:
    state, eps = optimizer.state[weight], group["eps"]
    count = float(state["step"])
    if isinstance(optimizer, optim.Adagrad):
        root = _floats(state["sum"]).sqrt()
        decay = 1 + (count - 1) * group["lr_decay"]
        return _Step(_gradient(weight, group, or_else=root), root, eps, 1 / decay)
    if isinstance(optimizer, optim.RMSprop):
        variance = _floats(state["square_avg"])
        if group["centered"]:
            variance = (variance - _floats(state["grad_avg"]).square()).clamp(min=0)
        root = variance.sqrt()
        if group["momentum"]:  # eps is taken to have shrunk the earlier steps in it as much
            return _Step(_floats(state["momentum_buffer"]) * (root + eps), root, eps)
        return _Step(_gradient(weight, group, or_else=root), root, eps)

    mean = _floats(state["exp_avg"])
    root = _floats(state["max_exp_avg_sq" if group.get("amsgrad") else "exp_avg_sq"]).sqrt()
    beta1, beta2 = map(float, group["betas"])
    first, second = 1 - beta1**count, 1 - beta2**count
    if isinstance(optimizer, optim.NAdam):
        now, then = (
            beta1 * (1 - 0.96 ** (n * group["momentum_decay"]) / 2) for n in (count, count + 1)
        )
        product = float(state["mu_product"])
        ahead = _gradient(weight, group, or_else=mean) * (1 - now) / (1 - product)
        ahead += mean * then / (1 - product * then)
        return _Step(ahead, root, eps * math.sqrt(second), math.sqrt(second))
    if isinstance(optimizer, optim.RAdam):
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * count * beta2**count / second
        if rho <= 5:  # its first steps are those of SGD with momentum
            return _Step(mean, torch.ones_like(mean), 0.0, 1 / first)
        damping = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        return _Step(mean, root, eps, math.sqrt(damping * second) / first)
    return _Step(mean, root, eps * math.sqrt(second), math.sqrt(second) / first)


def _gradient(weight: Tensor, group: dict[str, Any], or_else: Tensor) -> Tensor:
    """As the optimiser saw it. Once it is zeroed, its running mean has to do."""
    if weight.grad is None or not (gradient := _floats(weight.grad.to_dense())).any():
        return or_else
    decay = 0 if group.get("decoupled_weight_decay") else group["weight_decay"]
    return (-gradient if group["maximize"] else gradient) + decay * _floats(weight)


def _norms(step: _Step, dtype: torch.dtype) -> tuple[float, float]:
    """With eps, and without."""
    mean, root, eps, scale = step
    if dtype == torch.float16:  # where v rounds to 0 for ordinary gradients, whose step would be 1
        root = root.where(root > 0, scale * mean.abs())
    root = root.masked_fill(root == 0, math.inf)  # so that such an entry counts in neither
    return scale * float((mean / (root + eps)).norm()), scale * float((mean / root).norm())


def _floats(values: Tensor) -> Tensor:
    """Real, and at least as wide as float32."""
    values = torch.view_as_real(values) if values.is_complex() else values
    return values if values.dtype == torch.float64 else values.float()
