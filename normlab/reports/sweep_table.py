"""A sweep's numbers as people read them: each point's mean, and each setting's paired effect."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from normlab.reports import averages, paired
from normlab.reports.sweep_figure import Axes, in_order, mean_name, mean_text, number
from normlab.runs.where import value_text
from normlab.support.tables import Row


def points(runs: pd.DataFrame, axes: Axes) -> list[Row]:
    keys = list(dict.fromkeys(axes.settings))
    table = averages.means(runs, keys, axes.y).sort_values(keys, key=in_order)
    return [_mean_row(point, keys, axes.y) for point in table.to_dict("records")]


def effects(found: paired.Comparison) -> list[Row]:
    """A row for each arm, a baseline too."""
    heading = f"{found.y} {'over' if found.y == 'T' else 'minus'} that at "
    rows = []
    for arm in found.arms.sort_values(found.keys, key=in_order).to_dict("records"):
        row = _mean_row(arm, found.keys, found.y) | {"pairs": arm["n"] or "-"}
        row[heading + value_text(found.baseline)] = paired.effect_text(arm)
        rows.append(row | {"verdict": arm["verdict"]})
    return rows


def _mean_row(point: Mapping[str, Any], keys: list[str], y: str) -> Row:
    row: Row = {name: value_text(point[name]) for name in keys}
    row["seeds"] = point["seeds"]
    if y == "T":
        row["reached"] = point["reached"]
    row[f"{mean_name(y)} {y}"] = mean_text(point)
    low, high = point["value_low"], point["value_high"]
    return row | {"95% interval": "-" if pd.isna(low) else f"{number(low)} to {number(high)}"}
