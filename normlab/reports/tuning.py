"""The table of tune.py, and its figure of the trials.

A run's `contender` is a place in `Arms`, and its `point` has a value for each range there.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from normlab.reports import averages, paired, plot, sweep_table
from normlab.reports.sweep_figure import Axes
from normlab.runs.settings import MACHINE_FLAGS
from normlab.runs.where import matching, value_text
from normlab.support.cli import require
from normlab.support.tables import Row

Ranges = Mapping[str, tuple[float, float]]


class Arms(NamedTuple):
    names: pd.DataFrame  # a row of text for each contender: what a pair shares, and last its name
    baseline: str  # a value of that last column
    ranges: Sequence[Ranges]
    unshown: list[list[str]]  # for each, the other fixed settings in which its baseline differs


class Result(NamedTuple):
    rows: list[Row]
    table: pd.DataFrame  # the same, in numbers
    comparison: paired.Comparison | None  # unless there is only one contender


def name_arms(
    settings: Sequence[Mapping[str, Any]], ranges: Sequence[Ranges], versus: str | None
) -> Arms:
    """By as few settings as tell them apart. Those in which baselines differ set up the pairs."""
    spans = [{name: ":".join(map(value_text, own[name])) for name in own} for own in ranges]
    table = pd.DataFrame([{**one, **own} for one, own in zip(settings, spans, strict=True)])
    names, is_baseline = [], pd.Series(table.index == 0)
    if versus:
        name, is_baseline = matching(table, "versus", versus)
        require(table[name][is_baseline].nunique(dropna=False) == 1, "--versus takes one value")
        require(not is_baseline.all(), f"every contender has {versus}; add one that has not")
        names.append(name)
    # Words name a method better than numbers do, and a range names it worst.
    tuned, numbers = {name for own in ranges for name in own}, set(table.select_dtypes("number"))
    others = [name for name in table if name not in MACHINE_FLAGS]
    table = table.map(value_text)
    for name in sorted(others, key=lambda name: (name in tuned, name in numbers)):
        before = len(table[names].drop_duplicates()) if names else 1
        if name not in names and len(table[[*names, name]].drop_duplicates()) > before:
            names.append(name)
    names = names or ["script"]
    require(not table.duplicated(names).any(), "two contenders are the same; remove one of them")

    within = [name for name in names if table[name][is_baseline].nunique() > 1]
    own = [name for name in names if name not in within]
    labels = table[own].agg(", ".join, axis=1)
    unshown = []
    for n, contender in table.iterrows():
        baselines = table[is_baseline & (table[within] == contender[within]).all(axis=1)]
        message = f"no baseline has the {', '.join(within)} of {labels[n]}; let --versus name one"
        require(len(baselines), f"{message} contender, or one for each set-up")
        base = baselines.index[0]
        shared = settings[n].keys() & settings[base].keys() - {*ranges[n], *ranges[base], *names}
        unshown.append([x for x in others if x in shared and contender[x] != table[x][base]])
    table = table[within].assign(**{", ".join(own): labels}).rename(columns=paired.unshadowed)
    return Arms(table, labels[is_baseline].iloc[0], ranges, unshown)


def result(arms: Arms, trials: pd.DataFrame, fresh: pd.DataFrame, y: str) -> Result:
    """Every number comes from the `fresh` runs. The `trials` only give the notes."""
    *within, by = keys = list(arms.names)
    outcomes = list(dict.fromkeys([y, "seed", "T", "censored", "last_step", "status", "T_spacing"]))
    names = arms.names.loc[fresh["contender"]].set_axis(fresh.index)
    runs = averages.with_values(fresh[outcomes].join(names), y)
    if len(arms.names) > 1:
        found = paired.comparison(runs, by, arms.baseline, y, within)
        table, rows = found.arms, sweep_table.effects(found)
    else:
        found, table = None, averages.means(runs, keys, y)
        rows = sweep_table.points(runs, Axes(by, y, None, []))

    shown, about = [], []
    most_trials = trials.groupby("contender")["point"].nunique().max()
    for n, name in enumerate(arms.names.to_dict("records")):
        own, tried = fresh[fresh["contender"] == n], trials[trials["contender"] == n]
        winner = dict(zip(arms.ranges[n], own["point"].iloc[0], strict=True))
        notes = _notes(winner, tried, own, y)
        if 0 < (count := tried["point"].nunique()) < most_trials:
            notes.append(f"only {count} trials")
        if arms.unshown[n]:
            notes.append(f"its baseline has other {', '.join(arms.unshown[n])}")
        note = "; ".join(notes)
        words = ", ".join(f"{flag} {value_text(value)}" for flag, value in winner.items())
        (row,) = (row for row in rows if name.items() <= row.items())
        shown.append(name | {"tuned to": words or "-"} | row | {"note": note or "-"})
        best = {f"best_{flag}": value for flag, value in winner.items()}
        about.append(name | {"trials": count, "note": note} | best)
    if not any(one["note"] for one in about):
        shown = [{key: row[key] for key in row if key != "note"} for row in shown]
    table = pd.DataFrame(about).merge(table, on=keys)
    return Result(shown, table[[*table.columns.drop("note"), "note"]], found)


def _notes(
    winner: Mapping[str, float], trials: pd.DataFrame, fresh: pd.DataFrame, y: str
) -> list[str]:
    runs = trials if len(trials) else fresh
    if (runs["is_bound"] | runs["value"].isna()).all():  # so its winner means nothing
        failure = "never reached the goal" if y == "T" else f"never had a value of {y}"
        return [failure + (" in its trials" if len(trials) else "")]
    notes = []
    points = list(trials["point"].unique())
    for (name, value), tried in zip(winner.items(), zip(*points, strict=True), strict=False):
        if value <= np.quantile(tried, 0.1):
            notes.append(f"{name} at its low edge")
        elif value >= np.quantile(tried, 0.9):
            notes.append(f"{name} at its high edge")
    return notes


def draw_ranges(arms: Arms, trials: pd.DataFrame, fresh: pd.DataFrame, y: str) -> Figure:
    """A panel for each flag that has a range, with every trial's first run."""
    trials = trials.drop_duplicates(["contender", "point"])
    flags = list(dict.fromkeys(name for own in arms.ranges for name in own))
    figure, axes = plot.panels(len(flags), size=(3.5 if len(flags) > 1 else 5.5, 3.2))
    colours, keys = plot.colours(len(arms.names)), []
    for n, own in trials.groupby("contender"):
        name = ", ".join(f"{key} {value}" for key, value in arms.names.loc[n].items())
        keys.append(plot.key("o", plot.wrapped(name, 40), colours[n]))
        winner = fresh["point"][fresh["contender"] == n].iloc[0]
        # Contenders try the same points, so each is drawn smaller than the one that it may cover.
        style: dict[str, Any] = {"color": colours[n], "markersize": 6.5 - 5 * n / len(colours)}
        for place, flag in enumerate(arms.ranges[n]):
            ax, x = axes[flags.index(flag)], own["point"].str[place]
            for marker, some in (("o", ~own["is_bound"]), ("^", own["is_bound"])):
                ax.plot(x[some], own["value"][some], marker, **style)
            lost = x[own["value"].isna()]
            top: Any = {"transform": ax.get_xaxis_transform(), "clip_on": False, "in_layout": False}
            ax.plot(lost, np.ones(len(lost)), "x", **top, **style)
            ax.axvline(winner[place], color=colours[n], linestyle="--", linewidth=1)
    for flag, ax in zip(flags, axes, strict=True):
        ends = [end for own in arms.ranges for end in own.get(flag, ())]
        ax.update_datalim([(end, 1) for end in ends], updatey=False)
        if min(ends) > 0:
            ax.set_xscale("log")
            ax.tick_params("x", which="minor", labelbottom=False)
            if max(ends) <= 50 * min(ends):  # wider, and its labels would touch
                plot.ratio_axis(ax)
        plot.scale_axis(ax.yaxis, trials["value"], is_outcome=True)
        ax.set(xlabel=plot.literal(flag), ylabel="T (steps)" if y == "T" else plot.literal(y))
    keys.append(plot.key("", "the winner", linestyle="--"))
    if trials["is_bound"].any():
        keys.append(plot.key("^", "censored: T is larger"))
    if trials["value"].isna().any():
        keys.append(plot.key("x", "diverged, or no value"))
    figure.legend(handles=keys, loc="outside lower center", ncols=3)
    return figure
