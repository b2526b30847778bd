"""A condition of a control study: which runs are its own, what it still needs, and its knee."""

import math
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from normlab.clamp.analysis import intervals, knee
from normlab.clamp.analysis.search import Search
from normlab.clamp.analysis.sweep import finished
from normlab.clamp.analysis.variants import Config, config_from_flags, queue_flags, variant_name

BASELINE_EPS = 1e-16
_WIDTH = 3  # of a seed's bracket, in norm units
_CAP = 3  # a bracket needs only a bound, so a slowed run stops at this many times its partner's T


@dataclass(frozen=True)
class Condition:
    """The ref model with these flags. Methods take the table of all runs from `read_sweep`."""

    name: str
    flags: str = ""
    eps: float = 1e-8
    free_wd: float = 1  # clamped runs have none, so this moves only W_c
    highest: float = math.inf  # the largest norm to try
    seeds: int = 3

    @property
    def _config(self) -> Config:
        return config_from_flags(shlex.split(f"--clamp total --norm 1 {self.flags}"))

    def _runs(self, runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The clamped and the free."""
        own = runs[(runs["variant"] == variant_name(self._config)) & (runs["seed"] < self.seeds)]
        free = own["clamp"] == "none"
        return (
            own[~free & own["eps"].isin([self.eps, BASELINE_EPS]) & (own["N"] <= self.highest)],
            own[free & (own["eps"] == self.eps) & (own["wd"] == self.free_wd)],
        )

    def next_lines(self, runs: pd.DataFrame) -> list[str]:
        flags = queue_flags(self._config), queue_flags(self._config, free_wd=self.free_wd)
        search = Search(*flags, self.eps, BASELINE_EPS, self.seeds, _WIDTH, self.highest, _CAP)
        return search.next_lines(*self._runs(runs))

    def pairs(self, runs: pd.DataFrame) -> pd.DataFrame:
        return knee.timing(finished(self._runs(runs)[0]), self.eps, BASELINE_EPS)

    def summary(self, runs: pd.DataFrame) -> dict[str, Any]:
        """Its intervals, and what the runs at the two ends of each seed's bracket looked like."""
        pairs, free = self.pairs(runs), finished(self._runs(runs)[1], free=True)
        by_seed = intervals.brackets(pairs)
        row = {"condition": self.name, **intervals.estimates(by_seed, free)}
        for seed, ends in by_seed.reindex(range(self.seeds)).iterrows():
            row |= {f"seed{seed}_{end}": norm for end, norm in ends.items()}
        for end in ("low", "high"):
            there = pairs[pairs["N"] == pairs["seed"].map(by_seed[end])]
            means = knee.seed_means(there)
            row[f"{end}_min_grad_rms"] = means["min_grad_rms"]
            row[f"{end}_logit_std"] = means["logit_std_at_min_grad"]
            # A run that never crossed is later than any that did.
            row[f"{end}_lateness"] = there["lateness"].astype(float).fillna(np.inf).median()
        return row
