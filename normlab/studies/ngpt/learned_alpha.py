"""Where does a learned alpha settle?"""

import math

import numpy as np
import pandas as pd

from normlab.reports import plot
from normlab.studies.ngpt.reports import run_table
from normlab.studies.runner import Report
from normlab.support.tables import Row, cell


def _alphas(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each learned alpha of each finished run."""
    rows = [
        (run.alpha_init, run.depth, ("attention", "mlp")[int(name[-1])], value)
        for run in runs[runs["status"] == "finished"].itertuples()
        for name, value in run.log.record["outcome"].get("gains", {}).items()
        if ".alphas." in name
    ]
    return pd.DataFrame(rows, columns=["alpha_init", "depth", "sub", "alpha"])


def depth_exponent(alphas: pd.DataFrame) -> float:
    """The power of the depth that fits the mean absolute alpha best."""
    means = alphas["alpha"].abs().groupby(alphas["depth"]).mean()
    return np.polyfit(np.log(means.index), np.log(means), 1)[0] if len(means) > 1 else math.nan


def report(runs: pd.DataFrame) -> Report:
    alphas, depths = _alphas(runs), runs["depth"].drop_duplicates().sort_values()
    figure, (ax,) = plot.panels(1, size=(5.5, 3.4))
    ax.plot(depths, 1 / depths, "--", color=plot.GREY, label="1 / L")
    settled: list[Row] = []
    for n, (start, own) in enumerate(alphas.groupby("alpha_init")):
        sizes, colour = own["alpha"].abs(), plot.PALETTE[n]
        means, power = sizes.groupby(own["depth"]).mean(), depth_exponent(own)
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
    caption = "The absolute value of alpha at the end, over sub-modules. "
    caption += "The original study found that it settles near 1 / L."
    return Report(runs, [*run_table(runs), caption, settled], {"figure": figure})
