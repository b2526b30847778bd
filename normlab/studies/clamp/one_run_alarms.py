"""Does one run tell whether eps slows it? Replay `watch_eps` on logs, and find their spikes."""

import pandas as pd

from normlab.knee import knee
from normlab.runs.logs import mean_share
from normlab.support.tables import Row, cell

# As in `normlab.adam`, which needs torch. A test holds them equal.
LOW_SHARE = 0.5
LOW_CHECKS = 3
EVERY = 100
_SPIKE = 100  # times the least training loss so far, once that is under _NEAR_ZERO
_NEAR_ZERO = 1e-3
SPIKE_RULE = (
    f"A spike is a logged training loss {_SPIKE} times its least so far, once that is under "
    f"{_NEAR_ZERO:g}. A least loss under 1e-7, which is rounding, counts as 1e-7."
)
# Found afterwards in the logs of the study `law`, and fixed before later runs.
_SUMMED_SHARE = (
    "For clamped runs of the MLP on the full batch, the step share summed up to T is within 15% of "
    "the baseline's T in the median, and is low. This rule fails for the free transformer."
)
SIGNS = "The step share is the mean up to T, and `warned` counts the alarms of `watch_eps` by then."


def alarm_step(rows: pd.DataFrame) -> float:
    """When `watch_eps` would have warned in this run, or NaN."""
    checks = rows[(rows["step"] % EVERY == 0) & (rows["step"] > 0)]
    checks = checks.reindex(columns=["step", "step_share"])  # older logs may lack it
    low_in_a_row = (checks["step_share"] < LOW_SHARE).rolling(LOW_CHECKS).sum()
    return checks["step"][low_in_a_row == LOW_CHECKS].min()


def spikes(rows: pd.DataFrame) -> tuple[bool, bool]:
    """Whether the training loss jumped from near 0, and whether that cost training accuracy."""
    rows = rows.reindex(columns=["train_loss", "train_acc"])
    least = rows["train_loss"].cummin()
    jumps = (least < _NEAR_ZERO) & (rows["train_loss"] > _SPIKE * least.clip(lower=1e-7))
    return jumps.any(), (jumps & (rows["train_acc"] < 1)).any()


def signs(runs: pd.DataFrame) -> Row:
    """The signs that `SIGNS` describes, over the finished runs."""
    runs = runs[runs["status"] == "finished"]
    ends = runs["T"].fillna(runs["last_step"])
    share = pd.Series(map(mean_share, runs["log"], ends)).mean()
    warned = (ends >= [alarm_step(log.rows) for log in runs["log"]]).sum()
    return {"step share": cell(share, ".2f"), "warned": warned if pd.notna(share) else "-"}


def alarm_rows(pairs: pd.DataFrame) -> list[Row]:
    """The signs in each group of pairs, which come from `knee.pair_runs`."""
    below, above = knee.sides(pairs)
    harmless = below & (knee.ratios(pairs) <= 1.1)
    baselines = pairs[below | above].assign(log=pairs["log_base"], T=pairs["T_base"])
    groups = {
        f"ratio {knee.KNEE_RATIO} or more": pairs[above],
        f"ratio between 1.1 and {knee.KNEE_RATIO}": pairs[below & ~harmless],
        "ratio up to 1.1": pairs[harmless],
        "their baselines at eps 1e-16": baselines,
    }
    return [{"runs": name, "count": len(runs)} | signs(runs) for name, runs in groups.items()]


def spike_rows(runs: pd.DataFrame) -> list[Row]:
    """How many of the finished runs spiked, by eps."""
    rows: list[Row] = []
    for eps, own in runs[runs["status"] == "finished"].groupby("eps"):
        jumped, lost = zip(*(spikes(log.rows) for log in own["log"]), strict=True)
        row: Row = {"eps": f"{eps:g}", "runs": len(own), "with a spike": sum(jumped)}
        rows.append(row | {"that lost training accuracy in it": sum(lost)})
    return rows


def summed_share(runs: pd.DataFrame) -> str:
    """Score a prediction of how much slower a run is, from it alone. Of a comparison's runs."""
    has_grokked = runs["effect"].notna() & ~runs["is_bound"] & runs["is_bound_base"].eq(False)
    pairs = runs[has_grokked & (runs["eps"] != knee.BASELINE_EPS)]
    errors = pairs["effect"] * list(map(mean_share, pairs["log"], pairs["T"])) - 1
    lines = [f"- {_SUMMED_SHARE}"]
    slowed = errors[pairs["effect"] >= 1.1]
    for name, own in {"all": errors, "slowed 1.1 times or more": slowed}.items():
        if len(own):
            verdict = "holds" if -0.15 <= own.median() < 0 else "fails"
            found = f"Pairs, {name}: {len(own)}, with a median error of {own.median():+.0%}"
            lines.append(f"  - {found}. **The rule {verdict}.**")
    return "\n".join(lines)
