"""What does the simplification cost, beside each rival at a rate that is fair to it?"""

import pandas as pd
from matplotlib.lines import Line2D

from normlab.reports import plot
from normlab.studies.ngpt import figures
from normlab.studies.ngpt.reports import AFTER_WARMUP, COLOURS, LOSS, run_table
from normlab.studies.runner import Report


def gpt_lr(runs: pd.DataFrame) -> Report:
    figure, (ax,) = plot.panels(1, size=(4.5, 3.2))
    gpt = runs[runs["arch"] == "gpt"]
    ax.plot(gpt["lr"], gpt["converged_loss"], "o-", color=COLOURS["gpt"], label="gpt")
    for run in runs[runs["arch"] == "simple"].itertuples():
        ax.plot(run.lr, run.converged_loss, "s", color=COLOURS["simple"], label="simple")
    ax.set(xscale="log", xlim=(runs["lr"].min() / 2, runs["lr"].max() * 2))
    ax.set(xlabel="peak learning rate", ylabel=f"converged {LOSS}")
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
            rows = run.log.rows.query(AFTER_WARMUP)
            axes[n].plot("step", "val_loss", run.line, data=rows, color=COLOURS[run.arch])
        axes[n].set(title=f"{width} x {depth}", xlabel="step, after the warm-up")
        axes[n].set(ylabel=f"validation {LOSS}")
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
    original = "For `raw_residual`, z0u/sca2 reports about 1.4 at 128 x 4 and 3.1 at 128 x 12."
    return Report(runs, [*run_table(runs), original], {"figure": curves, "angles": angles})
