"""How does an outcome depend on a setting? Draw any sweep, and print its numbers.

    python fig_sweep.py --log_dir mine
    python fig_sweep.py --log_dir mine --versus eps=1e-16
    python fig_sweep.py --log_dir mine --versus method=adamw --within width
    python fig_sweep.py --log_dir mine --x norm --by eps --map --where p=97

Writes fig_sweep.png, and fig_sweep.csv with a row for each run drawn. Only seeds are ever averaged:
any other setting that varies makes panels.
"""

import normlab.support.startup

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from tyro.conf import UseAppendAction

from normlab.reports import effect_report, paired, plot, sweep_report
from normlab.reports.averages import with_values
from normlab.reports.names import Names, RenameFlag
from normlab.reports.output import changed, output_for
from normlab.reports.paired import unshadowed
from normlab.reports.reader import outcome_column, run_table, set_up_columns
from normlab.reports.repeats import is_repeat
from normlab.reports.sweep_report import Axes
from normlab.runs.logs import mean_share
from normlab.runs.where import check_name, matching, meeting, value_text
from normlab.support import tables
from normlab.support.cli import Argv, command, parse_flags, require

_USUAL_OUTCOMES = ["T", "converged_loss", "final_loss", "last_step"]
_MOST_PANELS = 12
_MOST_LINES = 12
_MOST_ROWS = 40
_FREE_OF_EPS = 0.9  # a baseline's mean step share, under which eps has a part in it too


@dataclass(frozen=True)
class Flags:
    """Draw an outcome against a setting, with seeds as points around their mean."""

    log_dir: UseAppendAction[list[list[Path]]] = field(default_factory=list)
    """One or more folders of logs. Unless given: logs."""
    x: str | None = None
    """A setting. Unless given: the one with the most values."""
    y: str | None = None
    """A column of normlab.read_runs. Unless given: T, converged_loss or final_loss."""
    by: str | None = None
    """The setting that has a line for each value. Unless given: the next that varies."""
    map: bool = False
    """Draw a heat map of --y over --x and --by."""
    where: UseAppendAction[list[list[str]]] = field(default_factory=list)
    """Keep only some runs, as in --where p=97 eps=1e-8,1e-16."""
    versus: str | None = None
    """Show what a setting did to --y, against each seed's run at a baseline, as in eps=1e-16."""
    within: tuple[str, ...] | None = None
    """The settings that a pair of --versus must share, which may be none. Unless given: all."""
    rename: RenameFlag = field(default_factory=list)
    out_dir: Path | None = None
    """Where the files go. Unless given: reports/ in the first --log_dir; with no flags, results."""
    format: plot.Format = "png"
    """The figure's file format."""
    table_format: tables.Format = "simple"

    def __post_init__(self) -> None:
        require(not self.x or self.x != self.by, "--x and --by must differ")
        require(self.versus or self.within is None, "--within needs --versus NAME=VALUE")


class _Report(NamedTuple):
    runs: pd.DataFrame
    settings: list[str]  # those that tell the runs apart
    rows: list[tables.Row]
    figure: Figure


def _choose_outcome(runs: pd.DataFrame, flags: Flags) -> str:
    usual = [outcome_column(runs, name) for name in _USUAL_OUTCOMES]
    has_values = runs.reindex(columns=usual).notna().any()
    has_values["T"] |= runs["censored"].any() or (runs["experiment"] == "clamp").all()
    y = outcome_column(runs, flags.y) if flags.y else has_values.idxmax()
    check_name("y", y, list(runs.select_dtypes(["number", "bool"])))
    return y


def _choose_axes(runs: pd.DataFrame, y: str, flags: Flags) -> Axes:
    counts = runs[set_up_columns(runs, y)].nunique(dropna=False)
    varying = [name for name in counts.index[counts > 1] if name not in (flags.x, flags.by)]
    # Numbers make a better axis than words, and more values a better one than fewer.
    numbers = set(runs.select_dtypes("number"))
    varying.sort(key=lambda name: (name not in numbers, -runs[name].nunique(dropna=name == "norm")))
    x = flags.x or (varying.pop(0) if varying else "seed")

    drawn = runs[~_is_free(runs, x)]
    varying = [name for name in varying if drawn[name].nunique(dropna=False) > 1]
    most = _MOST_ROWS if flags.map else _MOST_LINES
    varying.sort(key=lambda name: name != "eps")  # the clamp is about comparing its values
    by = flags.by or next((name for name in varying if drawn[name].nunique() <= most), None)
    require(by or not flags.map, "--map needs two settings; name the second with --by")
    lines = drawn[by].nunique() if by else 1
    require(
        lines <= most, f"--by {by} has {lines} values, too many to read; narrow it with --where"
    )
    return Axes(x, y, by, [name for name in varying if name != by])


def _is_free(runs: pd.DataFrame, x: str) -> pd.Series:
    """A free run also has another weight decay, so it is no point on an axis of clamped norms."""
    return runs[x].isna() & (x == "norm") & (runs["experiment"] == "clamp")


def _sweep(runs: pd.DataFrame, y: str, flags: Flags, names: Names) -> _Report:
    axes = _choose_axes(runs, y, flags)
    runs = _without(runs, _is_free(runs, axes.x), "have no norm")
    require(len(runs), "no run is left to draw")
    runs = _without_repeats(runs, axes.settings)
    count = len(runs[axes.panels].drop_duplicates()) if axes.panels else 1
    require(
        count <= _MOST_PANELS,
        f"{', '.join(axes.panels)} also vary, which makes {count} panels; "
        "choose among them with --where NAME=VALUE",
    )
    runs = runs.assign(**{unshadowed(name): runs[name] for name in axes.settings})
    by = axes.by and unshadowed(axes.by)
    axes = Axes(unshadowed(axes.x), y, by, list(map(unshadowed, axes.panels)), names)
    draw = sweep_report.heat_maps if flags.map else sweep_report.curves
    return _Report(runs, axes.settings, sweep_report.table(runs, axes), draw(runs, axes))


def _versus(runs: pd.DataFrame, y: str, condition: str, flags: Flags, names: Names) -> _Report:
    by, is_baseline = matching(runs, "versus", condition)
    baselines = runs[by][is_baseline].drop_duplicates()
    require(len(baselines) == 1, "--versus takes one value")
    require(not is_baseline.all(), f"every run has {condition}; train some with another")
    varying = [name for name in set_up_columns(runs, y) if runs[name].nunique(dropna=False) > 1]
    set_up = [*varying, *filter(None, [flags.by, flags.x])]
    within = set_up if flags.within is None else list(flags.within)
    runs = _without_repeats(runs, [*set_up, *within, by])
    within = [name for name in within if name != by]
    runs = runs.sort_values([*within, by, "seed"], key=sweep_report.in_order)
    found = paired.comparison(runs, by, baselines.iloc[0], y, within)

    _note("Square brackets hold 95% intervals, over the seeds that have both runs.")
    if found.arms["verdict"].str.startswith(paired.NO_BASELINE).any():
        _note("To pair runs at their own settings, give --within and only those that they share.")
    if free := [name for name in varying if name not in (*within, by)]:
        _note(f"The runs of a pair may differ in {', '.join(free)}.")
    if "code" in found.keys[:-1]:
        _note(f"{runs['code'].nunique()} versions of the code made these; no pair spans two.")
    shares = [mean_share(run.log, run.T) for run in runs[is_baseline[runs.index]].itertuples()]
    if by == "eps" and (low := [share for share in shares if share < _FREE_OF_EPS]):
        _note(
            f"The baseline is not free of eps: in {len(low)} of its {len(shares)} runs the step "
            f"share sinks too, to a mean as low as {min(low):.2f}."
        )
    settings = [*within, by, *free]
    return _Report(
        runs, settings, effect_report.table(found, names), effect_report.draw(found, names)
    )


def _without_repeats(runs: pd.DataFrame, settings: list[str]) -> pd.DataFrame:
    repeats = is_repeat(runs, [*settings, "seed"])
    return _without(runs, repeats, "repeat a run that is at least as long")


def _without(runs: pd.DataFrame, unwanted: pd.Series, problem: str) -> pd.DataFrame:
    if unwanted.any():
        example = runs["tag"][unwanted].iloc[0]
        _note(f"left out: {unwanted.sum()} runs {problem}, such as {example}")
    return runs[~unwanted]


def _note(words: str) -> None:
    print(words, file=sys.stderr)


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    names = Names(flags.rename)
    folders = [folder for group in flags.log_dir for folder in group] or [Path("logs")]
    runs = run_table(folders)
    for cause in runs.attrs["left_out"].values():
        _note(f"left out: {cause}")
    if bare := sum(not log.record for log in runs["log"]):
        _note(f"{bare} logs have no record, so their code is unknown, and they are kept apart.")
    require(len(runs), "no readable logs; name another --log_dir")
    runs = meeting(runs, flags.where)
    require(
        runs["experiment"].nunique() == 1,
        "these logs are of several experiments; choose one, as in --where experiment=clamp",
    )
    settings = [*dict.fromkeys(name for one in runs["config"] for name in one), "script", "code"]
    for flag, given in (("x", [flags.x]), ("by", [flags.by]), ("within", flags.within or [])):
        for name in filter(None, given):
            check_name(flag, name, settings)
    y = _choose_outcome(runs, flags)
    causes = with_values(runs, y)["why_none"]
    require(causes.isin(["", "diverged"]).any(), f"no run has finished with a value of {y}")

    if flags.versus:
        report = _versus(runs, y, flags.versus, flags, names)
    else:
        report = _sweep(runs, y, flags, names)
    if flags.versus and flags.map:
        report = report._replace(figure=_sweep(runs, y, flags, names).figure)
    print(tables.render(report.rows, flags.table_format), flush=True)
    choices = changed(flags, ["x", "y", "by", "map", "where", "versus", "within"])
    output = output_for(flags.out_dir, folders, Path("logs"), choices)
    output.save(report.figure, "fig_sweep", flags.format)
    keys = list(dict.fromkeys([*report.settings, "seed"]))
    columns = dict.fromkeys(["tag", *keys, y, "censored", "status", "last_step", "folder"])
    table = report.runs[list(columns)].sort_values(keys, key=sweep_report.in_order)
    as_text = table.map(lambda value: value_text(value) if isinstance(value, tuple) else value)
    output.write_csv("fig_sweep.csv", as_text)
    names.note_unused()


if __name__ == "__main__":
    sys.exit(main())
