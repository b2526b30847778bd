"""What does the simplification cost, beside each rival, and where does a learned alpha settle?"""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd

from normlab.reports.sweep_report import Axes, curves
from normlab.studies.ngpt.reports import run_table
from normlab.studies.runner import Report
from normlab.support.tables import Row, cell

_TURN = "turn of h (degrees)"


def archs(runs: pd.DataFrame) -> Report:
    """The archs' table, and the angle by which each sub-module turns the hidden state."""
    names = runs["arch"].mask(runs["arch"] == "gpt", runs["lr"].map("gpt, lr {:g}".format))
    turns = []
    for run in runs.assign(arch=names).to_dict("records"):
        angles = run["log"].record["outcome"]["angles"] if run["status"] == "finished" else {}
        for layer, sub in itertools.product(range(run["depth"]), ("attention", "mlp")):
            place = {"layer": layer + 1, "sub-module": sub}
            turns.append(run | place | {_TURN: angles.get(f"layers.{layer}.{sub}")})
    figure = curves(pd.DataFrame(turns), Axes("layer", _TURN, "arch", ["sub-module", "size"]))
    figure.axes[0].set(xscale="linear", yscale="linear", ylim=(0, None))
    original = "For `raw_residual`, z0u/sca2 reports about 1.4 at 128 x 4 and 3.1 at 128 x 12."
    return Report(runs, [run_table(runs), original], {"angles": figure})


def _mean_alpha(run: Any) -> float:
    gains = run.log.record["outcome"].get("gains", {}) if run.status == "finished" else {}
    return pd.Series(gains, dtype=float).filter(like=".alphas.").abs().mean()


def learned_alpha(runs: pd.DataFrame) -> Report:
    learned = runs[runs["arch"] == "learned_alpha"]
    learned = learned.assign(alpha=list(map(_mean_alpha, learned.itertuples())))
    settled: list[Row] = []
    for start, own in learned.dropna(subset="alpha").groupby("alpha_init"):
        logs = np.log(own[["depth", "alpha"]])
        power = np.polyfit(logs["depth"], logs["alpha"], 1)[0] if len(own) > 1 else math.nan
        for run in own.itertuples():
            row: Row = {"from": start, "depth": run.depth, "alpha": f"{run.alpha:.3f}"}
            row["over 1 / L"] = f"{run.alpha * run.depth:.1f}"
            settled.append(row | {"fitted power of L": cell(power, ".2f")})
    caption = "The mean absolute value of alpha at the end, over sub-modules. "
    caption += "The original study found that it settles near 1 / L."
    return Report(runs, [run_table(runs), caption, settled])
