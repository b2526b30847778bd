"""The one rule for a run that has been trained twice, as in two folders or with two budgets."""

from collections.abc import Iterable

import pandas as pd


def is_repeat(runs: pd.DataFrame, keys: Iterable[str]) -> pd.Series:
    """Mark all but one of each set of runs that agree in the `keys`.

    The one that counts has ended, if any has. Among those it is the longest, then one that has a
    record, and then the first.
    """
    logs = runs.reindex(columns=["log"])["log"]  # a user's frame may lack them, or have its own
    merits = pd.DataFrame(
        {
            "has ended": runs["status"] != "unfinished",
            "length": runs["last_step"],
            "has a record": [bool(getattr(log, "record", None)) for log in logs],
        }
    )
    best_first = merits.sort_values(list(merits), ascending=False, kind="stable").index
    return runs.loc[best_first].duplicated(list(dict.fromkeys(keys))).reindex(runs.index)
