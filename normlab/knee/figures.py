"""The figure of T against the norm, with each variant's knee and W_c, and its parts."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from normlab.knee import knee
from normlab.knee.sweep_tables import interval_cell
from normlab.reports import plot
from normlab.reports.plot import AQUA, BLUE, ORANGE, YELLOW

_DARK_AQUA = "#1B8A8A"


def knee_figure(runs: pd.DataFrame, knees: pd.DataFrame) -> Figure:
    """`knees` has the rows of width_knees.csv."""
    figure, axes = plot.panels(len(knees) + 1)
    for ax, variant in zip(axes, knees.itertuples(), strict=False):
        own = runs[runs["variant"] == variant.variant]
        wc_99, wc_50, init_norm = (_headline(variant, n) for n in ("wc_99", "wc_50", "init_norm"))
        ax.axvspan(wc_99, wc_50, color=AQUA, alpha=0.25, linewidth=0)
        ax.axvline(init_norm, color=YELLOW, linestyle="--")
        for name, height, colour in (("knee", 0.1, "black"), ("wc_50", 0.04, _DARK_AQUA)):
            ends = getattr(variant, f"{name}_low"), getattr(variant, f"{name}_high")
            ax.plot(ends, [height] * 2, "|-", color=colour, transform=ax.get_xaxis_transform())
        for value, colour in ((variant.baseline_eps, ORANGE), (variant.eps, BLUE)):
            draw_seeds(ax, own[knee.at_eps(own, value)], "T", colour)
        label_variant(ax, variant, "steps to grok, T", runs["T"])
    eps, baseline = knees.iloc[0][["eps", "baseline_eps"]]
    studied = f"eps {eps:g}" if knees["eps"].nunique() == 1 else "the panel's eps"
    keys: list[Line2D | Patch] = [
        Line2D([], [], color=BLUE, label=f"{studied}, a line for each seed"),
        Line2D([], [], color=ORANGE, label=f"eps {baseline:g}, a line for each seed"),
        plot.key("o", "one run"),
    ]
    if (runs["censored"] == 1).any():
        keys.append(plot.key("^", "censored: T is larger"))
    keys += [
        Patch(color=AQUA, alpha=0.25, linewidth=0, label="free run: $W_c$(0.99) to $W_c$(0.5)"),
        Line2D([], [], color=YELLOW, linestyle="--", label="free run: norm at initialisation"),
        Line2D([], [], color="black", linestyle=":", label=f"knee: {knee.KNEE_RATIO}× slower"),
    ]
    for name, colour, words in (("knee", "black", "the knee"), ("wc_50", _DARK_AQUA, "$W_c$(0.5)")):
        if knees[f"{name}_low"].notna().any():
            keys.append(Line2D([], [], color=colour, marker="|", label=f"95% interval of {words}"))
    axes[-1].axis("off")
    axes[-1].legend(handles=keys, loc="center")
    return figure


def draw_seeds(ax: Axes, runs: pd.DataFrame, column: str, colour: str) -> None:
    """A line for each seed. Each has norms of its own, so a mean would join different seeds."""
    norms, steps, censored = runs["N"], runs[column], runs["censored"] == 1
    for _, own in runs[~censored].sort_values("N").groupby("seed"):
        ax.plot(own["N"], own[column], color=colour, linewidth=0.9, alpha=0.7)
    ax.plot(norms[~censored], steps[~censored], "o", color=colour, markersize=3)
    size = 10 if colour == ORANGE else 6  # both show where both eps use up one budget
    ax.plot(norms[censored], steps[censored], "^", color=colour, markersize=size)


def _headline(variant: Any, name: str) -> float:
    """The mean over seeds, where they give an interval."""
    mean = getattr(variant, f"{name}_mean")
    return mean if pd.notna(mean) else getattr(variant, "grid_knee" if name == "knee" else name)


def label_variant(ax: Axes, variant: Any, ylabel: str, all_steps: pd.Series) -> None:
    """Every panel gets the same logarithmic axis of steps, and its own knee."""
    ax.axvline(_headline(variant, "knee"), color="black", linestyle=":", linewidth=1.2)
    found = "knee undecided" if variant.provisional else "no knee"
    if pd.notna(variant.knee_mean):
        found = f"knee {interval_cell(variant, 'knee')}"
    elif pd.notna(variant.grid_knee):
        found = f"grid knee {variant.grid_knee:g}" + ("?" if variant.provisional else "")
    gap = " " if len(variant.variant) <= 8 else "\n"
    sizes = f"(d_hid {variant.d_hid}, d_emb {variant.d_emb})"
    title = f"{plot.wrapped(variant.variant, 32)}{gap}{sizes}\n{found}"
    steps = list(all_steps[all_steps > 0]) or [1]
    ax.set_ylim(min(steps) / 1.25, max(steps) * 1.25)
    ax.set(yscale="log", title=title, xlabel="clamped weight norm, N", ylabel=ylabel)
    plot.plain_log_ticks(ax.yaxis)
