"""The page that scores the original study's claims over all conditions."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from normlab.knee import knee, law
from normlab.knee.search import Condition
from normlab.knee.sweep import finished
from normlab.reports.output import Page
from normlab.studies.clamp import one_run_alarms
from normlab.support.tables import Row, cell, provenance

_EARLY, _LATE = 1.05, 1.1  # of crossing / baseline T
_EARLY_RATIO, _LATE_RATIO = 2, 1.4  # the least and the most that the timing rule expects
_NEAR = 5  # norm units from the knee
_PREDICTORS = {"W_c(0.5)": "wc_50_mean", "W_c(0.99)": "wc_99_mean", "init norm": "init_norm_mean"}
_CLAIMS = f"""\
1. The norm at initialisation does not set the knee.
2. The knee follows W_c.
3. The size of the logits does not set the knee.
4. How small the gradient gets does not tell a slowed run from the others.
5. When it gets small does. The crossing is the first row with `grad_rms` under a tenth of eps.
   The timing rule expects a slowed run if that comes by {_EARLY} times the baseline's T, and
   none if it comes after {_LATE} times, or never.
6. As N grows, the baseline's T rises and the crossing comes earlier. The knee is where they meet.\
"""


def page(runs: pd.DataFrame, groups: Mapping[str, Sequence[Condition]]) -> Page:
    """The law was fitted to the first group."""
    summaries = []
    predictors = []
    logits = list[Row]()
    timing = []
    for title, group in groups.items():
        summaries += [one.summary(runs) for one in group]
        predictors += _predictor_rows(title, pd.DataFrame(summaries))
        # Another wd shares ref's pairs.
        if pairs := {one.name: one.pairs(runs) for one in group if one.free_wd == 1}:
            logits += map(_logit_row, pairs, pairs.values())
            placed = pd.concat(map(_placed, pairs.values()), ignore_index=True)
            timing += [_timing_row(title, place, own) for place, own in placed.groupby("place")]
    used: list[pd.DataFrame] = []
    for group in groups.values():
        for condition in group:
            used += condition.runs(runs)
    own = pd.concat(used).drop_duplicates("tag")
    return [
        "# The original study's claims, scored",
        provenance("knee_controls.py", own["folder"]),
        "It made six claims. The sections below score five, and `fig_width_timing` shows the last.",
        _CLAIMS,
        "## What predicts the knee",
        "Each row adds set-ups to those above it; one with no interval for its knee or W_c is left "
        "out. A predictor's error is the root mean square, in norm units, when each knee is "
        "predicted as the multiple of it that fits the other knees best. Clamped runs have no "
        "weight decay, so each other wd repeats ref's knee beside a new W_c.",
        predictors,
        "## `logit_std` at both ends of the seeds' brackets",
        logits,
        "## The timing rule, and the least gradient",
        f"Near is within {_NEAR} norm units of the set-up's knee; set-ups with no knee stand "
        f"apart. The rule expects a ratio of at least {_EARLY_RATIO} or at most {_LATE_RATIO}, so "
        "it breaks on any ratio between. The last two columns give the chance that a slowed run "
        "has an earlier crossing / T, or a smaller least `grad_rms` / eps, than one that is not "
        "slowed: 0.5 is no use, and 1 tells them apart.",
        timing,
        "## The law's constants",
        "The line through each set-up's baseline runs, of log10 of the least `grad_rms` up to T "
        "against N³, and that line's `grad_rms` at the knee as a multiple of eps. The study `law` "
        "uses their medians.",
        _law_rows(runs, next(iter(groups.values()))),
        "## Spikes",
        f"{one_run_alarms.SPIKE_RULE} These are the clamped runs of all the set-ups above, which "
        "mostly end soon after T.",
        one_run_alarms.spike_rows(finished(own)),
    ]


def _predictor_rows(title: str, summaries: pd.DataFrame) -> list[Row]:
    known = summaries.dropna(subset=["knee_mean", *_PREDICTORS.values()])
    if len(known) < 3:
        return []
    knees = known["knee_mean"]
    predictors = {name: known[column] for name, column in _PREDICTORS.items()}
    predictors["a constant"] = pd.Series(1, knees.index)
    errors = {name: f"{prediction_error(knees, one):.1f}" for name, one in predictors.items()}
    return [{"set-ups": title, "in all": len(known), **errors}]


def prediction_error(knees: pd.Series, predictor: pd.Series) -> float:
    """Root mean square, of each knee as a multiple of its predictor that fits all the others."""
    products = knees * predictor
    squares = predictor**2
    factors = (products.sum() - products) / (squares.sum() - squares)
    return math.sqrt(((knees - factors * predictor) ** 2).mean())


def _logit_row(name: str, pairs: pd.DataFrame) -> Row:
    row: Row = {"set-up": name}
    for end, norms in knee.brackets(pairs).items():
        there = pairs[pairs["N"] == pairs["seed"].map(norms)]
        row[end] = cell(there["logit_std_at_min_grad"].mean(), ".1f")
    return row


def _placed(pairs: pd.DataFrame) -> pd.DataFrame:
    norm = knee.knee_interval(knee.brackets(pairs)).mean
    where = (pairs["N"] - norm).abs().le(_NEAR).map({True: "near", False: "far"})
    return pairs.assign(place=where if pd.notna(norm) else "no knee")


def timing_rule(pairs: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Where it holds, and where it breaks. The runs leave the other pairs undecided."""
    is_early = _lateness(pairs) <= _EARLY
    is_late = (_lateness(pairs) > _LATE) & (pairs["censored_base"] == 0)
    # A run that was cut short without crossing may yet cross early.
    never = pairs["step_grad_cross"].isna() & pairs["min_grad_rms"].notna()
    is_late |= never & (pairs["censored"] == 0)
    not_slow, slow = knee.sides(pairs, _EARLY_RATIO)
    unharmed, harmed = knee.sides(pairs, np.nextafter(_LATE_RATIO, np.inf))
    return (is_early & slow) | (is_late & unharmed), (is_early & not_slow) | (is_late & harmed)


def _lateness(pairs: pd.DataFrame) -> pd.Series:
    return pairs["step_grad_cross"] / pairs["T_base"].where(pairs["T_base"] > 0)


def _timing_row(title: str, place: str, pairs: pd.DataFrame) -> Row:
    holds, breaks = timing_rule(pairs)
    lateness = _lateness(pairs).astype(float).fillna(math.inf)
    return {
        "set-ups": title,
        "from the knee": place,
        "pairs": len(pairs),
        "rule holds": f"{holds.sum()} of {(holds | breaks).sum()}",
        "by crossing": cell(separation(pairs, lateness), ".2f"),
        "by least grad_rms": cell(separation(pairs, pairs["min_grad_rms"] / pairs["eps"]), ".2f"),
    }


def separation(pairs: pd.DataFrame, values: pd.Series) -> float:
    """The chance that a slowed run has a smaller value than one that is not. Ties count half."""
    below, above = knee.sides(pairs)
    if not below.any() or not above.any():
        return math.nan
    wins = stats.mannwhitneyu(values[below].astype(float), values[above].astype(float)).statistic
    return wins / (below.sum() * above.sum())


def _law_rows(runs: pd.DataFrame, conditions: Sequence[Condition]) -> list[Row]:
    fits = {}
    for one in conditions:
        if pd.notna(norm := one.summary(runs)["knee_mean"]):
            fits[one.name] = law.fit(finished(one.runs(runs)[0]), norm, one.eps)
    if fits:
        fits["median"] = tuple(pd.DataFrame(fits).median(axis="columns"))
    return [
        {"set-up": name, "intercept": cell(intercept, ".2f"), "grad_rms / eps": cell(level, ".2f")}
        for name, (intercept, level) in fits.items()
    ]
