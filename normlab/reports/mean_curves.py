"""The mean of several runs' curves, which is always a mean of them all. Pure functions."""

import numpy as np
import pandas as pd

from normlab.reports.averages import searches_of, standard_errors_in_margin
from normlab.runs.logs import Log


def mean_curve(runs: pd.DataFrame, column: str) -> pd.DataFrame:
    """The `mean` of a logged column by step, and its 95% interval from `low` to `high`.

    `runs` has each one's `log` and `status`. Past its end, a run that has finished counts at its
    last value, which `is_held` marks. A run that has not finished ends the curve, since from there
    on the mean would be that of the survivors.
    """
    curves = [_logged(log, column) for log in runs["log"]]
    if any(curve.empty for curve in curves):
        return pd.DataFrame()
    ends = np.array([curve.index[-1] for curve in curves])
    has_stopped = (runs["status"].notna() & (runs["status"] != "finished")).to_numpy()
    first = max(curve.index[0] for curve in curves)
    last = min([ends.max(), *ends[has_stopped]])
    steps = np.unique(np.concatenate([curve.index for curve in curves]))
    steps = steps[(first <= steps) & (steps <= last)]

    values = pd.DataFrame([np.interp(steps, one.index, one) for one in curves], runs.index, steps)
    if (searches := searches_of(runs)) is not None:
        values = values.groupby(searches).mean()
    mean = values.mean()
    margin = standard_errors_in_margin(len(values)) * values.sem()
    ends_of_interval = {"low": mean - margin, "high": mean + margin}
    return pd.DataFrame({"mean": mean, **ends_of_interval, "is_held": steps > ends.min()})


def _logged(log: Log | float, column: str) -> pd.Series:
    """A run's finite values, by step. One that failed has no log."""
    if not isinstance(log, Log) or column not in log.rows:
        return pd.Series([], dtype=float)
    values = log.rows.set_index("step")[column]
    return values[np.isfinite(values)]
