"""Does alpha = 1 / L hold beyond the grid?"""

import pandas as pd

from normlab.studies import figures
from normlab.studies.ngpt.reports import BOTH_LOSSES, run_table
from normlab.studies.runner import Report


def report(runs: pd.DataFrame) -> Report:
    """Training loss beside validation loss, which tells overfitting from instability."""
    figure = figures.curves(runs, BOTH_LOSSES, names=runs["size"], skip=0.1)
    return Report(runs, [run_table(runs)], {"figure": figure})
