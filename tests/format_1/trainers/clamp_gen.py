"""How long does an MLP take to grok arithmetic mod p, free or with its weight norm held fixed?

    python clamp_gen.py --clamp total --norm 88 --eps 1e-16

Writes logs/TAG.csv and its record, logs/TAG.json. Stop it at any time; the same command goes on.
"""

import math
import sys
from typing import Any

import torch
from tqdm import tqdm

from normlab.clamp.diagnostics import measure
from normlab.clamp.fast import checked_engine
from normlab.clamp.model import MLP, PlainEngine, biases, clamp_norm, make_task, matrices
from normlab.clamp.settings import ClampSettings
from normlab.cli import Argv, command, parse_flags
from normlab.runs.run import Run, execute

_OPERATIONS = {"add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul": lambda a, b: a * b}


def _train(settings: ClampSettings, run: Run) -> None:
    train, test = make_task(settings, _OPERATIONS[settings.op])
    torch.manual_seed(settings.seed)
    model = MLP(settings).to(settings.device)  # drawn on the CPU, so every device starts alike

    # An engine only supplies logits and gradients. All that follows holds for both.
    make_engine = checked_engine if settings.engine == "fast" else PlainEngine
    engine = make_engine(model, train, settings.exact_grad)
    optimizer = _make_optimizer(model, settings)
    _clamp(model, settings, step=0)

    step, memo = run.start(model=model, optimizer=optimizer)
    end = _last_step(settings, run.budget, memo.get("T"))
    with tqdm(desc=settings.tag, initial=step, total=end, unit="step", disable=None) as bar:
        while True:
            run.reached(step)
            for group in optimizer.param_groups:
                group["eps"] = settings.eps_at(step)
            engine.backward()
            if step % settings.log_every == 0 or step >= end:
                row = measure(engine, optimizer, train, test)
                run.log({"step": step, **row})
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

    grok_step = memo.get("T")
    run.finish({"T": grok_step, "censored": grok_step is None and not diverged}, diverged=diverged)
    if diverged:
        print(f"{settings.tag}: diverged by step {step} (the loss is not finite)")
    elif grok_step is None:
        print(f"{settings.tag}: T > {step} (censored; a larger --steps goes on)")
    else:
        print(f"{settings.tag}: T = {grok_step}")


def _make_optimizer(model: MLP, settings: ClampSettings) -> torch.optim.AdamW:
    groups: list[dict[str, Any]] = [{"params": model.parameters()}]
    if settings.no_decay_biases:
        groups = [{"params": matrices(model)}, {"params": biases(model), "weight_decay": 0.0}]
    return torch.optim.AdamW(
        groups,
        lr=settings.lr,
        betas=(settings.beta1, settings.beta2),
        weight_decay=settings.wd or 0.0,
        fused=settings.engine == "fast",
    )


def _clamp(model: MLP, settings: ClampSettings, step: int) -> None:
    if settings.norm and step >= settings.clamp_from:
        held = matrices(model) if settings.clamp == "matrices" else list(model.parameters())
        clamp_norm(held, settings.norm)


def _last_step(settings: ClampSettings, budget: int, grok_step: int | None) -> int:
    if grok_step is None or settings.stop_after == "never":
        return budget
    return min(budget, grok_step + settings.stop_after)


@command
def main(argv: Argv = None) -> int:
    return execute(parse_flags(ClampSettings, argv), _train)


if __name__ == "__main__":
    sys.exit(main())
