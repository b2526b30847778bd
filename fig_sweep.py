"""How does an outcome depend on a setting? Draw any sweep, and print its numbers.

    python fig_sweep.py --log_dir mine
    python fig_sweep.py --log_dir mine --versus eps=1e-16
    python fig_sweep.py --log_dir mine --x norm --by eps --map --where p=97

Writes fig_sweep.png, and fig_sweep.csv with a row for each run drawn. Only seeds are ever averaged:
any other setting that varies makes panels.
"""

import normlab.support.startup

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from tyro.conf import UseAppendAction

from normlab.reports import plot, sweep_figure, sweep_table
from normlab.reports.output import changed, output_for
from normlab.reports.paired import unshadowed
from normlab.reports.reader import run_table, set_up_columns
from normlab.reports.sweep_figure import Axes, value_text
from normlab.support import tables
from normlab.support.cli import Argv, command, parse_flags, require, suggestion

_USUAL_OUTCOMES = ["T", "converged_loss", "final_loss", "last_step"]
_SPELLED_OUT = {"learning_rate": "lr", "weight_decay": "wd", "N": "norm"}
_MOST_PANELS, _MOST_LINES, _MOST_ROWS = 12, 12, 40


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
    """Print what a setting did to --y, against each seed's run at a baseline, as in eps=1e-16."""
    out_dir: Path | None = None
    """Where the files go. Unless given: reports/ in the first --log_dir; with no flags, results."""
    format: plot.Format = "png"
    """The figure's file format."""
    table_format: str = "simple"
    """Of the printed table: one of tabulate's, such as github or latex_booktabs."""

    def __post_init__(self) -> None:
        tables.check_format(self.table_format)


def _check_name(flag: str, name: str, known: list[str]) -> None:
    likely = f"final_{name}" if f"final_{name}" in known else _SPELLED_OUT.get(name, name)
    require(name in known, f"--{flag}: these runs have no `{name}`{suggestion(likely, known)}")


def _matching(runs: pd.DataFrame, flag: str, condition: str) -> tuple[str, pd.Series]:
    """The name in NAME=VALUE, and which runs have that value."""
    name, equals, wanted = condition.partition("=")
    require(equals, f"--{flag} takes NAME=VALUE, such as eps=1e-16, not `{condition}`")
    _check_name(flag, name, list(runs.columns.drop(["log", "config"])))
    words = [wanted, *wanted.split(",")]
    matches = runs[name].map(lambda value: any(_is_written_as(value, word) for word in words))
    values = ", ".join(runs[name].map(value_text).drop_duplicates().head(20))
    require(matches.any(), f"--{flag} {condition} keeps no run; `{name}` is {values}")
    return name, matches


def _is_written_as(value: Any, word: str) -> bool:
    if isinstance(value, str):  # in which 1.1 is not 1.10
        return word in (value, value_text(value))
    if isinstance(value, tuple):
        words = word.replace(",", " ").split()
        return len(words) == len(value) and all(map(_is_written_as, value, words))
    try:
        return float(word) == value
    except ValueError:
        return word.strip().lower() == value_text(value).lower()


def _choose_outcome(runs: pd.DataFrame, flags: Flags) -> str:
    has_values = runs.reindex(columns=_USUAL_OUTCOMES).notna().any()
    has_values["T"] |= runs["censored"].any() or (runs["experiment"] == "clamp").all()
    y = flags.y or has_values.idxmax()
    _check_name("y", y, list(runs.select_dtypes(["number", "bool"])))
    return y


def _choose_axes(runs: pd.DataFrame, y: str, flags: Flags) -> Axes:
    settings = [*dict.fromkeys(name for one in runs["config"] for name in one), "script", "code"]
    for flag, name in (("x", flags.x), ("by", flags.by)):
        if name:
            _check_name(flag, name, settings)
    require(not flags.x or flags.x != flags.by, "--x and --by must differ")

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


def _drawable(runs: pd.DataFrame, axes: Axes) -> pd.DataFrame:
    """Say which runs are left out, and why. Unfinished ones stay, for the table."""
    runs = runs.assign(has_ended=runs["status"] != "unfinished")
    runs = runs.sort_values(["has_ended", "last_step"], ascending=False, kind="stable")
    has_value = runs[axes.y].notna() | (runs["status"] != "finished")
    if axes.y == "T":
        has_value |= runs["censored"]
    runs = _without(runs, ~has_value, f"have no {axes.y}")
    runs = _without(runs, _is_free(runs, axes.x), "have no norm")
    repeats = runs.duplicated(list({*axes.settings, "seed"}))
    return _without(runs, repeats, "repeat a run that is at least as long").sort_index()


def _without(runs: pd.DataFrame, unwanted: pd.Series, problem: str) -> pd.DataFrame:
    if unwanted.any():
        example = runs["tag"][unwanted].iloc[0]
        print(f"left out: {unwanted.sum()} runs {problem}, such as {example}", file=sys.stderr)
    return runs[~unwanted]


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    folders = [folder for group in flags.log_dir for folder in group] or [Path("logs")]
    runs = run_table(folders)
    for cause in runs.attrs["left_out"].values():
        print(f"left out: {cause}", file=sys.stderr)
    require(len(runs), "no readable logs; name another --log_dir")
    for condition in (one for group in flags.where for one in group):
        runs = runs[_matching(runs, "where", condition)[1]]
    require(
        runs["experiment"].nunique() == 1,
        "these logs are of several experiments; choose one, as in --where experiment=clamp",
    )
    axes = _choose_axes(runs, _choose_outcome(runs, flags), flags)
    runs = runs.assign(**{unshadowed(name): runs[name] for name in axes.settings})
    by = axes.by and unshadowed(axes.by)
    axes = Axes(unshadowed(axes.x), axes.y, by, list(map(unshadowed, axes.panels)))
    runs = _drawable(runs, axes)
    ended = _without(runs, ~runs["has_ended"], "are unfinished")
    require(len(ended), "no run is left to draw")
    count = len(ended[axes.panels].drop_duplicates()) if axes.panels else 1
    require(
        count <= _MOST_PANELS,
        f"{', '.join(axes.panels)} also vary, which makes {count} panels; "
        "choose among them with --where NAME=VALUE",
    )

    if flags.versus:
        name, is_baseline = _matching(runs, "versus", flags.versus)
        require(runs[name][is_baseline].nunique(dropna=False) == 1, "--versus takes one value")
        rows, notes = sweep_table.effects(runs, axes, name, is_baseline)
    else:
        rows, notes = sweep_table.points(ended, axes), []
    print(tables.render(rows, flags.table_format), flush=True)
    for note in notes:
        print(note, file=sys.stderr)

    choices = changed(flags, ["x", "y", "by", "map", "where", "versus"])
    output = output_for(flags.out_dir, folders, Path("logs"), choices)
    draw = sweep_figure.heat_maps if flags.map else sweep_figure.curves
    output.save(draw(ended, axes), "fig_sweep", flags.format)
    keys = list(dict.fromkeys([*axes.settings, "seed"]))
    columns = dict.fromkeys(["tag", *keys, axes.y, "censored", "status", "last_step", "folder"])
    table = ended[list(columns)].sort_values(keys, key=sweep_figure.in_order)
    as_text = table.map(lambda value: value_text(value) if isinstance(value, tuple) else value)
    output.write_csv("fig_sweep.csv", as_text)


if __name__ == "__main__":
    sys.exit(main())
