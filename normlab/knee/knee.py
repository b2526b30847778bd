"""From grokking times to knees: pure functions over tables with a row per run."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

BASELINE_EPS = 1e-16  # too small to matter
KNEE_RATIO = 1.5

# By whether the numerator and the denominator of a ratio are censored.
_BOUNDS = {(0, 0): "exact", (1, 0): "lower", (0, 1): "upper", (1, 1): "undetermined"}


@dataclass(frozen=True)
class Knee:
    norm: float  # NaN if there is none
    last_below: float  # NaN if nothing is known to be below
    undecided: tuple[float, ...]  # smaller norms, which may yet turn out to be the knee


def pair_runs(runs: pd.DataFrame, eps: float, baseline_eps: float) -> pd.DataFrame:
    """Each run at `eps` that has a baseline at `baseline_eps`, whose columns end in `_base`."""
    studied, baseline = (runs[at_eps(runs, value)] for value in (eps, baseline_eps))
    return studied.merge(baseline, on=["variant", "N", "seed"], suffixes=("", "_base"))


def at_eps(runs: pd.DataFrame, eps: float) -> pd.Series:
    # A CSV parser may be off in the last digit.
    return (runs["eps"] / eps - 1).abs() < 1e-12


def ratio_of(pairs: pd.DataFrame) -> tuple[float, str]:
    """Mean T over mean baseline T, and what kind of bound censoring leaves of it."""
    bound = _BOUNDS[int(pairs["censored"].any()), int(pairs["censored_base"].any())]
    if bound == "undetermined" or not pairs["T_base"].sum():
        return math.nan, "undetermined"
    return pairs["T"].sum() / pairs["T_base"].sum(), bound


def known_at_least(ratio: float, bound: str, threshold: float) -> bool:
    return bound in ("exact", "lower") and ratio >= threshold


def known_below(ratio: float, bound: str, threshold: float) -> bool:
    return bound in ("exact", "upper") and ratio < threshold


def ratios(runs: pd.DataFrame, eps: float, baseline_eps: float) -> pd.DataFrame:
    """One variant's ratio at each N, over the seeds that have both eps."""
    pairs = pair_runs(runs, eps, baseline_eps)
    norms = sorted(set(runs["N"][at_eps(runs, eps) | at_eps(runs, baseline_eps)]))
    rows = []
    for norm in norms:
        here = pairs[pairs["N"] == norm]
        rows.append((len(here), *ratio_of(here)))
    return pd.DataFrame(rows, index=norms, columns=["seeds", "ratio", "bound"])


def find_knee(
    by_norm: pd.DataFrame, unfinished: tuple[float, ...] = (), threshold: float = KNEE_RATIO
) -> Knee:
    """The smallest N whose ratio is known to reach the threshold. `unfinished` holds norms."""
    rows = list(by_norm.itertuples())
    above = [row.Index for row in rows if known_at_least(row.ratio, row.bound, threshold)]
    knee = min(above, default=math.inf)
    below = {row.Index for row in rows if known_below(row.ratio, row.bound, threshold)}
    undecided = (set(by_norm.index) - below) | set(unfinished)
    return Knee(
        norm=knee if above else math.nan,
        last_below=max((norm for norm in below if norm < knee), default=math.nan),
        undecided=tuple(sorted(norm for norm in undecided if norm < knee)),
    )


def seed_means(runs: pd.DataFrame) -> dict[str, float]:
    """The least `grad_rms`, averaged geometrically, and the other per-run values."""
    others = ["logit_std_at_min_grad", "step_frac_sat", "step_grad_cross", "final_max_logit"]
    with np.errstate(divide="ignore"):
        least_grad = np.exp(np.log(runs["min_grad_rms"].astype(float)).mean())
    return {"min_grad_rms": least_grad, **runs[[*others, "final_test_acc"]].astype(float).mean()}


def timing(runs: pd.DataFrame, eps: float, baseline_eps: float) -> pd.DataFrame:
    """Per pair of runs: the ratio, when the gradient crossed, and the timing rule's score."""
    pairs = pair_runs(runs, eps, baseline_eps)
    bounds = [ratio_of(pairs.iloc[[n]]) for n in range(len(pairs))]
    pairs = pairs.assign(
        ratio=[ratio for ratio, _ in bounds],
        bound=[bound for _, bound in bounds],
        logged=pairs["min_grad_rms"].notna(),
        lateness=pairs["step_grad_cross"] / pairs["T_base"].where(pairs["T_base"] > 0),
    )
    return pairs.assign(rule=[_score(pair) for pair in pairs.itertuples()])


EARLY, LATE = 1.05, 1.1  # of crossing / baseline T
EARLY_RATIO, LATE_RATIO = 2.0, 1.4  # the least and the most that the timing rule expects


def _score(pair: Any) -> str | None:
    """The original study's rule: an early crossing slows a run, and a late one or none does not."""
    # A run that was cut short without crossing may yet cross early.
    never = pd.isna(pair.step_grad_cross) and not pair.censored
    if pair.lateness <= EARLY:
        threshold, slow_expected = EARLY_RATIO, True
    elif pair.logged and (never or (pair.lateness > LATE and not pair.censored_base)):
        threshold, slow_expected = np.nextafter(LATE_RATIO, np.inf), False
    else:
        return None
    slow = known_at_least(pair.ratio, pair.bound, threshold)
    if not slow and not known_below(pair.ratio, pair.bound, threshold):
        return None
    return "holds" if slow == slow_expected else "breaks"
