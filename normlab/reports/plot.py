"""One style for every figure."""

import io
import re
import textwrap
from pathlib import Path
from typing import Any, Literal

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from normlab.support.disk import write_atomically

Format = Literal["png", "pdf", "svg"]

# After Okabe and Ito's colour-blind-safe palette.
BLUE = "#0072B2"
ORANGE = "#E66100"
YELLOW = "#D9B800"
AQUA = "#40C4C4"
GREY = "#555555"
PALETTE = (BLUE, ORANGE, "#009E73", "#CC79A7", "#56B4E9", "#E69F00", "#000000")

_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ebebeb",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "pdf.fonttype": 42,  # TrueType, which journals ask for
    "svg.hashsalt": "normlab",  # the same figure gives the same file
}
_NO_DATE = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}


def colours(count: int) -> list[str]:
    """A colour for each of `count` lines, no two alike."""
    if count <= len(PALETTE):
        return list(PALETTE[:count])
    return [to_hex(colormaps["turbo"](n / (count - 1))) for n in range(count)]


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (3.5, 2.8)
) -> tuple[Figure, list[Axes]]:
    matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
    columns = max(1, min(columns, count, int(14 / size[0])))  # so as to fit a page
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, n + 1) for n in range(count)]


def wants_log(values: pd.Series, *, is_outcome: bool) -> bool:
    """Whether they span a factor of ten, or as settings keep doubling. None may be negative."""
    positive = np.unique(values[(values > 0) & np.isfinite(values)])
    if (values < 0).any() or len(positive) < 2:
        return False
    if is_outcome:  # such as an accuracy, if it ends near 1
        return bool(positive[-1] >= 10 * positive[0] and not 0.5 < positive[-1] <= 1)
    doubles = len(positive) > 2 and (positive[1:] >= 1.9 * positive[:-1]).all()
    return bool(doubles or positive[-1] >= 10 * positive[0])


def scale_axis(axis: Axis, values: pd.Series, *, is_outcome: bool) -> None:
    """Logarithmic where the values call for it, with room for a 0."""
    distinct = np.unique(values.dropna().astype(float))
    name = axis.axis_name  # type: ignore[attr-defined]
    set_scale = getattr(axis.axes, f"set_{name}scale")
    is_log = wants_log(values, is_outcome=is_outcome)
    if is_log and distinct[0] == 0:
        set_scale("symlog", linthresh=distinct[1], linscale=0.5)
    elif is_log:
        set_scale("log")
        if distinct[-1] < (300 if name == "y" else 50) * distinct[0]:  # or labels touch
            plain_log_ticks(axis)
    if not is_outcome and len(distinct) <= 8:
        places = axis.get_transform().transform(distinct)
        longest = max(len(f"{value:g}") for value in distinct)
        room = np.ptp(places) * (longest + 1) / 40  # so that no two labels touch
        if (np.diff(places) >= room).all():
            axis.set_ticks(distinct, [f"{value:g}" for value in distinct])
            axis.set_ticks([], minor=True)


def plain_log_ticks(axis: Axis) -> None:
    """At 1, 2 and 5 times each power of ten, written out."""
    axis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axis.set_major_formatter("{x:,g}")


def ratio_axis(ax: Axes) -> None:
    """A logarithmic x, whose ticks are written out however little it spans."""
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    if high < 300 * low:
        plain_log_ticks(ax.xaxis)
    if high < 6 * low:
        ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))


def marks(
    ax: Axes, runs: pd.DataFrame, colour: str, rank: float, size: float, alpha: float = 1
) -> None:
    """Each one's `value` at its index: a dot, a triangle for a bound, or a cross if it has none.

    Lines often share a budget, or all diverge, so a `rank` from 0 to 1 keeps such marks apart.
    """
    values = runs["value"]
    is_bound = runs["is_bound"]
    style: dict[str, Any] = {"color": colour, "alpha": alpha}
    ax.plot(values[~is_bound], "o", markersize=size, markeredgewidth=0, **style)
    if is_bound.any():
        ax.plot(
            values[is_bound], "^", markersize=size * (2.2 - 1.2 * rank), fillstyle="none", **style
        )
        key(ax, "^", "censored: T is larger", fillstyle="none")
    for place, run in runs[values.isna()].iterrows():
        ax.plot(place, 0.97 - 0.1 * rank, "x", color=colour, transform=ax.get_xaxis_transform())
        key(ax, "x", run["why_none"])


def key(ax: Axes, form: str, label: str, colour: str = GREY, **style: Any) -> None:
    """Add an entry to the `legend`, with a marker or line in matplotlib's short form."""
    ax.plot([], [], form, color=colour, label=label, markersize=5, **style)


def legend(figure: Figure) -> None:
    """Every label in its panels, once. Under them it has room, however many there are."""
    entries: dict[str, Any] = {}
    for ax in figure.axes:
        entries |= {str(one.get_label()): one for one in ax.get_legend_handles_labels()[0]}
    if entries:
        inches = 0.6 + 0.06 * max(map(len, entries))  # of the widest one
        ncols = max(1, int(figure.get_figwidth() / inches))
        handles = list(entries.values())
        figure.legend(handles=handles, ncols=ncols, loc="upper center", bbox_to_anchor=(0.5, 0))


def literal(text: str) -> str:
    """A user's text as a label: not maths, and not hidden by a leading underscore."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def wrapped(text: str, width: int) -> str:
    """`literal`, in lines that break at spaces, and after underscores where they must."""
    pieces = re.sub("_(?=.)", "_\0 ", text)
    return literal(textwrap.fill(pieces, width).replace("\0 ", "").replace("\0", ""))


def save(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    file_format = path.suffix.removeprefix(".")
    metadata = _NO_DATE[file_format]
    figure.savefig(image, format=file_format, dpi=160, metadata=metadata, bbox_inches="tight")
    write_atomically(path, image.getvalue())
