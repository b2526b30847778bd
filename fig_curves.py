"""What happened inside a run? Overlay the curves of any runs, finished or still going.

    python fig_curves.py logs/total88_lr0.001_T1_seed0_wd0{,_eps1e-16}.csv

Draws fig_curves: accuracy, loss, weight norm and gradient against step, with Adam's eps marked.
"""

import contextlib
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pandas as pd
import tyro
from matplotlib.lines import Line2D

from normlab import plot
from normlab.clamp.sweep import complete_columns, config_of
from normlab.cli import Argv, UserError, command, parse_flags, require
from normlab.runs.logs import load

# Per panel: its label and scale, then the column drawn solid and the one drawn dashed.
_PANELS = [
    ("accuracy", "linear", "test_acc", "train_acc"),
    ("loss (nats)", "log", "test_loss", "train_loss"),
    ("total weight norm", "linear", "norm_total", None),
    ("grad_rms", "log", "grad_rms", None),
]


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


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    figure, axes = plot.panels(len(_PANELS), columns=2, size=(4.6, 3.0))
    names_differ = len({path.stem for path in flags.logs}) == len(flags.logs)
    handles, eps_values = [], set()
    for path, colour in zip(flags.logs, itertools.cycle(plot.PALETTE)):
        log = load(path)
        rows = log.rows
        require("test_acc" in rows, f"{path} has no `test_acc` column, so it is not a run's log")
        with contextlib.suppress(UserError):  # a renamed log still has curves
            config = config_of(log)
            rows = complete_columns(rows, config)
            eps_values.add(config["eps"])
        for ax, (_, scale, *columns) in zip(axes, _PANELS, strict=True):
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
    for ax, (label, scale, *_) in zip(axes, _PANELS, strict=True):
        drawn = any(pd.notna(line.get_ydata()).any() for line in ax.lines)
        ax.set(xlabel="step", ylabel=label, yscale=scale if drawn else "linear")
        if not drawn:
            ax.set_title("not logged")
    axes[2].set_ylim(
        0, 1.1 * axes[2].get_ylim()[1]
    )  # else a clamped norm's rounding fills the panel
    keys = [
        Line2D([], [], color=plot.GREY, label="test"),
        Line2D([], [], color=plot.GREY, linestyle="--", label="train"),
    ]
    axes[0].legend(handles=keys, loc="lower right")
    # The legend gets room of its own, however many runs there are.
    figure.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2)
    plot.save(figure, flags.out_dir, "fig_curves", flags.format)


if __name__ == "__main__":
    sys.exit(main())
