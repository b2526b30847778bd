"""The table and the figure of each control study."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from normlab import plot
from normlab.clamp.analysis import knee
from normlab.clamp.analysis.sweep_tables import bracket_cell, interval_cell, time_cell
from normlab.tables import Row, cell


def knee_row(summary: Any) -> Row:
    """From a `Condition.summary`."""
    ends = [norm for name, norm in summary._asdict().items() if re.match(r"seed\d", name)]
    return {
        "condition": summary.condition,
        "knee": interval_cell(summary, "knee"),
        "by seed": ", ".join(map(bracket_cell, ends[::2], ends[1::2])),
        "W_c(0.5)": interval_cell(summary, "wc_50"),
        "knee/W_c(0.5)": interval_cell(summary, "knee_over_wc_50", ".2f"),
        "logit_std at the knee": cell(summary.high_logit_std, ".1f"),
    }


def knee_figure(summaries: pd.DataFrame, pairs: Sequence[pd.DataFrame]) -> Figure:
    """Each pair's slow-down, and each condition's knee beside its W_c."""
    figure, (left, right) = plot.panels(2, size=(4.2, 3.4))
    left.axhline(knee.KNEE_RATIO, color=plot.GREY, linestyle=":")
    drawn: dict[tuple[str, ...], list[str]] = {}  # conditions may share their clamped runs
    for name, own in zip(summaries["condition"], pairs, strict=True):
        drawn.setdefault(tuple(own["tag"]), []).append(name)
    by_name = dict(zip(summaries["condition"], pairs, strict=True))
    for names, colour in zip(drawn.values(), plot.colours(len(drawn)), strict=True):
        own = by_name[names[0]]
        left.plot([], [], "o", color=colour, markersize=4, label=", ".join(names))
        for _, seed in own.groupby("seed"):
            left.plot(seed["N"], seed["ratio"], color=colour, linewidth=0.6, alpha=0.5)
        for bound, marker in (("exact", "o"), ("lower", "^"), ("upper", "v")):
            some = own[own["bound"] == bound]
            left.plot(some["N"], some["ratio"], marker, color=colour, markersize=3.5)
    left.plot([], [], "^", color=plot.GREY, markersize=4, label="a lower bound")
    left.set(xlabel="clamped weight norm, N", ylabel="slow-down, T / T(eps 1e-16), by seed")

    places = pd.Series(range(len(summaries)), summaries.index)
    _error_bars(right, places - 0.08, summaries, "knee", "s", color="black", label="knee")
    _error_bars(right, places + 0.08, summaries, "wc_50", "D", color=plot.AQUA, label="$W_c$(0.5)")
    for place in places[summaries["knee_mean"].isna()]:
        right.text(
            place,
            0.02,
            "no knee\nfound",
            ha="center",
            va="bottom",
            transform=right.get_xaxis_transform(),
        )
    right.set_xticks(places, summaries["condition"])
    right.set(xlim=(-0.5, len(places) - 0.5), ylabel="weight norm (mean and 95% interval)")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def _error_bars(
    ax: Axes, x: pd.Series, table: pd.DataFrame, name: str, marker: str, **style: Any
) -> None:
    mean, low, high = (table[f"{name}_{end}"] for end in ("mean", "low", "high"))
    ax.errorbar(x, mean, [mean - low, high - mean], fmt=marker, markersize=4, capsize=2, **style)


def median_cell(runs: pd.DataFrame) -> str:
    """A bound if a censored run is at or under the middle."""
    if runs.empty or runs["T"].isna().any():
        return "-"
    lower_half = runs.sort_values(["T", "censored"]).head(len(runs) // 2 + 1)
    return time_cell(runs["T"].median(), lower_half["censored"].any())


def arm_row(name: str, runs: pd.DataFrame) -> Row:
    """From one arm's runs, a row per seed."""
    times = [time_cell(run.T, run.censored == 1) for run in runs.itertuples()]
    row: Row = {"arm": name, "T by seed": ", ".join(times), "median T": median_cell(runs)}
    median, low, high = runs.iloc[0][["published", "published_low", "published_high"]]
    if pd.notna(median):
        known = row["median T"] != "-"
        inside = low <= runs["T"].median() <= high and ">" not in str(row["median T"])
        row["published median"] = f"{median:.0f}"
        row["published range"] = f"{low:.0f} to {high:.0f}"
        row["inside it"] = ("yes" if inside else "no") if known else "-"
    return row


def arm_figure(runs: pd.DataFrame) -> Figure:
    arms = list(dict.fromkeys(runs["arm"]))
    figure, (ax,) = plot.panels(1, size=(6.0, 1.2 + 0.4 * len(arms)))
    y = runs["arm"].map(arms.index) + 0.12 * (runs["seed"] - runs["seed"].mean())
    if len(published := runs.dropna(subset="published").drop_duplicates("arm")):
        places, low = published["arm"].map(arms.index), published["published_low"]
        label = "the published seeds' range"
        ax.barh(places, published["published_high"] - low, 0.6, low, color="#cccccc", label=label)
    for censored, marker, label in ((0, "o", "one seed"), (1, ">", "censored: T is larger")):
        if (some := runs["censored"] == censored).any():
            ax.plot(runs["T"][some], y[some], marker, color=plot.BLUE, markersize=4, label=label)
    ax.set_yticks(range(len(arms)), arms)
    ax.set(xlabel="steps to grok, T", xlim=(0, None), ylim=(len(arms) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=3)
    return figure
