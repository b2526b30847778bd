"""A sweep's numbers as people read them: each point's mean, or each setting's paired effect."""

import numpy as np
import pandas as pd

from normlab.reports import paired
from normlab.reports.sweep_figure import Axes, in_order, means, value_text, with_values
from normlab.runs.logs import mean_share
from normlab.support.tables import Row, cell

_FREE_OF_EPS = 0.9  # a baseline's mean step share, under which eps has a part in it too


def points(runs: pd.DataFrame, axes: Axes) -> list[Row]:
    keys = list(dict.fromkeys(axes.settings))
    table = means(with_values(runs, axes), keys).reset_index().sort_values(keys, key=in_order)
    rows: list[Row] = []
    for point in table.to_dict("records"):
        mean = (">" if point["is_bound"] else "") + _number(point["value"])
        ends = f"{_number(point['low'])} to {_number(point['high'])}"
        row: Row = {name: value_text(point[name]) for name in keys}
        row |= {
            "seeds": point["seeds"],
            f"mean {axes.y}": "diverged" if point["diverged"] else mean,
        }
        if table["low"].notna().any():
            row["95% interval"] = "-" if pd.isna(point["low"]) else ends
        rows.append(row)
    return rows


def effects(
    runs: pd.DataFrame, axes: Axes, by: str, is_baseline: pd.Series
) -> tuple[list[Row], list[str]]:
    """The table, and notes on how to read it."""
    names = [name for name in axes.settings if name not in (paired.unshadowed(by), "seed")]
    baseline = runs[by][is_baseline].iloc[0]
    baseline = None if pd.isna(baseline) is True else baseline
    table = paired.compare(runs, by, baseline, axes.y, within=names)
    by = paired.unshadowed(by)
    heading = f"{axes.y} {'over' if axes.y == 'T' else 'minus'} that at {value_text(baseline)}"
    rows: list[Row] = []
    for one in table.sort_values([*names, by], key=in_order).to_dict("records"):
        row: Row = {name: value_text(one[name]) for name in (*names, by)}
        row |= {"seeds": one["n"], heading: paired.effect_text(one)}
        rows.append(row | {"verdict": paired.verdict(one, axes.y)})

    notes = ["Square brackets hold 95% intervals, over the seeds that have both runs."]
    if (versions := runs["code"].nunique()) > 1 and by != "code":
        notes.append(f"{versions} versions of the code made these runs, and no pair spans two.")
    shares = [mean_share(run.log, run.T) for run in runs[is_baseline].itertuples()]
    if by == "eps" and (low := [share for share in shares if share < _FREE_OF_EPS]):
        notes.append(
            f"The baseline is not free of eps: in {len(low)} of its {len(shares)} runs the step "
            f"share sinks too, to a mean as low as {min(low):.2f}."
        )
    return rows, notes


def _number(value: float) -> str:
    return cell(value, ",.0f" if np.abs(value) >= 1000 else ".4g")
