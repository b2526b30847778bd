"""What one nGPT log says: its converged loss, and how near it came to a spike. Free of torch."""

from typing import Any

import numpy as np
import pandas as pd

from normlab.runs.logs import Log
from normlab.support.cli import require

LOSSES = ["train_loss", "val_loss", "max_train_loss"]
CONVERGED_EPOCHS = 10
VAL_RISE_EPOCHS = 3


def outcome(log: Log) -> dict[str, Any]:
    """The run's status and, if it has finished, its `measure`."""
    lacking = ", ".join(name for name in LOSSES if name not in log.rows)
    require(not lacking or log.rows.empty, f"lacks {lacking}")
    if log.state != "finished" or not log.record:
        return {"status": log.state}
    if not np.isfinite(log.rows[LOSSES]).all(axis=None):
        return {"status": "diverged"}
    recorded = isinstance(log.record["outcome"].get("bigram_loss"), float)
    require(recorded, "has a record that lacks its bigram_loss")
    return {"status": log.state} | measure(log.rows)


def measure(rows: pd.DataFrame) -> dict[str, float]:
    """A finished run's converged loss, and how near it came to a spike."""
    recent_best = rows["val_loss"].shift().rolling(VAL_RISE_EPOCHS, min_periods=1).min()
    return {
        "converged_loss": rows["val_loss"].tail(CONVERGED_EPOCHS).mean(skipna=False),
        "converged_train_loss": rows["train_loss"].tail(CONVERGED_EPOCHS).mean(skipna=False),
        "least_val_loss": rows["val_loss"].min(),
        "val_rise": (rows["val_loss"] - recent_best).max(),
        "train_jump": (rows["max_train_loss"] - rows["train_loss"].shift()).max(),
    }
