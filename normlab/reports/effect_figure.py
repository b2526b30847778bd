"""Draw a paired comparison: a row for each arm, with its pairs, its effect and its verdict."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from normlab.reports import plot
from normlab.reports.paired import Comparison
from normlab.reports.sweep_figure import in_order
from normlab.runs.where import value_text

_MARKERS = {"exact": "o", "lower": ">", "upper": "<"}


def draw(found: Comparison) -> Figure:
    arms = found.arms.loc[list(found.pairs)].sort_values(found.keys, key=in_order)
    shared = [key for key in found.keys[:-1] if arms[key].nunique(dropna=False) == 1]
    own = [key for key in found.keys if key not in shared]
    names = [_name(arm, own) for _, arm in arms.iterrows()]
    height = 0.2 + 0.15 * max(len(name.splitlines()) for name in names)
    figure, (ax,) = plot.panels(1, size=(6.5, 1.3 + height * len(arms)))
    ax.set_title(_name(arms.iloc[0], shared))
    ax.axvline(1 if found.y == "T" else 0, color=plot.GREY, linestyle=":")
    for place, (row, arm) in enumerate(arms.iterrows()):
        pairs = found.pairs[row]
        more, less = pairs["is_bound"], pairs["is_bound_base"].astype(bool)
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

    baseline = f"{found.keys[-1]} {value_text(found.baseline)}"
    label = f"{found.y} {'over' if found.y == 'T' else 'minus'} that at {baseline}"
    ax.set(xlabel=plot.wrapped(label, 60), ylim=(len(arms) - 0.4, -0.5))
    if found.y == "T":
        plot.ratio_axis(ax)
    ax.set_yticks(range(len(arms)), names)
    verdicts = [verdict.partition(":")[0] for verdict in arms["verdict"]]
    ax.secondary_yaxis("right").set_yticks(range(len(arms)), verdicts)
    keys = [
        plot.key("o", "effect and 95% interval", plot.BLUE, linestyle="-"),
        plot.key(".", "one seed's pair"),
    ]
    if found.arms["is_bound"].any():
        keys.append(plot.key(">", "a bound: it lies the way this points"))
    figure.legend(handles=keys, loc="outside lower center", ncols=3)
    return figure


def _name(arm: pd.Series, keys: list[str]) -> str:
    return plot.wrapped(", ".join(f"{key} {value_text(arm[key])}" for key in keys), 40)
