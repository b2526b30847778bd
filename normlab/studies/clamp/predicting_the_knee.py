"""The study that tests `law.py`: predictions first, then searches, then each one's score."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from normlab.knee import law
from normlab.knee.conditions import Condition
from normlab.knee.search import Changes
from normlab.knee.sweep import finished
from normlab.knee.sweep_tables import interval_cell
from normlab.reports import plot
from normlab.studies.clamp import one_run_alarms, summed_share
from normlab.studies.clamp.by_variant import sweep_of
from normlab.studies.runner import Report, Runs, Study
from normlab.support.tables import Row, cell

# The rivals' constants are medians over the width sweep, fixed with the law's.
_KNEE_OVER_WC, _CONSTANT = 0.98, 85.3
_HOLDS_UNDER = 0.05
_PREDICTORS = {"law": "the law", "wc": f"{_KNEE_OVER_WC} W_c(0.5)", "constant": "a constant"}
_AFTERTHOUGHTS = {
    "first_pilot": "the law, from the first pilot alone",
    "rough": "the guess from p and temp that places that pilot",
    "hindsight": "the median of these knees, as a constant",
    "plain_wc": "W_c(0.5) itself",
}


def study(
    question: str,
    set_ups: Mapping[str, Changes],
    also: Sequence[Changes],
    long_runs: Sequence[Changes],
) -> Study:
    """`also` are only trained. `long_runs` go on far past T, to show late alarms and spikes."""
    conditions = [Condition(name, changes, width=1) for name, changes in set_ups.items()]

    def needs(so_far: Runs) -> list[Changes]:
        runs = sweep_of(so_far)
        # No search starts until every prediction is made.
        pilots = [run for condition in conditions for run in condition.pilots(runs)]
        return pilots or [
            *also,
            *long_runs,
            *(run for one in conditions for run in one.next_runs(runs)),
        ]

    return Study(question, needs, lambda so_far: _report(conditions, long_runs, so_far))


def _predicted(condition: Condition, runs: pd.DataFrame) -> dict[str, Any]:
    """From seed 0's pilots and its free run alone."""
    prediction = condition.prediction(runs)
    free = finished(condition.runs(runs)[1], free=True).query("seed == 0")
    return {
        "condition": condition.name,
        "pilot_norms": " ".join(f"{norm:g}" for norm in prediction.pilots.index),
        "law": prediction.knee,
        "law_steps": prediction.pilots["last_step"].sum(),
        "wc": _KNEE_OVER_WC * free["wc_50"].mean(),
        "wc_steps": free["last_step"].sum(),
        "constant": _CONSTANT,
        "constant_steps": 0,
    }


def _measured(condition: Condition, runs: pd.DataFrame) -> dict[str, Any]:
    clamped = condition.runs(runs)[0]
    searched = clamped[clamped["N"].isin(clamped["N"][clamped["eps"] == condition.eps])]
    row = condition.summary(runs) | {"search_steps": searched["last_step"].sum()}
    row["rough"] = law.rough_knee(condition.settings)
    first = condition.prediction(runs).pilots.query("censored == 0").head(1)
    return row | {"first_pilot": law.knee_from(first, condition.eps) if len(first) else math.nan}


def _report(conditions: Sequence[Condition], long_runs: Sequence[Changes], so_far: Runs) -> Report:
    runs = sweep_of(so_far)
    predictions = pd.DataFrame(_predicted(condition, runs) for condition in conditions)
    measured = pd.DataFrame(_measured(condition, runs) for condition in conditions)
    table = predictions.merge(measured, on="condition")
    table["hindsight"] = table["knee_mean"].median()
    table["plain_wc"] = table["wc"] / _KNEE_OVER_WC
    for name in [*_PREDICTORS, *_AFTERTHOUGHTS]:
        table[f"{name}_error"] = table[name].astype(float) / table["knee_mean"] - 1
    is_complete = not any(one.pilots(runs) or one.next_runs(runs) for one in conditions)
    pairs = pd.concat([condition.pairs(runs) for condition in conditions], ignore_index=True)
    page: list[str | list[Row]] = [
        "Each prediction is from seed 0 alone. The knee is the mean of three seeds, each bracketed "
        "to one norm unit by a search that starts at W_c, with its 95% interval.",
        [_condition_row(row) for row in table.itertuples()],
        "## The predictors",
        "A set-up with no knee, or with no prediction, counts as an infinite error. "
        + _verdict(table, is_complete),
        [_predictor_row(table, name) for name in _PREDICTORS],
        f"A search took a median of {table['search_steps'].median():,.0f} steps.",
        "These were added after the predictions were made, since some second pilots fell near the "
        "knee, and the knees lie close together.",
        [
            {"predictor": label, "median error": f"{_errors(table, name).median():.1%}"}
            for name, label in _AFTERTHOUGHTS.items()
        ],
        *one_run_alarms.sections(pairs),
        *summed_share.section(pairs),
    ]
    if long_runs:
        page += one_run_alarms.late_section(so_far.of(long_runs))
    csv = {"predictions": predictions, "table": table}
    return Report(runs, page, {"figure": _figure(table)}, csv)


def _errors(table: pd.DataFrame, name: str) -> pd.Series:
    return table[f"{name}_error"].abs().fillna(math.inf)


def _verdict(table: pd.DataFrame, is_complete: bool) -> str:
    rule = f"The law holds if its median error is under {_HOLDS_UNDER:.0%}"
    if not is_complete:
        return f"{rule}; **the searches have not ended**."
    holds = _errors(table, "law").median() < _HOLDS_UNDER
    return f"{rule}, so **it {'holds' if holds else 'fails'}**."


def _condition_row(row: Any) -> Row:
    cells: Row = {"set-up": row.condition, "pilots at N": row.pilot_norms}
    cells["knee"] = interval_cell(row, "knee")
    for name, label in _PREDICTORS.items():
        error = getattr(row, f"{name}_error")
        cells[label] = cell(getattr(row, name), ".1f") + (
            f" ({error:+.1%})" if pd.notna(error) else ""
        )
    return cells


def _predictor_row(table: pd.DataFrame, name: str) -> Row:
    errors = _errors(table, name)
    return {
        "predictor": _PREDICTORS[name],
        "median error": f"{errors.median():.1%}",
        "largest error": f"{errors.max():.1%}",
        f"under {_HOLDS_UNDER:.0%}": f"{(errors < _HOLDS_UNDER).sum()} of {len(errors)}",
        "median steps": f"{table[f'{name}_steps'].median():,.0f}",
    }


def _figure(table: pd.DataFrame) -> Figure:
    figure, (ax,) = plot.panels(1, size=(5.6, 3.8))
    knees = table["knee_mean"]
    norms = pd.concat([knees, table["law"], table["wc"]]).astype(float).replace(math.inf, math.nan)
    ends = pd.Series([0.93 * norms.min(), 1.07 * norms.max()])
    within = f"within {_HOLDS_UNDER:.0%}"
    low, high = ends * (1 - _HOLDS_UNDER), ends * (1 + _HOLDS_UNDER)
    ax.fill_between(ends, low, high, color=plot.GREY, alpha=0.15, linewidth=0, label=within)
    ax.plot(ends, ends, color=plot.GREY, linewidth=0.8)
    spread = [knees - table["knee_low"], table["knee_high"] - knees]
    ax.errorbar(
        knees, table["law"], xerr=spread, fmt="o", color=plot.BLUE, markersize=4, label="the law"
    )
    ax.plot(
        knees,
        table["wc"],
        "D",
        color=plot.ORANGE,
        markersize=4,
        label=f"{_KNEE_OVER_WC} $W_c$(0.5)",
    )
    ax.set(xlabel="measured knee (weight norm, with its 95% interval)", ylabel="predicted knee")
    figure.legend(loc="outside right center")
    return figure
