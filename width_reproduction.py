"""Do our runs reproduce the original study's grokking times and knees?

    python width_reproduction.py --out_dir results

Reads the tables that width_summarize.py wrote, prints the knees, and writes width_reproduction.md.
"""

import normlab.support.startup

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.knee import knee
from normlab.knee.summary import time_cell
from normlab.knee.sweep import read_result
from normlab.reports.output import Page, beside
from normlab.studies import clamp
from normlab.support import tables
from normlab.support.cli import Argv, command, parse_flags
from normlab.support.tables import Row, cell

_ORIGINAL = Path(clamp.__file__).parent / "original"
_EPS = 1e-8
_RUN = ["N", "eps", "seed", "T", "censored"]
_SLACK_STEPS = 100
_SLACK_SHARE = 0.1


@dataclass(frozen=True)
class Flags:
    """Set the width sweep beside the original study's, run by run."""

    log_dir: tuple[Path, ...] = ()
    """The folders that width_summarize.py was given. Unless given: logs."""
    out_dir: Path | None = None
    """Where the page goes. Unless given: beside the summary's tables, which may lie here."""
    table_format: tables.Format = "simple"


def _agrees(run: Any) -> bool:
    if run.censored_original:
        return run.T >= run.T_original
    slack = max(_SLACK_STEPS, _SLACK_SHARE * run.T_original)
    return run.censored == 0 and abs(run.T - run.T_original) <= slack


def _run_row(run: Any) -> Row:
    ran = pd.notna(run.T)
    comparable = ran and not (run.censored or run.censored_original)
    agrees = "-"
    if ran:
        agrees = "yes" if _agrees(run) else "no"
    return {
        "set-up": run.variant,
        "N": cell(run.N),
        "eps": cell(run.eps),
        "seed": run.seed,
        "original T": time_cell(run.T_original, run.censored_original),
        "our T": time_cell(run.T, run.censored) if ran else "not run",
        "change": f"{run.T / run.T_original - 1:+.1%}" if comparable else "-",
        "agrees": agrees,
    }


def _knee_row(name: str, whose: str, knees: pd.DataFrame) -> Row:
    found = knees.loc[name]
    row: Row = {"set-up": name, "study": whose}
    row |= {"grid knee": cell(found["knee"]), "last below": cell(found["last_below"])}
    return row | {"W_c(0.5)": cell(found["wc_50"], ".2f"), "W_c(0.99)": cell(found["wc_99"], ".2f")}


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    source, output = beside("width_knees.csv", flags.out_dir, flags.log_dir)
    runs = read_result(_ORIGINAL / "width_runs.csv", _RUN).merge(
        read_result(source / "width_dose_response.csv", _RUN),
        how="left",
        on=["variant", "N", "eps", "seed"],
        suffixes=("_original", ""),
    )
    theirs = read_result(_ORIGINAL / "width_variants.csv", []).set_index("variant")
    ours = read_result(source / "width_knees.csv", ["wc_50", "wc_99"])
    ours = ours.set_index("variant").reindex(theirs.index)
    knee_rows = []
    for name, own in runs.groupby("variant", sort=False):
        pairs = knee.pair_runs(own.dropna(subset="T"), _EPS, knee.BASELINE_EPS)
        ours.loc[name, ["last_below", "knee"]] = list(knee.grid_bracket(pairs))
        knee_rows += [_knee_row(name, "original", theirs), _knee_row(name, "ours", ours)]
    run_rows = [_run_row(run) for run in runs.itertuples()]

    agreeing = sum(row["agrees"] == "yes" for row in run_rows)
    verdict = f"{agreeing} of the original's {len(runs)} runs agree with ours."
    if missing := runs["T"].isna().sum():
        verdict += f" {missing} have not been run."
    page: Page = [
        "# Our width sweep beside the original study's",
        tables.provenance("width_reproduction.py", map(os.path.relpath, output.log_dirs)),
        f"{verdict} A run agrees if our T is within "
        f"{_SLACK_STEPS} steps or {_SLACK_SHARE:.0%} of the original's, whichever is more; "
        "a run that the original censored agrees if ours lasts as long.",
        "## Grid knees",
        "From the original's runs alone. `width_tables.md` has the knees from all of ours.",
        knee_rows,
        "## Runs, those that disagree first",
        sorted(run_rows, key=lambda row: row["agrees"] != "no"),
    ]
    output.write_page("width_reproduction.md", page)
    print(tables.render(knee_rows, flags.table_format), flush=True)
    print("", verdict, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
