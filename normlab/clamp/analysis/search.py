"""Which runs would say most about a variant's knee? Tables of its runs in, queue lines out."""

import itertools
import math
from dataclasses import dataclass

import pandas as pd

from normlab.clamp.analysis import intervals, knee
from normlab.runs.settings import spell

_FREE_STEPS = 20_000  # a free run stops soon after it groks


@dataclass(frozen=True)
class Search:
    """Bracket each seed's knee, bisect it, and then add seeds."""

    flags: str  # the variant's, as a queue line has them
    free_flags: str
    eps: float
    baseline_eps: float
    seeds: int = 5
    width: float = 1  # of a finished bracket, in norm units
    highest: float = math.inf
    cap: float | None = None  # a run at `eps` waits for its partner, and gets this many times its T

    def next_lines(self, clamped: pd.DataFrame, free: pd.DataFrame) -> list[str]:
        """From the runs at either eps and the free ones, finished or not. Empty at the end."""
        pairs = self._pairs(clamped)
        by_seed, begun = intervals.brackets(pairs), sorted(set(clamped["seed"]))
        unused = (seed for seed in itertools.count() if seed not in begun)
        new = list(itertools.islice(unused, max(0, self.seeds - len(begun))))
        if by_seed.isna().all(axis=None):  # one seed is enough to learn that nothing groks
            new = [] if begun else new[:1]
        # Other seeds' knees are the best guess at this one's, and a free run's norm the next best.
        guesses = [by_seed.mean(axis=1), free["wc_50"], free["init_norm"], clamped["N"]]
        guess = next((norms.mean() for norms in guesses if norms.notna().any()), math.nan)

        def lines_of(seeds: list[int]) -> list[str]:
            own = ((clamped[clamped["seed"] == seed], seed) for seed in seeds)
            return [line for runs, seed in own for line in self._seed_lines(runs, seed, guess)]

        lines = (lines_of(begun) or lines_of(new)) if guess > 0 else []
        ended = set(free["seed"][free["status"] != "unfinished"])
        return lines + [
            f"{self.free_flags} --eps {spell(self.eps)} --seed {seed} --steps {_FREE_STEPS}"
            for seed in begun + new
            if seed not in ended
        ]

    def _pairs(self, runs: pd.DataFrame) -> pd.DataFrame:
        return knee.pair_runs(runs[runs["status"] == "finished"], self.eps, self.baseline_eps)

    def _seed_lines(self, runs: pd.DataFrame, seed: int, guess: float) -> list[str]:
        pairs = self._pairs(runs)
        low, high = intervals.brackets(pairs).reindex([seed]).iloc[0]
        probed = pairs["N"].max() - pairs["N"].min()
        # Where the baseline does not grok, or a run diverged, no ratio is to be had: stay inside.
        lost = (runs["censored"] == 1) & knee.at_eps(runs, self.baseline_eps)
        walls = runs["N"][lost | (runs["status"] == "diverged")]
        # Until some norm has a ratio, take every wall for too large a norm.
        inside = next(norm for norm in (low, high, min([guess, *walls])) if pd.notna(norm))
        floor = low if pd.notna(low) else max([0, *walls[walls < inside]])
        ceiling = high if pd.notna(high) else min([math.inf, *walls[walls >= inside]])
        if ceiling - floor <= self.width or floor >= self.highest:
            return []

        # Each stride is as long as all before it together, but never more than half the way left.
        stride = min(max(self.width, 2, probed), inside / 4, (ceiling - floor) / 2)
        if pd.notna(low) and pd.notna(high):
            target, slack = (low + high) / 2, (high - low) / 4
        elif pd.notna(low):
            target, slack = max(low + stride, guess * (guess < ceiling)), stride / 2
        elif pd.notna(high):
            target, slack = min(high - stride, guess if guess > floor else high), stride / 2
        else:
            target, slack = guess if guess < ceiling else ceiling - stride, stride / 2
        target = min(target, self.highest)

        # A norm at which one of the two runs is there already costs half as much.
        begun = sorted(set(runs["N"]), key=lambda norm: abs(norm - target))
        near = [norm for norm in begun if abs(norm - target) <= max(slack, 0.5)]
        for norm in [*near, round(target), math.ceil(target), math.floor(target), target]:
            if floor < norm < ceiling and norm <= self.highest:
                return self._pair_lines(runs[runs["N"] == norm], float(norm), seed)
        return []

    def _pair_lines(self, runs: pd.DataFrame, norm: float, seed: int) -> list[str]:
        """What one seed's ratio at one norm still needs."""
        finished = runs[runs["status"] == "finished"]
        baseline = finished["T"][knee.at_eps(finished, self.baseline_eps)]
        studied = finished[knee.at_eps(finished, self.eps)]
        line, baseline_line = (
            f"{self.flags} --norm {spell(norm)} --eps {spell(eps)} --seed {seed}"
            for eps in (self.eps, self.baseline_eps)
        )
        if baseline.empty:
            return [baseline_line] + [line] * (studied.empty and not self.cap)
        if studied.empty and not self.cap:
            return [line]
        steps = math.ceil((self.cap or 2 * knee.KNEE_RATIO) * baseline.iloc[0])
        return [f"{line} --steps {steps}"] if steps else []
