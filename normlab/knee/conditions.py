"""A condition of a control study: which runs are its own, what it still needs, and its knee."""

import math
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from normlab.clamp.outcomes import config_of
from normlab.clamp.settings import ClampSettings
from normlab.knee import intervals, knee, law
from normlab.knee.knee import BASELINE_EPS
from normlab.knee.search import FREE_STEPS, Changes, Search, complete
from normlab.knee.sweep import finished
from normlab.knee.variants import variant_name


@dataclass(frozen=True)
class Condition:
    """The ref model with some other settings."""

    name: str
    changes: Changes = field(default_factory=dict)
    eps: float = 1e-8
    free_wd: float = 1  # clamped runs have none, so this moves only W_c
    highest: float = math.inf  # the largest norm to try
    seeds: int = 3
    width: float = 3  # of a seed's bracket, in norm units
    # A bracket needs only a bound, so a run stops at this many times its baseline's T.
    cap: float = 3
    guess: float = math.nan  # where the search starts, if not at W_c
    make: type[ClampSettings] = ClampSettings

    def __post_init__(self) -> None:
        if own := {"norm", "seed"} & self.changes.keys():
            raise ValueError(f"the search chooses {own}, so the condition `{self.name}` cannot")
        if "eps" in self.changes:
            object.__setattr__(self, "eps", self.changes["eps"])

    @property
    def settings(self) -> ClampSettings:
        """Of its clamped runs, but for their norm and seed."""
        clamped: Changes = {"clamp": "total", "norm": 1, "eps": self.eps, **self.changes}
        return self.make(**clamped)

    @property
    def variant(self) -> str:
        return variant_name(config_of(self.settings), self.settings.script)

    @property
    def is_ref(self) -> bool:
        ref = Condition("ref")
        return (self.variant, self.eps, self.free_wd) == (ref.variant, ref.eps, ref.free_wd)

    def runs(self, runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Its own: the clamped, and the free."""
        own = runs[(runs["variant"] == self.variant) & (runs["seed"] < self.seeds)]
        free = own["clamp"] == "none"
        return (
            own[~free & own["eps"].isin([self.eps, BASELINE_EPS]) & (own["N"] <= self.highest)],
            own[free & (own["eps"] == self.eps) & (own["wd"] == self.free_wd)],
        )

    def next_runs(self, runs: pd.DataFrame) -> list[Changes]:
        search = Search(
            self.eps, BASELINE_EPS, self.seeds, self.width, self.highest, self.cap, self.guess
        )
        clamped = {"clamp": "total"} | self.changes
        return [complete(run, clamped, self.free_wd) for run in search.next_runs(*self.runs(runs))]

    def prediction(self, runs: pd.DataFrame) -> law.Prediction:
        clamped = self.runs(runs)[0]
        baselines = clamped[(clamped["seed"] == 0) & (clamped["eps"] == BASELINE_EPS)]
        return law.predict(baselines, self.settings)

    def pilots(self, runs: pd.DataFrame) -> list[Changes]:
        """What the predictions still need: the law's next pilot, and a free run for W_c."""
        needed: list[Changes] = []
        if norm := self.prediction(runs).next_norm:
            needed.append({"norm": norm, "eps": BASELINE_EPS})
        if not (self.runs(runs)[1].query("seed == 0")["status"] != "unfinished").any():
            needed.append({"eps": self.eps, "steps": FREE_STEPS})
        return [complete(run, {"clamp": "total"} | self.changes, self.free_wd) for run in needed]

    def pairs(self, runs: pd.DataFrame) -> pd.DataFrame:
        return knee.timing(finished(self.runs(runs)[0]), self.eps, BASELINE_EPS)

    def paired(self, runs: pd.DataFrame) -> pd.DataFrame:
        """Its free runs, and those at norms with a pair. A lone pilot would pass for undecided."""
        clamped, free = self.runs(runs)
        return pd.concat([clamped[clamped["N"].isin(self.pairs(runs)["N"])], free])

    def summary(self, runs: pd.DataFrame) -> dict[str, Any]:
        """Its intervals, and the size of the logits at the two ends of the seeds' brackets."""
        pairs, free = self.pairs(runs), finished(self.runs(runs)[1], free=True)
        by_seed = intervals.brackets(pairs)
        row = {"condition": self.name, **intervals.estimates(by_seed, free)}
        for seed, ends in by_seed.reindex(range(self.seeds)).iterrows():
            row |= {f"seed{seed}_{end}": norm for end, norm in ends.items()}
        for end in ("low", "high"):
            there = pairs[pairs["N"] == pairs["seed"].map(by_seed[end])]
            row[f"{end}_logit_std"] = knee.seed_means(there)["logit_std_at_min_grad"]
        return row
