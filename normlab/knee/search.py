"""Which runs would say most about a variant's knee? Tables of its runs in, the next ones out."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from normlab.clamp.settings import ClampSettings
from normlab.knee import knee, law
from normlab.knee.sweep import finished, variant_name

Changes = dict[str, Any]  # to the variant's settings; a free run's have no `norm`

FREE_STEPS = 20_000  # a free run stops soon after it groks


class _Bracket(NamedTuple):
    """What one seed's runs say about its knee."""

    low: float  # the last norm known to be below it, or NaN
    high: float  # the first norm known to be above it, or NaN
    floor: float  # the norms still worth trying lie between these two
    ceiling: float
    stride: float  # how far to go beyond the known end, while the other is missing


@dataclass(frozen=True, kw_only=True)
class Search:
    """Bracket each seed's knee, bisect it, and then add seeds."""

    eps: float = 1e-8
    baseline_eps: float = knee.BASELINE_EPS
    free_wd: float = 1  # clamped runs have none, so this moves only W_c
    seeds: int = 3
    width: float = 3  # of a finished bracket, in norm units
    highest: float = math.inf  # the largest norm to try
    # A bracket needs only a bound, so a run waits for its baseline, and gets this times its T.
    cap: float | None = 3
    guess: float = math.nan  # where the search starts, if not at W_c

    def split(self, runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The clamped and the free runs that count, among one variant's, finished or not."""
        is_free = runs["clamp"] == "none"
        is_compared = runs["eps"].isin([self.eps, self.baseline_eps]) & (runs["N"] <= self.highest)
        is_like = (runs["eps"] == self.eps) & (runs["wd"] == self.free_wd)
        return runs[~is_free & is_compared], runs[is_free & is_like]

    def needs(self, clamped: pd.DataFrame, free: pd.DataFrame) -> list[Changes]:
        """The next runs, given the two results of `split`. There are none once it is done."""
        by_seed = knee.brackets(self.pair_up(clamped))
        begun = sorted(set(clamped["seed"]))
        unused = (seed for seed in itertools.count() if seed not in begun)
        new = list(itertools.islice(unused, max(0, self.seeds - len(begun))))
        if by_seed.isna().all(axis=None):  # one seed is enough to learn that nothing groks
            new = [] if begun else new[:1]
        # From the best guess at a seed's knee, which is the other seeds', to the worst.
        guesses = [by_seed.mean(axis=1), pd.Series([self.guess])]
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

    def pair_up(self, runs: pd.DataFrame) -> pd.DataFrame:
        return knee.pair_runs(finished(runs), self.eps, self.baseline_eps)

    def _for_seeds(self, clamped: pd.DataFrame, seeds: list[int], guess: float) -> list[Changes]:
        runs = []
        for seed in seeds:
            own = clamped[clamped["seed"] == seed]
            if norm := self._next_norm(self._bracket(own, seed, guess), guess, set(own["N"])):
                runs += self._pair_needs(own[own["N"] == norm], norm, seed)
        return runs

    def _bracket(self, runs: pd.DataFrame, seed: int, guess: float) -> _Bracket:
        pairs = self.pair_up(runs)
        low, high = knee.brackets(pairs).reindex([seed]).iloc[0]
        # Where the baseline does not grok, or a run diverged, no ratio is to be had: stay inside.
        lost = (runs["censored"] == 1) & (runs["eps"] == self.baseline_eps)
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
        done = finished(runs)
        baseline_times = done["T"][done["eps"] == self.baseline_eps]
        studied = {"norm": norm, "eps": self.eps, "seed": seed}
        baseline = studied | {"eps": self.baseline_eps}
        need_not_wait = not self.cap and not (done["eps"] == self.eps).any()
        if baseline_times.empty:
            return [baseline, studied] if need_not_wait else [baseline]
        if need_not_wait:
            return [studied]
        steps = math.ceil((self.cap or 2 * knee.KNEE_RATIO) * baseline_times.iloc[0])
        return [studied | {"steps": steps}] if steps else []


def complete(run: Changes, clamped: Changes, free_wd: float = 1) -> Changes:
    """One of a search's runs, with the settings of its variant's clamped runs or their free kin."""
    if "norm" in run:
        return {"clamp": "total"} | clamped | run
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


@dataclass(frozen=True)
class Condition(Search):
    """The ref model with some other settings, and the search for its knee."""

    name: str
    changes: Changes = field(default_factory=dict)
    make: type[ClampSettings] = ClampSettings

    def __post_init__(self) -> None:
        if own := {"norm", "seed"} & self.changes.keys():
            raise ValueError(f"the search chooses {own}, so the condition `{self.name}` cannot")
        if "eps" in self.changes:
            object.__setattr__(self, "eps", self.changes["eps"])

    @property
    def settings(self) -> ClampSettings:
        """The settings of the condition's clamped runs, but for their norm and seed."""
        clamped: Changes = {"clamp": "total", "norm": 1, "eps": self.eps, **self.changes}
        return self.make(**clamped)

    @property
    def variant(self) -> str:
        like = self.settings
        return variant_name(like.config() | {"recipe": like.recipe}, like.script)

    def runs(self, runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The condition's clamped runs, and its free runs."""
        return self.split(runs[(runs["variant"] == self.variant) & (runs["seed"] < self.seeds)])

    def next_runs(self, runs: pd.DataFrame) -> list[Changes]:
        return [complete(run, self.changes, self.free_wd) for run in self.needs(*self.runs(runs))]

    def prediction(self, runs: pd.DataFrame) -> law.Prediction:
        clamped = self.runs(runs)[0]
        baselines = clamped[(clamped["seed"] == 0) & (clamped["eps"] == self.baseline_eps)]
        return law.predict(baselines, self.settings)

    def pilots(self, runs: pd.DataFrame) -> list[Changes]:
        """What the predictions still need: the law's next pilot, and a free run for W_c."""
        needed: list[Changes] = []
        if norm := self.prediction(runs).next_norm:
            needed.append({"norm": norm, "eps": self.baseline_eps})
        if not (self.runs(runs)[1].query("seed == 0")["status"] != "unfinished").any():
            needed.append({"eps": self.eps, "steps": FREE_STEPS})
        return [complete(run, self.changes, self.free_wd) for run in needed]

    def pairs(self, runs: pd.DataFrame) -> pd.DataFrame:
        return self.pair_up(self.runs(runs)[0])

    def paired(self, runs: pd.DataFrame) -> pd.DataFrame:
        """The free runs, and those at norms with a pair. A lone pilot would pass for undecided."""
        clamped, free = self.runs(runs)
        return pd.concat([clamped[clamped["N"].isin(self.pairs(runs)["N"])], free])

    def summary(self, runs: pd.DataFrame) -> dict[str, Any]:
        """The condition's knee and W_c, with their intervals."""
        by_seed = knee.brackets(self.pairs(runs))
        free = self.runs(runs)[1]
        return {"condition": self.name, **knee.estimates(by_seed, finished(free, free=True))}
