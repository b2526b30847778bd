"""What happened inside a run? Overlay the curves of any runs, finished or still going.

    python fig_curves.py logs/total88_lr0.001_T1_seed0_wd0{,_eps1e-16}.csv
    python fig_curves.py mine/*.csv --by method

Draws fig_curves: accuracy, loss, weight norm and gradient against step, with Adam's eps marked;
or for nGPT runs, losses, learning rate and gradient. --columns chooses any other logged values.
"""

import normlab.support.startup

import contextlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import pandas as pd
import tyro
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from normlab.clamp.outcomes import complete_columns
from normlab.reports import plot
from normlab.reports.output import output_for
from normlab.reports.reader import judged, settings_of
from normlab.reports.sweep_figure import distinct
from normlab.runs.logs import Log, load
from normlab.runs.settings import Settings
from normlab.runs.where import value_text
from normlab.support.cli import Argv, UserError, command, parse_flags, require, suggestion


class _Panel(NamedTuple):
    label: str
    scale: str | None  # None for whichever suits the values
    solid: str  # columns
    dashed: str | None = None


_PANELS = {
    "test": [  # a clamp run
        _Panel("accuracy", "linear", "test_acc", "train_acc"),
        _Panel("loss (nats)", "log", "test_loss", "train_loss"),
        _Panel("total weight norm", "linear", "norm_total"),
        _Panel("grad_rms", "log", "grad_rms"),
    ],
    "validation": [  # an nGPT run
        _Panel("loss (nats per character)", "linear", "val_loss", "train_loss"),
        _Panel("the epoch's worst training loss", "linear", "max_train_loss"),
        _Panel("learning rate", "linear", "lr"),
        _Panel("the epoch's largest gradient norm", "log", "max_grad_norm"),
    ],
}
_MOST_PANELS = 12
_IN_WORDS = {"test_acc": "test accuracy", "step_share": "step share"}
# Their axes start at zero, or else a clamped norm's rounding would fill the panel.
_FROM_ZERO = ("norm_total", "lr", "step_share")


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
    out_dir: Path | None = None
    """Where the figure goes. Unless given: reports/ beside the first log."""
    format: plot.Format = "png"
    """The figure's file format."""

    def __post_init__(self) -> None:
        require(self.logs, "name at least one log, such as logs/TAG.csv, before any --columns")
        message = f"--labels needs a name for each of the {len(self.logs)} logs"
        require(len(self.labels) in (0, len(self.logs)), message)
        require(not (self.labels and self.by), "--by names the runs; give it or --labels, not both")


def _kind(logs: list[Log]) -> str | None:
    """The key of `_PANELS` that fits them all. A user's own loop has none."""
    if any(log.record and log.record["experiment"] == Settings.experiment for log in logs):
        return None
    kinds = set()
    for log in logs:
        fitting = {kind for kind, panels in _PANELS.items() if panels[0].solid in log.rows}
        require(fitting or log.rows.empty, f"{log.path} has neither `test_acc` nor `val_loss`")
        kinds |= fitting
    require(kinds, "these logs have no rows yet")
    require(len(kinds) == 1, "clamp and nGPT logs have different curves; draw them apart")
    return kinds.pop()


def _chosen_panels(columns: tuple[str, ...], logs: list[Log]) -> list[_Panel]:
    logged = list(dict.fromkeys(name for log in logs for name in log.rows))
    names = [column.lower().replace(" ", "_") for column in columns]  # as a log is read
    names = names or [name for name in logged if name != "step"][:_MOST_PANELS]
    require(names, "these logs have no rows yet")
    for name in names:
        require(name in logged, f"--columns: no log has `{name}`{suggestion(name, logged)}")
    return [
        _Panel(_IN_WORDS.get(name, plot.literal(name)), None, name) for name in dict.fromkeys(names)
    ]


def _labels(logs: list[Log], flags: Flags) -> tuple[list[str], list[str]]:
    """Each run's, and the different ones in the legend's order."""
    if flags.by:
        configs = [{"script": (log.record or {}).get("script")} | settings_of(log) for log in logs]
        known = {name for config in configs for name in config}
        require(flags.by in known, f"--by: no run has `{flags.by}`{suggestion(flags.by, known)}")
        values = pd.Series([config.get(flags.by) for config in configs], dtype=object)
        labels = [f"{flags.by} {value_text(value)}" for value in values]
        return labels, [f"{flags.by} {text}" for text in distinct(values)]
    names_differ = len({path.stem for path in flags.logs}) == len(flags.logs)
    labels = [*flags.labels] or [path.stem if names_differ else str(path) for path in flags.logs]
    return labels, list(dict.fromkeys(labels))


def _key(label: str, colour: str, states: Sequence[str | None]) -> Line2D:
    for state in ("unfinished", "diverged"):
        if count := states.count(state):
            label += f" ({state})" if len(states) == 1 else f" ({count} of {len(states)} {state})"
    return Line2D([], [], color=colour, label=plot.literal(label))


def _draw(ax: Axes, panel: _Panel, curves: list[tuple[pd.DataFrame, str]]) -> None:
    """`curves` holds each run's rows and colour."""
    values = pd.concat(rows.reindex(columns=[panel.solid])[panel.solid] for rows, _ in curves)
    scale = panel.scale or ("log" if plot.wants_log(values, is_outcome=True) else "linear")
    for rows, colour in curves:
        for column, style in ((panel.solid, "-"), (panel.dashed, "--")):
            if column in rows:
                logged = rows.set_index("step")[column].dropna()  # it may not be in every row
                shown = logged.where(logged > 0) if scale == "log" else logged
                ax.plot(shown, style, color=colour, marker="." if len(shown) < 3 else "")
    is_drawn = any(pd.notna(line.get_ydata()).any() for line in ax.lines)
    ax.set(xlabel="step", ylabel=panel.label, yscale=scale if is_drawn else "linear")
    if not is_drawn:
        ax.set_title("not logged")
    if panel.solid in _FROM_ZERO and scale == "linear":
        ax.set_ylim(0, 1.1 * ax.get_ylim()[1])


def _mark_eps(ax: Axes, eps: float) -> None:
    ax.axhline(eps, color=plot.GREY, linestyle=":")
    at_left = ("axes fraction", "data")
    ax.annotate(f"eps {eps:g}", (0, eps), (4, 3), xycoords=at_left, textcoords="offset points")


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    logs = [judged(load(path)) for path in flags.logs]
    kind = None if flags.columns else _kind(logs)
    panels = _PANELS[kind] if kind else _chosen_panels(flags.columns, logs)
    labels, in_legend = _labels(logs, flags)
    colours = dict(zip(in_legend, plot.colours(len(in_legend)), strict=True))
    curves, eps_values, states = [], set(), defaultdict(list)
    for log, label in zip(logs, labels, strict=True):
        rows = log.rows
        with contextlib.suppress(UserError):  # a renamed log still has curves
            if not log.record or log.record["experiment"] == "clamp":
                rows = complete_columns(rows, config := settings_of(log))
                eps_values.add(config["eps"])
        curves.append((rows, colours[label]))
        states[label].append(log.state)
    handles = [_key(label, colour, states[label]) for label, colour in colours.items()]

    figure, axes = plot.panels(len(panels), columns=2, size=(4.6, 3.0))
    for ax, panel in zip(axes, panels, strict=True):
        _draw(ax, panel, curves)
        if panel.solid == "grad_rms":
            for eps in eps_values:
                _mark_eps(ax, eps)
    if kind:
        handles.append(Line2D([], [], color=plot.GREY, label=kind))
        handles.append(Line2D([], [], color=plot.GREY, linestyle="--", label="train"))
    # The legend gets room of its own, however many runs there are.
    ncols = min(2, len(panels))
    figure.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=ncols)
    choices = {"logs": [path.name for path in flags.logs], "columns": flags.columns}
    choices |= {"by": [flags.by]} if flags.by else {}
    output = output_for(flags.out_dir, [path.parent for path in flags.logs], None, choices)
    output.save(figure, "fig_curves", flags.format)


if __name__ == "__main__":
    sys.exit(main())
