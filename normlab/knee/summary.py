"""A variant's row of width_knees.csv."""

import math
from typing import Any

import pandas as pd

from normlab.knee import intervals, knee
from normlab.knee.sweep import FREE_COLUMNS, finished


def of_variant(
    runs: pd.DataFrame, eps: float, baseline_eps: float, free_wd: float = 1
) -> tuple[dict[str, Any], knee.Knee, pd.DataFrame]:
    """The row, the grid knee, and each seed's bracket."""
    clamped, free = finished(runs), finished(runs[runs["wd"] == free_wd], free=True)
    compared = runs[(runs["clamp"] != "none") & runs["eps"].isin([eps, baseline_eps])]
    by_norm = knee.ratios(clamped, eps, baseline_eps)
    found = knee.find_knee(by_norm, tuple(compared["N"][compared["status"] == "unfinished"]))

    # The free run of the lowest seed, or NaNs.
    free_run = free.reset_index().reindex([0]).iloc[0]
    row = {**runs.iloc[0][["variant", "d_hid", "d_emb", "nparam"]], **free_run[FREE_COLUMNS]}
    row |= {"grid_knee": found.norm, "last_below": found.last_below}
    row["provisional"] = int(bool(found.undecided))
    for side, norm in (("knee", found.norm), ("below", found.last_below)):
        means = knee.seed_means(clamped[(clamped["N"] == norm) & (clamped["eps"] == eps)])
        row[f"{side}_ratio"] = by_norm["ratio"].get(norm, math.nan)
        row[f"{side}_bound"] = by_norm["bound"].get(norm)
        row[f"{side}_min_grad_rms"] = means["min_grad_rms"]
        row[f"{side}_logit_std"] = means["logit_std_at_min_grad"]
    for scale in intervals.SCALES:
        row[f"knee_over_{scale}"] = found.norm / row[scale]
    row |= {"free_T": free_run["T"], "free_censored": free_run["censored"]}
    row |= {"eps": eps, "baseline_eps": baseline_eps}
    by_seed = intervals.brackets(knee.pair_runs(clamped, eps, baseline_eps))
    row |= intervals.estimates(by_seed, free)
    return row, found, by_seed


def to_quote(knees: pd.DataFrame) -> pd.DataFrame:
    """Only the means over seeds, each with its 95% interval."""
    means = [intervals.Interval().columns(name) for name in ("knee", "wc_50", "knee_over_wc_50")]
    return knees[["variant", "eps", "seeds", *(column for one in means for column in one)]]
