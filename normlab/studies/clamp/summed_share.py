"""How much slower, from one run? Its step share, summed up to T, may be its baseline's T."""

import pandas as pd

from normlab.knee.knee import BASELINE_EPS
from normlab.runs.logs import mean_share
from normlab.support.tables import Row

# Found afterwards in the logs of the study `law`, and fixed before the runs of the other two.
_PREDICTION = (
    "For clamped runs of the MLP on the full batch, the sum is within 15% of the baseline's T in "
    "the median, and is low. It fails for the free transformer."
)
_WITHIN, _SLOWED = 0.15, 1.1


def with_baselines(runs: pd.DataFrame, set_up: list[str]) -> pd.DataFrame:
    is_baseline = runs["eps"] == BASELINE_EPS
    return runs[~is_baseline].merge(runs[is_baseline], on=[*set_up, "seed"], suffixes=("", "_base"))


def section(pairs: pd.DataFrame) -> list[str | list[Row]]:
    """From a row for each run and its baseline. It needs both to have grokked."""
    count = len(pairs)
    pairs = pairs[(pairs["censored"] == 0) & (pairs["censored_base"] == 0)]
    pairs = pairs.dropna(subset=["T", "T_base"])
    if pairs.empty:
        return []
    errors = pairs["T"] * list(map(mean_share, pairs["log"], pairs["T"])) / pairs["T_base"] - 1
    is_slowed = pairs["T"] >= _SLOWED * pairs["T_base"]
    groups = {"all": errors, f"slowed {_SLOWED} times or more": errors[is_slowed]}
    rows: list[Row] = [
        {
            "runs": name,
            "count": len(own),
            "median error": f"{own.median():+.0%}",
            "range": f"{own.min():+.0%} to {own.max():+.0%}",
            f"within {_WITHIN:.0%}": (own.abs() <= _WITHIN).sum(),
            "the rule": "holds" if -_WITHIN <= own.median() < 0 else "fails",
        }
        for name, own in groups.items()
        if len(own)
    ]
    about = "A run's step share, summed up to its T, is set against its baseline's T. The rule was "
    about += f"found in the runs of `law`, and this was predicted of later ones: {_PREDICTION}"
    if left_out := count - len(pairs):
        about += f" Left out, since a run has no T: {left_out} of {count} pairs."
    return ["## How much slower, from one run", about, rows]
