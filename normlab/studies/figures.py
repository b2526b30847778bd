"""The two figures that most studies need: an outcome against a setting, and the runs' curves."""

import itertools
from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from normlab.reports import averages, plot, sweep_figure


def sweep(
    runs: pd.DataFrame, x: str, y: str, by: str | None = None, panels: Sequence[str] = ()
) -> Figure:
    """As fig_sweep.py draws it."""
    axes = sweep_figure.Axes(x, y, by, list(panels))
    return sweep_figure.curves(averages.with_values(runs, y), axes)


def curves(
    runs: pd.DataFrame,
    columns: Mapping[str, str],
    names: pd.Series,
    titles: pd.Series | str = "",
    skip: float = 0,
) -> Figure:
    """A line for each run, and a colour for each name. Each title has a panel for each column.

    `columns` gives each logged column's label, and `skip` the share of a run's start to leave out.
    """
    groups = list(runs.assign(name=names, title=titles).groupby("title", sort=False))
    colours = dict(zip(names.unique(), plot.colours(names.nunique()), strict=True))
    across = len(groups) if len(groups) > 1 else len(columns)
    figure, axes = plot.panels(len(columns) * len(groups), across, size=(3.4, 3.2))
    first: dict[str, Axes] = {}
    for ax, (column, (title, own)) in zip(axes, itertools.product(columns, groups), strict=True):
        ax.sharey(first.setdefault(column, ax))
        ax.set(title=title, xlabel="step", ylabel=columns[column])
        ax.locator_params("x", nbins=4)
        for run in own.dropna(subset="log").itertuples():
            values = run.log.rows.set_index("step").reindex(columns=[column])[column]
            style = "-" if run.status == "finished" else ":"
            ax.plot(values.loc[skip * run.last_step :], style, color=colours[run.name], linewidth=1)
            if plot.wants_log(values, is_outcome=True):
                ax.set_yscale("log")
    keys = [plot.key("", name, colour, linestyle="-") for name, colour in colours.items()]
    if runs["status"].isin(["unfinished", "diverged"]).any():
        keys.append(plot.key("", "unfinished or diverged", linestyle=":"))
    figure.legend(handles=keys, loc="outside lower center", ncols=4)
    return figure
