"""How well does a simplified nGPT of this size learn a text, character by character?

    python ngpt_train.py --width 32 --depth 4 --log_dir mine

Writes mine/TAG.csv, its record TAG.json, and the final TAG.weights.pt. Stop it at any time;
the same command resumes it.
"""

import normlab.support.startup

import functools
import math
import sys
from typing import Any

import torch
from torch import Tensor

from normlab.kernels.ngpt import checked_engine
from normlab.ngpt import diagnostics
from normlab.ngpt.archs import build_model
from normlab.ngpt.data import Data
from normlab.ngpt.model import NGPT, PlainEngine, cross_entropy
from normlab.ngpt.outcomes import overfitting_note
from normlab.ngpt.own import CHECKS
from normlab.ngpt.settings import NGPTSettings
from normlab.runs.files import read_log, run_file
from normlab.runs.model_file import save_weights
from normlab.runs.own import Part, Parts, execute_with_parts, joined, scoring
from normlab.runs.run import Run
from normlab.support.cli import Argv, command, parse_flags


def train(
    settings: NGPTSettings,
    *,
    model: Part = None,
    optimizer: Part = None,
    extra_loss: Part = None,
    measure: Part = None,
) -> int:
    """Returns an exit status. Each keyword is a function of your own; see docs/own.md."""
    own = Parts(model=model, optimizer=optimizer, extra_loss=extra_loss, measure=measure)
    return execute_with_parts(settings, _loop, own, CHECKS)


def _loop(settings: NGPTSettings, run: Run, own: Parts) -> str:
    data = Data(*settings.read_split(), settings.context)
    for note in settings.notes_on_text():
        print(note)
    validation = data.validation_windows().to(settings.device)
    model = own.model() if own.model else build_model(len(data.vocabulary), settings.config())
    model.to(settings.device)  # drawn on the CPU, so every device starts alike
    # An engine only supplies logits, losses and gradients. All that follows holds for both.
    engine = PlainEngine(model)
    if run.engine == "fast":
        engine = checked_engine(model, validation, settings.threads)
    make_optimizer = own.optimizer or functools.partial(_make_optimizer, settings, run.engine)
    optimizer = make_optimizer(model)
    this_epoch: list[list[float]] = []  # each step's loss, gradient norm and any extra loss

    def log_epoch() -> None:
        epoch, batch_size = math.ceil(run.step / settings.steps_per_epoch), settings.batch_size
        row = {"epoch": epoch, "step": run.step, "lr": _learning_rate(settings, run.step - 1)}
        with scoring(model, settings.device):
            row |= diagnostics.measure(engine, optimizer, this_epoch, validation, batch_size)
            run.log(**joined(row, own.measure(model, validation) if own.measure else {}))
        this_epoch.clear()

    for step in run.steps(model=model, optimizer=optimizer, this_epoch=this_epoch):
        is_finite = not this_epoch or math.isfinite(sum(this_epoch[-1]))
        if len(this_epoch) == settings.steps_per_epoch or not is_finite:
            log_epoch()
            if run.has_diverged:
                break

        windows = data.batch(settings.batch_size, settings.seed, step).to(settings.device)
        model.zero_grad()
        optimizer.zero_grad()
        extra = []
        if own.extra_loss:
            states: dict[int, Tensor] = {}
            loss = cross_entropy(engine.logits(windows[:, :-1], states.__setitem__), windows)
            extra.append(own.extra_loss(model, windows, list(states.values())))
            (loss + extra[0]).backward()
        else:
            loss = engine.backward(windows)
        grads = [weight.grad for weight in model.parameters() if weight.grad is not None]
        grad_norm = torch.nn.utils.get_total_norm(grads)
        this_epoch.append([value.item() for value in (loss, grad_norm, *extra)])

        for group in optimizer.param_groups:
            group["lr"] = _learning_rate(settings, step)
        optimizer.step()
        model.normalize_weights()
    else:
        log_epoch()

    run.outcome["nparam"] = sum(weight.numel() for weight in model.parameters())
    run.outcome["bigram_loss"] = data.bigram_loss()
    if run.has_diverged:
        return "diverged"
    with scoring(model, settings.device):
        run.outcome |= diagnostics.at_the_end(engine, data, validation, settings.batch_size)
    probe = None if own.model else validation[:1, :8]
    path = save_weights(settings, model, probe, vocabulary=data.vocabulary.characters)
    note = overfitting_note(read_log(run_file(settings, ".csv")))
    return f"held-out loss {run.outcome['heldout_loss']:.4f}{note}; wrote {path}"


def _learning_rate(settings: NGPTSettings, step: int) -> float:
    """Of the update that follows `step` others: a linear rise, then half a cosine."""
    warmup, low = settings.steps // 10, settings.lr / 100
    if step < warmup:
        share = step / warmup
    else:
        share = (1 + math.cos(math.pi * (step - warmup) / (settings.steps - warmup))) / 2
    return low + (settings.lr - low) * share


def _make_optimizer(settings: NGPTSettings, engine: str | None, model: NGPT) -> torch.optim.AdamW:
    groups: list[dict[str, Any]] = [
        {"params": [w for w in model.parameters() if w.ndim == 2]},
        {"params": [w for w in model.parameters() if w.ndim != 2], "weight_decay": 0},
    ]
    fused = True if engine == "fast" else None  # False would also bar a GPU's foreach
    shared: dict[str, Any] = {"lr": settings.lr, "betas": (0.9, 0.95), "eps": settings.eps}
    decay = model.weight_decay if settings.wd is None else settings.wd
    return torch.optim.AdamW(groups, **shared, weight_decay=decay, fused=fused)


@command
def main(argv: Argv = None) -> int:
    return train(parse_flags(NGPTSettings, argv))


if __name__ == "__main__":
    sys.exit(main())
