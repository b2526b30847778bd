"""The study of where the knee exists: each set-up climbs a ladder of norms, at both eps."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from normlab.knee import knee, law
from normlab.knee.knee import BASELINE_EPS
from normlab.knee.search import Changes
from normlab.knee.sweep_tables import ratio_cell, time_cell
from normlab.reports import averages, paired, plot
from normlab.runs.logs import mean_share
from normlab.studies.clamp import one_run_alarms
from normlab.studies.clamp.one_run_alarms import SPIKE_RULE, alarm_step
from normlab.studies.runner import Report, Runs, Study
from normlab.support.tables import Row, cell

_SEEDS = range(3)
_EARLY_ACC = 0.9  # a second threshold, added when the transformer was seen to linger under 0.99


class SetUp(NamedTuple):
    name: str
    changes: Changes
    norms: Sequence[float | None] = (None,)  # rising; None is a run with no clamp
    studied: Changes = {}  # sets the studied run apart; the baseline is AdamW at BASELINE_EPS

    def pair(self, norm: float | None, seed: int) -> tuple[Changes, Changes]:
        clamp = {"clamp": "total", "norm": norm} if norm else {}
        shared = clamp | self.changes | {"seed": seed}
        return shared | self.studied, shared | {"eps": BASELINE_EPS}


def study(question: str, set_ups: Sequence[SetUp]) -> Study:
    def needs(so_far: Runs) -> list[Changes]:
        return [run for one in set_ups for step in _climb(one, so_far) for run in one.pair(*step)]

    return Study(question, needs, lambda so_far: _report(set_ups, so_far))


def _climb(set_up: SetUp, so_far: Runs) -> list[tuple[float | None, int]]:
    """Norms and seeds. Seed 0 goes first, and stops where its baseline no longer groks."""
    pairs: list[tuple[float | None, int]] = []
    has_grokked = False
    for norm in set_up.norms:
        pairs.append((norm, 0))
        baseline = so_far.find(so_far.settings(set_up.pair(norm, 0)[1]))
        if baseline["status"] != "finished" or (baseline["censored"] and has_grokked):
            break
        if not baseline["censored"]:  # a norm can also be too small to grok at
            has_grokked = True
            pairs += [(norm, seed) for seed in _SEEDS[1:]]
    return pairs


def _pairs(set_up: SetUp, so_far: Runs) -> pd.DataFrame:
    """A row for each norm and seed. A censored run's T is its last step."""
    climbed = _climb(set_up, so_far)
    sides = []
    for side in zip(*(set_up.pair(*step) for step in climbed), strict=True):
        runs = averages.with_values(so_far.of(side), "T")
        runs = runs.assign(T=runs["value"], censored=runs["is_bound"])
        columns = ["T", "censored", "value", "is_bound", "T_spacing", "status", "log", "folder"]
        sides.append(runs[columns])
    pairs = sides[0].join(sides[1], rsuffix="_base")
    pairs[["N", "seed"]] = pd.DataFrame(climbed, dtype=float)
    pairs["is_done"] = (pairs["status"] == "finished") & (pairs["status_base"] == "finished")
    pairs[["step_share", "warned"]] = [_signs(pair) for pair in pairs.itertuples()]
    return pairs.assign(set_up=set_up.name)


def _signs(pair: Any) -> tuple[float, float]:
    """The studied run's mean step share before T, and whether `watch_eps` had warned by then."""
    if not pair.is_done or pair.log.rows.filter(["step_share"]).isna().all(axis=None):
        return math.nan, math.nan
    return mean_share(pair.log, pair.T), float(alarm_step(pair.log.rows) <= pair.T)


def _by_norm(pairs: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for norm, own in pairs[pairs["is_done"]].groupby("N", dropna=False):
        ratio, bound = knee.ratio_of(own)
        row = {"set_up": own["set_up"].iloc[0], "N": norm, "seeds": len(own)}
        row |= own[["T", "T_base", "step_share"]].mean().to_dict()
        row |= own[["censored", "censored_base"]].any().to_dict()
        row["warned"] = own["warned"].sum(min_count=1)
        for side in ("", "_base"):
            logs = [log.rows for log in own[f"log{side}"]]
            early = pd.Series([log["step"][log["test_acc"] >= _EARLY_ACC].min() for log in logs])
            row[f"early{side}"] = early.mean(skipna=False)
            row[f"best_acc{side}"] = pd.Series([log["test_acc"].max() for log in logs]).mean()
            row[f"spiked{side}"] = sum(one_run_alarms.spikes(log)[1] for log in logs)
        row["paired"] = paired.effect_text(paired.effect_of(own, "T"))
        rows.append(row | {"ratio": ratio, "bound": bound})
    return pd.DataFrame(rows)


def verdict(by_norm: pd.DataFrame) -> str:
    """From one set-up's rows, with norms rising."""
    rows = list(by_norm.itertuples())
    slowed = [row.N for row in rows if knee.known_at_least(row.ratio, row.bound, knee.KNEE_RATIO)]
    level = [row.N for row in rows if knee.known_below(row.ratio, row.bound, knee.KNEE_RATIO)]
    if len(rows) == 1:
        return "slowed" if slowed else "not slowed" if level else "undecided"
    if slowed:
        below = [norm for norm in level if norm < slowed[0]]
        start = f"between N = {below[-1]:g} and" if below else "at or under N ="
        return f"a knee {start} {slowed[0]:g}"
    if not level:
        return "undecided"
    last = rows[-1]
    wall = f"; at {last.N:g} the baseline does not grok" if last.censored_base else ""
    if not wall and last.N > level[-1]:
        wall = f"; undecided at {last.N:g}"
    return f"no knee up to N = {level[-1]:g}{wall}"


def _predicted(set_up: SetUp, pairs: pd.DataFrame, so_far: Runs) -> float:
    """By the law, from seed 0's baselines at the two lowest norms."""
    first = pairs[(pairs["seed"] == 0) & pairs["is_done"] & ~pairs["censored_base"]]
    pilots = first.dropna(subset="N").head(2).set_index("N")
    if len(pilots) < 2 or set_up.studied or "loss" in set_up.changes:  # it is cross-entropy's law
        return math.nan
    pilots = pilots.assign(log=pilots["log_base"], T=pilots["T_base"])
    return law.knee_from(pilots, so_far.settings(set_up.pair(1, 0)[0]).eps)


def _report(set_ups: Sequence[SetUp], so_far: Runs) -> Report:
    every, by_norms = [], []
    answers: list[Row] = []
    for set_up in set_ups:
        pairs = _pairs(set_up, so_far)
        by_norm = _by_norm(pairs)
        is_due = pairs[["status", "status_base"]].isin(["missing", "unfinished"]).any(axis=None)
        answer: Row = {
            "set-up": set_up.name,
            "verdict": "incomplete" if is_due else verdict(by_norm),
        }
        is_known = len(by_norm) and not is_due
        answer["least mean share"] = cell(by_norm["step_share"].min() if is_known else None, ".2f")
        answers.append(answer | {"the law's knee": cell(_predicted(set_up, pairs, so_far), ".1f")})
        every.append(pairs)
        by_norms.append(by_norm)
    pairs, by_norm = pd.concat(every, ignore_index=True), pd.concat(by_norms, ignore_index=True)
    page: list[str | list[Row]] = [
        f"The ratio is mean T over that of AdamW at eps {BASELINE_EPS:g}, and a set-up is slowed "
        f"where it reaches {knee.KNEE_RATIO}. The step share is the mean before T, and a seed is "
        "warned if `watch_eps` would have sounded by then. The law's knee, which is for "
        "cross-entropy, is from seed 0's baselines at the two lowest norms that grok.",
        answers,
        "## By norm",
        f"The ratio at {_EARLY_ACC} reads both times at that test accuracy. The last two columns "
        "give the studied runs, then their baselines, and count only spikes that cost training "
        f"accuracy. {SPIKE_RULE}.",
        [_norm_row(row) for row in by_norm.itertuples()],
    ]
    table = pairs[["set_up", "N", "seed", "T", "censored", "T_base", "censored_base", "step_share"]]
    runs = pd.DataFrame({"folder": [*pairs["folder"], *pairs["folder_base"]]})
    if by_norm.empty:
        return Report(runs, page, csv={"table": table}, stale=["figure.*"])
    return Report(runs, page, {"figure": _figure(by_norm)}, {"table": table})


def _norm_row(row: Any) -> Row:
    return {
        "set-up": row.set_up,
        "N": cell(row.N),
        "seeds": row.seeds,
        "T": time_cell(row.T, row.censored),
        f"T({BASELINE_EPS:g})": time_cell(row.T_base, row.censored_base),
        "ratio": ratio_cell(row.ratio, row.bound),
        "paired, with its 95% interval": row.paired,
        "step share": cell(row.step_share, ".2f"),
        "seeds warned": cell(row.warned),
        f"ratio at {_EARLY_ACC}": cell(row.early / (row.early_base or math.nan), ".2f"),
        "best test_acc": f"{row.best_acc:.2f}, {row.best_acc_base:.2f}",
        "seeds that spike": f"{row.spiked}, {row.spiked_base}",
    }


def _figure(by_norm: pd.DataFrame) -> Figure:
    """For each set-up that climbs a ladder: the ratio, and the step share, against the norm."""
    figure, (left, right) = plot.panels(2, size=(3.8, 3.3))
    ladders = [own for _, own in by_norm.groupby("set_up", sort=False) if len(own) > 1]
    styles = zip(itertools.cycle(plot.PALETTE), itertools.cycle(plot.MARKERS))
    for own, (colour, marker) in zip(ladders, styles, strict=False):
        style: dict[str, Any] = {"color": colour, "marker": marker, "fillstyle": "none"}
        left.plot(own["N"], own["ratio"], label=plot.literal(own["set_up"].iloc[0]), **style)
        right.plot(own["N"], own["step_share"], **style)
        for row in own[own["bound"] == "lower"].itertuples():
            left.annotate("≥", (row.N, row.ratio), (5, 0), textcoords="offset points", va="center")
    left.axhline(knee.KNEE_RATIO, color=plot.GREY, linestyle=":", label="the knee's ratio")
    left.set(ylabel=f"ratio, T / T(eps {BASELINE_EPS:g})", ylim=(0, None))
    right.set(ylabel="mean step share before T", ylim=(0, 1.05))
    left.sharex(right)
    for ax in (left, right):
        ax.set_xlabel("clamped weight norm, N")
    figure.legend(loc="outside lower center", ncols=3)
    return figure
