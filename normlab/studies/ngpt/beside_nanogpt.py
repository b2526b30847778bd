"""How do we compare with nanoGPT, on its own benchmark?"""

import math
from pathlib import Path

import pandas as pd

from normlab.reports import plot
from normlab.studies.ngpt import reports
from normlab.studies.runner import Changes, Report, Runs, Study
from normlab.support.tables import Row, cell

# The CPU example in the README of karpathy/nanoGPT, and the loss that it gives there.
_NANOGPT_SHAPE = dict(width=128, depth=4, heads=4, head_dim=32, context=64, batch_size=12)
_NANOGPT_DATA = dict(dataset="shakespeare", val_frac=0.1, steps_per_epoch=20)
_NANOGPT_LR, _NANOGPT_LOSS = 0.001, 1.88
_FIRST_RATES = {"simple": (0.003, 0.01, 0.03), "gpt": (_NANOGPT_LR, 0.003, 0.01)}
_SEEDS = range(3)


def study(question: str, shakespeare: Path | None) -> Study:
    shared = _NANOGPT_SHAPE | _NANOGPT_DATA | ({"text": shakespeare} if shakespeare else {})

    def tuned(arch: str, so_far: Runs) -> list[Changes]:
        """Seed 0 at each rate, and then the other seeds at the best."""
        run = shared | {"arch": arch}
        tried, lr = reports.rate_search(run, _FIRST_RATES[arch], so_far, "heldout_loss")
        if math.isnan(lr):
            return tried
        return [*tried, *(run | {"lr": lr, "seed": seed} for seed in _SEEDS)]

    def needs(so_far: Runs) -> list[Changes]:
        untuned = [shared | {"seed": seed} for seed in _SEEDS]
        return [*untuned, *tuned("simple", so_far), *tuned("gpt", so_far)]

    return reports.study(question, _report, needs)


def _report(runs: pd.DataFrame) -> Report:
    figure, (ax,) = plot.panels(1, size=(4.5, 3.2))
    rows: list[Row] = []
    for (arch, lr), own in runs.groupby(["arch", "lr"]):
        losses = own["heldout_loss"]
        row: Row = {"arch": arch, "lr": cell(lr), "seeds": losses.count()}
        row["nparam"] = cell(own["nparam"].max(), ",.0f")
        row["held-out loss"] = cell(losses.mean(skipna=False), ".3f")
        row["standard deviation"] = cell(losses.std(), ".3f")
        row["against nanoGPT"] = cell(losses.mean(skipna=False) - _NANOGPT_LOSS, "+.3f")
        rows.append(row | {"verdict": ", ".join(own["verdict"].unique())})
    for arch, own in runs.groupby("arch"):
        ax.plot(own["lr"], own["heldout_loss"], "o", color=reports.COLOURS[arch], label=arch)
    ax.plot(_NANOGPT_LR, _NANOGPT_LOSS, "s", color=plot.GREY, label="nanoGPT's README")
    plot.scale_axis(ax.xaxis, runs["lr"], is_outcome=False)
    ax.set(xlabel="peak learning rate", ylabel="held-out loss (nats per character)")
    figure.legend(loc="outside lower center", ncols=3)
    caption = (
        "Tiny shakespeare at the shape and length of nanoGPT's CPU example, whose README gives "
        f"{_NANOGPT_LOSS} at a rate of {_NANOGPT_LR}. The loss is over the whole last tenth of the "
        "text. Seed 0 chose each arch's best rate."
    )
    return Report(runs, [caption, rows], {"figure": figure})
