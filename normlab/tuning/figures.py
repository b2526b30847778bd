"""A study's figures of its trials: how the outcome depends on each flag, and on the budget."""

import math
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from normlab.reports import curve_figure, plot
from normlab.reports.averages import SEARCH, with_values
from normlab.reports.curve_figure import Panel
from normlab.reports.names import Names
from normlab.reports.reader import plain_name
from normlab.support.cli import require, suggestion
from normlab.tuning.findings import Findings, Tuned
from normlab.tuning.ranges import LOG, Choice, Range, Value, word_of
from normlab.tuning.study import CONTENDER, POINT

_MOST_CURVES = 6  # panels, unless --columns names more
_MOST_ACROSS = 5
_MOST_BANDS = 3  # more would hide each other


def winners_curves(findings: Findings, columns: tuple[str, ...], names: Names) -> Figure | None:
    """Each contender's mean over its fresh runs. None if they have logged nothing."""
    fresh = findings.fresh
    logs = fresh["log"].dropna()
    logged = list(dict.fromkeys(name for log in logs for name in log.rows if name != "step"))
    for name in columns:
        require(name in logged, f"--columns: no log has `{name}`{suggestion(name, logged)}")
    outcomes = [plain_name(found.y) for found in findings.comparisons]
    usual = [name for name in outcomes if name in logged] or logged[:_MOST_CURVES]
    panels = [Panel(plot.literal(names.column(name)), name) for name in columns or usual]
    titles = fresh[CONTENDER].map(lambda index: findings.labels.title(index, names))
    runs = fresh[["log", "status", SEARCH]]
    return curve_figure.draw(runs, panels, titles, as_means=True) if panels else None


def best_so_far(findings: Findings, names: Names) -> Figure:
    """A line that is still falling at its end shows that more trials would have helped."""
    y = findings.comparisons[0].y
    trials = with_values(findings.trials, y)
    if y == "T":  # as in the table
        trials["value"] = trials["value"].mask(trials["is_bound"]).fillna(trials["steps"])
    figure, (ax,) = plot.panels(1, size=(5.5, 3.4))
    colours = plot.colours(len(findings.tuned))
    drawn = []
    has_bands = findings.budget.searches > 1 and trials[CONTENDER].nunique() <= _MOST_BANDS
    for index, own in trials.groupby(CONTENDER):
        by_search = pd.DataFrame({n: one.to_numpy() for n, one in own.groupby(SEARCH)["value"]})
        best = (by_search.cummax() if findings.objective.maximize else by_search.cummin()).ffill()
        best = best.set_axis(best.index + 1).dropna()
        title = plot.literal(findings.labels.title(index, names))
        colour = colours[index]
        ax.plot(best.median(axis=1), drawstyle="steps-post", color=colour, label=title)
        if has_bands:
            band = best.index, best.min(axis=1), best.max(axis=1)
            ax.fill_between(*band, step="post", color=colour, alpha=0.12, linewidth=0)
        drawn.append(best[best.index > len(by_search) / 8].stack())  # the first may have blown up
    if has_bands:
        plot.key(ax, "s", "best to worst search", alpha=0.3)
    _fit_outcome_axis(ax, pd.concat(drawn))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(
        xlabel="trials",
        ylabel=plot.wrapped(f"best {_outcome(findings, names)} so far, median search", 32),
    )
    plot.legend(figure)
    return figure


def sensitivity(findings: Findings, names: Names) -> Figure:
    """A row for each tuned contender, with a panel for each of its ranges."""
    trials = with_values(findings.trials, findings.comparisons[0].y)
    popularity = Counter(flag for one in findings.tuned for flag in one.contender.ranges)
    rows = []  # each is a contender's index and some of its flags; shared flags line up
    for index, tuned in enumerate(findings.tuned):
        flags = [flag for flag, _ in popularity.most_common() if flag in tuned.contender.ranges]
        rows += [(index, flags[n : n + _MOST_ACROSS]) for n in range(0, len(flags), _MOST_ACROSS)]
    across = max(len(flags) for _, flags in rows)
    size = (max(2.5, 7 / across), 2.1)
    figure, axes = plot.panels(len(rows) * across, across, size)

    colours = plot.colours(len(findings.tuned))
    measured = trials["value"][~trials["is_bound"]].dropna()
    shown = measured[~_is_blown_up(measured, findings.objective.maximize)]
    for row, (index, flags) in enumerate(rows):
        panels = axes[row * across : (row + 1) * across]
        for ax, flag in zip(panels, flags, strict=False):
            _fit_outcome_axis(ax, shown)
            own = trials[trials[CONTENDER] == index]
            _draw_trials(ax, own, findings.tuned[index], flag, colours[index])
            _flag_axis(ax, findings.tuned[index].contender.ranges[flag], names)
            ax.set_xlabel(plot.literal(names.column(flag)))
            ax.tick_params(labelleft=ax is panels[0])
        for ax in panels[len(flags) :]:
            ax.set_axis_off()
        panels[0].set_ylabel(plot.wrapped(_outcome(findings, names), 22))
        panels[0].set_title(plot.wrapped(findings.labels.title(index, names), 30), loc="left")
    plot.legend(figure)
    return figure


def _outcome(findings: Findings, names: Names) -> str:
    y = findings.comparisons[0].y
    return names.column(y, "T (steps)" if y == "T" else y)


def _is_blown_up(values: pd.Series, maximize: bool) -> pd.Series:
    """Which values are so bad that an axis which held them would flatten the others."""
    costs = np.log(values) if (values > 0).all() and not maximize else values
    costs = -costs if maximize else costs
    best = costs.min()
    most = costs.quantile(0.75)
    return (costs > most + 2 * (most - best)) & (most > best)


def _fit_outcome_axis(ax: Axes, values: pd.Series) -> None:
    """To these values, with room above and below for marks."""
    plot.scale_axis(ax.yaxis, values, is_outcome=True)
    scale = ax.yaxis.get_transform()
    low, high = scale.transform(np.array([values.min(), values.max()], float))
    if high > low:
        room = 0.12 * (high - low)
        ax.set_ylim(*scale.inverted().transform(np.array([low - room, high + room])))


def _draw_trials(ax: Axes, trials: pd.DataFrame, tuned: Tuned, flag: str, colour: str) -> None:
    """Along x, a value stands at its position in its range."""
    span = tuned.contender.ranges[flag]
    x = trials[POINT].map(lambda point: span.position(point[flag]))
    low, high = ax.get_ylim()
    values = trials["value"].mask(trials["is_bound"])
    at_the_edge = ax.get_xaxis_transform()
    is_inside = values.between(low, high)
    ax.plot(x[is_inside], values[is_inside], "o", color=colour, markersize=3, alpha=0.5, mew=0)
    plot.key(ax, "o", "a trial", alpha=0.5, markeredgewidth=0)
    for some, height, marker, meaning in (
        (trials["is_bound"], 0.95, "^", "missed the goal"),
        (values > high, 0.95, "2", "off the scale"),
        (values < low, 0.04, "1", "off the scale"),
        (trials["value"].isna(), 1.0, "x", "failed, or no value"),
    ):
        if some.any():
            style: dict[str, Any] = {
                "color": colour,
                "markersize": 4,
                "fillstyle": "none",
                "clip_on": False,
            }
            ax.plot(x[some], [height] * some.sum(), marker, transform=at_the_edge, **style)
            plot.key(ax, marker, meaning, fillstyle="none")

    for number, winner in enumerate(tuned.winners, 1):
        won = is_inside & (trials[SEARCH] == number) & trials[POINT].map(winner.__eq__)
        ax.plot(x[won][:1], values[won][:1], "o", color="black", fillstyle="none", markersize=6)
    plot.key(ax, "o", "a search's winner", "black", fillstyle="none")
    ax.axvline(span.position(tuned.recommended[flag]), color=plot.GREY, linestyle="--", linewidth=1)
    plot.key(ax, "--", "recommended")


def _flag_axis(ax: Axes, span: Range | Choice, names: Names) -> None:
    if isinstance(span, Choice):
        ticks: list[Value] = list(span.options)
        ax.set_xlim(-0.25, 1.25)
    else:
        ticks = [span.low, *(span.at(share, slack=0.06) for share in (1 / 3, 2 / 3)), span.high]
        if span.scale == LOG and span.high >= 100 * span.low:
            powers = range(math.ceil(math.log10(span.low)), math.floor(math.log10(span.high)) + 1)
            ticks = [float(f"1e{power}") for power in powers[:: math.ceil(len(powers) / 4)]]
        ax.set_xlim(-0.06, 1.06)
    labels = [plot.wrapped(names.value(word_of(tick)), 10) for tick in ticks]
    ax.set_xticks([span.position(tick) for tick in ticks], labels)
