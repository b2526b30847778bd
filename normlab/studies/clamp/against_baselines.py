"""What the studies share that set each run against its baseline, at eps 1e-16."""

from collections.abc import Callable

import pandas as pd

from normlab.knee.knee import BASELINE_EPS
from normlab.reports import paired, sweep_table
from normlab.runs.logs import mean_share
from normlab.runs.where import value_text
from normlab.support.tables import Row

# Found afterwards in the logs of the study `law`, and fixed before later runs.
_SUMMED_SHARE = (
    "For clamped runs of the MLP on the full batch, the step share summed up to T is within 15% of "
    "the baseline's T in the median, and is low. This rule fails for the free transformer."
)


def comparison(runs: pd.DataFrame, within: list[str]) -> paired.Comparison:
    return paired.comparison(runs, "eps", BASELINE_EPS, "T", within)


def table(
    found: paired.Comparison, runs: pd.DataFrame, measure: Callable[[pd.DataFrame], Row]
) -> list[Row]:
    """The general table, and the columns that `measure` makes of each arm's finished runs."""
    runs = runs[runs["status"] == "finished"]
    arms, rows = runs[found.keys].map(value_text), []
    for row in sweep_table.effects(found):
        own = runs[(arms == [row[key] for key in found.keys]).all(axis="columns")]
        rows.append(row | (measure(own) if len(own) else {}))
    return rows


def summed_share(runs: pd.DataFrame, within: list[str]) -> str:
    """Score a prediction of how much slower a run is, from that run alone."""
    grokked, shared = runs.dropna(subset="T"), [*within, "seed"]
    is_baseline = grokked["eps"] == BASELINE_EPS
    pairs = grokked[~is_baseline].merge(grokked[is_baseline], on=shared, suffixes=("", "_base"))
    ratios = pairs["T"] / pairs["T_base"]
    errors = ratios * list(map(mean_share, pairs["log"], pairs["T"])) - 1
    lines = [f"- {_SUMMED_SHARE}"]
    for name, own in (("all", errors), ("slowed 1.1 times or more", errors[ratios >= 1.1])):
        if len(own):
            verdict = "holds" if -0.15 <= own.median() < 0 else "fails"
            found = f"Pairs, {name}: {len(own)}, with a median error of {own.median():+.0%}"
            lines.append(f"  - {found}. **The rule {verdict}.**")
    return "\n".join(lines)
