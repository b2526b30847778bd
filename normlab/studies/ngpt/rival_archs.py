"""What does the simplification cost, beside each rival at a rate that is fair to it?"""

import itertools

import pandas as pd
from matplotlib.figure import Figure

from normlab.studies import figures
from normlab.studies.ngpt.reports import VAL_LOSS, run_table
from normlab.studies.runner import Report

_TURN = "turn of h (degrees)"


def gpt_lr(runs: pd.DataFrame) -> Report:
    figure = figures.sweep(runs, "lr", "converged_loss", by="arch")
    return Report(runs, [run_table(runs)], {"figure": figure})


def archs(runs: pd.DataFrame) -> Report:
    names = runs["arch"].mask(runs["arch"] == "gpt", runs["lr"].map("gpt, lr {:g}".format))
    curves = figures.curves(runs, VAL_LOSS, names, titles=runs["size"], skip=0.1)
    angles = _angles(runs.assign(arch=names))
    original = "For `raw_residual`, z0u/sca2 reports about 1.4 at 128 x 4 and 3.1 at 128 x 12."
    return Report(runs, [run_table(runs), original], {"figure": curves, "angles": angles})


def _angles(runs: pd.DataFrame) -> Figure:
    turns = []
    for run in runs.to_dict("records"):
        angles = run["log"].record["outcome"]["angles"] if run["status"] == "finished" else {}
        for layer, sub in itertools.product(range(run["depth"]), ("attention", "mlp")):
            place = {"layer": layer + 1, "sub-module": sub}
            turns.append(run | place | {_TURN: angles.get(f"layers.{layer}.{sub}")})
    figure = figures.sweep(pd.DataFrame(turns), "layer", _TURN, "arch", ["sub-module", "size"])
    figure.axes[0].set(xscale="linear", yscale="linear", ylim=(0, None))
    return figure
