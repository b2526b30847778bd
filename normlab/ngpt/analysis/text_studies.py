"""The studies on other texts: all of Austen beside the one novel, and nanoGPT's benchmark."""

import math
from pathlib import Path

import pandas as pd

from normlab import plot
from normlab.ngpt import datasets
from normlab.ngpt.analysis import figures, reports
from normlab.study import Changes, Report, Runs, Study
from normlab.tables import Row, cell

_SIZES = ((64, 4), (128, 4), (128, 12))
_AUSTEN = {"dataset": "austen", "val_frac": datasets.AUSTEN_VAL_FRAC}

# The CPU example in the README of karpathy/nanoGPT, and the loss that it gives there.
_NANOGPT_SHAPE = dict(width=128, depth=4, heads=4, head_dim=32, context=64, batch_size=12)
_NANOGPT_DATA = dict(dataset="shakespeare", val_frac=0.1, steps_per_epoch=20)
_NANOGPT_LR, _NANOGPT_LOSS = 0.001, 1.88
_FIRST_RATES = {"simple": (0.003, 0.01, 0.03), "gpt": (_NANOGPT_LR, 0.003, 0.01)}
_SEEDS = range(3)


def more_text(question: str) -> Study:
    sizes = [{"width": width, "depth": depth} for width, depth in _SIZES]
    return reports.study(question, _more_text_report, [*sizes, *(size | _AUSTEN for size in sizes)])


def _more_text_report(runs: pd.DataFrame) -> Report:
    names = {
        datasets.NOVEL[False].sha256: "one novel",
        datasets.NAMED["austen"].sha256: "six novels",
    }
    runs = runs.assign(text=runs["text_sha256"].map(names))
    runs["step_up"] = runs.groupby("text")["converged_loss"].diff()
    rows: list[Row] = [
        {
            "text": run.text,
            "size": f"{run.width} x {run.depth}",
            "converged loss": cell(run.converged_loss, ".3f"),
            "against the size above": cell(run.step_up, "+.3f"),
            "held-out loss": cell(run.heldout_loss, ".3f"),
            "training loss": cell(run.converged_train_loss, ".3f"),
            "verdict": run.verdict,
        }
        for run in runs.itertuples()
    ]
    figure, axes = plot.panels(2, size=(3.8, 3.2))
    for ax, (text, own) in zip(axes, runs.groupby("text"), strict=True):
        for run in figures.with_rows(own):
            colour = plot.PALETTE[_SIZES.index((run.width, run.depth))]
            late = run.log.rows.query("epoch > epoch.max() / 4")
            ax.plot("step", "val_loss", data=late, color=colour, label=f"{run.width} x {run.depth}")
            ax.plot(late["step"], late["train_loss"], ":", color=colour)
        ax.set(title=text, xlabel="step, after the first quarter")
    axes[0].set_ylabel("loss (nats per character)")
    axes[1].sharey(axes[0])
    axes[0].autoscale()
    axes[0].plot([], [], color=plot.GREY, label="validation")
    axes[0].plot([], [], ":", color=plot.GREY, label="training")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    caption = "Both texts hold out the same last fifth of Pride and Prejudice."
    return Report(runs, [caption, rows], {"figure": figure})


def yardstick(question: str, shakespeare: Path | None) -> Study:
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

    return reports.study(question, _yardstick_report, needs)


def _yardstick_report(runs: pd.DataFrame) -> Report:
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
