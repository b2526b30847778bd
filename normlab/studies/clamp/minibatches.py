"""With minibatches, where does a small eps stop helping and start to hurt, and why?"""

import itertools

import pandas as pd
from matplotlib.figure import Figure

from normlab.knee.knee import BASELINE_EPS
from normlab.reports import averages, paired, plot
from normlab.runs.logs import mean_share
from normlab.studies.clamp import summed_share
from normlab.studies.clamp.one_run_alarms import alarm_step
from normlab.studies.runner import Report, Runs, Study, scored
from normlab.support.tables import Row, cell

_SET_UP = {"p": 31, "train_frac": 0.8, "lr": 0.003, "clamp": "total", "stop_after": 0}
_BATCHES, _NORMS, _SEEDS = (None, 384, 128, 32), (44, 56, 62), range(5)
_GENTLER = {"batch_size": 128, "norm": 56, "eps": BASELINE_EPS, "lr": 0.001}

# Fixed before the runs, but after three seeds at N = 56 with the full batch and with 128.
_PREDICTIONS = [
    "At N = 44, under the knee, the ratio's interval holds 1 at every batch size.",
    "At N = 56 and 62, the ratio falls with each smaller batch.",
    "At N = 56 and 62, it is over 1 with batches of 384 or more, and under 1 with 128 or fewer.",
    "Where eps helps, it does so by shortening noisy steps. So at N = 56 with batches of 128, a "
    "third of the learning rate makes the baseline grok sooner, and not later.",
]
_RUNS = [
    _SET_UP | {"batch_size": size, "norm": norm, "eps": eps, "seed": seed}
    for size, norm, eps, seed in itertools.product(_BATCHES, _NORMS, (1e-8, BASELINE_EPS), _SEEDS)
] + [_SET_UP | _GENTLER | {"seed": seed} for seed in _SEEDS]
_FULL = 768  # training pairs


def study(question: str) -> Study:
    return Study(question, lambda _: _RUNS, _report)


def _report(so_far: Runs) -> Report:
    every = averages.with_values(so_far.of(_RUNS), "T")
    if not every["status"].isin(["finished", "diverged"]).all():
        return Report(every, ["The runs have not ended."], stale=["figure.*", "table.csv"])
    every["batch_size"] = every["batch_size"].astype(float).fillna(_FULL).astype(int)
    runs = every[every["lr"] == _SET_UP["lr"]]
    effects = paired.compare(runs, "eps", BASELINE_EPS, within=["norm", "batch_size"])
    effects = effects.sort_values(["norm", "batch_size"], ascending=[True, False])
    at_gentler = every.query("batch_size == 128 and norm == 56 and eps == @BASELINE_EPS")
    (gentler,) = paired.compare(at_gentler, "lr", _SET_UP["lr"], within=[]).to_dict("records")
    page: list[str | list[Row]] = [
        f"The MLP at p = 31 has {_FULL} training pairs. The ratio is T at eps 1e-8 "
        f"over T at {BASELINE_EPS:g}, paired over five seeds, with its 95% interval. "
        "The last three columns "
        "give eps 1e-8, then the baseline. A setback is a row with a training accuracy under 1, "
        "after one where it was 1.",
        [_row(effect, runs) for effect in effects.to_dict("records")],
        "At N = 56 with batches of 128, a third of the learning rate multiplies the baseline's T "
        f"by {paired.effect_text(gentler)}.",
        "## Predictions",
        scored(_PREDICTIONS, [*_holds(effects), gentler["high"] < 1]),
        *summed_share.section(
            summed_share.with_baselines(runs.query("batch_size == @_FULL"), ["norm"])
        ),
    ]
    return Report(every, page, {"figure": _figure(effects)}, {"table": effects})


def _holds(effects: pd.DataFrame) -> list[bool | None]:
    under, over = effects[effects["norm"] == _NORMS[0]], effects[effects["norm"] > _NORMS[0]]
    ratios = over["effect"]
    rises = ratios.groupby(over["norm"]).diff() >= 0
    on_the_wrong_side = (ratios <= 1).where(over["batch_size"] >= 384, ratios >= 1)
    # Added after the runs: a ratio that censoring hides counts neither way, and not as a failure.
    unless_refuted = True if ratios.notna().all() else None
    return [
        ((under["low"] <= 1) & (under["high"] >= 1)).all(),
        False if rises.any() else unless_refuted,
        False if on_the_wrong_side.any() else unless_refuted,
    ]


def _row(effect: Row, runs: pd.DataFrame) -> Row:
    own = runs[(runs["norm"] == effect["norm"]) & (runs["batch_size"] == effect["batch_size"])]
    sides = own[own["eps"] != BASELINE_EPS], own[own["eps"] == BASELINE_EPS]
    studied = list(sides[0].itertuples())
    times = [
        (">" if one["is_bound"].any() else "") + f"{one['value'].mean():,.0f}" for one in sides
    ]
    shares = [pd.Series(map(mean_share, one["log"], one["value"])).mean() for one in sides]
    setbacks = [pd.concat(_setbacks(log.rows) for log in one["log"]).mean() for one in sides]
    return {
        "N": cell(effect["norm"]),
        "batch": effect["batch_size"],
        "ratio": paired.effect_text(effect),
        "eps 1e-8 is": str(effect["verdict"]).partition(":")[0],
        "seeds warned": sum(alarm_step(run.log.rows) <= run.value for run in studied),
        "mean T": " / ".join(times),
        "step share": " / ".join(cell(share, ".2f") for share in shares),
        "setbacks": " / ".join(cell(share, ".1%") for share in setbacks),
    }


def _setbacks(rows: pd.DataFrame) -> pd.Series:
    return rows["train_acc"][rows["train_acc"].cummax() == 1] < 1


def _figure(effects: pd.DataFrame) -> Figure:
    figure, (ax,) = plot.panels(1, size=(5.2, 3.4))
    for n, (norm, own) in enumerate(effects.groupby("norm")):
        sizes, colour = own["batch_size"] * 1.04 ** (n - 1), plot.PALETTE[n]
        ax.plot(sizes, own["effect"], marker=plot.MARKERS[n], color=colour, label=f"N = {norm:g}")
        is_exact = own["bound"] == "exact"
        ax.vlines(sizes[is_exact], own["low"][is_exact], own["high"][is_exact], colour, alpha=0.5)
        for size, row in zip(sizes, own.itertuples(), strict=True):
            if sign := {"lower": "≥", "upper": "≤"}.get(row.bound):
                ax.annotate(sign, (size, row.effect), (6, -3), textcoords="offset points")
    ax.axhline(1, color=plot.GREY, linestyle=":")
    ax.set(xscale="log", yscale="log", xlabel="batch size (pairs)")
    ax.set_ylabel(f"T at eps 1e-8 over T at {BASELINE_EPS:g}\nwith its 95% interval")
    ax.minorticks_off()
    ax.set_xticks([32, 128, 384, _FULL], ["32", "128", "384", "all"])
    ax.set_yticks([0.5, 1, 2, 4], ["0.5", "1", "2", "4"])
    figure.legend(loc="outside right center")
    return figure
