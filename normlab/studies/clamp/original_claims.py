"""The page that scores the original study's claims over all conditions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from scipy import stats

from normlab.knee import intervals, knee, law
from normlab.knee.conditions import Condition
from normlab.knee.knee import BASELINE_EPS
from normlab.knee.sweep import finished
from normlab.studies.clamp import one_run_alarms
from normlab.support import tables
from normlab.support.tables import Row, cell

_NEAR = 5  # norm units from the knee
_PREDICTORS = {"W_c(0.5)": "wc_50_mean", "W_c(0.99)": "wc_99_mean", "init norm": "init_norm_mean"}
_PAGE = """\
# The original study's claims, scored

{provenance}

The original study made six claims. The sections below score five, and `fig_width_timing` shows the
last.

1. The norm at initialisation does not set the knee.
2. The knee follows W_c.
3. The size of the logits does not set the knee.
4. How small the gradient gets does not tell a slowed run from the others.
5. When it gets small does. The crossing is the first row with `grad_rms` under a tenth of eps.
   The timing rule expects a slowed run if that comes by {knee.EARLY} times the baseline's T, and
   none if it comes after {knee.LATE} times, or never.
6. As N grows, the baseline's T rises and the crossing comes earlier. The knee is where they meet.

## What predicts the knee

Each row adds set-ups to those above it; one with no interval for its knee or W_c is left out. A
predictor's error is the root mean square, in norm units, when each knee is predicted as the
multiple of it that fits the other knees best. Clamped runs have no weight decay, so each other wd
repeats ref's knee beside a new W_c.

{predictors}

## `logit_std` at both ends of the seeds' brackets

{logits}

## The timing rule, and the least gradient

Near is within {near} norm units of the set-up's knee; set-ups with no knee stand apart.
The rule expects a ratio of at least {knee.EARLY_RATIO:g} or at most {knee.LATE_RATIO}, so it
breaks on any ratio between; `right side` asks only for the right side of {knee.KNEE_RATIO}. The
last two columns give the chance that a slowed run has an earlier crossing / T, or a smaller least
`grad_rms` / eps, than one that is not slowed: 0.5 is no use, and 1 tells them apart.

{timing}

## The law's constants

The line through each set-up's baseline runs, of log10 of the least `grad_rms` up to T against
N³, and that line's `grad_rms` at the knee as a multiple of eps. The study `law` uses their medians.

{law}

## Spikes

{spike} These are the clamped runs of all the set-ups above, which mostly end soon after T.

{spikes}"""


def markdown(runs: pd.DataFrame, groups: Mapping[str, Sequence[Condition]]) -> str:
    summaries: dict[str, dict[str, Any]] = {}
    parts: dict[str, list[Row]] = {"predictors": [], "logits": [], "timing": []}
    for title, group in groups.items():
        summaries |= {one.name: one.summary(runs) for one in group}
        parts["predictors"] += _predictor_rows(title, pd.DataFrame(summaries.values()))
        distinct = [one for one in group if one.free_wd == 1]  # another wd shares ref's pairs
        parts["logits"] += [_logit_row(summaries[one.name]) for one in distinct]
        if placed := [_placed(one.pairs(runs), summaries[one.name]) for one in distinct]:
            for place, own in pd.concat(placed, ignore_index=True).groupby("place"):
                parts["timing"].append({"set-ups": title, "from the knee": place} | _timing(own))
    parts["law"] = _law_rows(runs, next(iter(groups.values())))
    used = [part for group in groups.values() for one in group for part in one.runs(runs)]
    own = pd.concat(used).drop_duplicates("tag")
    parts["spikes"] = one_run_alarms.spike_rows(finished(own))
    texts = {name: tables.render(rows) for name, rows in parts.items()}
    texts["provenance"] = tables.provenance("knee_controls.py", own["folder"])
    return _PAGE.format(near=_NEAR, knee=knee, spike=one_run_alarms.SPIKE_RULE, **texts)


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
    products, squares = knees * predictor, predictor**2
    factors = (products.sum() - products) / (squares.sum() - squares)
    return math.sqrt(((knees - factors * predictor) ** 2).mean())


def _logit_row(summary: Mapping[str, Any]) -> Row:
    ends = {end: cell(summary[f"{end}_logit_std"], ".1f") for end in ("low", "high")}
    return {"set-up": summary["condition"], **ends}


def _placed(pairs: pd.DataFrame, summary: Mapping[str, Any]) -> pd.DataFrame:
    where = (pairs["N"] - summary["knee_mean"]).abs().le(_NEAR).map({True: "near", False: "far"})
    return pairs.assign(place=where if pd.notna(summary["knee_mean"]) else "no knee")


def _timing(pairs: pd.DataFrame) -> Row:
    scored = pairs[pairs["rule"].notna()]
    below, above = intervals.sides(scored)
    right_side = above.where(scored["lateness"] <= knee.EARLY, below)
    lateness = pairs["lateness"].astype(float).fillna(math.inf)
    return {
        "pairs": len(pairs),
        "rule holds": f"{(scored['rule'] == 'holds').sum()} of {len(scored)}",
        "right side": f"{right_side.sum()} of {len(scored)}",
        "by crossing": cell(separation(pairs, lateness), ".2f"),
        "by least grad_rms": cell(separation(pairs, pairs["min_grad_rms"] / pairs["eps"]), ".2f"),
    }


def separation(pairs: pd.DataFrame, values: pd.Series) -> float:
    """The chance that a slowed run has a smaller value than one that is not. Ties count half."""
    below, above = intervals.sides(pairs)
    if not below.any() or not above.any():
        return math.nan
    wins = stats.mannwhitneyu(values[below].astype(float), values[above].astype(float)).statistic
    return wins / (below.sum() * above.sum())


def _law_rows(runs: pd.DataFrame, conditions: Sequence[Condition]) -> list[Row]:
    fits = {}
    for one in conditions:
        if pd.notna(norm := one.summary(runs)["knee_mean"]):
            fits[one.name] = law.fit(finished(one.runs(runs)[0]), norm, one.eps, BASELINE_EPS)
    if fits:
        fits["median"] = tuple(pd.DataFrame(fits).median(axis="columns"))
    return [
        {"set-up": name, "intercept": cell(intercept, ".2f"), "grad_rms / eps": cell(level, ".2f")}
        for name, (intercept, level) in fits.items()
    ]
