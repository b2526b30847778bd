"""Draw an outcome over a sweep's settings, from the runs that `with_values` gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colors
from matplotlib.axes import Axes as Panel
from matplotlib.figure import Figure

from normlab.reports import plot
from normlab.reports.averages import means
from normlab.runs.where import value_text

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
    by: str | None
    panels: list[str]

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


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 999.95 else f"{value:.4g}"


def mean_name(y: str) -> str:
    return "geometric mean" if y == "T" else "mean"


def mean_text(point: Mapping[str, Any]) -> str:
    """Of a row of `means`."""
    return point["why_none"] or (">" if point["is_bound"] else "") + number(point["value"])


def curves(runs: pd.DataFrame, axes: Axes) -> Figure:
    runs = runs.copy()
    words = None if _is_numeric(runs[axes.x]) else distinct(runs[axes.x])
    runs["place"] = (
        runs[axes.x].map(value_text).map(words.index) if words else runs[axes.x].astype(float)
    )
    lines = distinct(runs[axes.by]) if axes.by else [""]
    runs["line"] = runs[axes.by].map(value_text) if axes.by else ""
    colours = dict(zip(lines, plot.colours(len(lines)), strict=True))

    figure, panels = _panels(runs, axes, (4.2, 3.2))
    first = panels[0][0]
    for panel, own in panels:
        for line, some in own.groupby("line"):
            mean = means(some, ["place"], axes.y).set_index("place").sort_index()
            numbers = some["place"][some[axes.x].map(_is_number)]  # words have nothing between them
            panel.plot(mean["value"][mean.index.isin(numbers)], color=colours[line])
            _draw_points(panel, some, mean, colours[line], lines.index(line) / len(lines))
        panel.set_ylabel(_outcome_label(runs, axes.y))
        if panel is not first:
            panel.sharex(first)
            panel.sharey(first)
    if words:
        first.set_xticks(range(len(words)), [plot.wrapped(word, 10) for word in words])
    else:
        plot.scale_axis(first.xaxis, runs["place"], is_outcome=False)
    plot.scale_axis(first.yaxis, runs["value"], is_outcome=True)
    causes = sorted(set(runs["why_none"]) - {""})
    first.margins(0.08, 0.2 if causes else 0.08)
    first.autoscale()
    keys = [
        plot.key("o", plot.wrapped(f"{axes.by} {line}", 24), colours[line], linestyle="-")
        for line in lines
        if axes.by
    ]
    if runs["seed"].nunique() > 1:
        keys += [
            plot.key("o", f"{mean_name(axes.y)} over seeds", linestyle="-"),
            plot.key(".", "one seed", alpha=0.5),
        ]
    if runs.value_counts([*axes.panels, "line", "place"], dropna=False).max() >= _LEAST_SEEDS:
        keys.append(plot.key("|", "95% interval of the mean", alpha=0.35, markeredgewidth=3))
    if runs["is_bound"].any():
        keys.append(plot.key("^", "censored: T is larger", fillstyle="none"))
    if causes:
        keys.append(plot.key("x", plot.wrapped(f"{' or '.join(causes)}, so no mean", 28)))
    if keys:
        figure.legend(handles=keys, loc="outside right center")
        figure.set_figwidth(figure.get_figwidth() + 1.8)
    return figure


def _draw_points(
    panel: Panel, runs: pd.DataFrame, mean: pd.DataFrame, colour: str, rank: float
) -> None:
    """Lines often share a budget, or all diverge, so a `rank` under 1 keeps such marks apart."""
    for points, size, alpha in ((runs.set_index("place"), 3, 0.5), (mean, 5.5, 1)):
        style: dict[str, Any] = {"color": colour, "markersize": size, "alpha": alpha}
        panel.plot(points["value"][~points["is_bound"]], "o", markeredgewidth=0, **style)
        style["markersize"] *= 1.5 - rank / 2
        panel.plot(points["value"][points["is_bound"]], "^", fillstyle="none", **style)
    enough = mean[mean["seeds"] >= _LEAST_SEEDS]
    ends = enough["value_low"], enough["value_high"]
    panel.vlines(enough.index, *ends, colour, alpha=0.35, linewidth=3)
    places, height = runs["place"][runs["value"].isna()], 0.97 - 0.1 * rank
    panel.plot(
        places, [height] * len(places), "x", color=colour, transform=panel.get_xaxis_transform()
    )


def heat_maps(runs: pd.DataFrame, axes: Axes) -> Figure:
    runs = runs.copy()
    rows = distinct(runs[axes.by])
    runs["column"] = runs[axes.x].map(value_text)
    runs["row"] = runs[axes.by].map(value_text).map(rows.index)
    every = means(runs, [*axes.panels, "row", "column"], axes.y)["value"].dropna()
    scale = (
        colors.LogNorm
        if plot.wants_log(every, is_outcome=True) and every.min() > 0
        else colors.Normalize
    )
    norm = scale(every.min(), every.max()) if len(every) else scale(0, 1)

    # A search tries other values in each panel, so each has only its own columns.
    widest = (
        runs.groupby([*axes.panels, "experiment"], dropna=False)[axes.x].nunique(dropna=False).max()
    )
    size = max(3.2, 1 + 0.62 * widest), max(2.4, 1.1 + 0.35 * len(rows))
    figure, panels = _panels(runs, axes, size)
    for panel, own in panels:
        columns = distinct(own[axes.x])
        own = own.assign(column=own["column"].map(columns.index))
        grid = np.full((len(rows), len(columns)), np.nan)
        for point in means(own, ["row", "column"], axes.y).to_dict("records"):
            row, column, words = (
                point["row"],
                point["column"],
                mean_text(point),
            )
            grid[row, column] = point["value"]
            if point["why_none"]:
                words = words.replace(", ", ",\n")
            elif point["is_bound"]:
                words += f"\n{point['reached']} of {point['seeds']}"
            ink = "white" if pd.notna(point["value"]) and norm(point["value"]) < 0.55 else "black"
            panel.text(column, row, words, ha="center", va="center", color=ink, fontsize=8)
        image = panel.imshow(grid, norm=norm, origin="lower", aspect="auto", cmap="viridis")
        panel.set_xticks(range(len(columns)), [plot.wrapped(word, 8) for word in columns])
        panel.set_yticks(range(len(rows)), map(plot.literal, rows))
        panel.set_ylabel(_label(axes.by or ""))
        panel.grid(False)
    label = f"{_outcome_label(runs, axes.y)}\n{mean_name(axes.y)} over seeds"
    if runs["is_bound"].any():
        label += "\n> is a bound, where only\nk of n reached the goal"
    bar = figure.colorbar(image, ax=[panel for panel, _ in panels], label=label)
    if scale is colors.LogNorm:
        plot.plain_log_ticks(bar.ax.yaxis)
    figure.set_figwidth(figure.get_figwidth() + 1.2)
    return figure


def _panels(
    runs: pd.DataFrame, axes: Axes, size: tuple[float, float]
) -> tuple[Figure, list[tuple[Panel, pd.DataFrame]]]:
    groups = [((), runs)]
    if axes.panels:
        ordered = runs.sort_values(axes.panels, key=in_order)
        groups = list(ordered.groupby(axes.panels, dropna=False, sort=False))
    implied = []  # a text's hash says nothing more, where the other settings tell the panels apart
    others = [name for name in axes.panels if not name.endswith("_sha256")]
    if others and len(runs[others].drop_duplicates()) == len(groups):
        implied = ["text_sha256", "held_out_sha256"]
    figure, panels = plot.panels(len(groups), max(1, min(3, int(14 / size[0]))), size)
    for panel, (values, _) in zip(panels, groups, strict=True):
        named = zip(axes.panels, map(value_text, values), strict=True)
        title = ", ".join(f"{name} {value}" for name, value in named if name not in implied)
        panel.set(title=plot.wrapped(title, 40), xlabel=_label(axes.x))
    return figure, [(panel, own) for panel, (_, own) in zip(panels, groups, strict=True)]


def _is_numeric(values: pd.Series) -> bool:
    return all(map(_is_number, values))


def _is_number(value: Any) -> bool:
    is_numeric = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    return is_numeric and bool(np.isfinite(value))


def distinct(values: pd.Series) -> list[str]:
    return list(dict.fromkeys(values.sort_values(key=in_order).map(value_text)))


def _outcome_label(runs: pd.DataFrame, y: str) -> str:
    is_own_goal = y == "T" and (runs["experiment"] != "clamp").all()
    return "steps to the goal, T" if is_own_goal else _label(y)


def _label(name: str) -> str:
    return _LABELS.get(name) or plot.literal(name)
