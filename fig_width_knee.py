"""Show the knee, and whether the moment at which the gradient sinks under eps explains it.

    python fig_width_knee.py --format pdf

Reads the tables that width_summarize.py wrote, and draws fig_width_knee and fig_width_timing.
"""

import normlab.support.startup

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from normlab.knee import knee
from normlab.knee.figures import draw_seeds, knee_figure, label_variant
from normlab.knee.intervals import SCALES, Interval
from normlab.knee.sweep import read_result
from normlab.reports import plot
from normlab.reports.output import beside
from normlab.reports.plot import BLUE, GREY, ORANGE
from normlab.support.cli import Argv, command, parse_flags, require

_RUN_COLUMNS = ["N", "eps", "seed", "T", "censored", "min_grad_rms", "step_grad_cross"]
_KNEE_COLUMNS = ["d_hid", "d_emb", "init_norm", "wc_50", "wc_99", "grid_knee", "provisional"]
_KNEE_COLUMNS += [column for name in ("knee", *SCALES) for column in Interval().columns(name)]


@dataclass(frozen=True)
class Flags:
    """Draw the width sweep's figures from its tables."""

    log_dir: tuple[Path, ...] = ()
    """The folders that width_summarize.py was given. Unless given: logs."""
    out_dir: Path | None = None
    """Where the figures go. Unless given: beside the summary's tables, which may lie here."""
    format: plot.Format = "png"
    """The figures' file format."""


def _timing_figure(runs: pd.DataFrame, knees: pd.DataFrame) -> Figure:
    eps, baseline = knees.iloc[0][["eps", "baseline_eps"]]
    figure, axes = plot.panels(len(knees) + 1)
    pairs = knee.timing(runs, eps, baseline)
    _draw_rule(axes[0], pairs[pairs["logged"] & pairs["ratio"].notna()], baseline)
    for ax, variant in zip(axes[1:], knees.itertuples(), strict=True):
        own = runs[runs["variant"] == variant.variant]
        crossed = own[knee.at_eps(own, eps) & own["step_grad_cross"].notna()]
        base = own[knee.at_eps(own, baseline)]
        draw_seeds(ax, base, "T", ORANGE)
        draw_seeds(ax, crossed.assign(censored=0), "step_grad_cross", BLUE)
        label_variant(
            ax,
            variant,
            "step",
            pd.concat([runs["T"][knee.at_eps(runs, baseline)], runs["step_grad_cross"]]),
        )
    handles = [
        plot.key("o", f"crossing: grad_rms < {eps / 10:g} at eps {eps:g}", BLUE, linestyle="-"),
        plot.key("o", f"T at eps {baseline:g}", ORANGE, linestyle="-"),
        Line2D([], [], color="black", linestyle=":", label="knee"),
        plot.key("^", "censored: T is larger"),
        plot.key("o", "open: the ratio is a bound", fillstyle="none"),
        Patch(color=GREY, alpha=0.12, linewidth=0, label="where the timing rule expects runs"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return figure


def _draw_rule(ax: Axes, pairs: pd.DataFrame, baseline: float) -> None:
    """Slow-down against how late the gradient crossed; runs that never did stand at the right."""
    lateness = pd.concat([pairs["lateness"], pd.Series([0.75, 1.25])])
    left, latest = lateness.min() - 0.05, lateness.max()
    never = latest + 0.2 * (latest - left)
    right = never + 0.08 * (latest - left)
    styles = zip(itertools.cycle(plot.PALETTE), itertools.cycle("osDPX*"))
    for (name, own), (colour, marker) in zip(
        pairs.groupby("variant", sort=False), styles, strict=False
    ):
        faces = [colour if bound == "exact" else "none" for bound in own["bound"]]
        x = own["lateness"].fillna(never)
        ax.scatter(
            x, own["ratio"], 14, marker=marker, facecolors=faces, edgecolors=colour, linewidths=0.8
        )
        ax.plot([], [], marker, color=colour, markersize=4, label=plot.wrapped(name, 24))
    top = 1.08 * max([3, *pairs["ratio"]])
    ax.fill_between(
        [left, knee.EARLY], knee.EARLY_RATIO, top, color=GREY, alpha=0.12, linewidth=0, zorder=0
    )
    ax.fill_between(
        [knee.LATE, right], 0, knee.LATE_RATIO, color=GREY, alpha=0.12, linewidth=0, zorder=0
    )
    ticks = [tick for tick in ax.get_xticks() if left <= tick <= latest]
    ax.set_xticks([*ticks, never], [*(f"{tick:g}" for tick in ticks), "never"])
    ax.set(
        xlim=(left, right),
        ylim=(0, top),
        title="all set-ups",
        ylabel=f"ratio, T / T({baseline:g})",
    )
    ax.set_xlabel(f"crossing / T({baseline:g})")
    if len(pairs):
        # Long names would hide the points, or the next panel.
        are_short = pairs["variant"].str.len().max() <= 10 and pairs["variant"].nunique() <= 8
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.25)}
        place: dict[str, Any] = {"loc": "upper right"} if are_short else below
        ax.legend(handletextpad=0, frameon=True, **place)


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    source, output = beside("width_knees.csv", flags.out_dir, flags.log_dir)
    runs = read_result(source / "width_dose_response.csv", _RUN_COLUMNS)
    knees = read_result(source / "width_knees.csv", [*_KNEE_COLUMNS, "eps", "baseline_eps"])
    knees = knees[knees["variant"].isin(runs["variant"])]  # a free run alone has nothing to draw
    require(len(knees), f"the tables in {source} hold no finished clamped run")
    for name, draw in (("fig_width_knee", knee_figure), ("fig_width_timing", _timing_figure)):
        output.save(draw(runs, knees), name, flags.format)


if __name__ == "__main__":
    sys.exit(main())
