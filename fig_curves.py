"""What happened inside a run? Overlay the curves of any runs, finished or still going.

    python fig_curves.py logs/total88_lr0.001_T1_seed0_wd0{,_eps1e-16}.csv

Draws fig_curves: accuracy, loss, weight norm and gradient against step, with Adam's eps marked;
or for nGPT runs, losses, learning rate and gradient.
"""

import normlab.startup

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pandas as pd
import tyro
from matplotlib.lines import Line2D

from normlab import plot
from normlab.clamp.analysis.measures import complete_columns
from normlab.cli import Argv, UserError, command, parse_flags, require
from normlab.reader import settings_of
from normlab.runs.logs import Log, load

# Per panel: its label and scale, then the column drawn solid and the one drawn dashed.
_PANELS: dict[str, list[tuple[str, str, str, str | None]]] = {
    "test": [  # a clamp run
        ("accuracy", "linear", "test_acc", "train_acc"),
        ("loss (nats)", "log", "test_loss", "train_loss"),
        ("total weight norm", "linear", "norm_total", None),
        ("grad_rms", "log", "grad_rms", None),
    ],
    "validation": [  # an nGPT run
        ("loss (nats per character)", "linear", "val_loss", "train_loss"),
        ("the epoch's worst training loss", "linear", "max_train_loss", None),
        ("learning rate", "linear", "lr", None),
        ("the epoch's largest gradient norm", "log", "max_grad_norm", None),
    ],
}


@dataclass(frozen=True)
class Flags:
    """Draw the curves of one or more runs."""

    logs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG...")]
    """The runs' CSV files."""
    out_dir: Path = Path("results")
    """Where the figure goes."""
    format: plot.Format = "png"
    """The figure's file format."""

    def __post_init__(self) -> None:
        require(self.logs, "name at least one log, such as logs/TAG.csv")


def _kind(logs: list[Log]) -> str:
    """The key of `_PANELS` that fits them all."""
    kinds = set()
    for log in logs:
        fitting = {kind for kind, panels in _PANELS.items() if panels[0][2] in log.rows}
        require(fitting or log.rows.empty, f"{log.path} has neither `test_acc` nor `val_loss`")
        kinds |= fitting
    require(kinds, "these logs have no rows yet")
    require(len(kinds) == 1, "clamp and nGPT logs have different curves; draw them apart")
    return kinds.pop()


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    logs = [load(path) for path in flags.logs]
    kind = _kind(logs)
    panels = _PANELS[kind]
    figure, axes = plot.panels(len(panels), columns=2, size=(4.6, 3.0))
    names_differ = len({path.stem for path in flags.logs}) == len(flags.logs)
    handles, eps_values = [], set()
    for log, colour in zip(logs, plot.colours(len(logs)), strict=True):
        path, rows = log.path, log.rows
        with contextlib.suppress(UserError):  # a renamed log still has curves
            if "eps" in (config := settings_of(log)):
                rows = complete_columns(rows, config)
                eps_values.add(config["eps"])
        for ax, (_, scale, *columns) in zip(axes, panels, strict=True):
            for column, style in zip(columns, ("-", "--"), strict=True):
                if column in rows:
                    values = (
                        rows[column].where(rows[column] > 0) if scale == "log" else rows[column]
                    )
                    ax.plot(
                        rows["step"],
                        values,
                        style,
                        color=colour,
                        marker="." if len(rows) < 3 else "",
                    )
        label = path.stem if names_differ else str(path)
        label += f" ({log.state})" if log.state in ("unfinished", "diverged") else ""
        handles.append(Line2D([], [], color=colour, label=plot.literal(label)))

    for eps in eps_values:
        axes[-1].axhline(eps, color=plot.GREY, linestyle=":")
        axes[-1].annotate(
            f"eps {eps:g}",
            (0, eps),
            (4, 3),
            xycoords=("axes fraction", "data"),
            textcoords="offset points",
        )
    for ax, (label, scale, *_) in zip(axes, panels, strict=True):
        drawn = any(pd.notna(line.get_ydata()).any() for line in ax.lines)
        ax.set(xlabel="step", ylabel=label, yscale=scale if drawn else "linear")
        if not drawn:
            ax.set_title("not logged")
    # From zero, or else a clamped norm's rounding would fill the panel.
    axes[2].set_ylim(0, 1.1 * axes[2].get_ylim()[1])
    keys = [
        Line2D([], [], color=plot.GREY, label=kind),
        Line2D([], [], color=plot.GREY, linestyle="--", label="train"),
    ]
    axes[0].legend(handles=keys, loc="lower right" if kind == "test" else "upper right")
    # The legend gets room of its own, however many runs there are.
    figure.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2)
    plot.save(figure, flags.out_dir, "fig_curves", flags.format)


if __name__ == "__main__":
    sys.exit(main())
