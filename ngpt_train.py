"""How well does a simplified nGPT of this size learn a text, character by character?

    python ngpt_train.py --width 32 --depth 4 --log_dir mine

Writes mine/TAG.csv, its record TAG.json, and the final TAG.weights.pt. Stop it at any time;
the same command resumes it.
"""

import normlab.support.startup

import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from normlab.kernels.ngpt import checked_engine
from normlab.ngpt.data import Data
from normlab.ngpt.diagnostics import gains, mean_loss, overfitting_note, turning_angles
from normlab.ngpt.model import NGPT, ExtraLoss, PlainEngine
from normlab.ngpt.settings import NGPTSettings
from normlab.ngpt.text.corpus import NOVEL_SHA256, folder_notes
from normlab.ngpt.weights import build_model, save_weights
from normlab.runs.files import WEIGHTS, read_log, run_file
from normlab.runs.own import (
    adopt,
    checked_parts,
    joined,
    logged_step_share,
    refuse_ignored,
    scoring,
)
from normlab.runs.run import Run, execute
from normlab.support.cli import Argv, command, parse_flags, require


class _Own(NamedTuple):
    """What a user's script may bring; see docs/own.md."""

    model: Callable[[], NGPT] | None = None
    optimizer: Callable[[NGPT], Optimizer] | None = None
    extra_loss: ExtraLoss | None = None
    measure: Callable[[NGPT, Tensor], Mapping[str, Any]] | None = None


def _learning_rate(settings: NGPTSettings, step: int) -> float:
    """Of the update that follows `step` others: a linear rise, then half a cosine."""
    warmup, low = settings.warmup_steps, settings.lr / 100
    if step < warmup:
        share = step / warmup
    else:
        share = (1 + math.cos(math.pi * (step - warmup) / (settings.steps - warmup))) / 2
    return low + (settings.lr - low) * share


def _describe_text(settings: NGPTSettings) -> None:
    if settings.text_sha256 not in NOVEL_SHA256.values():
        print(f"training on {settings.text_name}, which is not the default text")
    if settings.text and settings.text.is_dir():
        how = settings.encoding, settings.keep_boilerplate, settings.val_frac
        print(*folder_notes(settings.text, *how), sep="\n")


def _train(settings: NGPTSettings, run: Run, own: _Own) -> None:
    data = Data(settings.read_text(), settings.context, settings.val_frac)
    _describe_text(settings)
    validation = data.validation_windows()
    torch.manual_seed(settings.seed)
    model = own.model() if own.model else build_model(data.vocabulary, settings.config())
    require(isinstance(model, NGPT), "`model` must return a normlab.NGPT, or one of a subclass")
    model.to(settings.device)

    # An engine only supplies losses and gradients. All that follows holds for both.
    if settings.engine == "fast":
        engine: Any = checked_engine(model, validation, settings.threads)
        torch.set_num_threads(1)  # its idle threads would spin on the cores that the engine needs
    else:
        engine = PlainEngine(model, own.extra_loss)
    optimizer = own.optimizer(model) if own.optimizer else _make_optimizer(model, settings)
    rates = {group["lr"] for group in optimizer.param_groups}
    require(len(rates) == 1, "the schedule gives all of the optimiser's groups one learning rate")

    step, memo = run.start(model=model, optimizer=optimizer)
    with tqdm(
        desc=settings.tag, initial=step, total=settings.steps, unit="step", disable=None
    ) as bar:
        while True:
            run.reached(step)
            this_epoch = memo.get("this_epoch", [])  # each step's loss, gradient norm, extra loss
            diverged = not np.isfinite(this_epoch).all()
            if diverged or len(this_epoch) == settings.steps_per_epoch:
                row = _measure(settings, step, this_epoch, engine, optimizer, validation, own)
                run.log(row)
                bar.set_postfix(val_loss=row["val_loss"], refresh=False)
                this_epoch, diverged = [], diverged or not math.isfinite(row["val_loss"])
                if diverged or step == settings.steps:
                    break

            windows = data.batch(settings.batch_size, settings.seed, step)
            loss = engine.backward(windows.to(settings.device))
            grads = [weight.grad for weight in model.parameters() if weight.grad is not None]
            grad_norm = torch.nn.utils.get_total_norm(grads)
            for group in optimizer.param_groups:
                group["lr"] = _learning_rate(settings, step)
            optimizer.step()
            model.normalize_weights()
            extra = [float(engine.last_extra_loss)] if own.extra_loss else []
            memo["this_epoch"] = [*this_epoch, (float(loss), float(grad_norm), *extra)]
            step += 1
            bar.update()

    outcome = {
        "nparam": sum(w.numel() for w in model.parameters()),
        "bigram_loss": data.bigram_loss(),
    }
    if diverged:
        run.finish(outcome, diverged=True)
        print(f"{settings.tag}: diverged by step {step} (the loss is not finite); try a lower --lr")
        return
    with scoring(model):
        heldout_loss = mean_loss(
            engine.loss,
            [w.to(settings.device) for w in data.held_out_windows()],
            settings.batch_size,
        )
        geometry = {"gains": gains(model), "angles": turning_angles(model, validation[::4])}
    config = settings.config() | ({"own_model": True} if own.model else {})
    save_weights(run_file(settings, WEIGHTS), model, data.vocabulary, config)
    run.finish({**outcome, "heldout_loss": heldout_loss, **geometry})
    note = overfitting_note(read_log(run_file(settings, ".csv")))
    print(
        f"{settings.tag}: held-out loss {heldout_loss:.4f}{note}; "
        f"wrote {run_file(settings, WEIGHTS)}"
    )


def _make_optimizer(model: NGPT, settings: NGPTSettings) -> torch.optim.AdamW:
    groups: list[dict[str, Any]] = [
        {"params": [w for w in model.parameters() if w.ndim == 2]},
        {"params": [w for w in model.parameters() if w.ndim != 2], "weight_decay": 0},
    ]
    fused = True if settings.engine == "fast" else None  # False would also bar a GPU's foreach
    return torch.optim.AdamW(
        groups, betas=(0.9, 0.95), weight_decay=model.weight_decay, fused=fused
    )


def _measure(
    settings: NGPTSettings,
    step: int,
    epoch: list[Any],
    engine: Any,
    optimizer: Optimizer,
    validation: Tensor,
    own: _Own,
) -> dict[str, Any]:
    losses, grad_norms, *extra_losses = np.array(epoch).T
    with scoring(engine.model):
        row = {
            "epoch": math.ceil(step / settings.steps_per_epoch),
            "step": step,
            "lr": _learning_rate(settings, step - 1),
            "train_loss": losses.mean(),
            "val_loss": mean_loss(
                engine.loss, [validation.to(settings.device)], settings.batch_size
            ),
            "max_train_loss": losses.max(),
            "max_grad_norm": grad_norms.max(),
            "step_share": logged_step_share(optimizer),
        }
        if own.extra_loss:
            row["extra_loss"] = extra_losses[0].mean()
        if own.measure:
            row = joined(row, own.measure(engine.model, validation.to(settings.device)))
    return row


def _execute(settings: NGPTSettings, own: _Own) -> int:
    loop = functools.partial(_train, own=own)
    return execute(settings, loop)


def train(settings: NGPTSettings, **parts: Any) -> int:
    """Train from a script of your own, and return an exit status.

    `parts` are any of `model`, `optimizer`, `extra_loss` and `measure`, each a function.
    """
    own = checked_parts(_Own, parts)
    adopt(settings, model=own.model, extra_loss=own.extra_loss)
    if own.model:
        refuse_ignored(settings, "arch", "model")
    return _execute(settings, own)


@command
def main(argv: Argv = None) -> int:
    return _execute(parse_flags(NGPTSettings, argv), _Own())


if __name__ == "__main__":
    sys.exit(main())
