"""Does one run tell whether eps slows it? Score the step share on pairs, beside the timing rule."""

import numpy as np
import pandas as pd

from normlab.knee import intervals, knee
from normlab.knee.sweep_tables import time_cell
from normlab.reports import averages
from normlab.runs.logs import mean_share
from normlab.studies.clamp.predictor_scores import separation
from normlab.support.tables import Row, cell

# As in `normlab.adam`, which needs torch. A test holds them equal.
LOW_SHARE, LOW_CHECKS, EVERY = 0.5, 3, 100
_SLOWED_UNDER = 0.8  # of the mean share before T
_SPIKE = 100  # times the least training loss so far, once that is under _NEAR_ZERO
_NEAR_ZERO = 1e-3
SPIKE_RULE = (
    f"A spike is a logged training loss {_SPIKE} times its least so far, once that is under "
    f"{_NEAR_ZERO:g}. A least loss under 1e-7, which is rounding, counts as 1e-7"
)


def alarm_step(rows: pd.DataFrame) -> float:
    """When `watch_eps` would have warned in this run, or NaN."""
    checks = rows[(rows["step"] % EVERY == 0) & (rows["step"] > 0)]
    low_in_a_row = (checks["step_share"] < LOW_SHARE).rolling(LOW_CHECKS).sum()
    return checks["step"][low_in_a_row == LOW_CHECKS].min()


def spikes(rows: pd.DataFrame) -> tuple[bool, bool]:
    """Whether the training loss jumped from near 0, and whether that cost training accuracy."""
    rows = rows.reindex(columns=["train_loss", "train_acc"])  # older logs may lack them
    least = rows["train_loss"].cummin()
    jumps = (least < _NEAR_ZERO) & (rows["train_loss"] > _SPIKE * least.clip(lower=1e-7))
    return jumps.any(), (jumps & (rows["train_acc"] < 1)).any()


def sections(pairs: pd.DataFrame) -> list[str | list[Row]]:
    """From rows of `knee.timing`, whose logs have the step share."""
    if pairs.empty:
        return []
    below, above = intervals.sides(pairs)
    pairs = pairs[below | above].assign(is_slowed=above)
    pairs["share"] = list(map(mean_share, pairs["log"], pairs["T"]))
    return [
        "## Telling a slowed run from the rest",
        f"A run is slowed if its ratio is at least {knee.KNEE_RATIO}. The searches put most pairs "
        "close to that line, where they are hardest to tell apart. The timing rule needs both runs "
        "of a pair, and the step share only one. The last column is the chance that a slowed run "
        "ranks below another: 0.5 is no use, and 1 tells them apart.",
        _sign_rows(pairs),
        "## The alarm",
        f"`watch_eps` warns after {LOW_CHECKS} shares in a row under {LOW_SHARE}, {EVERY} steps "
        "apart. This replays it on the logs, which end 250 steps after T or at their budget. "
        "That is too soon for most late warnings, so `only after T` is a lower bound.",
        _alarm_rows(pairs),
        "## Spikes",
        f"{SPIKE_RULE}.",
        [spike_row("the studied eps", pairs["log"]), spike_row("eps 1e-16", pairs["log_base"])],
    ]


def late_section(runs: pd.DataFrame) -> list[str | list[Row]]:
    """From runs that go on far past T."""
    rows = []
    for (norm, eps), own in runs[runs["status"] == "finished"].groupby(["norm", "eps"]):
        row = spike_row(f"N = {norm:g}, eps {eps:g}", own["log"])
        steps = averages.with_values(own, "T")["value"]
        row["T"] = ", ".join(map(time_cell, steps, own["censored"]))
        row["warned at"] = ", ".join(cell(alarm_step(log.rows), ".0f") for log in own["log"])
        late = [run.log.rows[run.log.rows["step"] >= run.T] for run in own.itertuples()]
        row["least test_acc after T"] = cell(pd.concat(late)["test_acc"].min(), ".2f")
        rows.append(row)
    about = "Added after the searches: one set-up on both sides of its knee, trained far past T."
    return ["## Long after T", about, rows]


def _sign_rows(pairs: pd.DataFrame) -> list[Row]:
    lateness = pairs["lateness"].astype(float).fillna(np.inf)
    least_grad = pairs["min_grad_rms"] / pairs["eps"]
    signs = {
        f"mean step share before T under {_SLOWED_UNDER}": (pairs["share"], _SLOWED_UNDER),
        f"timing rule: crossing / T under {knee.EARLY}": (lateness, np.nextafter(knee.EARLY, 2)),
        "least grad_rms under a tenth of eps": (least_grad, 0.1),
    }
    slowed = pairs["is_slowed"]
    return [
        {
            "sign": name,
            "slowed runs found": f"{(values[slowed] < limit).sum()} of {slowed.sum()}",
            "others taken for slowed": f"{(values[~slowed] < limit).sum()} of {(~slowed).sum()}",
            "chance": cell(separation(pairs, values), ".2f"),
        }
        for name, (values, limit) in signs.items()
    ]


def _alarm_rows(pairs: pd.DataFrame) -> list[Row]:
    harmless = (pairs["ratio"] <= 1.1) & (pairs["censored"] == 0)
    groups = {
        f"ratio {knee.KNEE_RATIO} or more": pairs[pairs["is_slowed"]],
        f"ratio between 1.1 and {knee.KNEE_RATIO}": pairs[~pairs["is_slowed"] & ~harmless],
        "ratio up to 1.1": pairs[harmless],
        "their baselines at eps 1e-16": pairs.assign(log=pairs["log_base"], T=pairs["T_base"]),
    }
    rows: list[Row] = []
    for name, runs in groups.items():
        steps = pd.Series([alarm_step(log.rows) for log in runs["log"]], runs.index, dtype=float)
        shares = pd.Series(map(mean_share, runs["log"], runs["T"]), dtype=float)
        row: Row = {"runs": name, "count": len(runs), "warned before T": (steps <= runs["T"]).sum()}
        row |= {"only after T": (steps > runs["T"]).sum(), "never": steps.isna().sum()}
        ends = (cell(share, ".2f") for share in (shares.min(), shares.max()))
        rows.append(row | {"mean share before T": " to ".join(ends)})
    return rows


def spike_row(name: str, logs: pd.Series) -> Row:
    found = [spikes(log.rows) for log in logs]
    return {
        "runs": name,
        "count": len(found),
        "with a spike": sum(jumped for jumped, _ in found),
        "that lost training accuracy in it": sum(lost for _, lost in found),
    }
