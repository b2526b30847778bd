"""An outcome over a sweep's settings, as a table, curves or heat maps, from a row per run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colors
from matplotlib.axes import Axes as Panel
from matplotlib.figure import Figure

from normlab.reports import plot
from normlab.reports.averages import means, with_values
from normlab.reports.names import PLAIN, Names
from normlab.runs.where import value_text
from normlab.support.tables import Row

_LEAST_SEEDS = 3  # for an interval to be drawn; that of two would dwarf the points
_LABELS = {
    "T": "steps to grok, T",
    "converged_loss": "converged loss (nats per character)",
    "heldout_loss": "held-out loss (nats per character)",
    "final_val_loss": "final validation loss (nats per character)",
    "norm": "clamped weight norm, N",
    "lr": "learning rate",
    "wd": "weight decay",
    "depth": "depth (layers)",
}


class Axes(NamedTuple):
    """Names of columns."""

    x: str
    y: str
    by: str | None = None
    panels: Sequence[str] = ()
    names: Names = PLAIN  # what to call them, and their values

    @property
    def settings(self) -> list[str]:
        return [*self.panels, *filter(None, [self.by]), self.x]


def in_order(values: pd.Series) -> pd.Series:
    """A key for sorting: none, then numbers by size, and then words; tuples item by item."""
    texts = values.map(value_text)
    ranks = sorted(set(texts), key=lambda text: ([*map(_rank, text.split())], text))
    return texts.map(ranks.index)


def _rank(word: str) -> tuple[int, float, str]:
    if word == "none":
        return 0, 0, ""
    number = pd.to_numeric(word, errors="coerce")
    return (2, 0, word) if pd.isna(number) else (1, number, "")


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 999.95 else f"{value:.4g}"


def _mean_name(y: str) -> str:
    return "geometric mean" if y == "T" else "mean"


def _mean_text(point: Mapping[str, Any]) -> str:
    """The mean in a row of `means`, or why there is none."""
    return point["why_none"] or (">" if point["is_bound"] else "") + _number(point["value"])


def table(runs: pd.DataFrame, axes: Axes) -> list[Row]:
    keys = list(dict.fromkeys(axes.settings))
    points = means(with_values(runs, axes.y), keys, axes.y).sort_values(keys, key=in_order)
    return [mean_row(point, keys, axes.y, axes.names) for point in points.to_dict("records")]


def mean_row(point: Mapping[str, Any], keys: list[str], y: str, names: Names) -> Row:
    row: Row = {names.column(name): names.value(point[name]) for name in keys}
    row["seeds"] = point["seeds"]
    if y == "T":
        row["reached"] = point["reached"]
    row[f"{_mean_name(y)} {names.column(y)}"] = _mean_text(point)
    low, high = point["value_low"], point["value_high"]
    return row | {"95% interval": "-" if pd.isna(low) else f"{_number(low)} to {_number(high)}"}


def curves(runs: pd.DataFrame, axes: Axes) -> Figure:
    runs = with_values(runs, axes.y)
    words = [] if all(map(_is_number, runs[axes.x])) else _distinct(runs[axes.x])
    places = runs[axes.x].map(value_text).map(words.index) if words else runs[axes.x]
    runs["place"] = places.astype(float)
    runs["line"] = runs[axes.by].map(value_text) if axes.by else ""
    lines = _distinct(runs["line"])
    colours = dict(zip(lines, plot.colours(len(lines)), strict=True))

    groups = _by_panel(runs, axes)
    figure, panels = plot.panels(len(groups), size=(max(4.6, 1.1 * len(words)), 3.2))
    first = panels[0]
    if axes.by:
        for line in lines:
            name = plot.wrapped(axes.names.setting(axes.by, line), 30)
            plot.key(first, "o-", name, colours[line])
    if runs["seed"].nunique() > 1:
        plot.key(first, "o-", f"{_mean_name(axes.y)} over seeds")
        plot.key(first, ".", "one seed", alpha=0.5)
    for panel, (heading, own) in zip(panels, groups, strict=True):
        for line, some in own.groupby("line"):
            _draw_line(panel, some, axes, colours[line], lines.index(line) / len(lines))
        panel.set(title=heading, xlabel=_label(axes.x, axes), ylabel=_outcome_label(runs, axes))
        if panel is not first:
            panel.sharex(first)
            panel.sharey(first)
    if words:
        first.set_xticks(range(len(words)), _tick_labels(words, axes, 12))
    else:
        plot.scale_axis(first.xaxis, runs["place"], is_outcome=False)
    plot.scale_axis(first.yaxis, runs["value"], is_outcome=True)
    first.margins(0.08, 0.2 if runs["value"].isna().any() else 0.08)
    first.autoscale()
    plot.legend(figure)
    return figure


def _draw_line(panel: Panel, runs: pd.DataFrame, axes: Axes, colour: str, rank: float) -> None:
    mean = means(runs, ["place"], axes.y).set_index("place").sort_index()
    numbers = runs["place"][runs[axes.x].map(_is_number)]  # words have nothing between them
    panel.plot(mean["value"][mean.index.isin(numbers)], color=colour)
    plot.marks(panel, runs.set_index("place"), colour, rank, size=3, alpha=0.5)
    plot.marks(panel, mean.dropna(subset="value"), colour, rank, size=5.5)
    enough = mean[mean["seeds"] >= _LEAST_SEEDS].dropna(subset="value_low")
    if len(enough):
        ends = enough["value_low"], enough["value_high"]
        panel.vlines(enough.index, *ends, colour, alpha=0.35, linewidth=3)
        plot.key(panel, "|", "95% interval of the mean", alpha=0.35, markeredgewidth=3)


def heat_maps(runs: pd.DataFrame, axes: Axes) -> Figure:
    runs = with_values(runs, axes.y)
    by = axes.by or ""
    rows = _distinct(runs[by])
    every = means(runs, axes.settings, axes.y)["value"].dropna()
    is_log = plot.wants_log(every, is_outcome=True) and every.min() > 0
    scale = colors.LogNorm if is_log else colors.Normalize
    norm = scale(every.min(), every.max()) if len(every) else scale(0, 1)

    # A search tries other values in each panel, so each has only its own columns.
    groups = _by_panel(runs, axes)
    widest = max(len(_distinct(own[axes.x])) for _, own in groups)
    size = max(3.2, 1 + 0.62 * widest), max(2.4, 1.1 + 0.35 * len(rows))
    figure, panels = plot.panels(len(groups), size=size)
    for panel, (heading, own) in zip(panels, groups, strict=True):
        columns = _distinct(own[axes.x])
        grid = np.full((len(rows), len(columns)), np.nan)
        for point in means(own, [by, axes.x], axes.y).to_dict("records"):
            row = rows.index(value_text(point[by]))
            column = columns.index(value_text(point[axes.x]))
            grid[row, column] = point["value"]
            words = _mean_text(point).replace(", ", ",\n")
            if point["is_bound"] and not point["why_none"]:
                words += f"\n{point['reached']} of {point['seeds']}"
            ink = "white" if pd.notna(point["value"]) and norm(point["value"]) < 0.55 else "black"
            panel.text(column, row, words, ha="center", va="center", color=ink, fontsize=8)
        image = panel.imshow(grid, norm=norm, origin="lower", aspect="auto", cmap="viridis")
        panel.set_xticks(range(len(columns)), _tick_labels(columns, axes, 8))
        panel.set_yticks(range(len(rows)), _tick_labels(rows, axes, 40))
        panel.set(title=heading, xlabel=_label(axes.x, axes), ylabel=_label(by, axes))
        panel.grid(False)
    label = f"{_outcome_label(runs, axes)}\n{_mean_name(axes.y)} over seeds"
    if runs["is_bound"].any():
        label += "\n> is a bound, where only\nk of n reached the goal"
    bar = figure.colorbar(image, ax=panels, label=label)
    if is_log:
        plot.plain_log_ticks(bar.ax.yaxis)
    figure.set_figwidth(figure.get_figwidth() + 1.2)
    return figure


def _by_panel(runs: pd.DataFrame, axes: Axes) -> list[tuple[str, pd.DataFrame]]:
    """Each panel's title and runs."""
    names = list(axes.panels)
    if not names:
        return [("", runs)]
    groups = runs.sort_values(names, key=in_order).groupby(names, dropna=False, sort=False)
    return [(title(own.iloc[0], names, axes.names), own) for _, own in groups]


def title(run: pd.Series, settings: Sequence[str], names: Names = PLAIN) -> str:
    return plot.wrapped(", ".join(names.setting(name, run[name]) for name in settings), 40)


def _tick_labels(values: list[str], axes: Axes, width: int) -> list[str]:
    return [plot.wrapped(axes.names.value(value), width) for value in values]


def _is_number(value: Any) -> bool:
    is_numeric = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    return is_numeric and bool(np.isfinite(value))


def _distinct(values: pd.Series) -> list[str]:
    return list(dict.fromkeys(values.sort_values(key=in_order).map(value_text)))


def _outcome_label(runs: pd.DataFrame, axes: Axes) -> str:
    if axes.y == "T" and (runs["experiment"] != "clamp").all():
        return plot.literal(axes.names.column("T", "steps to the goal, T"))
    return _label(axes.y, axes)


def _label(name: str, axes: Axes) -> str:
    return plot.literal(axes.names.column(name, _LABELS.get(name)))
