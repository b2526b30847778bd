"""Is the limit of the loss the model's, or the novel's? All of Austen, beside the one novel."""

import pandas as pd

from normlab.ngpt.text import datasets
from normlab.reports import plot
from normlab.studies.ngpt import figures, reports
from normlab.studies.runner import Report, Study
from normlab.support.tables import Row, cell

_SIZES = ((64, 4), (128, 4), (128, 12))
_AUSTEN = {"dataset": "austen", "val_frac": datasets.AUSTEN_VAL_FRAC}


def study(question: str) -> Study:
    sizes = [{"width": width, "depth": depth} for width, depth in _SIZES]
    return reports.study(question, _report, [*sizes, *(size | _AUSTEN for size in sizes)])


def _report(runs: pd.DataFrame) -> Report:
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
