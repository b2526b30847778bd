"""How long does a model take to grok arithmetic mod p, free or with its weight norm held fixed?

    python clamp_gen.py --clamp total --norm 88 --eps 1e-16

Writes logs/TAG.csv and its record, logs/TAG.json. Stop it at any time; the same command resumes.
"""

import normlab.support.startup

import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from normlab.clamp import diagnostics
from normlab.clamp.atan2 import AdamAtan2
from normlab.clamp.model import (
    ExtraLoss,
    PlainEngine,
    Split,
    biases,
    clamp_norm,
    make_task,
    matrices,
)
from normlab.clamp.settings import ClampSettings
from normlab.clamp.weights import build_model, save_weights
from normlab.kernels.clamp import checked_engine
from normlab.runs.own import adopt, checked_parts, joined, refuse_ignored, scoring
from normlab.runs.run import Run, execute
from normlab.support.cli import Argv, command, parse_flags, require


class _Own(NamedTuple):
    """What a user's script may bring; see docs/own.md."""

    task: Callable[[Tensor, Tensor], Tensor] | None = None
    model: Callable[[], nn.Module] | None = None
    optimizer: Callable[[nn.Module], Optimizer] | None = None
    extra_loss: ExtraLoss | None = None
    measure: Callable[[nn.Module], Mapping[str, Any]] | None = None


def _train(settings: ClampSettings, run: Run, own: _Own) -> None:
    train_set, test_set = make_task(settings, own.task or _operation(settings))
    torch.manual_seed(settings.seed)
    model: Any = own.model() if own.model else build_model(settings)
    model.to(settings.device)  # drawn on the CPU, so every device starts alike

    # An engine only supplies logits and gradients. All that follows holds for both.
    if settings.engine == "fast":
        engine: Any = checked_engine(model, train_set, settings.exact_grad)
    else:
        engine = PlainEngine(model, train_set, settings.exact_grad, own.extra_loss, settings.loss)
    optimizer = own.optimizer(model) if own.optimizer else _make_optimizer(model, settings)
    has_eps = _takes_our_eps(optimizer, settings)
    _clamp(model, settings, step=0)

    step, memo = run.start(model=model, optimizer=optimizer)
    end = _last_step(settings, run.budget, memo.get("T"))
    with tqdm(desc=settings.tag, initial=step, total=end, unit="step", disable=None) as bar:
        while True:
            run.reached(step)
            if settings.save_every and step % settings.save_every == 0:
                save_weights(settings, model, step, is_own=bool(own.model))
            if has_eps:
                for group in optimizer.param_groups:
                    group["eps"] = settings.eps_at(step)
            engine.backward()
            if step % settings.log_every == 0 or step >= end:
                row = _measure(settings, step, engine, optimizer, (train_set, test_set), own)
                run.log(row)
                diverged = not math.isfinite(row["train_loss"] + row["test_loss"])
                if row["test_acc"] >= settings.stop_acc and not diverged:
                    memo.setdefault("T", step)
                bar.total = end = _last_step(settings, run.budget, memo.get("T"))
                bar.set_postfix(train_acc=row["train_acc"], test_acc=row["test_acc"], refresh=False)
                if diverged or step >= end:
                    break
            optimizer.step()
            step += 1
            _clamp(model, settings, step)
            bar.update()

    if settings.save_every:
        save_weights(settings, model, None, is_own=bool(own.model))
    grok_step = memo.get("T")
    outcome = {"T": grok_step, "censored": grok_step is None and not diverged}
    if own.model:  # ours follows from the settings
        outcome["nparam"] = sum(weight.numel() for weight in model.parameters())
    run.finish(outcome, diverged=diverged)
    if diverged:
        print(f"{settings.tag}: diverged by step {step} (the loss is not finite)")
    elif grok_step is None:
        print(f"{settings.tag}: T > {step} (censored; a larger --steps goes on)")
    else:
        print(f"{settings.tag}: T = {grok_step}")


def _operation(settings: ClampSettings) -> Callable[[Tensor, Tensor], Tensor]:
    if settings.op == "div":
        inverses = torch.tensor([0, *(pow(b, -1, settings.p) for b in range(1, settings.p))])
        return lambda a, b: a * inverses[b]
    operations = {"add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul": lambda a, b: a * b}
    return operations[settings.op]


def _measure(
    settings: ClampSettings,
    step: int,
    engine: Any,
    optimizer: Optimizer,
    task: tuple[Split, Split],
    own: _Own,
) -> dict[str, Any]:
    with scoring(engine.model):
        row = {
            "step": step,
            **diagnostics.measure(engine.model, engine.logits, optimizer, *task, settings.loss),
        }
        if own.extra_loss:
            row["extra_loss"] = engine.last_extra_loss
        return joined(row, own.measure(engine.model)) if own.measure else row


def _make_optimizer(model: nn.Module, settings: ClampSettings) -> Optimizer:
    groups: list[dict[str, Any]] = [{"params": model.parameters()}]
    if settings.no_decay_biases:
        groups = [{"params": matrices(model)}, {"params": biases(model), "weight_decay": 0.0}]
    shared: dict[str, Any] = {"lr": settings.lr, "betas": (settings.beta1, settings.beta2)}
    shared["weight_decay"] = settings.wd or 0.0
    if settings.optimizer == "atan2":
        return AdamAtan2(groups, **shared)
    fused = True if settings.engine == "fast" else None  # False would also bar a GPU's foreach
    return torch.optim.AdamW(groups, **shared, eps=settings.eps, fused=fused)


def _takes_our_eps(optimizer: Optimizer, settings: ClampSettings) -> bool:
    """The knee compares runs by their --eps, so no optimiser may ignore it."""
    values = {group.get("eps") for group in optimizer.param_groups}
    if has_eps := all(isinstance(value, float) for value in values):
        require(values == {settings.eps}, "give your optimiser eps=settings.eps, and use --eps")
    else:
        for flag in ("eps", "eps_after"):
            refuse_ignored(settings, flag, "optimiser")
    return has_eps


def _clamp(model: nn.Module, settings: ClampSettings, step: int) -> None:
    if settings.norm and step >= settings.clamp_from:
        held = matrices(model) if settings.clamp == "matrices" else list(model.parameters())
        clamp_norm(held, settings.norm)


def _last_step(settings: ClampSettings, budget: int, grok_step: int | None) -> int:
    if grok_step is None or settings.stop_after == "never":
        return budget
    return min(budget, grok_step + settings.stop_after)


def train(settings: ClampSettings, **parts: Any) -> int:
    """Train from a script of your own, and return an exit status.

    `parts` are any of `task`, `model`, `optimizer`, `extra_loss` and `measure`, each a function.
    """
    own = checked_parts(_Own, parts)
    adopt(settings, model=own.model, extra_loss=own.extra_loss)
    for flag, part in (("op", "task"), ("model", "model"), ("optimizer", "optimizer")):
        if getattr(own, part):
            refuse_ignored(settings, flag, part)
    return execute(settings, functools.partial(_train, own=own))


@command
def main(argv: Argv = None) -> int:
    settings = parse_flags(ClampSettings, argv)
    return execute(settings, functools.partial(_train, own=_Own()))


if __name__ == "__main__":
    sys.exit(main())
