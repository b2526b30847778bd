"""The study of learning rates: each arch's best at three sizes, and its transfer to a fourth."""

import math

import pandas as pd
from matplotlib.figure import Figure

from normlab.reports import plot
from normlab.studies.ngpt import best_rate, reports, well_behaved
from normlab.studies.ngpt.best_rate import sensitivity
from normlab.studies.runner import Changes, Report, Runs, Study
from normlab.support.tables import Row, cell

Size = tuple[int, int]  # width and depth

_ARCHS = ("simple", "full", "gpt")
_SEARCHED: tuple[Size, ...] = ((32, 4), (128, 4), (32, 12))  # small, wide and deep
_LARGE = (128, 12)
_SHOWN_ABOVE_BEST = 0.7  # nats; worse runs are marked at the figure's top


def study(question: str) -> Study:
    return Study(question, _needs, _report)


def _run(arch: str, size: Size) -> Changes:
    return {"width": size[0], "depth": size[1], "arch": arch}


def _needs(so_far: Runs) -> list[Changes]:
    runs: list[Changes] = []
    for arch in _ARCHS:
        best_rates = []
        for size in _SEARCHED:
            tried, best = reports.rate_search(_run(arch, size), best_rate.FIVE, so_far)
            runs += tried
            best_rates.append(best)
        if not math.isnan(lr := best_rate.predicted(*best_rates)):
            runs.append({**_run(arch, _LARGE), "lr": lr})
    return runs


def _report(so_far: Runs) -> Report:
    runs = well_behaved.with_verdicts(so_far.of(_needs(so_far)))
    least = runs.groupby(["width", "depth"])["converged_loss"].transform("min")
    runs["over_best"] = runs["converged_loss"] - least
    vocabulary_size = so_far.settings({}).vocabulary_size
    rows = []
    for (arch, *size), own in runs.groupby(["arch", "width", "depth"], sort=False):
        is_searched, lr = tuple(size) != _LARGE, best_rate.best(own)
        row = {"arch": arch, "width": size[0], "depth": size[1], "searched": is_searched}
        row["lr"] = lr if is_searched else own["lr"].iloc[0]
        row["converged_loss"] = own["converged_loss"][own["lr"] == lr].min()
        row["sensitivity"] = sensitivity(own, vocabulary_size) if is_searched else math.nan
        rows.append(row)
    best = pd.DataFrame(rows)
    shown: list[Row] = [
        {
            "arch": row.arch,
            "size": f"{row.width} x {row.depth}",
            "best rate": cell(row.lr) + ("" if row.searched else " (predicted)"),
            "converged loss": cell(row.converged_loss, ".3f"),
            "sensitivity": cell(row.sensitivity, ".3f"),
        }
        for row in best.itertuples()
    ]
    caption = (
        f"Sensitivity is the mean loss over the five rates from {best_rate.FIVE[0]} to "
        f"{best_rate.FIVE[-1]}, less the best loss. A loss counts for at most "
        f"ln {vocabulary_size}, as a diverged run does. At 128 x 12 the study tries one rate: "
        "that of 128 x 4, moved by as many steps of the search as lie between those of 32 x 4 and "
        "32 x 12."
    )
    page = [caption, shown, *reports.run_table(runs, gap="over_best")]
    return Report(runs, page, {"figure": _figure(runs)}, {"best": best})


def _figure(runs: pd.DataFrame) -> Figure:
    figure, axes = plot.panels(len(_ARCHS), size=(3.2, 3.2))
    least = runs["converged_loss"].min()
    top = least + _SHOWN_ABOVE_BEST
    losses = runs["converged_loss"].mask(runs["status"] == "diverged", math.inf)
    runs = runs.assign(loss=losses.clip(upper=top), is_cut=losses > top)
    for ax, arch in zip(axes, _ARCHS, strict=True):
        for rank, (width, depth) in enumerate((*_SEARCHED, _LARGE)):
            colour = plot.PALETTE[rank]
            own = runs[(runs["arch"] == arch) & (runs["width"] == width) & (runs["depth"] == depth)]
            ax.plot("lr", "loss", "-", data=own, color=colour, label="_")
            label = f"{width} x {depth}"
            ax.plot("lr", "loss", "o", data=own[~own["is_cut"]], color=colour, label=label)
            cut = own[own["is_cut"]]  # each size at a height of its own, or they would coincide
            ax.plot(cut["lr"], cut["loss"] + 0.035 * rank, "^", color=colour)
        ax.set(title=arch, xlabel="peak learning rate")
        plot.scale_axis(ax.xaxis, runs["lr"], is_outcome=False)
        if not math.isnan(least):
            ax.set_ylim(least - 0.03, top + 0.13)
    axes[0].set_ylabel("converged loss (nats per character)")
    axes[0].plot([], [], "^", color=plot.GREY, label=f"{top:.2f} or worse")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure
