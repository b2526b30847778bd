"""The page that scores the original study's claims over all conditions."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from normlab.knee import knee, law
from normlab.knee.conditions import Condition
from normlab.knee.knee import BASELINE_EPS
from normlab.knee.sweep import finished
from normlab.knee.sweep_tables import interval_text
from normlab.studies.clamp import predictor_scores
from normlab.studies.clamp.one_run_alarms import SPIKE_RULE, spike_row
from normlab.studies.clamp.predictor_scores import slope
from normlab.support import tables
from normlab.support.tables import Row, cell

_NEAR = 5  # norm units from the knee
_PREDICTORS = {"W_c(0.5)": "wc_50", "W_c(0.99)": "wc_99", "init norm": "init_norm"}
_PAGE = """\
# The original study's claims, scored

{provenance} Square brackets hold 95% intervals.

The original study made six claims. The first two are scored in the next section, the third in
"On both sides of the knee" with the sixth, and the other two under the timing rule.

1. The norm at initialisation does not set the knee.
2. The knee follows W_c.
3. The size of the logits does not set the knee.
4. How small the gradient gets does not tell a slowed run from the others.
5. When it gets small does. The crossing is the first row with `grad_rms` under a tenth of eps.
   The timing rule expects a slowed run if that comes by {knee.EARLY} times the baseline's T, and
   none if it comes after {knee.LATE} times, or never.
6. As N grows, the baseline's T rises and the crossing comes earlier, and the knee is where they
   meet. `fig_width_timing` shows both.

## What predicts the knee

Each block adds set-ups to those above it; one with no interval for its knee or W_c is left out.
The error is the root mean square, in norm units, when each knee is predicted as the multiple of its
predictor that fits the other knees best. The slope is of the knee against the predictor. Clamped
runs have no weight decay, so each other wd repeats ref's knee beside a new W_c.

{predictors}

## The timing rule, and the least gradient

Near is within {near} norm units of the set-up's knee; set-ups with no knee stand apart.
The rule expects a ratio of at least {knee.EARLY_RATIO:g} or at most {knee.LATE_RATIO}, so it
breaks on any ratio between; `right side` asks only for the right side of {knee.KNEE_RATIO}. The
last two columns give the chance that a slowed run has an earlier crossing / T, or a smaller least
`grad_rms` / eps, than one that is not slowed: 0.5 is no use, and 1 tells them apart.

{timing}

## On both sides of the knee

Values at the low end of the seeds' brackets, then at the high end. T is the baseline's, and
crossing / T a median. The slopes are against N, in steps per norm unit, over pairs that crossed.

{sides}

## The law's constants

The line through each set-up's baseline runs, of log10 of the least `grad_rms` up to T against
N³, and that line's `grad_rms` at the knee as a multiple of eps. The study `law` uses their medians.

{law}

## Spikes

{spike}. These are the clamped runs of all the set-ups above, which mostly end soon after T.

{spikes}"""


def markdown(runs: pd.DataFrame, groups: Mapping[str, Sequence[Condition]]) -> str:
    so_far: list[pd.Series] = []
    predictors: list[Row] = []
    timing, sides, folders = [], [], set()
    for title, group in groups.items():
        pooled = []
        for condition in group:
            summary = pd.Series(condition.summary(runs))
            so_far.append(summary)
            for part in condition.runs(runs):
                folders |= set(part["folder"])
            if condition.free_wd == 1:  # the others share ref's pairs
                pairs = condition.pairs(runs)
                distance = (pairs["N"] - summary["knee_mean"]).abs()
                where = distance.le(_NEAR).map({True: "near", False: "far"})
                pooled.append(pairs.assign(place=where.mask(distance.isna(), "no knee")))
                sides.append(_sides_row(summary, pairs))
        predictors += _predictor_rows(f"+ {title}" if predictors else title, pd.DataFrame(so_far))
        if pooled:
            for place, pairs in pd.concat(pooled, ignore_index=True).groupby("place"):
                timing.append(_timing_row(title, str(place), pairs))
    parts = {"predictors": predictors, "timing": timing, "sides": sides}
    parts["law"] = _law_rows(runs, next(iter(groups.values())))
    parts["spikes"] = _spike_rows(runs, [one for group in groups.values() for one in group])
    rendered = {name: tables.render(rows) for name, rows in parts.items()}
    provenance = tables.provenance("knee_controls.py", folders)
    return _PAGE.format(near=_NEAR, knee=knee, provenance=provenance, spike=SPIKE_RULE, **rendered)


def _predictor_rows(title: str, summaries: pd.DataFrame) -> list[Row]:
    known = summaries.dropna(subset=["knee_mean", *(f"{n}_mean" for n in _PREDICTORS.values())])
    if len(known) < 3:
        return []
    knees = known["knee_mean"]
    rows: list[Row] = []
    predictors = {name: known[f"{column}_mean"] for name, column in _PREDICTORS.items()}
    for name, predictor in (predictors | {"a constant": knees * 0 + 1}).items():
        right, ordered = predictor_scores.ordering(predictor, knees)
        row: Row = {"set-ups": "" if rows else f"{title} ({len(known)})", "predictor": name}
        row["error"] = f"{predictor_scores.prediction_error(knees, predictor):.1f}"
        row["slope"] = interval_text(slope(predictor, knees), ".2f")
        row["pairs in order"] = f"{right} of {ordered}" if ordered else "-"
        rows.append(row)
    return rows


def _law_rows(runs: pd.DataFrame, conditions: Sequence[Condition]) -> list[Row]:
    fits = {}
    for condition in conditions:
        if pd.notna(norm := condition.summary(runs)["knee_mean"]):
            clamped = finished(condition.runs(runs)[0])
            fits[condition.name] = law.fit(clamped, norm, condition.eps, BASELINE_EPS)
    if fits:
        fits["median"] = tuple(pd.DataFrame(fits).median(axis="columns"))
    return [
        {"set-up": name, "intercept": cell(intercept, ".2f"), "grad_rms / eps": cell(level, ".2f")}
        for name, (intercept, level) in fits.items()
    ]


def _spike_rows(runs: pd.DataFrame, conditions: Sequence[Condition]) -> list[Row]:
    clamped = pd.concat(finished(one.runs(runs)[0]) for one in conditions).drop_duplicates("tag")
    return [spike_row(f"eps {eps:g}", own["log"]) for eps, own in clamped.groupby("eps")]


def _timing_row(title: str, where: str, pairs: pd.DataFrame) -> Row:
    scores = predictor_scores.timing_scores(pairs)
    return {
        "set-ups": title,
        "from the knee": where,
        "pairs": scores["pairs"],
        "rule holds": f"{scores['holds']} of {scores['scored']}",
        "right side": f"{scores['right_side']} of {scores['scored']}",
        "by crossing": cell(scores["by_lateness"], ".2f"),
        "by least grad_rms": cell(scores["by_least_grad"], ".2f"),
    }


def _sides_row(summary: pd.Series, pairs: pd.DataFrame) -> Row:
    def both(name: str, spec: str) -> str:
        values = summary[[f"low_{name}", f"high_{name}"]]
        return ", ".join("never" if value == math.inf else cell(value, spec) for value in values)

    crossed = pairs[pairs["step_grad_cross"].notna() & (pairs["censored_base"] == 0)]
    slopes = [slope(crossed["N"], crossed[name]) for name in ("step_grad_cross", "T_base")]
    return {
        "set-up": summary["condition"],
        "logit_std": both("logit_std", ".1f"),
        "least grad_rms": both("min_grad_rms", ".1e"),
        "crossing / T": both("lateness", ".2f"),
        "slope of the crossing": interval_text(slopes[0], ".0f"),
        "slope of T": interval_text(slopes[1], ".0f"),
    }
