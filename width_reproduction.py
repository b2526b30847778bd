"""Do our runs reproduce the original study's grokking times and knees?

    python width_reproduction.py --out_dir results

Reads the tables that width_summarize.py wrote, prints the knees, and writes width_reproduction.md.
"""

import normlab.support.startup

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.knee import knee
from normlab.knee.sweep import read_result
from normlab.knee.sweep_tables import time_cell
from normlab.reports.output import beside
from normlab.studies import clamp
from normlab.support import tables
from normlab.support.cli import Argv, command, parse_flags
from normlab.support.disk import read_text
from normlab.support.tables import Row, cell

_ORIGINAL = Path(clamp.__file__).parent / "original"
_EPS = 1e-8
_SLACK_STEPS, _SLACK_SHARE = 100, 0.1


@dataclass(frozen=True)
class Flags:
    """Set the width sweep beside the original study's, run by run."""

    log_dir: tuple[Path, ...] = ()
    """The folders that width_summarize.py was given. Unless given: logs."""
    out_dir: Path | None = None
    """Where the page goes. Unless given: beside the summary's tables, which may lie here."""
    table_format: str = "simple"
    """Of the printed table: one of tabulate's, such as github or latex_booktabs."""

    def __post_init__(self) -> None:
        tables.check_format(self.table_format)


def _agrees(run: Any) -> bool:
    if run.censored_original:
        return run.T >= run.T_original
    slack = max(_SLACK_STEPS, _SLACK_SHARE * run.T_original)
    return run.censored == 0 and abs(run.T - run.T_original) <= slack


def _run_row(run: Any) -> Row:
    ran = pd.notna(run.T)
    comparable = ran and not (run.censored or run.censored_original)
    return {
        "set-up": run.variant,
        "N": cell(run.N),
        "eps": run.eps_name,
        "seed": run.seed,
        "original T": time_cell(run.T_original, run.censored_original),
        "our T": time_cell(run.T, run.censored) if ran else "not run",
        "change": f"{run.T / run.T_original - 1:+.1%}" if comparable else "-",
        "agrees": ("yes" if _agrees(run) else "no") if ran else "-",
    }


def _knee_row(original: Any, runs: pd.DataFrame, our_variant: pd.Series) -> Row:
    """Our knee comes from the original's runs alone, whatever else has been run since."""
    found = knee.find_knee(knee.ratios(runs.dropna(subset="T"), _EPS, knee.BASELINE_EPS))
    grid = sorted(set(runs["N"]))
    apart = abs(grid.index(found.norm) - grid.index(original.knee)) if found.norm in grid else None
    return {
        "set-up": original.variant,
        "original grid knee": original.knee,
        "our grid knee": cell(found.norm),
        "grid steps apart": cell(apart),
        "original last below": original.last_below,
        "our last below": cell(found.last_below),
        "original W_c(0.5)": cell(original.wc_50, ".2f"),
        "our W_c(0.5)": cell(our_variant["wc_50"], ".2f"),
        "original W_c(0.99)": cell(original.wc_99, ".2f"),
        "our W_c(0.99)": cell(our_variant["wc_99"], ".2f"),
    }


def _read_runs(path: Path) -> pd.DataFrame:
    runs = read_result(path, ["N", "eps", "seed", "T", "censored"])
    return runs.assign(N=runs["N"].astype(float), eps_name=[f"{eps:.12g}" for eps in runs["eps"]])


def _origin(out_dir: Path) -> str:
    """The end of a sentence that names the logs behind the summary's tables, as its page does."""
    page = out_dir / "width_tables.md"
    named = page.exists() and re.search(" from the logs in .*", read_text(page))
    return named[0] if named else " from the summary's tables."


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    source, output = beside("width_knees.csv", flags.out_dir, flags.log_dir)
    runs = _read_runs(_ORIGINAL / "width_runs.csv").merge(
        _read_runs(source / "width_dose_response.csv"),
        how="left",
        on=["variant", "N", "eps_name", "seed"],
        suffixes=("_original", ""),
    )
    originals = read_result(_ORIGINAL / "width_variants.csv", ["knee"])
    ours = read_result(source / "width_knees.csv", ["wc_50", "wc_99"])
    ours = ours.set_index("variant").reindex(originals["variant"])
    knee_rows = [
        _knee_row(original, runs[runs["variant"] == original.variant], ours.loc[original.variant])
        for original in originals.itertuples()
    ]
    run_rows = [_run_row(run) for run in runs.itertuples()]

    agreeing = sum(row["agrees"] == "yes" for row in run_rows)
    verdict = f"{agreeing} of the original's {len(runs)} runs agree with ours."
    if missing := runs["T"].isna().sum():
        verdict += f" {missing} have not been run."
    parts = [
        "# Our width sweep beside the original study's",
        f"Written by `width_reproduction.py`{_origin(source)}",
        f"{verdict} A run agrees if our T is within "
        f"{_SLACK_STEPS} steps or {_SLACK_SHARE:.0%} of the original's, whichever is more; "
        "a run that the original censored agrees if ours lasts as long.",
        "## Grid knees",
        "From the original's runs alone. `width_tables.md` has the knees from all of ours.",
        tables.render(knee_rows),
        "## Runs that disagree",
        tables.render(row for row in run_rows if row["agrees"] == "no"),
        "## All runs",
        tables.render(run_rows),
    ]
    output.write_page("width_reproduction.md", parts)
    print(tables.render(knee_rows, flags.table_format), flush=True)
    print("", verdict, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
