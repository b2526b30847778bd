"""Which runs would say most about a variant's knee? Tables of its runs in, the next ones out."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from normlab.knee import intervals, knee

Changes = dict[str, Any]  # to the variant's settings; a free run's have no `norm`

FREE_STEPS = 20_000  # a free run stops soon after it groks


class _Bracket(NamedTuple):
    """What one seed's runs say about its knee."""

    low: float  # the last norm known to be below it, or NaN
    high: float  # the first norm known to be above it, or NaN
    floor: float  # the norms still worth trying lie between these two
    ceiling: float
    stride: float  # how far to go beyond the known end, while the other is missing


@dataclass(frozen=True)
class Search:
    """Bracket each seed's knee, bisect it, and then add seeds."""

    eps: float
    baseline_eps: float
    seeds: int = 5
    width: float = 1  # of a finished bracket, in norm units
    highest: float = math.inf
    cap: float | None = None  # a run at `eps` waits for its baseline, and gets this times its T
    prediction: float = math.nan  # of the knee

    def next_runs(self, clamped: pd.DataFrame, free: pd.DataFrame) -> list[Changes]:
        """From the runs at either eps and the free ones, finished or not. Empty at the end."""
        by_seed, begun = intervals.brackets(self._pairs(clamped)), sorted(set(clamped["seed"]))
        unused = (seed for seed in itertools.count() if seed not in begun)
        new = list(itertools.islice(unused, max(0, self.seeds - len(begun))))
        if by_seed.isna().all(axis=None):  # one seed is enough to learn that nothing groks
            new = [] if begun else new[:1]
        # From the best guess at a seed's knee, which is the other seeds', to the worst.
        guesses = [by_seed.mean(axis=1), pd.Series([self.prediction])]
        guesses += [free["wc_50"], free["init_norm"], clamped["N"]]
        guess = next((norms.mean() for norms in guesses if norms.notna().any()), math.nan)

        runs: list[Changes] = []
        if guess > 0:
            runs = self._for_seeds(clamped, begun, guess) or self._for_seeds(clamped, new, guess)
        ended = set(free["seed"][free["status"] != "unfinished"])
        for seed in begun + new:
            if seed not in ended:
                runs.append({"eps": self.eps, "seed": seed, "steps": FREE_STEPS})
        return runs

    def _pairs(self, runs: pd.DataFrame) -> pd.DataFrame:
        return knee.pair_runs(runs[runs["status"] == "finished"], self.eps, self.baseline_eps)

    def _for_seeds(self, clamped: pd.DataFrame, seeds: list[int], guess: float) -> list[Changes]:
        runs = []
        for seed in seeds:
            own = clamped[clamped["seed"] == seed]
            if norm := self._next_norm(self._bracket(own, seed, guess), guess, set(own["N"])):
                runs += self._pair_needs(own[own["N"] == norm], norm, seed)
        return runs

    def _bracket(self, runs: pd.DataFrame, seed: int, guess: float) -> _Bracket:
        pairs = self._pairs(runs)
        low, high = intervals.brackets(pairs).reindex([seed]).iloc[0]
        # Where the baseline does not grok, or a run diverged, no ratio is to be had: stay inside.
        lost = (runs["censored"] == 1) & knee.at_eps(runs, self.baseline_eps)
        walls = runs["N"][lost | (runs["status"] == "diverged")]
        # Until some norm has a ratio, take every wall for too large a norm.
        inside = next(norm for norm in (low, high, min([guess, *walls])) if pd.notna(norm))
        floor = low if pd.notna(low) else max([0, *walls[walls < inside]])
        ceiling = high if pd.notna(high) else min([math.inf, *walls[walls >= inside]])
        # Each stride is as long as all before it together, but never more than half the way left.
        so_far = pairs["N"].max() - pairs["N"].min()
        stride = min(max(self.width, 2, so_far), inside / 4, (ceiling - floor) / 2)
        return _Bracket(low, high, floor, ceiling, stride)

    def _next_norm(self, bracket: _Bracket, guess: float, begun: set[float]) -> float | None:
        if bracket.ceiling - bracket.floor <= self.width or bracket.floor >= self.highest:
            return None
        target, slack = _target(bracket, guess)
        target = min(target, self.highest)
        # A norm at which one of the two runs is there already costs half as much.
        near = [norm for norm in sorted(begun) if abs(norm - target) <= max(slack, 0.5)]
        near.sort(key=lambda norm: abs(norm - target))
        for norm in [*near, round(target), math.ceil(target), math.floor(target), target]:
            if bracket.floor < norm < bracket.ceiling and norm <= self.highest:
                return float(norm)
        return None

    def _pair_needs(self, runs: pd.DataFrame, norm: float, seed: int) -> list[Changes]:
        """What one seed's ratio at one norm still needs."""
        finished = runs[runs["status"] == "finished"]
        baseline_times = finished["T"][knee.at_eps(finished, self.baseline_eps)]
        studied = {"norm": norm, "eps": self.eps, "seed": seed}
        baseline = studied | {"eps": self.baseline_eps}
        need_not_wait = not self.cap and not knee.at_eps(finished, self.eps).any()
        if baseline_times.empty:
            return [baseline, studied] if need_not_wait else [baseline]
        if need_not_wait:
            return [studied]
        steps = math.ceil((self.cap or 2 * knee.KNEE_RATIO) * baseline_times.iloc[0])
        return [studied | {"steps": steps}] if steps else []


def complete(run: Changes, clamped: Changes, free_wd: float = 1) -> Changes:
    """One of a search's runs, with the settings of its variant's clamped runs or their free kin."""
    if "norm" in run:
        return clamped | run
    free = {name: value for name, value in clamped.items() if name not in ("norm", "clamp_from")}
    budget = {"steps": clamped["steps"]} if "steps" in clamped else {}  # if the variant has one
    return free | {"clamp": "none", "wd": free_wd} | run | budget


def _target(bracket: _Bracket, guess: float) -> tuple[float, float]:
    """The best norm to try, and how far from it another would do as well."""
    low, high, floor, ceiling, stride = bracket
    if pd.notna(low) and pd.notna(high):
        return (low + high) / 2, (high - low) / 4
    if pd.notna(low):
        target = low + stride
        if guess < ceiling:
            target = max(target, guess)
    elif pd.notna(high):
        target = high - stride
        if guess > floor:
            target = min(target, guess)
    else:
        target = guess if guess < ceiling else ceiling - stride
    return target, stride / 2
