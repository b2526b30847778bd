"""A paired comparison as a table and a figure, each with a row for each arm."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from normlab.reports import plot
from normlab.reports.averages import independent, searches_of
from normlab.reports.names import PLAIN, Names
from normlab.reports.paired import Comparison, effect_text
from normlab.reports.sweep_report import mean_row, title
from normlab.support.tables import Row

_MARKERS = {"exact": "o", "lower": ">", "upper": "<"}


def effect_heading(found: Comparison, names: Names) -> str:
    how = "over" if found.y == "T" else "minus"
    return f"{names.column(found.y)} {how} that at {names.value(found.baseline)}"


def table(
    found: Comparison, names: Names = PLAIN, more: Callable[[pd.DataFrame], Row] = lambda _: {}
) -> list[Row]:
    """A row for each arm, baselines too, with any columns that `more` makes of its runs."""
    rows = []
    for arm, runs in zip(found.arms.to_dict("records"), found.runs, strict=True):
        row = mean_row(arm, found.keys, found.y, names) | {"pairs": arm["n"] or "-"}
        row[effect_heading(found, names)] = effect_text(arm)
        rows.append(row | {"verdict": arm["verdict"]} | more(runs))
    return rows


def draw(found: Comparison, names: Names = PLAIN) -> Figure:
    arms = found.effects
    shared = [key for key in found.keys[:-1] if arms[key].nunique(dropna=False) == 1]
    own = [key for key in found.keys if key not in shared]
    titles = [title(arm, own, names) for _, arm in arms.iterrows()]
    height = 0.2 + 0.15 * max(len(name.splitlines()) for name in titles)
    figure, (ax,) = plot.panels(1, size=(6.5, 1.3 + height * len(arms)))
    ax.set_title(title(arms.iloc[0], shared, names))
    ax.axvline(1 if found.y == "T" else 0, color=plot.GREY, linestyle=":")
    plot.key(ax, "o-", "effect and 95% interval", plot.BLUE)
    if found.arms["is_bound"].any():
        plot.key(ax, ">", "a bound: it lies the way this points")
    for place, (row, arm) in enumerate(arms.iterrows()):
        pairs = found.runs[row].dropna(subset="effect")
        if (searches := searches_of(pairs)) is not None:
            pairs = _by_search(pairs, searches, found.y)
        plot.key(ax, ".", "one seed's pair" if searches is None else "one search's pair")
        more = pairs["is_bound"]
        less = pairs["is_bound_base"].astype(bool)
        for marker, some in (("o", ~more & ~less), (">", more & ~less), ("<", less & ~more)):
            effects = pairs["effect"][some]
            below = np.full(len(effects), place + 0.22)
            ax.plot(effects, below, marker, color=plot.GREY, markersize=3, alpha=0.6)
        if arm["bound"] in _MARKERS:
            ax.plot(arm["effect"], place, _MARKERS[arm["bound"]], color=plot.BLUE)
            # A bound's interval has one end, and its marker points along the rest.
            left = arm["effect"] if arm["bound"] == "upper" else arm["low"]
            right = arm["effect"] if arm["bound"] == "lower" else arm["high"]
            ax.plot([left, right], [place, place], color=plot.BLUE)

    baseline = names.setting(found.keys[-1], found.baseline)
    label = f"{names.column(found.y)} {'over' if found.y == 'T' else 'minus'} that at {baseline}"
    ax.set(xlabel=plot.wrapped(label, 60), ylim=(len(arms) - 0.4, -0.5))
    if found.y == "T":
        plot.ratio_axis(ax)
    ax.set_yticks(range(len(arms)), titles)
    verdicts = [verdict.partition(":")[0] for verdict in arms["verdict"]]
    ax.secondary_yaxis("right").set_yticks(range(len(arms)), verdicts)
    plot.legend(figure)
    return figure


def _by_search(pairs: pd.DataFrame, searches: pd.Series, y: str) -> pd.DataFrame:
    """Each search's mean effect, which is a bound if any of its runs is."""
    effects = pairs["effect"].to_numpy()
    if y == "T":
        effects = np.exp(independent(np.log(effects), searches))
    else:
        effects = independent(effects, searches)
    bounds = pairs[["is_bound", "is_bound_base"]].astype(bool).groupby(searches, sort=False).any()
    return bounds.assign(effect=effects)
