"""The grid's two figures."""

import itertools
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from normlab.reports import plot
from normlab.studies.ngpt.well_behaved import size_losses

_SHADE: dict[str, Any] = {"color": plot.GREY, "alpha": 0.12, "linewidth": 0}


def depth_figure(runs: pd.DataFrame) -> Figure:
    figure, (ax,) = plot.panels(1, size=(5.0, 3.2))
    losses = size_losses(runs)
    styles = zip(itertools.cycle(plot.PALETTE), itertools.cycle(plot.MARKERS))
    for (width, by_depth), (colour, marker) in zip(losses.iterrows(), styles, strict=False):
        own = runs[runs["width"] == width]
        lacking = own[own["status"] != "finished"].groupby("status")["depth"].unique()
        notes = [
            f"{status}: depth {', '.join(map(str, depths))}" for status, depths in lacking.items()
        ]
        ax.plot(by_depth, color=colour, marker=marker, label="\n".join([f"width {width}", *notes]))
        ax.plot(own["depth"], own["converged_loss"], ".", color=colour, markersize=3)
    ax.set(
        xlabel="depth (layers)", ylabel="converged loss (nats per character)", xticks=losses.columns
    )
    ax.margins(y=0.15)
    if runs["seed"].nunique() > 1:
        ax.plot([], [], ".", color=plot.GREY, markersize=3, label="one seed")
    figure.legend(loc="outside right center")
    return figure


def with_rows(runs: pd.DataFrame) -> list[Any]:
    """Those that have logged something, as named tuples."""
    return [run for run in runs.dropna(subset="log").itertuples() if len(run.log.rows)]


def curves_figure(runs: pd.DataFrame, warmup_steps: int) -> Figure:
    figure, axes = plot.panels(runs["width"].nunique(), size=(3.4, 3.2))
    depths = sorted(set(runs["depth"]))
    colours = dict(zip(depths, plot.colours(len(depths)), strict=True))
    for ax, (width, own) in zip(axes, runs.groupby("width"), strict=True):
        ax.axvspan(0, warmup_steps, **_SHADE)
        for run in with_rows(own):
            rows, style = run.log.rows, "-" if run.status == "finished" else ":"
            ax.plot(
                rows["step"],
                rows["val_loss"],
                style,
                color=colours[run.depth],
                marker="." if len(rows) == 1 else "",
            )
        lacking = [
            f"depth {run.depth}: {run.status}"
            for run in own.itertuples()
            if run.status != "finished"
        ]
        ax.text(
            0.97,
            0.97,
            "\n".join(dict.fromkeys(lacking)),
            ha="right",
            va="top",
            transform=ax.transAxes,
        )
        ax.set(title=f"width {width}", xlabel="step")
        if ax is not axes[0]:
            ax.sharex(axes[0])
            ax.sharey(axes[0])
    axes[0].autoscale()
    axes[0].set_ylabel("validation loss (nats per character)")
    keys: list[Any] = [
        Line2D([], [], color=colour, label=f"depth {depth}") for depth, colour in colours.items()
    ]
    figure.legend(
        handles=[*keys, Patch(label="warm-up", **_SHADE)], loc="outside lower center", ncols=4
    )
    return figure
