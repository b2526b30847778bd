"""nGPT's control studies: what each report is given, and the reports."""

import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

import pandas as pd
from matplotlib.lines import Line2D

from normlab import plot
from normlab.ngpt.analysis import estimates, figures, rates, verdicts
from normlab.ngpt.settings import Arch
from normlab.runs.settings import MACHINE_FLAGS, spell
from normlab.study import Changes, Report, Runs, Study
from normlab.tables import Row, cell

COLOURS = dict(zip(get_args(Arch), plot.PALETTE, strict=False))
_LOSS = "loss (nats per character)"
_BASELINES = {
    "over_simple": "seed 0 of the simple arch with the same size and other settings",
    "over_best": "the best run here of the same size",
    "over_smaller": "the best other size here that is no wider and no deeper",
}
_AFTER_WARMUP = "epoch > epoch.max() / 10"


def study(
    question: str,
    report: Callable[[pd.DataFrame], Report],
    runs: Sequence[Changes] | Callable[[Runs], Sequence[Changes]],
) -> Study:
    """`runs` may depend on those so far. `report` gets a row for each, with its verdict."""
    needs = runs if callable(runs) else lambda _: runs
    return Study(question, needs, lambda so_far: report(judged(needs(so_far), so_far)))


def rate_search(
    run: Changes, start: Sequence[float], so_far: Runs, loss: str = "converged_loss"
) -> tuple[list[Changes], float]:
    """`run` at each rate that the search has come to, and the best rate: NaN until it ends."""

    def at(tried: list[float]) -> list[Changes]:
        return [{**run, "lr": lr} for lr in tried]

    def best_of(tried: list[float]) -> float:
        return rates.best(so_far.of(at(tried)), loss)

    tried = rates.bracketed(start, best_of)
    return at(tried), best_of(tried)


def judged(wanted: Sequence[Changes], so_far: Runs) -> pd.DataFrame:
    """Each run's baseline is seed 0 of the simple arch, with all of its other settings.

    Archs want different learning rates, so it has the usual one, unless the study runs it at this.
    """
    by_tag = {so_far.settings(run).tag: run for run in wanted}
    losses = []
    for run in by_tag.values():
        simple = {name: run[name] for name in run if name not in ("arch", "alpha_init", "seed")}
        if so_far.settings(simple).tag not in by_tag:
            simple.pop("lr", None)
        losses.append(so_far.find(so_far.settings(simple)).get("converged_loss", math.nan))
    return verdicts.beside_simple(verdicts.with_verdicts(so_far.of(wanted)), losses)


def varying(runs: pd.DataFrame) -> list[str]:
    """The settings that differ among these runs."""
    configs = pd.DataFrame(list(runs["config"])).drop(columns=MACHINE_FLAGS, errors="ignore")
    return [name for name in configs if configs[name].nunique() > 1]


def run_table(runs: pd.DataFrame, gap: str = "over_simple") -> list[str | list[Row]]:
    """With its caption."""
    settings = [name for name in varying(runs) if name not in ("width", "depth")]
    rows: list[Row] = [
        {
            "size": f"{run.width} x {run.depth}",
            **{name: _setting_cell(run, name) for name in settings},
            "nparam": cell(run.nparam, ",.0f"),
            "converged loss": cell(run.converged_loss, ".3f"),
            "least val_loss": cell(run.least_val_loss, ".3f"),
            "training loss": cell(run.converged_train_loss, ".3f"),
            gap.replace("_", " "): cell(getattr(run, gap), "+.3f"),
            "verdict": run.verdict,
        }
        for run in runs.itertuples()
    ]
    if gap == "over_simple" and (runs["arch"] == "simple").all() and (runs["seed"] == 0).all():
        return [[{name: row[name] for name in row if name != "over simple"} for row in rows]]
    return [f"The runs. `{gap.replace('_', ' ')}` is against {_BASELINES[gap]}.", rows]


def _setting_cell(run: Any, name: str) -> str:
    if name == "alpha_init" and run.arch not in ("learned_alpha", "full"):
        return "-"
    return spell(run.config[name])


def table_only(runs: pd.DataFrame) -> Report:
    return Report(runs, run_table(runs))


def gpt_lr(runs: pd.DataFrame) -> Report:
    figure, (ax,) = plot.panels(1, size=(4.5, 3.2))
    gpt = runs[runs["arch"] == "gpt"]
    ax.plot(gpt["lr"], gpt["converged_loss"], "o-", color=COLOURS["gpt"], label="gpt")
    for run in runs[runs["arch"] == "simple"].itertuples():
        ax.plot(run.lr, run.converged_loss, "s", color=COLOURS["simple"], label="simple")
    ax.set(xscale="log", xlim=(runs["lr"].min() / 2, runs["lr"].max() * 2))
    ax.set(xlabel="peak learning rate", ylabel=f"converged {_LOSS}")
    figure.legend(loc="outside lower center", ncols=2)
    return Report(runs, run_table(runs), {"figure": figure})


def archs(runs: pd.DataFrame) -> Report:
    repeats = runs.duplicated(["width", "depth", "arch"])
    runs = runs.assign(line=repeats.map({False: "-", True: "--"}))
    sizes = list(runs.groupby(["width", "depth"]))
    curves, axes = plot.panels(len(sizes), size=(3.4, 3.2))
    angles, both = plot.panels(2 * len(sizes), len(sizes), size=(3.4, 2.6))
    for n, ((width, depth), own) in enumerate(sizes):
        for run in figures.with_rows(own):
            rows = run.log.rows.query(_AFTER_WARMUP)
            axes[n].plot("step", "val_loss", run.line, data=rows, color=COLOURS[run.arch])
        axes[n].set(title=f"{width} x {depth}", xlabel="step, after the warm-up")
        axes[n].set(ylabel=f"validation {_LOSS}")
        layers = range(1, depth + 1)
        for ax, sub in zip(both[n :: len(sizes)], ("attention", "mlp"), strict=True):
            for run in own[own["status"] == "finished"].itertuples():
                angles_of = run.log.record["outcome"]["angles"]
                turns = [angles_of[f"layers.{layer - 1}.{sub}"] for layer in layers]
                ax.plot(layers, turns, f"o{run.line}", color=COLOURS[run.arch], markersize=3)
            ax.set(title=f"{width} x {depth}, {sub}", xlabel="layer", xticks=layers)
            ax.set(ylabel="turn of h (degrees)", ylim=(0, None))
    keys = [
        Line2D(
            [],
            [],
            color=COLOURS[run.arch],
            linestyle=run.line,
            label=f"gpt, lr {run.lr:g}" if run.arch == "gpt" else run.arch,
        )
        for run in runs.drop_duplicates(["arch", "line"]).itertuples()
    ]
    for figure in (curves, angles):
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return Report(runs, run_table(runs), {"figure": curves, "angles": angles})


def alpha(runs: pd.DataFrame) -> Report:
    alphas, depths = estimates.alphas(runs), runs["depth"].drop_duplicates().sort_values()
    figure, (ax,) = plot.panels(1, size=(5.5, 3.4))
    ax.plot(depths, 1 / depths, "--", color=plot.GREY, label="1 / L")
    settled: list[Row] = []
    for n, (start, own) in enumerate(alphas.groupby("alpha_init")):
        sizes, colour = own["alpha"].abs(), plot.PALETTE[n]
        means, power = sizes.groupby(own["depth"]).mean(), estimates.depth_exponent(own)
        ax.plot(own["depth"] * (0.98 + 0.04 * n), sizes, ".", color=colour, markersize=3, alpha=0.5)
        ax.plot(means, "o-", color=colour, label=f"mean, from {start:g}: $L^{{{power:.2f}}}$")
        for depth, there in sizes.groupby(own["depth"]):
            by_sub = there.groupby(own["sub"]).mean()
            row = {"from": start, "depth": depth, "1 / L": f"{1 / depth:.3f}"}
            row |= {
                name: f"{value:.3f}" for name, value in {"mean": there.mean(), **by_sub}.items()
            }
            row["range"] = f"{there.min():.3f} to {there.max():.3f}"
            settled.append(row | {"fitted power of L": cell(power, ".2f")})
    ax.set(xscale="log", yscale="log")  # on which a power is a slope
    ax.set(xlabel="depth, L", ylabel="learned alpha (a dot per sub-module)")
    ax.minorticks_off()
    for axis, ticks in ((ax.xaxis, list(depths)), (ax.yaxis, [0.05, 0.1, 0.2, 0.5, 1])):
        axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
    figure.legend(loc="outside right center")
    caption = "The absolute value of alpha at the end, over sub-modules."
    return Report(runs, [*run_table(runs), caption, settled], {"figure": figure})


def seeds(runs: pd.DataFrame) -> Report:
    noise, freedom = estimates.seed_noise(runs)
    caption = (
        f"Between seeds, converged loss has a standard deviation of {cell(noise, '.4f')}, pooled "
        f"over sizes ({freedom} degrees of freedom). The 95% intervals assume it for all."
    )
    differences: list[Row] = []
    for pair in estimates.depth_differences(runs).itertuples():
        row: Row = {"width": pair.width, "depths": f"{pair.deep} less {pair.shallow}"}
        row["difference"] = f"{pair.difference:+.3f} +- {cell(pair.margin, '.3f')}"
        is_past = "yes" if abs(pair.difference) > pair.margin else "no"
        differences.append(row | {"past the noise": is_past if freedom else "-"})
    page = [*run_table(runs), caption, differences]
    return Report(runs, page, {"figure": figures.depth_figure(runs)})


def scale(runs: pd.DataFrame) -> Report:
    """Training loss beside validation loss, which tells overfitting from instability."""
    figure, axes = plot.panels(2, size=(3.8, 3.2))
    for run, colour in zip(figures.with_rows(runs), plot.PALETTE, strict=False):
        rows = run.log.rows.query(_AFTER_WARMUP)
        axes[0].plot(rows["step"], rows["train_loss"], color=colour)
        axes[1].plot(
            "step", "val_loss", data=rows, color=colour, label=f"{run.width} x {run.depth}"
        )
    for ax, name in zip(axes, ("training", "validation"), strict=True):
        ax.set(xlabel="step, after the warm-up", ylabel=f"{name} {_LOSS}")
    axes[1].sharey(axes[0])
    axes[0].autoscale()
    if axes[1].lines:
        figure.legend(loc="outside lower center", ncols=5)
    runs = runs.assign(over_smaller=estimates.over_best_smaller(runs))
    return Report(runs, run_table(runs, gap="over_smaller"), {"figure": figure})
