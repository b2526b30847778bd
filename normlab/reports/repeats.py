"""The one rule for a run that has been trained twice, as in two folders or with two budgets."""

from collections.abc import Iterable

import pandas as pd


def is_repeat(runs: pd.DataFrame, keys: Iterable[str]) -> pd.Series:
    """Mark all but one of each set of runs that agree in the `keys`.

    The one that counts has ended, if any has. Among those it is the longest, then one that has a
    record, and then the first. But two runs that were asked for in the same way count as equally
    long. To take the longer would be to choose by the result.
    """
    keys = list(dict.fromkeys(keys))
    has_ended = runs["status"] != "unfinished"
    request = [runs[name] for name in (*keys, "steps", "stop_after") if name in runs]
    asked_alike = runs["last_step"].groupby([has_ended, *request], dropna=False, sort=False)
    logs = runs.reindex(columns=["log"])["log"]  # a user's frame may lack them, or have its own
    merits = pd.DataFrame(
        {
            "has ended": has_ended,
            "length": asked_alike.transform("max"),
            "has a record": [bool(getattr(log, "record", None)) for log in logs],
        }
    )
    best_first = merits.sort_values(list(merits), ascending=False, kind="stable").index
    return runs.loc[best_first].duplicated(keys).reindex(runs.index)
