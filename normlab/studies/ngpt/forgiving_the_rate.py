"""The study of learning rates: each arch's best at three sizes, and its transfer to a fourth."""

import math

from normlab.studies import figures
from normlab.studies.ngpt import best_rate, reports
from normlab.studies.runner import Changes, Report, Runs
from normlab.support.tables import Row, cell

Size = tuple[int, int]  # width and depth

_ARCHS = ("simple", "full", "gpt")
_SEARCHED: tuple[Size, ...] = ((32, 4), (128, 4), (32, 12))  # small, wide and deep
_LARGE = (128, 12)


def _run(arch: str, size: Size) -> Changes:
    return {"width": size[0], "depth": size[1], "arch": arch}


def needs(so_far: Runs) -> list[Changes]:
    runs: list[Changes] = []
    for arch in _ARCHS:
        best_rates = []
        for size in _SEARCHED:
            tried, best = best_rate.search(_run(arch, size), best_rate.FIVE, so_far)
            runs += tried
            best_rates.append(best)
        if not math.isnan(lr := best_rate.predicted(*best_rates)):
            runs.append({**_run(arch, _LARGE), "lr": lr})
    return runs


def report(so_far: Runs) -> Report:
    runs = reports.judged(needs(so_far), so_far)
    vocabulary_size = so_far.settings({}).vocabulary_size
    searched = runs[runs["size"] != "{} x {}".format(*_LARGE)]
    best: list[Row] = []
    for (arch, size), own in searched.groupby(["arch", "size"], sort=False):
        row: Row = {"arch": arch, "size": size, "best rate": cell(best_rate.best(own))}
        row["converged loss"] = cell(own["converged_loss"].min(), ".3f")
        best.append(row | {"sensitivity": cell(best_rate.sensitivity(own, vocabulary_size), ".3f")})
    caption = (
        f"Sensitivity is the mean loss over the five rates from {best_rate.FIVE[0]} to "
        f"{best_rate.FIVE[-1]}, less the best loss. A loss counts for at most "
        f"ln {vocabulary_size}, as a diverged run does. At 128 x 12 the study tries one rate: "
        "that of 128 x 4, moved by as many steps of the search as lie between those of 32 x 4 and "
        "32 x 12."
    )
    figure = figures.sweep(searched, "lr", "converged_loss", by="arch", panels=["size"])
    return Report(runs, [caption, best, reports.run_table(runs)], {"figure": figure})
