"""The width sweep's tables as people read them: bounds, dashes and rounding."""

import itertools
from typing import Any

import pandas as pd

from normlab.knee import intervals, knee
from normlab.runs.settings import spell
from normlab.support.tables import Row, cell

_SIGNS = {"exact": "", "lower": ">=", "upper": "<="}
_ENDS = intervals.Interval._fields
_THRESHOLDS, _PERCENTS = (1.25, knee.KNEE_RATIO, 2), (90, 95, 99)


def time_cell(steps: float, censored: object) -> str:
    return (">" if censored else "") + cell(steps, ".0f")


def ratio_cell(ratio: float, bound: str) -> str:
    return f"{_SIGNS[bound]}{ratio:.2f}" if bound in _SIGNS else "undetermined"


def interval_cell(row: Any, name: str, spec: str = ".1f") -> str:
    """From the attributes that `Interval.columns` names."""
    return interval_text(
        intervals.Interval(*(getattr(row, f"{name}_{end}") for end in _ENDS)), spec
    )


def interval_text(interval: intervals.Interval, spec: str = ".1f") -> str:
    mean, low, high = (cell(value, spec) for value in interval)
    return f"{mean} [{low}, {high}]" if pd.notna(interval.mean) else "-"


def interval_row(variant: Any) -> Row:
    """From a row of width_knees.csv."""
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


def bracket_cell(low: float, high: float) -> str:
    if pd.isna(low):
        return "undecided" if pd.isna(high) else f"<={cell(high)}"
    return f">{cell(low)}" if pd.isna(high) else f"{cell(low)} to {cell(high)}"


def bracket_rows(runs: pd.DataFrame, eps: float, baseline_eps: float) -> list[Row]:
    pairs, rows = knee.pair_runs(runs, eps, baseline_eps), []
    for name, own in pairs.groupby("variant", sort=False):
        row: Row = {"set-up": name} | {f"seed {n}": "-" for n in sorted(set(pairs["seed"]))}
        for seed, low, high in intervals.brackets(own).itertuples():
            row[f"seed {seed}"] = bracket_cell(low, high)
        rows.append(row)
    return rows


def sensitivity_rows(runs: pd.DataFrame, eps: float, baseline_eps: float) -> list[Row]:
    rows = []
    for (name, own), percent in itertools.product(runs.groupby("variant", sort=False), _PERCENTS):
        own = intervals.at_accuracy(own, percent)
        pairs, by_norm = (table(own, eps, baseline_eps) for table in (knee.pair_runs, knee.ratios))
        row: Row = {"set-up": name, "accuracy": percent / 100}
        for threshold in _THRESHOLDS:
            found = intervals.knee_interval(intervals.brackets(pairs, threshold))
            on_grid = knee.find_knee(by_norm, threshold=threshold).norm
            instead = f"grid {cell(on_grid)}" if pd.notna(on_grid) else "none"
            row[f"ratio {threshold:g}"] = interval_text(found) if pd.notna(found.mean) else instead
        rows.append(row)
    return rows


def main_row(variant: Any) -> Row:
    """From a row of width_knees.csv."""
    found, below = pd.notna(variant.grid_knee), pd.notna(variant.last_below)
    at_knee = f"{cell(variant.grid_knee)} ({ratio_cell(variant.knee_ratio, variant.knee_bound)})"
    at_below = (
        f"{cell(variant.last_below)} ({ratio_cell(variant.below_ratio, variant.below_bound)})"
    )
    grid_knee = at_knee if found else "none"
    if variant.provisional:
        grid_knee += ", provisional"
    least_grad = variant.below_min_grad_rms, variant.knee_min_grad_rms
    logit_std = variant.below_logit_std, variant.knee_logit_std
    return {
        "set-up": variant.variant,
        "nparam": variant.nparam,
        "init norm": cell(variant.init_norm, ".1f"),
        "W_c(0.5)": cell(variant.wc_50, ".1f"),
        "W_c(0.99)": cell(variant.wc_99, ".1f"),
        "free T": time_cell(variant.free_T, variant.free_censored == 1),
        "grid knee (ratio)": grid_knee,
        "last below": at_below if below else "none",
        "knee/W_c(0.5)": cell(variant.knee_over_wc_50, ".2f"),
        "knee/W_c(0.99)": cell(variant.knee_over_wc_99, ".2f"),
        "knee/init": cell(variant.knee_over_init_norm, ".2f"),
        "least grad_rms": ", ".join(cell(value, ".1e") for value in least_grad),
        "logit_std": ", ".join(cell(value, ".1f") for value in logit_std),
    }


def timing_row(pair: Any) -> Row:
    """From a row of `knee.timing`."""
    no_crossing = "did not cross" if pair.logged else "gradients not logged"
    crossed = pd.notna(pair.step_grad_cross)
    sign = "<" if crossed and pair.censored_base else ""
    return {
        "set-up": pair.variant,
        "N": cell(pair.N),
        "seed": pair.seed,
        f"T({spell(pair.eps)})": time_cell(pair.T, pair.censored),
        f"T({spell(pair.eps_base)})": time_cell(pair.T_base, pair.censored_base),
        "ratio": ratio_cell(pair.ratio, pair.bound),
        "crossing": cell(pair.step_grad_cross) if crossed else no_crossing,
        f"crossing / T({spell(pair.eps_base)})": sign + cell(pair.lateness, ".2f"),
        "timing rule": cell(pair.rule, "s"),
    }


def free_row(run: Any) -> Row:
    return {
        "seed": run.seed,
        "wd": cell(run.wd),
        "init norm": cell(run.init_norm, ".1f"),
        "step at 0.5": cell(run.step_test_50),
        "W_c(0.5)": cell(run.wc_50, ".2f"),
        "T": time_cell(run.T, run.censored),
        "W_c(0.99)": cell(run.wc_99, ".2f"),
        "largest norm": cell(run.max_norm, ".1f"),
    }


def run_row(run: Any) -> Row:
    about = {"N": cell(run.N), "eps": spell(run.eps), "seed": run.seed}
    return about | {"T": time_cell(run.T, run.censored)} | _diagnostics(run._asdict())


def norm_rows(runs: pd.DataFrame, eps: float, baseline_eps: float) -> list[Row]:
    """One variant's finished runs, a row per N."""
    pairs = knee.pair_runs(runs, eps, baseline_eps)
    rows = []
    for norm, seeds, ratio, bound in knee.ratios(runs, eps, baseline_eps).itertuples():
        here = pairs[pairs["N"] == norm]
        row: Row = {
            "N": cell(norm),
            "paired seeds": seeds,
            f"T({spell(eps)})": time_cell(here["T"].mean(), here["censored"].any()),
            f"T({spell(baseline_eps)})": time_cell(
                here["T_base"].mean(), here["censored_base"].any()
            ),
            "ratio": ratio_cell(ratio, bound) if seeds else "-",
        }
        rows.append(
            row | _diagnostics(knee.seed_means(runs[(runs["N"] == norm) & knee.at_eps(runs, eps)]))
        )
    return rows


def _diagnostics(values: dict[str, Any]) -> Row:
    return {
        "least grad_rms": cell(values["min_grad_rms"], ".2e"),
        "logit_std there": cell(values["logit_std_at_min_grad"], ".3g"),
        "saturated at": cell(values["step_frac_sat"], ".0f"),
        "crossing": cell(values["step_grad_cross"], ".0f"),
        "final max_logit": cell(values["final_max_logit"], ".1f"),
        "final test_acc": cell(values["final_test_acc"], ".3f"),
    }
