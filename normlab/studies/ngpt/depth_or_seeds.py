"""Do depths differ by more than seeds do?"""

import math

import pandas as pd
from scipy.special import stdtrit

from normlab.studies import figures
from normlab.studies.ngpt.reports import run_table
from normlab.studies.runner import Report
from normlab.support.tables import Row, cell


def least_gap(runs: pd.DataFrame) -> float:
    """The margin of a 95% t-interval on two single runs' difference, from each size's seeds."""
    losses = runs.dropna(subset="converged_loss").groupby("size")["converged_loss"]
    freedom = int((losses.count() - 1).sum())
    squares = (losses.var(ddof=0) * losses.count()).sum()
    return stdtrit(freedom, 0.975) * math.sqrt(2 * squares / freedom) if freedom else math.nan


def report(runs: pd.DataFrame) -> Report:
    is_smallest = runs["size"] == runs["size"].iloc[0]
    groups = {"all": runs, "the smallest": runs[is_smallest], "the others": runs[~is_smallest]}
    page: list[str | list[Row]] = [
        "Two single runs must differ by this gap to be told apart at 95%, given the noise between "
        "seeds, pooled over these sizes.",
        [{"sizes": name, "gap": cell(least_gap(own), ".3f")} for name, own in groups.items()],
        run_table(runs),
    ]
    return Report(runs, page, {"figure": figures.sweep(runs, "depth", "converged_loss", "width")})
