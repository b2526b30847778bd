"""Do depths differ by more than seeds do?"""

import itertools
import math

import pandas as pd
from scipy.special import stdtrit

from normlab.studies.ngpt import figures
from normlab.studies.ngpt.reports import run_table
from normlab.studies.runner import Report
from normlab.support.tables import Row, cell


def seed_noise(runs: pd.DataFrame) -> tuple[float, int]:
    """Converged loss's standard deviation within a size, pooled, and its degrees of freedom."""
    losses = runs.dropna(subset="converged_loss").groupby(["width", "depth"])["converged_loss"]
    freedom = int((losses.count() - 1).sum())
    squares = (losses.var(ddof=0) * losses.count()).sum()
    return math.sqrt(squares / freedom) if freedom else math.nan, freedom


def depth_differences(runs: pd.DataFrame) -> pd.DataFrame:
    """Each deeper size's mean loss less a shallower one's, with the margin of a 95% t-interval."""
    noise, freedom = seed_noise(runs)
    rows = []
    for width, own in runs.dropna(subset="converged_loss").groupby("width"):
        by_depth = own.groupby("depth")["converged_loss"]
        for (shallow, base), (deep, losses) in itertools.combinations(by_depth, 2):
            margin = stdtrit(freedom, 0.975) * noise * math.sqrt(1 / len(base) + 1 / len(losses))
            rows.append((width, shallow, deep, losses.mean() - base.mean(), margin))
    return pd.DataFrame(rows, columns=["width", "shallow", "deep", "difference", "margin"])


def report(runs: pd.DataFrame) -> Report:
    noise, freedom = seed_noise(runs)
    caption = (
        f"Between seeds, converged loss has a standard deviation of {cell(noise, '.4f')}, pooled "
        f"over sizes ({freedom} degrees of freedom). The 95% intervals assume it for all."
    )
    differences: list[Row] = []
    for pair in depth_differences(runs).itertuples():
        row: Row = {"width": pair.width, "depths": f"{pair.deep} less {pair.shallow}"}
        row["difference"] = f"{pair.difference:+.3f} +- {cell(pair.margin, '.3f')}"
        is_past = "yes" if abs(pair.difference) > pair.margin else "no"
        differences.append(row | {"past the noise": is_past if freedom else "-"})
    page = [*run_table(runs), caption, differences]
    return Report(runs, page, {"figure": figures.depth_figure(runs)})
