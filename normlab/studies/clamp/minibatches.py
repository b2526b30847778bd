"""With minibatches, where does a small eps stop helping and start to hurt, and why?"""

import itertools

import pandas as pd

from normlab.knee.knee import BASELINE_EPS
from normlab.reports import effect_report, paired
from normlab.reports.output import Page
from normlab.studies.clamp.one_run_alarms import SIGNS, signs, summed_share
from normlab.studies.runner import Report, Runs, have_ended, scored
from normlab.support.tables import Row, cell

_SET_UP = {"p": 31, "train_frac": 0.8, "lr": 0.003, "clamp": "total", "stop_after": 0}
_BATCHES = (None, 384, 128, 32)
_NORMS = (44, 56, 62)
_SEEDS = range(5)
_GENTLER = {"batch_size": 128, "norm": 56, "eps": BASELINE_EPS, "lr": 0.001}

# Fixed before the runs, but after three seeds at N = 56 with the full batch and with 128.
_PREDICTIONS = [
    "At N = 44, under the knee, the ratio's interval holds 1 at every batch size.",
    "At N = 56 and 62, the ratio falls with each smaller batch.",
    "At N = 56 and 62, it is over 1 with batches of 384 or more, and under 1 with 128 or fewer.",
    "Where eps helps, it does so by shortening noisy steps. So at N = 56 with batches of 128, a "
    "third of the learning rate makes the baseline grok sooner, and not later.",
]
RUNS = [
    _SET_UP | {"batch_size": size, "norm": norm, "eps": eps, "seed": seed}
    for size, norm, eps, seed in itertools.product(_BATCHES, _NORMS, (1e-8, BASELINE_EPS), _SEEDS)
] + [_SET_UP | _GENTLER | {"seed": seed} for seed in _SEEDS]
_FULL = 768  # training pairs


def report(so_far: Runs) -> Report:
    every = so_far.of(RUNS)
    if not have_ended(every):
        return Report(every, ["The runs have not ended."], stale=["figure.*", "table.csv"])
    every["batch_size"] = every["batch_size"].astype(float).fillna(_FULL).astype(int)
    runs = every[every["lr"] == _SET_UP["lr"]].sort_values("norm", kind="stable")
    found = paired.comparison(runs, "eps", BASELINE_EPS, "T", within=["norm", "batch_size"])
    at_gentler = every.query("batch_size == 128 and norm == 56 and eps == @BASELINE_EPS")
    (gentler,) = paired.compare(at_gentler, "lr", _SET_UP["lr"], within=[]).to_dict("records")
    page: Page = [
        f"The MLP at p = 31 has {_FULL} training pairs. {SIGNS} A setback is a row with a training "
        "accuracy under 1, after one where it was 1.",
        effect_report.table(found, more=_measure),
        "At N = 56 with batches of 128, a third of the learning rate multiplies the baseline's T "
        f"by {paired.effect_text(gentler)}.",
        "## Predictions",
        scored(_PREDICTIONS, [*_holds(found.effects), gentler["high"] < 1]),
        summed_share(pd.concat(found.runs).query("batch_size == @_FULL")),
    ]
    return Report(every, page, {"figure": effect_report.draw(found)}, {"table": found.arms})


def _holds(effects: pd.DataFrame) -> list[bool | None]:
    """`effects` go, at each norm, from the largest batch down."""
    under = effects[effects["norm"] == _NORMS[0]]
    over = effects[effects["norm"] > _NORMS[0]]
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


def _measure(runs: pd.DataFrame) -> Row:
    accuracies = (log.rows["train_acc"] for log in runs["log"])
    setbacks = pd.concat(one[one.cummax() == 1] < 1 for one in accuracies)
    return signs(runs) | {"setbacks": cell(setbacks.mean(), ".1%")}
