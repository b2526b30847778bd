"""Where does a learned alpha settle?"""

import math
from typing import Any

import numpy as np
import pandas as pd

from normlab.studies import figures
from normlab.studies.ngpt.reports import run_table
from normlab.studies.runner import Report
from normlab.support.tables import Row, cell


def _mean_alpha(run: Any) -> float:
    gains = run.log.record["outcome"].get("gains", {}) if run.status == "finished" else {}
    return pd.Series(gains, dtype=float).filter(like=".alphas.").abs().mean()


def report(runs: pd.DataFrame) -> Report:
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
    figure = figures.sweep(learned, "depth", "alpha", by="alpha_init")
    return Report(runs, [run_table(runs), caption, settled], {"figure": figure})
