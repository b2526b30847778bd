"""The two kinds of control study, each with its table and figure."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from normlab.knee import knee
from normlab.knee.conditions import Condition
from normlab.knee.search import Changes
from normlab.knee.sweep_tables import bracket_cell, interval_cell, time_cell
from normlab.reports import averages, plot
from normlab.studies.clamp.by_variant import sweep_of
from normlab.studies.runner import Report, Runs, Study
from normlab.support.tables import Row, cell

_SEEDS = range(3)
_PUBLISHED = ["published", "published_low", "published_high"]


class Arm(NamedTuple):
    """Runs at one setting, for their T alone."""

    name: str
    changes: Changes
    published: tuple[float | None, ...] = (None, None, None)  # T's median, least and largest


def knees(question: str, conditions: Sequence[Condition]) -> Study:
    """A study that finds each condition's knee and W_c."""

    def needs(so_far: Runs) -> list[Changes]:
        return [run for condition in conditions for run in condition.next_runs(sweep_of(so_far))]

    def report(so_far: Runs) -> Report:
        runs = sweep_of(so_far)
        table = pd.DataFrame(condition.summary(runs) for condition in conditions)
        figure = _knee_figure(table, conditions, runs)
        own = pd.concat(part[["folder"]] for one in conditions for part in one.runs(runs))
        rows = [_knee_row(summary) for summary in table.itertuples()]
        return Report(own, [rows], {"figure": figure}, {"table": table})

    return Study(question, needs, report)


def times(question: str, arms: Sequence[Arm]) -> Study:
    """A study that measures each arm's T, with three seeds."""
    wanted = [arm.changes | {"seed": seed} for arm in arms for seed in _SEEDS]

    def report(so_far: Runs) -> Report:
        runs = pd.concat(_arm_runs(arm, so_far) for arm in arms).reset_index(drop=True)
        table = runs[["arm", "seed", *_PUBLISHED, "tag", "status", "T", "censored"]]
        rows = [_arm_row(arm, own) for arm, own in table.groupby("arm", sort=False)]
        return Report(runs, [rows], {"figure": _arm_figure(table)}, {"table": table})

    return Study(question, lambda _: wanted, report)


def _arm_runs(arm: Arm, so_far: Runs) -> pd.DataFrame:
    """A row for each seed. A censored run's T is its last step, and an unfinished one has none."""
    runs = so_far.of(arm.changes | {"seed": seed} for seed in _SEEDS)
    censored = runs["censored"].astype(float).where(runs["status"] == "finished")
    runs = runs.assign(T=averages.with_values(runs, "T")["value"], censored=censored)
    return runs.assign(arm=arm.name, **dict(zip(_PUBLISHED, arm.published, strict=True)))


def _knee_row(summary: Any) -> Row:
    """From a `Condition.summary`."""
    ends = [norm for name, norm in summary._asdict().items() if re.match(r"seed\d", name)]
    return {
        "set-up": summary.condition,
        "knee": interval_cell(summary, "knee"),
        "by seed": ", ".join(map(bracket_cell, ends[::2], ends[1::2])),
        "W_c(0.5)": interval_cell(summary, "wc_50"),
        "knee/W_c(0.5)": interval_cell(summary, "knee_over_wc_50", ".2f"),
        "logit_std at the knee": cell(summary.high_logit_std, ".1f"),
    }


def _knee_figure(
    summaries: pd.DataFrame, conditions: Sequence[Condition], runs: pd.DataFrame
) -> Figure:
    """Each pair's ratio, and each condition's knee beside its W_c."""
    figure, (left, right) = plot.panels(2, size=(4.2, 3.4))
    left.axhline(knee.KNEE_RATIO, color=plot.GREY, linestyle=":")
    # Conditions that differ only in their free runs share one knee, which is drawn once.
    sharing: dict[tuple[str, float, float, int], list[int]] = {}
    for place, one in enumerate(conditions):
        sharing.setdefault((one.variant, one.eps, one.highest, one.seeds), []).append(place)
    for places, colour in zip(sharing.values(), plot.colours(len(sharing)), strict=True):
        own = conditions[places[0]].pairs(runs)
        label = ", ".join(conditions[place].name for place in places)
        left.plot([], [], "o", color=colour, markersize=4, label=plot.literal(label))
        for _, seed in own.groupby("seed"):
            left.plot(seed["N"], seed["ratio"], color=colour, linewidth=0.6, alpha=0.5)
        for bound, marker in (("exact", "o"), ("lower", "^"), ("upper", "v")):
            some = own[own["bound"] == bound]
            left.plot(some["N"], some["ratio"], marker, color=colour, markersize=3.5)
    left.plot([], [], "^", color=plot.GREY, markersize=4, label="a lower bound")
    left.set(xlabel="clamped weight norm, N", ylabel="ratio, T / T(eps 1e-16), by seed")

    for places in sharing.values():
        summary = summaries.iloc[places[0]]
        if pd.isna(summary["knee_mean"]):
            is_undecided = any(conditions[place].next_runs(runs) for place in places)
            words = "knee\nundecided" if is_undecided else "no knee\nfound"
            at_foot = right.get_xaxis_transform()
            right.text(places[0], 0.02, words, ha="center", va="bottom", transform=at_foot)
        elif len(places) > 1:
            ends = [places[0] - 0.4, places[-1] + 0.4]
            low, high = summary["knee_low"], summary["knee_high"]
            right.fill_between(ends, low, high, color="black", alpha=0.12, linewidth=0)
            right.plot(ends, [summary["knee_mean"]] * 2, color="black", label="their one knee")
    alone = summaries.iloc[[places[0] for places in sharing.values() if len(places) == 1]]
    if len(alone):
        _error_bars(right, alone, "knee", -0.08, fmt="s", color="black", label="knee")
    _error_bars(right, summaries, "wc_50", 0.08, fmt="D", color=plot.AQUA, label="$W_c$(0.5)")
    right.set_xticks(summaries.index, [plot.wrapped(name, 12) for name in summaries["condition"]])
    right.set(xlim=(-0.5, len(summaries) - 0.5), ylabel="weight norm (mean and 95% interval)")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def _error_bars(ax: Axes, table: pd.DataFrame, name: str, shift: float, **style: Any) -> None:
    mean, low, high = (table[f"{name}_{end}"] for end in ("mean", "low", "high"))
    places = table.index + shift
    ax.errorbar(places, mean, [mean - low, high - mean], markersize=4, capsize=2, **style)


def _median_cell(runs: pd.DataFrame) -> str:
    """A bound if a censored run is at or under the middle."""
    if runs.empty or runs["T"].isna().any():
        return "-"
    lower_half = runs.sort_values(["T", "censored"]).head(len(runs) // 2 + 1)
    return time_cell(runs["T"].median(), lower_half["censored"].any())


def _arm_row(name: str, runs: pd.DataFrame) -> Row:
    """From one arm's runs, a row per seed."""
    times = [time_cell(run.T, run.censored == 1) for run in runs.itertuples()]
    row: Row = {"set-up": name, "T by seed": ", ".join(times), "median T": _median_cell(runs)}
    median, low, high = runs.iloc[0][_PUBLISHED]
    if pd.notna(median):
        known = row["median T"] != "-"
        inside = low <= runs["T"].median() <= high and ">" not in str(row["median T"])
        row["published median"] = f"{median:.0f}"
        row["published range"] = f"{low:.0f} to {high:.0f}"
        row["inside it"] = ("yes" if inside else "no") if known else "-"
    return row


def _arm_figure(runs: pd.DataFrame) -> Figure:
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
    if ax.lines or ax.patches:
        figure.legend(loc="outside lower center", ncols=3)
    return figure
