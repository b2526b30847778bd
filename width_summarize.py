"""Where is each architecture's knee, and which of its norms does the knee follow?

    python width_summarize.py --log_dir mine

Prints the knees, and writes width_knees_to_quote.csv, width_knees.csv, width_dose_response.csv and
width_tables.md. With --suggest it prints the queue lines that would narrow each knee most.
"""

import normlab.support.startup

import math
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from tyro.conf import UseAppendAction

from normlab.clamp.settings import ClampSettings
from normlab.knee import knee, summary, sweep
from normlab.knee.search import Changes, Search, complete
from normlab.knee.sweep import DOSE_COLUMNS, FREE_COLUMNS, finished
from normlab.reports.output import Page, changed, output_for
from normlab.reports.reader import run_table
from normlab.runs.settings import as_words
from normlab.support import tables
from normlab.support.cli import Argv, command, parse_flags, require


@dataclass(frozen=True)
class Flags:
    """Turn clamp logs into dose-response tables and knees."""

    log_dir: UseAppendAction[list[list[Path]]] = field(default_factory=list)
    """One or more folders of logs. Unless given: logs."""
    out_dir: Path | None = None
    """Unless given: results for the default report, and else reports/ in the first log folder."""
    eps: float = 1e-8
    """The eps under study."""
    baseline_eps: float = knee.BASELINE_EPS
    """The eps that it is compared with."""
    table_format: tables.Format = "simple"
    suggest: bool = False
    """Print the next queue lines toward five seeds, each bracketed to one norm unit."""

    def __post_init__(self) -> None:
        for name in ("eps", "baseline_eps"):
            require(0 < getattr(self, name) < math.inf, f"--{name} must be a positive number")
        require(self.eps != self.baseline_eps, "--eps and --baseline_eps must differ")


def _queue_line(like: Any, run: Changes) -> str:
    """A line for one more run of the variant of `like`, with its script, engine and device."""
    clamped = sweep.differences(like.config)
    clamped.pop("recipe", None)
    if like.config["device"] != "cpu":
        clamped["device"] = like.config["device"]
    elif like.config["engine"] == "plain":
        clamped["engine"] = "plain"
    script = []
    if like.script != ClampSettings.script:
        script = [like.log.record.get("script_path") or like.script]
        # Its defaults may not be ours, so compare with its own.
        defaults = like.log.record.get("defaults") or {}
        recorded = like.log.record["config"]
        own_flags = defaults.keys() - sweep.WITHIN_A_VARIANT - {"clamp", "clamp_from", "wd"}
        for name in sorted(own_flags):
            clamped.pop(name, None)
            if recorded[name] != defaults[name]:
                clamped[name] = recorded[name]
    return shlex.join([*script, *as_words(complete(run, clamped))])


def _suggest(runs: pd.DataFrame, search: Search) -> None:
    for name, own in runs.groupby("variant", sort=False):
        like = own.iloc[-1]  # a clamped one, if there is any
        if lines := [_queue_line(like, run) for run in search.needs(*search.split(own))]:
            print(f"\n# {name}", *lines, sep="\n")  # the queue may lack a final line end
        else:
            why = "" if (finished(own)["censored"] == 0).any() else ", since no clamped run groks"
            print(f"{name}: nothing more to run{why}", file=sys.stderr)


def _run_rows(runs: pd.DataFrame, columns: list[str]) -> list[tables.Row]:
    cells = runs[columns].map(lambda one: one if isinstance(one, str) else tables.cell(one, ".5g"))
    cells["T"] = list(map(summary.time_cell, runs["T"], runs["censored"]))
    return cells.to_dict("records")


def _page(runs: pd.DataFrame, knees: pd.DataFrame, notes: list[str], search: Search) -> Page:
    clamped = finished(runs)
    free = finished(runs, free=True)
    early = clamped["step_test_90"]
    at_early = clamped.assign(T=early.fillna(clamped["last_step"]), censored=early.isna())
    return [
        "# The width sweep",
        tables.provenance("width_summarize.py", runs["folder"]),
        "T is the first logged step with test accuracy >= "
        "`--stop_acc` (0.99, unless the set-up's name gives another); `>` marks a run that used "
        "its whole budget without getting there, and `-` a value that does not exist or was not "
        f"logged. The ratio is mean T at eps {search.eps:g} over mean T at eps "
        f"{search.baseline_eps:g}, over the seeds that have both.",
        "## Knees",
        f"Each seed's own ratio reaches {knee.KNEE_RATIO} between two norms that were run. The "
        "knee is the mean over seeds, with a 95% interval that covers both their spread and those "
        "gaps. W_c is from the same seeds' free runs. These are the knees to quote.",
        list(map(summary.interval_row, knees.itertuples())),
        "### By seed",
        summary.bracket_rows(search.pair_up(clamped)),
        "### By seed, with T read at a test accuracy of 0.9",
        summary.bracket_rows(search.pair_up(at_early)),
        "## Grid knees",
        f"The grid knee is the smallest N whose ratio is known to be at least {knee.KNEE_RATIO}. "
        "Norms that were run for one seed alone pull it toward the earliest seed. The free run "
        "here is the lowest seed's.",
        list(map(summary.grid_row, knees.itertuples())),
        *(["## Notes", tables.bullets(notes)] if notes else []),
        "## Free runs",
        _run_rows(free, ["variant", "eps", "wd", "seed", *FREE_COLUMNS]),
        "## Clamped runs",
        "`step_frac_sat` is the first logged step with `frac_sat` >= 0.99, and `step_grad_cross` "
        f"the first with `grad_rms` < {search.eps / 10:g}.",
        _run_rows(clamped, DOSE_COLUMNS),
    ]


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    folders = [folder for group in flags.log_dir for folder in group] or [Path("logs")]
    runs, notes = sweep.by_variant(run_table(folders), flags.eps)
    require(len(runs), "\n".join(["found no clamp runs; name another --log_dir", *notes]))
    search = Search(eps=flags.eps, baseline_eps=flags.baseline_eps, seeds=5, width=1, cap=None)
    if flags.suggest:
        return _suggest(runs, search)
    rows = []
    for _, variant in runs.groupby("variant", sort=False):
        row, left_open = summary.of_variant(variant, search)
        rows.append(row)
        notes += left_open
    knees = pd.DataFrame(rows).infer_objects()

    choices = changed(flags, ["eps", "baseline_eps"])
    output = output_for(flags.out_dir, folders, Path("logs"), choices)
    for name, table in (("dose_response", finished(runs)[DOSE_COLUMNS]), ("knees", knees)):
        output.write_csv(f"width_{name}.csv", table, "%.13g")
    output.write_csv("width_knees_to_quote.csv", summary.to_quote(knees), "%.4g")
    output.write_page("width_tables.md", _page(runs, knees, notes, search))

    # Only tables go to stdout, so that it can be piped into a paper.
    if knees["knee_mean"].notna().any():
        intervals = map(summary.interval_row, knees.itertuples())
        print(tables.render(intervals, flags.table_format), "\n")
    on_the_grid = map(summary.grid_row, knees.itertuples())
    print(tables.render(on_the_grid, flags.table_format), flush=True)
    print("", *notes, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
