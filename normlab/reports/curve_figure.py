"""Draw what runs logged against the step: a line for each run, or a mean for each name."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from normlab.reports import plot
from normlab.reports.averages import searches_of
from normlab.reports.mean_curves import mean_curve

# Their axes start at zero, or else a clamped norm's rounding would fill the panel.
_FROM_ZERO = ("norm_total", "lr", "step_share")


class Panel(NamedTuple):
    label: str
    solid: str  # columns
    dashed: str | None = None


def draw(
    runs: pd.DataFrame,
    panels: Sequence[Panel],
    names: pd.Series,
    titles: pd.Series | str = "",
    skip: float = 0,
    *,
    as_means: bool = False,
) -> Figure:
    """Each title gets all the panels. `skip` is the share of a run's start to leave out."""
    colours = dict(zip(names.unique(), plot.colours(names.nunique()), strict=True))
    groups = runs.assign(colour=names.map(colours), title=titles).groupby("title", sort=False)
    across = len(groups)
    if across == 1:
        across = 3 if len(panels) == 3 else 2
    width, height = (7.5, 2.4) if as_means else (10.5, 3)  # means are for a page's width
    size = min(4.6, width / across), height
    figure, axes = plot.panels(len(panels) * len(groups), across, size)
    for name, colour in colours.items():
        plot.key(axes[0], "-", plot.literal(name) + _endings(runs["status"][names == name]), colour)
    first: dict[Panel, Axes] = {}
    for ax, (panel, (title, own)) in zip(axes, itertools.product(panels, groups), strict=True):
        ax.sharey(first.setdefault(panel, ax))
        ax.set(title=title, xlabel="step", ylabel=panel.label)
        ax.locator_params("x", nbins=5)
        if as_means:
            _draw_means(ax, panel, own)
        else:
            _draw_runs(ax, panel, list(own.dropna(subset="log").itertuples()), skip)
    plot.legend(figure)
    return figure


def _endings(states: pd.Series) -> str:
    words = ""
    for state in ("unfinished", "diverged", "failed"):
        if count := (states == state).sum():
            words += f" ({state})" if len(states) == 1 else f" ({count} of {len(states)} {state})"
    return words


def _draw_runs(ax: Axes, panel: Panel, runs: list[Any], skip: float) -> None:
    for run, (column, style) in itertools.product(runs, [(panel.solid, "-"), (panel.dashed, "--")]):
        if column in run.log.rows:
            logged = run.log.rows.set_index("step")[column].dropna()  # it may not be in every row
            logged = logged[logged.index >= skip * logged.index.max()]
            ax.plot(logged, style, color=run.colour, marker="." if len(logged) < 3 else "")
    _finish_panel(ax, panel)


def _draw_means(ax: Axes, panel: Panel, runs: pd.DataFrame) -> None:
    for colour, own in runs.groupby("colour", sort=False):
        for column, style in [(panel.solid, "-"), (panel.dashed, "--")]:
            curve = mean_curve(own, column or "")
            if curve.empty:
                continue
            marker = "." if len(curve) < 3 else ""
            ax.plot(curve["mean"][~curve["is_held"]], style, color=colour, marker=marker)
            if curve["is_held"].any():
                from_the_last = curve["is_held"].shift(-1, fill_value=True)
                ax.plot(curve["mean"][from_the_last], ":", color=colour)
                plot.key(ax, ":", "runs that have finished count at their last value")
            if curve["low"].notna().any():
                band = ax.fill_between(curve.index, curve["low"], curve["high"], linewidth=0)
                band.set(color=colour, alpha=0.18)
                unit = "runs" if searches_of(own) is None else "searches"
                plot.key(ax, "s", f"95% interval of the mean, over {unit}", alpha=0.3)
    _finish_panel(ax, panel)
    _keep_near_the_lines(ax)


def _keep_near_the_lines(ax: Axes) -> None:
    """The band of a few runs can be far wider than anything that they did."""
    if not ax.collections:
        return
    scale = ax.yaxis.get_transform()
    heights = scale.transform(np.concatenate([line.get_ydata() for line in ax.lines]))
    heights = heights[np.isfinite(heights)]
    if len(heights) and (room := 0.15 * np.ptp(heights)):
        low, high = scale.inverted().transform(
            np.array([heights.min() - room, heights.max() + room])
        )
        ax.set_ylim(max(low, ax.get_ylim()[0]), min(high, ax.get_ylim()[1]))
        if ax.get_yscale() == "log" and high < 1000 * low:
            plot.plain_log_ticks(ax.yaxis)


def _finish_panel(ax: Axes, panel: Panel) -> None:
    values = pd.Series(np.concatenate([[], *(line.get_ydata() for line in ax.lines)]))
    if values.empty:
        ax.text(0.5, 0.5, "not logged", ha="center", transform=ax.transAxes)
    elif panel.solid in _FROM_ZERO:
        ax.set_ylim(0, 1.1 * ax.get_ylim()[1])
    elif plot.wants_log(values, is_outcome=True):
        ax.set_yscale("log", nonpositive="mask" if (values <= 0).any() else "clip")
    if panel.dashed:  # as in test_loss and train_loss
        plot.key(ax, "-", panel.solid.partition("_")[0])
        plot.key(ax, "--", panel.dashed.partition("_")[0])
