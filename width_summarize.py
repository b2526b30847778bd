"""Where is each architecture's knee, and which of its norms does the knee follow?

    python width_summarize.py --log_dir mine

Prints the knees, and writes width_knees_to_quote.csv, width_knees.csv, width_dose_response.csv and
width_tables.md. With --suggest it prints the queue lines that would narrow each knee most.
"""

import normlab.support.startup

import math
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.clamp.settings import ClampSettings
from normlab.knee import intervals, knee, summary, sweep_tables
from normlab.knee.search import Changes, Search, complete
from normlab.knee.sweep import DOSE_COLUMNS, by_variant, finished
from normlab.knee.variants import WITHIN_A_VARIANT, differences
from normlab.reports.output import changed, output_for
from normlab.reports.reader import run_table
from normlab.runs.settings import as_words, spell
from normlab.support import tables
from normlab.support.cli import Argv, command, parse_flags, require

_LAST_COLUMNS = "The last two columns give the value below the knee, then at it."


@dataclass(frozen=True)
class Flags:
    """Turn clamp logs into dose-response tables and knees."""

    log_dir: tuple[Path, ...] = (Path("logs"),)
    """One or more folders of logs."""
    out_dir: Path | None = None
    """Unless given: results for the default report, and else reports/ in the first log folder."""
    eps: float = 1e-8
    """The eps under study."""
    baseline_eps: float = knee.BASELINE_EPS
    """The eps that it is compared with."""
    table_format: str = "simple"
    """Of the printed table: one of tabulate's, such as github or latex_booktabs."""
    suggest: bool = False
    """Print the next queue lines toward five seeds, each bracketed to one norm unit."""

    def __post_init__(self) -> None:
        tables.check_format(self.table_format)
        require(self.log_dir, "--log_dir needs at least one folder")
        for name in ("eps", "baseline_eps"):
            require(0 < getattr(self, name) < math.inf, f"--{name} must be a positive number")
        require(self.eps != self.baseline_eps, "--eps and --baseline_eps must differ")


def _queue_line(like: Any, run: Changes) -> str:
    """For one more run of the variant of the run `like`, with its script, engine and device."""
    clamped = {"clamp": "total"} | differences(like.config)
    clamped.pop("recipe", None)
    if like.config["device"] != "cpu":
        clamped["device"] = like.config["device"]
    elif like.config["engine"] == "plain":
        clamped["engine"] = "plain"
    script = []
    if like.script != ClampSettings.script:
        script = [like.log.record.get("script_path") or like.script]
        # Its defaults may not be ours, so compare with its own.
        defaults, recorded = like.log.record.get("defaults") or {}, like.log.record["config"]
        for name in sorted(defaults.keys() - WITHIN_A_VARIANT - {"clamp", "clamp_from", "wd"}):
            clamped.pop(name, None)
            if recorded[name] != defaults[name]:
                clamped[name] = recorded[name]
    return shlex.join([*script, *as_words(complete(run, clamped))])


def _suggest(runs: pd.DataFrame, flags: Flags) -> None:
    search = Search(flags.eps, flags.baseline_eps)
    for name, own in runs.groupby("variant", sort=False):
        like = own.iloc[-1]  # a clamped one, if there is any
        free = own[(own["clamp"] == "none") & (own["wd"] == 1)]
        clamped = own[(own["clamp"] != "none") & own["eps"].isin([flags.eps, flags.baseline_eps])]
        if lines := [_queue_line(like, run) for run in search.next_runs(clamped, free)]:
            print(f"\n# {name}", *lines, sep="\n")  # the queue may lack a final line end
        else:
            why = "" if (finished(own)["censored"] == 0).any() else ", since no clamped run groks"
            print(f"{name}: nothing more to run{why}", file=sys.stderr)


def _summarize_variant(runs: pd.DataFrame, flags: Flags) -> tuple[dict[str, Any], list[str]]:
    """Its row of width_knees.csv, and notes on what its runs leave open."""
    row, found, by_seed = summary.of_variant(runs, flags.eps, flags.baseline_eps)
    notes = []
    if undecided := ", ".join(map(spell, found.undecided)):
        notes.append(f"{row['variant']}: undecided at N = {undecided}; --suggest names what to run")
    if math.isnan(found.norm):
        notes.append(
            f"{row['variant']}: no N is known to have a ratio of {knee.KNEE_RATIO} or more"
        )
    elif math.isnan(found.last_below):
        notes.append(f"{row['variant']}: no N is known to be below the knee, which may lie lower")
    if reason := intervals.why_none(by_seed):
        notes.append(f"{row['variant']}: no interval, since {reason}; --suggest names the runs")
    return row, notes


def _page(runs: pd.DataFrame, knees: pd.DataFrame, notes: list[str], flags: Flags) -> list[str]:
    eps, baseline = spell(flags.eps), spell(flags.baseline_eps)
    timing = knee.timing(finished(runs), flags.eps, flags.baseline_eps)
    parts = [
        "# The width sweep",
        tables.provenance("width_summarize.py", runs["folder"]),
        "T is the first logged step with test accuracy >= "
        "`--stop_acc` (0.99, unless the set-up's name gives another); `>` marks a run that used "
        "its whole budget without getting there, and `-` a value that does not exist or was not "
        f"logged. The ratio is mean T at eps {eps} over mean T at eps {baseline}, over the seeds "
        "that have both.",
        "## Knees",
        f"Each seed's own ratio reaches {knee.KNEE_RATIO} between two norms that were run. The "
        "knee is the mean over seeds, with a 95% interval that covers both their spread and those "
        "gaps. W_c is from the same seeds' free runs. These are the knees to quote.",
        tables.render(map(sweep_tables.interval_row, knees.itertuples())),
        "### By seed",
        tables.render(sweep_tables.bracket_rows(finished(runs), flags.eps, flags.baseline_eps)),
        "### By the ratio and the test accuracy that define them",
        "`grid` marks a grid knee, where the seeds give no interval.",
        tables.render(sweep_tables.sensitivity_rows(finished(runs), flags.eps, flags.baseline_eps)),
        "## Grid knees",
        f"The grid knee is the smallest N whose ratio is known to be at least {knee.KNEE_RATIO}. "
        "Norms that were run for one seed alone pull it toward the earliest seed. The free run "
        "here is the lowest seed's. " + _LAST_COLUMNS,
        tables.render(map(sweep_tables.main_row, knees.itertuples())),
        *(["## Notes", tables.bullets(notes)] if notes else []),
        "## Timing",
        f"The crossing is the eps {eps} run's first logged step with `grad_rms` < "
        f"{flags.eps / 10:g}. The original study's timing rule expects a ratio of at least "
        f"{knee.EARLY_RATIO:g} when it comes by {knee.EARLY} x T({baseline}), and of at most "
        f"{knee.LATE_RATIO} when it comes after {knee.LATE} x, or never. It holds for "
        f"{(timing['rule'] == 'holds').sum()} of the {timing['rule'].notna().sum()} pairs "
        "that can be scored.",
        tables.render(map(sweep_tables.timing_row, timing.itertuples())),
    ]
    for name, variant in runs.groupby("variant", sort=False):
        d_hid, d_emb = variant.iloc[0][["d_hid", "d_emb"]]
        parts += [
            f"## {name} (d_hid {d_hid}, d_emb {d_emb})",
            "### Free runs",
            tables.render(map(sweep_tables.free_row, finished(variant, free=True).itertuples())),
            "### By norm",
            f"The columns after the ratio are means over the eps {eps} runs that have the value, "
            "geometric for `grad_rms`.",
            tables.render(sweep_tables.norm_rows(finished(variant), flags.eps, flags.baseline_eps)),
            "### By run",
            tables.render(map(sweep_tables.run_row, finished(variant).itertuples())),
        ]
    return parts


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    words = sys.argv[1:] if argv is None else argv
    repeats = sum(word.replace("-", "_").startswith("__log_dir") for word in words) > 1
    require(not repeats, "give --log_dir once, with every folder after it: --log_dir a b")
    runs, notes = by_variant(run_table(flags.log_dir), flags.eps)
    require(len(runs), "\n".join(["found no clamp runs; name another --log_dir", *notes]))
    if flags.suggest:
        return _suggest(runs, flags)
    summaries = [
        _summarize_variant(variant, flags) for _, variant in runs.groupby("variant", sort=False)
    ]
    knees = pd.DataFrame([row for row, _ in summaries]).infer_objects()
    notes += [note for _, variant_notes in summaries for note in variant_notes]
    page = _page(runs, knees, notes, flags)

    choices = changed(flags, ["eps", "baseline_eps"])
    output = output_for(flags.out_dir, flags.log_dir, Path("logs"), choices)
    for name, table in (("dose_response", finished(runs)[DOSE_COLUMNS]), ("knees", knees)):
        output.write_csv(f"width_{name}.csv", table, "%.13g")
    output.write_csv("width_knees_to_quote.csv", summary.to_quote(knees), "%.4g")
    output.write_page("width_tables.md", page)

    # Only tables go to stdout, so that it can be piped into a paper.
    if knees["knee_mean"].notna().any():
        print(
            tables.render(map(sweep_tables.interval_row, knees.itertuples()), flags.table_format),
            "\n",
        )
    print(
        tables.render(map(sweep_tables.main_row, knees.itertuples()), flags.table_format),
        flush=True,
    )
    print("", _LAST_COLUMNS, *notes, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
