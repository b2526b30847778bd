"""What one nGPT log says: its converged loss, and how near it came to a spike. Free of torch."""

from typing import Any

import numpy as np
import pandas as pd

from normlab.runs.logs import Log
from normlab.support.cli import require

LOSSES = ["train_loss", "val_loss", "max_train_loss"]
_OVERFITTED = 0.05  # nats above the least val_loss
_RISE_STRETCHES = 3  # within which a rise of `val_loss` counts toward a spike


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
    late = rows[rows["step"] > 0.9 * rows["step"].max()]
    stretches = _in_stretches(rows)
    length = _stretch_length(rows)
    row_gap = rows["step"].max() / len(rows)
    recent = max(1, int(_RISE_STRETCHES * min(1, length / row_gap)))
    recent_best = stretches["val_loss"].shift().rolling(recent, min_periods=1).min()
    return {
        "converged_loss": late["val_loss"].mean(skipna=False),
        "converged_train_loss": late["train_loss"].mean(skipna=False),
        "least_val_loss": stretches["val_loss"].min(),
        "val_rise": (stretches["val_loss"] - recent_best).max(),
        "train_jump": (stretches["max_train_loss"] - stretches["train_loss"].shift()).max(),
        "could_miss_a_spike": row_gap > _RISE_STRETCHES * length,
    }


def overfitting_note(rows: pd.DataFrame) -> str:
    """Empty, unless the log's `val_loss` rose again while its training loss kept falling."""
    rows = _in_stretches(rows)
    best = rows.loc[rows["val_loss"].idxmin()]
    last = rows.iloc[-1]
    if last.val_loss <= best.val_loss + _OVERFITTED or last.train_loss >= best.train_loss:
        return ""
    return (
        f"; it overfitted from epoch {best.epoch:.0f}, where val_loss was {best.val_loss:.4f} "
        "(try more text or fewer --epochs, unless the text's held-out end is unlike the rest)"
    )


def _stretch_length(rows: pd.DataFrame) -> float:
    return max(10, rows["step"].max() / 100)


def _in_stretches(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each hundredth of the run, or ten steps, so that denser logs say the same."""
    stretch = np.ceil(rows["step"] / _stretch_length(rows)).rename("stretch")
    how = dict.fromkeys(rows, "last") | {"train_loss": "mean", "max_train_loss": "max"}
    return rows.groupby(stretch).agg(how).reset_index(drop=True)
