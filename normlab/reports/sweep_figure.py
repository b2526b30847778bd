"""Draw an outcome over a sweep's settings, from a table with a row per run."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colors
from matplotlib.axes import Axes as Panel
from matplotlib.figure import Figure

from normlab.reports import paired, plot
from normlab.runs.settings import spell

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


def value_text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(value_text, value))
    if pd.isna(value):
        return "none"
    if isinstance(value, float | np.floating):
        return spell(float(value))
    return re.sub(r"^([0-9a-f]{12})[0-9a-f]{52}$", r"\1", str(value))  # a text's hash, as in tags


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


def means(runs: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Over seeds. A censored run makes the mean a bound, and a diverged one leaves none."""
    groups = runs.groupby(keys, dropna=False, sort=False)
    table = groups[["is_bound", "diverged"]].any().assign(seeds=groups.size())
    table[["value", "low", "high"]] = groups["value"].agg(paired.mean_interval).tolist()
    table.loc[table["is_bound"], ["low", "high"]] = np.nan
    return table


def curves(runs: pd.DataFrame, axes: Axes) -> Figure:
    runs = with_values(runs, axes)
    words = None if _is_numeric(runs[axes.x]) else _distinct(runs[axes.x])
    runs["place"] = (
        runs[axes.x].map(value_text).map(words.index) if words else runs[axes.x].astype(float)
    )
    lines = _distinct(runs[axes.by]) if axes.by else [""]
    runs["line"] = runs[axes.by].map(value_text) if axes.by else ""
    colours = dict(zip(lines, plot.colours(len(lines)), strict=True))

    figure, panels = _panels(runs, axes, (4.2, 3.2))
    first = panels[0][0]
    for panel, own in panels:
        for line, some in own.groupby("line"):
            numbers = some[some[axes.x].map(_is_number)]  # words have nothing between them
            if len(numbers):
                panel.plot(means(numbers, ["place"])["value"].sort_index(), color=colours[line])
            _draw_points(panel, some, colours[line], lines.index(line), len(lines))
        panel.set_ylabel(_outcome_label(runs, axes.y))
        if panel is not first:
            panel.sharex(first)
            panel.sharey(first)
    if words:
        first.set_xticks(range(len(words)), [plot.wrapped(word, 10) for word in words])
    else:
        plot.scale_axis(first.xaxis, runs["place"], is_outcome=False)
    plot.scale_axis(first.yaxis, runs["value"], is_outcome=True)
    first.margins(0.08, 0.2 if runs["diverged"].any() else 0.08)
    first.autoscale()
    keys = [
        plot.key("o", plot.wrapped(f"{axes.by} {line}", 24), colours[line], linestyle="-")
        for line in lines
        if axes.by
    ]
    if runs["seed"].nunique() > 1:
        keys += [
            plot.key("o", "mean over seeds", linestyle="-"),
            plot.key(".", "one seed", alpha=0.5),
        ]
    if means(runs, [*axes.panels, "line", "place"])["seeds"].max() >= _LEAST_SEEDS:
        keys.append(plot.key("|", "95% interval of the mean", alpha=0.35, markeredgewidth=3))
    if runs["is_bound"].any():
        keys.append(plot.key("^", "censored: T is larger", fillstyle="none"))
    if runs["diverged"].any():
        keys.append(plot.key("x", "diverged, so no mean"))
    if keys:
        figure.legend(handles=keys, loc="outside right center")
        figure.set_figwidth(figure.get_figwidth() + 1.8)
    return figure


def _draw_points(panel: Panel, runs: pd.DataFrame, colour: str, rank: int, lines: int) -> None:
    """Lines often share a budget, or all diverge, so their `rank` keeps such marks apart."""
    mean = means(runs, ["place"])
    for points, size, alpha in ((runs.set_index("place"), 3, 0.5), (mean, 5.5, 1)):
        style: dict[str, Any] = {"color": colour, "markersize": size, "alpha": alpha}
        panel.plot(points["value"][~points["is_bound"]], "o", markeredgewidth=0, **style)
        style["markersize"] *= 2 - (rank + 1) / lines
        panel.plot(points["value"][points["is_bound"]], "^", fillstyle="none", **style)
    enough = mean[mean["seeds"] >= _LEAST_SEEDS]
    panel.vlines(enough.index, enough["low"], enough["high"], colour, alpha=0.35, linewidth=3)
    places, height = runs["place"][runs["diverged"]], 0.97 - 0.1 * rank / lines
    panel.plot(
        places, [height] * len(places), "x", color=colour, transform=panel.get_xaxis_transform()
    )


def heat_maps(runs: pd.DataFrame, axes: Axes) -> Figure:
    runs = with_values(runs, axes)
    rows = _distinct(runs[axes.by])
    runs["column"] = runs[axes.x].map(value_text)
    runs["row"] = runs[axes.by].map(value_text).map(rows.index)
    every = means(runs, [*axes.panels, "row", "column"])["value"].dropna()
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
        columns = _distinct(own[axes.x])
        own = own.assign(column=own["column"].map(columns.index))
        grid = np.full((len(rows), len(columns)), np.nan)
        cells = means(own, ["row", "column"])[["value", "is_bound", "diverged"]]
        for (row, column), value, is_bound, diverged in cells.itertuples():
            grid[row, column] = value
            words = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
            words = "diverged" if diverged else f">{words}" if is_bound else words
            ink = "white" if not diverged and norm(value) < 0.55 else "black"
            panel.text(column, row, words, ha="center", va="center", color=ink, fontsize=8)
        image = panel.imshow(grid, norm=norm, origin="lower", aspect="auto", cmap="viridis")
        panel.set_xticks(range(len(columns)), [plot.wrapped(word, 8) for word in columns])
        panel.set_yticks(range(len(rows)), map(plot.literal, rows))
        panel.set_ylabel(_label(axes.by or ""))
        panel.grid(False)
    label = f"{_outcome_label(runs, axes.y)}\nmean over seeds" + (
        "; > is a bound" if runs["is_bound"].any() else ""
    )
    bar = figure.colorbar(image, ax=[panel for panel, _ in panels], label=label)
    if scale is colors.LogNorm:
        plot.plain_log_ticks(bar.ax.yaxis)
    figure.set_figwidth(figure.get_figwidth() + 1.2)
    return figure


def with_values(runs: pd.DataFrame, axes: Axes) -> pd.DataFrame:
    runs = paired.with_values(runs, axes.y)
    return runs.assign(diverged=runs["value"].isna())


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


def _distinct(values: pd.Series) -> list[str]:
    return list(dict.fromkeys(values.sort_values(key=in_order).map(value_text)))


def _outcome_label(runs: pd.DataFrame, y: str) -> str:
    is_own_goal = y == "T" and (runs["experiment"] != "clamp").all()
    return "steps to the goal, T" if is_own_goal else _label(y)


def _label(name: str) -> str:
    return _LABELS.get(name) or plot.literal(name)
