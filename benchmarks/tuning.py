"""Can tune.py's verdict be trusted, and how good are its searches? Nothing is trained.

    python -m benchmarks.tuning

Each problem is searched by tune.py's own functions, as two copies whose flags are reordered and
flipped, so that neither is better. A simulated study draws five searches of each copy from those,
gives their winners fresh seeds, and takes tune.py's verdict.

These bounds were fixed before the first run:
- at most 7% of studies call one copy better;
- a search's mean shortfall is at most half that of a fixed Sobol search, and under that of TPE;
- planning takes at most 0.3 s a trial.

Both rivals have 40 runs, and ours has 32 by default. Its figure at 40 was added after that run.
"""

import math
import resource
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

import joblib
import numpy as np
import optuna
import pandas as pd
from scipy.stats import qmc

from benchmarks.tuning_problems import NAMES, Copy, problem
from normlab.reports.averages import SEARCH
from normlab.reports.paired import effect_of
from normlab.support import tables
from normlab.support.cli import Argv, command, parse_flags
from normlab.tuning.ranges import Choice, Point
from normlab.tuning.search import best_trial, next_points

TRIALS, SEARCHES, SEEDS_EACH = 32, 5, 2  # tune.py's defaults
RIVAL_RUNS = 40
GAINS = (0.1, 0.2, 0.4)


@dataclass(frozen=True)
class Flags:
    """Try tune.py's search and verdict on problems whose truth is known."""

    problems: tuple[str, ...] = tuple(NAMES)
    pool: int = 15
    """Real searches of each copy of each problem."""
    studies: int = 1_000
    """Simulated studies for each figure."""
    long_search: int = 320
    """The trials of one more search, whose planning is timed. 0 leaves it out."""
    jobs: int = 1


class Searched(NamedTuple):
    winner: Point  # after the usual number of trials
    later_winner: Point  # after them all
    planning_seconds: float  # for each trial


def our_search(copy: Copy, seed: int, trials: int = RIVAL_RUNS) -> Searched:
    """One search as `tune.propose` makes it, in which each trial has a seed of its own."""
    tried: list[Point] = []
    costs: list[float] = []
    began = time.process_time()
    while len(tried) < trials:
        for point in next_points(copy.ranges, tried, costs, trials, seed):
            costs.append(copy.run(point, seed + len(tried)))
            tried.append(point)
    winner = tried[best_trial(copy.ranges, tried[:TRIALS], costs[:TRIALS])]
    later_winner = tried[best_trial(copy.ranges, tried, costs)]
    return Searched(winner, later_winner, (time.process_time() - began) / trials)


def sobol_search(copy: Copy, seed: int) -> Point:
    """normlab 0.3's: 32 fixed points on one seed, and the best four on two more."""
    rows = qmc.Sobol(len(copy.ranges), scramble=False).random_base2(6)[1 : TRIALS + 1]
    points = [
        {flag: own.at(at) for (flag, own), at in zip(copy.ranges.items(), row, strict=True)}
        for row in rows
    ]

    def badness(point: Point, seeds: int) -> tuple[int, float]:
        costs = np.log([copy.run(point, seed + n) for n in range(seeds)])
        return np.isnan(costs).sum(), np.nansum(costs)

    best_four = sorted(points, key=lambda point: badness(point, 1))[:4]
    return min(best_four, key=lambda point: badness(point, 3))


def tpe_search(copy: Copy, seed: int) -> Point:
    """Optuna's default sampler, whose winner is its best trial."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def cost(trial: optuna.Trial) -> float:
        for flag, own in copy.ranges.items():
            if isinstance(own, Choice):
                trial.suggest_categorical(flag, own.options)
            else:
                trial.suggest_float(flag, 0, 1)
        found = copy.run(trial.params, seed + trial.number)
        return math.inf if math.isnan(found) else found

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(cost, n_trials=RIVAL_RUNS)
    return study.best_params


def verdict(
    pool: list[np.ndarray], baselines: list[np.ndarray], gain: float, rng: np.random.Generator
) -> str:
    """One study's verdict. Each list has, for each winner, the log costs of its seeds."""

    def fresh_runs(winners: list[np.ndarray]) -> np.ndarray:
        drawn = rng.choice(len(winners), SEARCHES, replace=len(winners) < SEARCHES)
        return np.exp(np.concatenate([rng.choice(winners[n], SEEDS_EACH) for n in drawn]))

    pairs = {"value": (1 - gain) * fresh_runs(pool), "value_base": fresh_runs(baselines)}
    exact = {"is_bound": False, "is_bound_base": False, "T_spacing": 0, "T_spacing_base": 0}
    searches = {SEARCH: np.repeat(range(SEARCHES), SEEDS_EACH)}
    # As steps to a goal, for which an effect is a ratio.
    in_steps = {name: 1e9 * values for name, values in pairs.items()}
    return effect_of(pd.DataFrame(in_steps | exact | searches), "T")["verdict"]


def measure(name: str, flags: Flags) -> dict[str, float]:
    whole = problem(name)
    number = NAMES.index(name)
    copies = [Copy.of(whole, 2 * number + side) for side in (0, 1)]
    seeds = [[10_000 * side + 100 * n for n in range(flags.pool)] for side in (0, 1)]
    searched = [
        (copies[side], our_search(copies[side], seed)) for side in (0, 1) for seed in seeds[side]
    ]
    winners = [copy.seeds_at(found.winner) for copy, found in searched]
    later = [copy.seeds_at(found.later_winner) for copy, found in searched]
    one = winners[: flags.pool]
    other = winners[flags.pool :]
    row = {"ours, 32": np.mean([costs.mean() for costs in winners]) - whole.least}
    row["ours, 40"] = np.mean([costs.mean() for costs in later]) - whole.least

    # The fixed search has no luck but that of the flags' order, so each repeat has another copy.
    for rival, search in (("Sobol", sobol_search), ("TPE", tpe_search)):
        own = [Copy.of(whole, 100 + n) for n in range(2 * flags.pool)]
        means = [copy.seeds_at(search(copy, 100 * n)).mean() for n, copy in enumerate(own)]
        row[rival] = np.mean(means) - whole.least

    rng = np.random.default_rng(number)

    def share(words: list[str], pool: list, baselines: list, gain: float = 0) -> float:
        verdicts = [verdict(pool, baselines, gain, rng) for _ in range(flags.studies)]
        return float(np.isin(verdicts, words).mean())

    row["false verdicts"] = share(["faster", "slower"], one, other)
    for gain in GAINS:
        row[f"finds {gain:.0%}"] = share(["faster"], one, other, gain)
    row["worse than its best point"] = share(["slower"], one + other, [whole.seeds_at(whole.best)])
    row["planning"] = np.mean([found.planning_seconds for _, found in searched])
    print(name, {key: round(float(value), 3) for key, value in row.items()}, file=sys.stderr)
    return row


def time_a_long_search(trials: int) -> str:
    copy = Copy.of(problem("cliff_4"), 0)
    seconds = our_search(copy, 0, trials).planning_seconds
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{trials} trials take {seconds:.2f} s each to plan, and {megabytes:.0f} MB."


@command
def main(argv: Argv = None) -> None:
    flags = parse_flags(Flags, argv)
    if flags.long_search:  # first, while no table takes up memory
        print(time_a_long_search(flags.long_search), flush=True)
    work = (joblib.delayed(measure)(name, flags) for name in flags.problems)
    table = pd.DataFrame(joblib.Parallel(flags.jobs)(work), flags.problems)
    table.loc["mean"] = mean = table.mean()

    in_numbers = ["ours, 32", "ours, 40", "Sobol", "TPE", "planning"]
    forms = dict.fromkeys(table, ".1%") | dict.fromkeys(in_numbers, ".3f")
    print("Shortfalls are in logs, and planning in CPU seconds a trial.")
    rows = [
        {"problem": name} | {column: format(row[column], forms[column]) for column in table}
        for name, row in table.iterrows()
    ]
    print(tables.render(rows))
    bounds = {"at most 7% false verdicts": mean["false verdicts"] <= 0.07}
    for ours in ("ours, 32", "ours, 40"):
        bounds[f"{ours} trials: at most half of Sobol's shortfall"] = (
            mean[ours] <= mean["Sobol"] / 2
        )
        bounds[f"{ours} trials: under TPE's shortfall"] = mean[ours] < mean["TPE"]
    bounds["at most 0.3 s of planning a trial"] = mean["planning"] <= 0.3
    for bound, holds in bounds.items():
        print(f"{bound}: {'holds' if holds else 'FAILS'}")


if __name__ == "__main__":
    sys.exit(main())
