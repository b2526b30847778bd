"""The tables and figures of each nGPT control study, from its runs and their logs by tag."""

from collections.abc import Mapping
from typing import NamedTuple, get_args

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from normlab import plot
from normlab.ngpt.analysis import estimates, figures
from normlab.ngpt.settings import Arch
from normlab.tables import Row, cell

Logs = Mapping[str, pd.DataFrame]

_COLOURS = dict(zip(get_args(Arch), plot.PALETTE, strict=False))
_LOSS = "loss (nats per character)"
_BASELINES = {
    "over_simple": "seed 0 of the simple arch at the same size",
    "over_smaller": "the best other size here that is no wider and no deeper",
}
_AFTER_WARMUP = "epoch > epoch.max() / 10"


class Report(NamedTuple):
    tables: dict[str, list[Row]]  # by caption
    figures: dict[str, Figure]  # by file name


def _run_table(
    runs: pd.DataFrame, *settings: str, gap: str = "over_simple"
) -> dict[str, list[Row]]:
    rows: list[Row] = [
        {
            "size": f"{run.width} x {run.depth}",
            **{name: getattr(run, name) for name in settings},
            "nparam": cell(run.nparam, ",.0f"),
            "converged loss": cell(run.converged_loss, ".3f"),
            "least val_loss": cell(run.least_val_loss, ".3f"),
            "training loss": cell(run.converged_train_loss, ".3f"),
            gap.replace("_", " "): cell(getattr(run, gap), "+.3f"),
            "verdict": run.verdict,
        }
        for run in runs.itertuples()
    ]
    return {f"The runs. `{gap.replace('_', ' ')}` is against {_BASELINES[gap]}.": rows}


def gpt_lr(runs: pd.DataFrame, _: Logs) -> Report:
    figure, (ax,) = plot.panels(1, size=(4.5, 3.2))
    gpt = runs[runs["arch"] == "gpt"]
    ax.plot(gpt["lr"], gpt["converged_loss"], "o-", color=_COLOURS["gpt"], label="gpt")
    for run in runs[runs["arch"] == "simple"].itertuples():
        ax.plot(run.lr, run.converged_loss, "s", color=_COLOURS["simple"], label="simple")
    ax.set(xscale="log", xlim=(runs["lr"].min() / 2, runs["lr"].max() * 2))
    ax.set(xlabel="peak learning rate", ylabel=f"converged {_LOSS}")
    figure.legend(loc="outside lower center", ncols=2)
    return Report(_run_table(runs, "arch", "lr"), {"figure": figure})


def archs(runs: pd.DataFrame, logs: Logs) -> Report:
    repeats = runs.duplicated(["width", "depth", "arch"])
    runs = runs.assign(line=repeats.map({False: "-", True: "--"}))
    sizes = list(runs.groupby(["width", "depth"]))
    curves, axes = plot.panels(len(sizes), size=(3.4, 3.2))
    angles, both = plot.panels(2 * len(sizes), len(sizes), size=(3.4, 2.6))
    for n, ((width, depth), own) in enumerate(sizes):
        for run in own[own["tag"].isin(logs)].itertuples():
            rows = logs[run.tag].query(_AFTER_WARMUP)
            axes[n].plot("step", "val_loss", run.line, data=rows, color=_COLOURS[run.arch])
        axes[n].set(title=f"{width} x {depth}", xlabel="step, after the warm-up")
        axes[n].set(ylabel=f"validation {_LOSS}")
        layers = range(1, depth + 1)
        for ax, sub in zip(both[n :: len(sizes)], ("attention", "mlp"), strict=True):
            for run in own.dropna(subset="angles").itertuples():
                turns = [run.angles[f"layers.{layer - 1}.{sub}"] for layer in layers]
                ax.plot(layers, turns, f"o{run.line}", color=_COLOURS[run.arch], markersize=3)
            ax.set(title=f"{width} x {depth}, {sub}", xlabel="layer", xticks=layers)
            ax.set(ylabel="turn of h (degrees)", ylim=(0, None))
    keys = [
        Line2D(
            [],
            [],
            color=_COLOURS[run.arch],
            linestyle=run.line,
            label=run.arch + (run.arch == "gpt") * f", lr {run.lr:g}",
        )
        for run in runs.drop_duplicates(["arch", "line"]).itertuples()
    ]
    for figure in (curves, angles):
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return Report(_run_table(runs, "arch", "lr"), {"figure": curves, "angles": angles})


def alpha(runs: pd.DataFrame, _: Logs) -> Report:
    alphas, depths = estimates.alphas(runs), runs["depth"].drop_duplicates().sort_values()
    figure, (ax,) = plot.panels(1, size=(5.5, 3.4))
    ax.plot(depths, 1 / depths, "--", color=plot.GREY, label="1 / L")
    settled: list[Row] = []
    for n, (start, own) in enumerate(alphas.groupby("alpha_init")):
        sizes, colour = own["alpha"].abs(), plot.PALETTE[n]
        means, power = sizes.groupby(own["depth"]).mean(), estimates.depth_exponent(own)
        ax.plot(own["depth"] * (0.98 + 0.04 * n), sizes, ".", color=colour, markersize=3, alpha=0.5)
        ax.plot(means, "o-", color=colour, label=f"mean, from {start:g}: $L^{{{power:.2f}}}$")
        for depth, there in sizes.groupby(own["depth"]):
            by_sub = there.groupby(own["sub"]).mean()
            row = {"from": start, "depth": depth, "1 / L": f"{1 / depth:.3f}"}
            row |= {
                name: f"{value:.3f}" for name, value in {"mean": there.mean(), **by_sub}.items()
            }
            row["range"] = f"{there.min():.3f} to {there.max():.3f}"
            settled.append(row | {"fitted power of L": cell(power, ".2f")})
    ax.set(xscale="log", yscale="log")  # on which a power is a slope
    ax.set(xlabel="depth, L", ylabel="learned alpha (a dot per sub-module)")
    ax.minorticks_off()
    for axis, ticks in ((ax.xaxis, list(depths)), (ax.yaxis, [0.05, 0.1, 0.2, 0.5, 1])):
        axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
    figure.legend(loc="outside right center")
    caption = "The absolute value of alpha at the end, over sub-modules."
    runs = runs.assign(
        alpha_init=runs["alpha_init"].astype(str).mask(runs["arch"] == "simple", "-")
    )
    return Report(_run_table(runs, "arch", "alpha_init") | {caption: settled}, {"figure": figure})


def seeds(runs: pd.DataFrame, _: Logs) -> Report:
    noise, freedom = estimates.seed_noise(runs)
    caption = (
        f"Between seeds, converged loss has a standard deviation of {cell(noise, '.4f')}, pooled "
        f"over sizes ({freedom} degrees of freedom). The 95% intervals assume it for all."
    )
    differences: list[Row] = [
        {
            "width": row.width,
            "depths": f"{row.deep} less {row.shallow}",
            "difference": f"{row.difference:+.3f} +- {cell(row.margin, '.3f')}",
            "past the noise": "-"
            if not freedom
            else ("no", "yes")[abs(row.difference) > row.margin],
        }
        for row in estimates.depth_differences(runs).itertuples()
    ]
    tables = _run_table(runs, "seed") | {caption: differences}
    return Report(tables, {"figure": figures.depth_figure(runs)})


def scale(runs: pd.DataFrame, logs: Logs) -> Report:
    """Training loss beside validation loss, which tells overfitting from instability."""
    figure, axes = plot.panels(2, size=(3.8, 3.2))
    for run, colour in zip(runs[runs["tag"].isin(logs)].itertuples(), plot.PALETTE, strict=False):
        rows = logs[run.tag].query(_AFTER_WARMUP)
        axes[0].plot(rows["step"], rows["train_loss"], color=colour)
        axes[1].plot(
            "step", "val_loss", data=rows, color=colour, label=f"{run.width} x {run.depth}"
        )
    for ax, name in zip(axes, ("training", "validation"), strict=True):
        ax.set(xlabel="step, after the warm-up", ylabel=f"{name} {_LOSS}")
    axes[1].sharey(axes[0])
    axes[0].autoscale()
    if axes[1].lines:
        figure.legend(loc="outside lower center", ncols=5)
    runs = runs.assign(over_smaller=estimates.over_best_smaller(runs))
    return Report(_run_table(runs, gap="over_smaller"), {"figure": figure})
