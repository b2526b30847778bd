"""How does an outcome depend on a setting? Draw any sweep, of either experiment.

    python fig_sweep.py --log_dir mine
    python fig_sweep.py --log_dir mine --x lr --y T --by eps
    python fig_sweep.py --log_dir mine --x norm --by eps --map --where p=97

Writes fig_sweep.png, and fig_sweep.csv with a row for each run drawn. Only seeds are ever averaged:
any other setting that varies makes panels.
"""

import normlab.support.startup

import sys
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from tyro.conf import UseAppendAction

from normlab.reports import plot, sweep_figure
from normlab.reports.reader import run_table
from normlab.reports.sweep_figure import Axes
from normlab.runs.settings import MACHINE_FLAGS, spell
from normlab.support import tables
from normlab.support.cli import Argv, command, parse_flags, require, suggestion

_USUAL_OUTCOME = {"clamp": "T", "ngpt": "converged_loss"}
_SPELLED_OUT = {"learning_rate": "lr", "weight_decay": "wd", "N": "norm"}
_NO_PANELS = {"seed", "steps", "stop_after", *MACHINE_FLAGS}
_MOST_PANELS, _MOST_LINES, _MOST_ROWS = 12, 12, 40


@dataclass(frozen=True)
class Flags:
    """Draw an outcome against a setting, with seeds as points around their mean."""

    log_dir: UseAppendAction[list[list[Path]]] = field(default_factory=list)
    """One or more folders of logs. Unless given: logs."""
    x: str | None = None
    """A setting. Unless given: the one with the most values."""
    y: str | None = None
    """A column of normlab.read_runs, such as final_test_acc. Unless given: T or converged_loss."""
    by: str | None = None
    """The setting that has a line for each value. Unless given: the next that varies."""
    map: bool = False
    """Draw a heat map of --y over --x and --by."""
    where: UseAppendAction[list[list[str]]] = field(default_factory=list)
    """Keep only some runs, as in --where p=97 eps=1e-8,1e-16."""
    out_dir: Path = Path("results")
    """Where the figure and its table go."""
    format: plot.Format = "png"
    """The figure's file format."""


def _check_name(flag: str, name: str, known: list[str]) -> None:
    likely = f"final_{name}" if f"final_{name}" in known else _SPELLED_OUT.get(name, name)
    require(name in known, f"--{flag}: these runs have no `{name}`{suggestion(likely, known)}")


def _keep(runs: pd.DataFrame, condition: str) -> pd.DataFrame:
    name, equals, wanted = condition.partition("=")
    require(equals, f"--where takes NAME=VALUE, such as p=97, not `{condition}`")
    _check_name("where", name, list(runs.columns.drop(["log", "config"])))
    have = runs[name].map(sweep_figure.value_text)
    matches = have.str.lower().isin(_as_spelled(value) for value in [wanted, *wanted.split(",")])
    values = ", ".join(have.drop_duplicates().head(20))
    require(matches.any(), f"--where {condition} keeps no run; `{name}` is {values}")
    return runs[matches]


def _as_spelled(value: str) -> str:
    try:
        return spell(float(value))
    except ValueError:
        return value.strip().lower()


def _choose_axes(runs: pd.DataFrame, settings: list[str], flags: Flags) -> Axes:
    y = flags.y or _USUAL_OUTCOME.get(runs["experiment"].iloc[0], "last_step")
    _check_name("y", y, list(runs.select_dtypes(["number", "bool"])))
    for flag, name in (("x", flags.x), ("by", flags.by)):
        if name:
            _check_name(flag, name, settings)
    require(not flags.x or flags.x != flags.by, "--x and --by must differ")

    counts = runs[settings].nunique(dropna=False).drop(list(_NO_PANELS), errors="ignore")
    varying = [name for name in counts.index[counts > 1] if name not in (flags.x, flags.by)]
    # Numbers make a better axis than words, and more values a better one than fewer.
    numbers = set(runs.select_dtypes("number"))
    varying.sort(key=lambda name: (name not in numbers, -runs[name].nunique()))
    x = flags.x or (varying.pop(0) if varying else "seed")

    # Runs that have no such setting, as free runs have no norm, will not be drawn.
    drawn = runs[runs[x].notna()]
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


def _drawable(runs: pd.DataFrame, axes: Axes) -> pd.DataFrame:
    """Say which runs are left out, and why."""
    runs = runs.sort_values("last_step", ascending=False, kind="stable")
    has_value = runs[axes.y].notna() | (runs["status"] == "diverged")
    if axes.y == "T":
        has_value |= runs["censored"]
    for problem, is_fine in (
        ("are unfinished", runs["status"] != "unfinished"),
        (f"have no {axes.x}", runs[axes.x].notna()),
        (f"have no {axes.y}", has_value),
    ):
        runs = _without(runs, ~is_fine[runs.index], problem)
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
    runs = run_table([folder for group in flags.log_dir for folder in group] or [Path("logs")])
    for cause in runs.attrs["left_out"].values():
        print(f"left out: {cause}", file=sys.stderr)
    require(len(runs), "no readable logs; name another --log_dir")
    runs = runs.map(lambda value: " ".join(map(spell, value)) if type(value) is list else value)
    for condition in (one for group in flags.where for one in group):
        runs = _keep(runs, condition)
    require(
        runs["experiment"].nunique() == 1,
        "these logs are of several experiments; choose one, as in --where experiment=clamp",
    )

    settings = [
        *dict.fromkeys(name for config in runs["config"] for name in config),
        "script",
        "code",
    ]
    axes = _choose_axes(runs, settings, flags)
    runs = _drawable(runs, axes)
    require(len(runs), "no run is left to draw")
    count = len(runs[axes.panels].drop_duplicates()) if axes.panels else 1
    require(
        count <= _MOST_PANELS,
        f"{', '.join(axes.panels)} also vary, which makes {count} panels; "
        "choose among them with --where NAME=VALUE",
    )
    draw = sweep_figure.heat_maps if flags.map else sweep_figure.curves
    plot.save(draw(runs, axes), flags.out_dir, "fig_sweep", flags.format)
    columns = ["tag", *axes.settings, "seed", axes.y, "censored", "status", "last_step", "folder"]
    table = runs[list(dict.fromkeys(columns))].sort_values(
        list(dict.fromkeys([*axes.settings, "seed"])), key=sweep_figure.in_order
    )
    tables.write_csv(flags.out_dir / "fig_sweep.csv", table)
    print(f"wrote {flags.out_dir / 'fig_sweep.csv'}")


if __name__ == "__main__":
    sys.exit(main())
