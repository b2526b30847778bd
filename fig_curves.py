"""What happened inside a run? Overlay the curves of any runs, finished or still going.

    python fig_curves.py logs/total88_lr0.001_T1_seed0_wd0{,_eps1e-16}.csv
    python fig_curves.py mine/*.csv --by method
    python fig_curves.py mine/*.csv --by method --mean --where width=64

Draws fig_curves: accuracy, loss, weight norm and gradient against step, with Adam's eps marked;
or for nGPT runs, losses, learning rate and gradient. --columns chooses any other logged values.
"""

import normlab.support.startup

import contextlib
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import pandas as pd
import tyro
from matplotlib.axes import Axes

from normlab.clamp.outcomes import complete_columns
from normlab.reports import curve_figure, plot
from normlab.reports.curve_figure import Panel
from normlab.reports.names import Names, RenameFlag
from normlab.reports.output import output_for
from normlab.reports.reader import judged, set_up_columns, settings_of, table_of
from normlab.reports.sweep_report import in_order
from normlab.runs.logs import Log, load
from normlab.runs.settings import Settings
from normlab.runs.where import meeting, value_text
from normlab.support.cli import Argv, UserError, command, parse_flags, require, suggestion

_CLAMP = [
    Panel("accuracy", "test_acc", "train_acc"),
    Panel("loss (nats)", "test_loss", "train_loss"),
    Panel("total weight norm", "norm_total"),
    Panel("grad_rms", "grad_rms"),
]
_NGPT = [
    Panel("loss (nats per character)", "val_loss", "train_loss"),
    Panel("the epoch's worst training loss", "max_train_loss"),
    Panel("learning rate", "lr"),
    Panel("the epoch's largest gradient norm", "max_grad_norm"),
]
_MOST_PANELS = 12
_IN_WORDS = {"test_acc": "test accuracy", "step_share": "step share"}


@dataclass(frozen=True)
class Flags:
    """Draw the curves of one or more runs."""

    logs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG...")]
    """The runs' CSV files."""
    columns: tuple[str, ...] = ()
    """Draw these logged columns, a panel each, in place of the usual ones."""
    labels: tuple[str, ...] = ()
    """The runs' names in the legend, in order. Unless given: their tags."""
    by: str | None = None
    """A setting. Runs that share its value share a colour, and a name in the legend."""
    mean: bool = False
    """Draw the mean of the runs that share a name, with its 95% interval as a band."""
    where: tyro.conf.UseAppendAction[list[list[str]]] = field(default_factory=list)
    """Keep only some runs, as in --where p=97 eps=1e-8,1e-16."""
    rename: RenameFlag = field(default_factory=list)
    out_dir: Path | None = None
    """Where the figure goes. Unless given: reports/ beside the first log."""
    format: plot.Format = "png"
    """The figure's file format."""

    def __post_init__(self) -> None:
        require(self.logs, "name at least one log, such as logs/TAG.csv, before any --columns")
        message = f"--labels needs a name for each of the {len(self.logs)} logs"
        require(len(self.labels) in (0, len(self.logs)), message)
        require(not (self.labels and self.by), "--by names the runs; give it or --labels, not both")
        require(
            not (self.labels and self.where), "--labels names every log, so it takes no --where"
        )


def _panels(columns: tuple[str, ...], logs: list[Log], names: Names) -> list[Panel]:
    """A panel for each named column, or a trainer's usual panels, or else one for each column."""
    logs = [log for log in logs if len(log.rows)]
    logged = list(dict.fromkeys(name for log in logs for name in log.rows if name != "step"))
    require(logged, "these logs have no rows yet")
    is_own = any(log.record and log.record["experiment"] == Settings.experiment for log in logs)
    if not columns and not is_own:
        for usual in (_CLAMP, _NGPT):
            if all(usual[0].solid in log.rows for log in logs):
                return [one._replace(label=_label(one.solid, one.label, names)) for one in usual]
    wanted = [column.lower().replace(" ", "_") for column in columns]  # as a log is read
    for name in wanted:
        require(name in logged, f"--columns: no log has `{name}`{suggestion(name, logged)}")
    wanted = list(dict.fromkeys(wanted)) or logged[:_MOST_PANELS]
    return [Panel(_label(name, _IN_WORDS.get(name), names), name) for name in wanted]


def _label(column: str, usual: str | None, names: Names) -> str:
    return plot.literal(names.column(column, usual))


def _chosen(logs: list[Log], where: list[list[str]]) -> list[Log]:
    runs = table_of(logs)
    for cause in runs.attrs["left_out"].values():
        print(f"left out: {cause}", file=sys.stderr)
    return list(meeting(runs, where)["log"])


def _titles(logs: list[Log], flags: Flags, names: Names) -> pd.Series:
    """Each run's name in the legend, in the legend's order."""
    if flags.by:
        configs = [{"script": (log.record or {}).get("script")} | settings_of(log) for log in logs]
        known = {name for config in configs for name in config}
        require(flags.by in known, f"--by: no run has `{flags.by}`{suggestion(flags.by, known)}")
        values = pd.Series([config.get(flags.by) for config in configs], dtype=object)
        values = values.sort_values(key=in_order, kind="stable").map(value_text)
        return values.map(lambda value: names.setting(flags.by or "", value))
    if flags.labels:
        return pd.Series(flags.labels)
    if flags.mean:
        return pd.Series(f"mean of {len(logs)} runs", range(len(logs)))
    stems_differ = len({log.path.stem for log in logs}) == len(logs)
    return pd.Series([names.value(log.path.stem if stems_differ else log.path) for log in logs])


def _check_what_is_averaged(logs: list[Log], titles: pd.Series) -> None:
    """A mean is usually meant to be over seeds, and is never over versions of the code."""
    for title, places in titles.groupby(titles, sort=False).groups.items():
        runs = table_of([logs[place] for place in places])
        varying = [one for one in set_up_columns(runs, "T") if runs[one].nunique(dropna=False) > 1]
        is_one_code = (runs.groupby("script")["code"].nunique() == 1).all()
        advice = "choose one with --where code=..."
        require(is_one_code, f"--mean: several versions of the code made {title}; {advice}")
        if varying:
            print(f"note: the runs of {title} also differ in {', '.join(varying)}", file=sys.stderr)


def _mark_eps(ax: Axes, eps: float) -> None:
    ax.set_yscale("log")
    ax.axhline(eps, color=plot.GREY, linestyle=":")
    at_left = ("axes fraction", "data")
    ax.annotate(f"eps {eps:g}", (0, eps), (4, 3), xycoords=at_left, textcoords="offset points")


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    logs = [judged(load(path)) for path in flags.logs]
    names = Names(flags.rename)
    if flags.where:
        logs = _chosen(logs, flags.where)
    panels = _panels(flags.columns, logs, names)
    titles = _titles(logs, flags, names)
    if flags.mean:
        _check_what_is_averaged(logs, titles)
    eps_values = set()
    for n, log in enumerate(logs):
        with contextlib.suppress(UserError):  # a renamed log still has curves
            if not log.record or log.record["experiment"] == "clamp":
                config = settings_of(log)
                logs[n] = replace(log, rows=complete_columns(log.rows, config))
                eps_values.add(config["eps"])

    runs = pd.DataFrame({"log": logs, "status": [log.state for log in logs]})
    figure = curve_figure.draw(runs.loc[titles.index], panels, titles, as_means=flags.mean)
    for ax, panel in zip(figure.axes, panels, strict=True):
        if panel.solid == "grad_rms":
            for eps in eps_values:
                _mark_eps(ax, eps)
    choices = {"logs": [path.name for path in flags.logs], "columns": flags.columns}
    choices |= {"by": [flags.by]} if flags.by else {}
    choices |= {name: getattr(flags, name) for name in ("mean", "where") if getattr(flags, name)}
    output = output_for(flags.out_dir, [path.parent for path in flags.logs], None, choices)
    output.save(figure, "fig_curves", flags.format)
    names.note_unused()


if __name__ == "__main__":
    sys.exit(main())
