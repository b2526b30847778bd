"""A variant's row of width_knees.csv, and the tables that people read of such rows."""

from typing import Any

import pandas as pd

from normlab.knee import knee
from normlab.knee.search import Search
from normlab.knee.sweep import FREE_COLUMNS, finished
from normlab.runs.tags import spell
from normlab.support.tables import Row, cell


def of_variant(runs: pd.DataFrame, search: Search) -> tuple[dict[str, Any], list[str]]:
    """The row, and notes on what its runs leave open."""
    compared, free = search.split(runs)
    pairs = search.pair_up(compared)
    free = finished(free, free=True)
    by_seed = knee.brackets(pairs)
    by_norm = knee.pooled(pairs).set_index("N", drop=False)
    last_below, grid_knee = knee.grid_bracket(pairs)

    # A smaller norm may yet turn out to be the grid knee.
    is_below = compared["N"].isin(by_norm.index[knee.sides(by_norm)[0]])
    is_open = (~is_below | (compared["status"] == "unfinished")) & ~(compared["N"] >= grid_knee)
    undecided = ", ".join(map(spell, sorted(set(compared["N"][is_open]))))

    free_run = free.reset_index().reindex([0]).iloc[0]  # that of the lowest seed, or NaNs
    row = {**runs.iloc[0][["variant", "d_hid", "d_emb", "nparam"]], **free_run[FREE_COLUMNS]}
    row |= {"grid_knee": grid_knee, "last_below": last_below, "provisional": int(bool(undecided))}
    row["knee_ratio"] = knee.ratios(by_norm).get(grid_knee)
    row["knee_bound"] = by_norm["censored"].map({0: "exact", 1: "lower"}).get(grid_knee)
    row |= {f"knee_over_{scale}": grid_knee / row[scale] for scale in knee.SCALES}
    row |= {"eps": search.eps, "baseline_eps": search.baseline_eps}
    row |= knee.estimates(by_seed, free)

    notes = [f"undecided at N = {undecided}; --suggest names what to run"] if undecided else []
    if pd.isna(grid_knee):
        notes.append(f"no N is known to have a ratio of {knee.KNEE_RATIO} or more")
    elif pd.isna(last_below):
        notes.append("no N is known to be below the knee, which may lie lower")
    if reason := knee.why_none(by_seed):
        notes.append(f"no interval, since {reason}; --suggest names the runs")
    return row, [f"{row['variant']}: {note}" for note in notes]


def to_quote(knees: pd.DataFrame) -> pd.DataFrame:
    """The knees' table with only the means over seeds, each with its 95% interval."""
    means = knees.filter(regex="^(knee|wc_50|knee_over_wc_50)_(mean|low|high)$")
    return knees[["variant", "eps", "seeds"]].join(means)


def time_cell(steps: float, censored: object) -> str:
    return (">" if censored else "") + cell(steps, ".0f")


def interval_cell(row: Any, name: str, spec: str = ".1f") -> str:
    """A mean and its interval, from the attributes that `Interval.columns` names."""
    mean, low, high = (getattr(row, f"{name}_{end}") for end in ("mean", "low", "high"))
    return f"{mean:{spec}} [{low:{spec}}, {high:{spec}}]" if pd.notna(mean) else "-"


def interval_row(variant: Any) -> Row:
    """A variant's intervals, from its row of width_knees.csv."""
    return {
        "set-up": variant.variant,
        "seeds": variant.seeds,
        "knee": interval_cell(variant, "knee"),
        "W_c(0.5)": interval_cell(variant, "wc_50"),
        "W_c(0.99)": interval_cell(variant, "wc_99"),
        "knee/W_c(0.5)": interval_cell(variant, "knee_over_wc_50", ".2f"),
        "knee/W_c(0.99)": interval_cell(variant, "knee_over_wc_99", ".2f"),
        "knee/init": interval_cell(variant, "knee_over_init_norm", ".2f"),
    }


def grid_row(variant: Any) -> Row:
    """A variant's grid knee, from its row of width_knees.csv."""
    grid_knee = "none"
    if pd.notna(variant.grid_knee):
        sign = ">=" if variant.knee_bound == "lower" else ""
        grid_knee = f"{variant.grid_knee:g} ({sign}{variant.knee_ratio:.2f})"
    return {
        "set-up": variant.variant,
        "nparam": variant.nparam,
        "init norm": cell(variant.init_norm, ".1f"),
        "W_c(0.5)": cell(variant.wc_50, ".1f"),
        "W_c(0.99)": cell(variant.wc_99, ".1f"),
        "grid knee (ratio)": grid_knee + (", provisional" if variant.provisional else ""),
        "last below": cell(variant.last_below),
        "knee/W_c(0.5)": cell(variant.knee_over_wc_50, ".2f"),
    }


def bracket_cell(low: float, high: float) -> str:
    if pd.isna(low):
        return "undecided" if pd.isna(high) else f"<={cell(high)}"
    return f">{cell(low)}" if pd.isna(high) else f"{cell(low)} to {cell(high)}"


def bracket_rows(pairs: pd.DataFrame) -> list[Row]:
    rows = []
    for name, own in pairs.groupby("variant", sort=False):
        row: Row = {"set-up": name} | {f"seed {n}": "-" for n in sorted(set(pairs["seed"]))}
        for seed, low, high in knee.brackets(own).itertuples():
            row[f"seed {seed}"] = bracket_cell(low, high)
        rows.append(row)
    return rows
