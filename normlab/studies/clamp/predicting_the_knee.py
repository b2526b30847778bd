"""The study that tests `law.py`: predictions first, then searches, then each one's score."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from normlab.knee import law
from normlab.knee.search import Changes, Condition
from normlab.knee.summary import interval_cell
from normlab.knee.sweep import finished
from normlab.reports import plot
from normlab.reports.output import Page
from normlab.studies.clamp import one_run_alarms
from normlab.studies.runner import Report, Runs, Study, scored
from normlab.support.tables import Row, cell

# The rivals' constants are medians over the width sweep, fixed with the law's.
_KNEE_OVER_WC = 0.98
_CONSTANT = 85.3
_HOLDS_UNDER = 0.05
_PREDICTORS = {
    "law": "the law",
    "wc": f"{_KNEE_OVER_WC} W_c(0.5)",
    "constant": f"a constant, {_CONSTANT}",
    "first_pilot": "the law, from the first pilot alone",
    "rough": "the guess from p and temp that places that pilot",
    "hindsight": "the median of these knees, as a constant",
    "plain_wc": "W_c(0.5) itself",
}


def study(question: str, set_ups: Mapping[str, Changes], long_runs: Sequence[Changes]) -> Study:
    """`long_runs` go on far past T, to show late spikes."""
    conditions = [Condition(name, changes, width=1) for name, changes in set_ups.items()]

    def needs(so_far: Runs) -> list[Changes]:
        runs = so_far.by_variant
        # No search starts until every prediction is made.
        pilots = [run for condition in conditions for run in condition.pilots(runs)]
        return pilots or [*long_runs, *(run for one in conditions for run in one.next_runs(runs))]

    return Study(question, needs, lambda so_far: _report(conditions, long_runs, so_far))


def _outcome(condition: Condition, runs: pd.DataFrame) -> dict[str, Any]:
    """A condition's measured knee, and each prediction from seed 0's pilots and free run."""
    prediction = condition.prediction(runs)
    first = prediction.pilots.query("censored == 0").head(1)
    wc = finished(condition.runs(runs)[1], free=True).query("seed == 0")["wc_50"].mean()
    return condition.summary(runs) | {
        "pilot_norms": " ".join(f"{norm:g}" for norm in prediction.pilots.index),
        "law": prediction.knee,
        "wc": _KNEE_OVER_WC * wc,
        "constant": _CONSTANT,
        "first_pilot": law.knee_from(first, condition.eps) if len(first) else math.nan,
        "rough": law.rough_knee(condition.settings),
        "plain_wc": wc,
    }


def _report(conditions: Sequence[Condition], long_runs: Sequence[Changes], so_far: Runs) -> Report:
    runs = so_far.by_variant
    table = pd.DataFrame(_outcome(condition, runs) for condition in conditions)
    table["hindsight"] = table["knee_mean"].median()
    shares = table[list(_PREDICTORS)].astype(float).div(table["knee_mean"], axis="index")
    errors = (shares - 1).abs().fillna(math.inf)
    is_complete = not any(one.pilots(runs) or one.next_runs(runs) for one in conditions)
    holds = errors["law"].median() < _HOLDS_UNDER if is_complete else None
    pairs = pd.concat([condition.pairs(runs) for condition in conditions], ignore_index=True)
    page: Page = [
        "Each prediction is from seed 0 alone. The knee is the mean of three seeds, each bracketed "
        "to one norm unit by a search that starts at W_c, with its 95% interval.",
        [_condition_row(row) for row in table.itertuples()],
        "## The predictors",
        "A set-up with no knee, or with no prediction, counts as an infinite error. The last four "
        "were added after the predictions were made, since some second pilots fell near the knee, "
        "and the knees lie close together.",
        [_predictor_row(label, errors[name]) for name, label in _PREDICTORS.items()],
        scored([f"The law's median error is under {_HOLDS_UNDER:.0%}."], [holds]),
        "## The alarm",
        one_run_alarms.SIGNS,
        one_run_alarms.alarm_rows(pairs),
        "## Long after T",
        "Added after the searches: one set-up on both sides of its knee, trained far past T. "
        + one_run_alarms.SPIKE_RULE,
        one_run_alarms.spike_rows(so_far.of(long_runs)),
    ]
    own = pd.concat(part for condition in conditions for part in condition.runs(runs))
    return Report(own, page, {"figure": _figure(table)}, {"table": table})


def _condition_row(row: Any) -> Row:
    cells: Row = {"set-up": row.condition, "pilots at N": row.pilot_norms}
    cells["knee"] = interval_cell(row, "knee")
    return cells | {_PREDICTORS[name]: cell(getattr(row, name), ".1f") for name in ("law", "wc")}


def _predictor_row(label: str, errors: pd.Series) -> Row:
    row: Row = {"predictor": label, "median error": f"{errors.median():.1%}"}
    return row | {"largest error": f"{errors.max():.1%}"}


def _figure(table: pd.DataFrame) -> Figure:
    figure, (ax,) = plot.panels(1, size=(5.2, 3.8))
    knees = table["knee_mean"]
    norms = pd.concat([knees, table["law"], table["wc"]]).astype(float).replace(math.inf, math.nan)
    ends = pd.Series([0.93 * norms.min(), 1.07 * norms.max()])
    within = f"within {_HOLDS_UNDER:.0%}"
    low = ends * (1 - _HOLDS_UNDER)
    high = ends * (1 + _HOLDS_UNDER)
    ax.fill_between(ends, low, high, color=plot.GREY, alpha=0.15, linewidth=0, label=within)
    ax.plot(ends, ends, color=plot.GREY, linewidth=0.8)
    spread = [knees - table["knee_low"], table["knee_high"] - knees]
    ax.errorbar(
        knees, table["law"], xerr=spread, fmt="o", color=plot.BLUE, markersize=4, label="the law"
    )
    rival = f"{_KNEE_OVER_WC} $W_c$(0.5)"
    ax.plot(knees, table["wc"], "D", color=plot.ORANGE, markersize=4, label=rival)
    ax.set(xlabel="measured knee (weight norm, with its 95% interval)", ylabel="predicted knee")
    plot.legend(figure)
    return figure
