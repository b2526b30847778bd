"""Problems on which to try a search without training: real tuning tables, and made-up surfaces.

The tables are those of the package simple-hpo-bench, which holds several seeds' results for every
point of a grid: HPOLib's regression losses, and HPOBench's classification errors.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from normlab.tuning.ranges import Choice, Point, Range, Ranges

LOSS_TABLES = ["naval_propulsion", "parkinsons_telemonitoring", "protein_structure"]
LOSS_TABLES += ["slice_localization"]
ERROR_TABLES = ["phoneme", "segment", "vehicle"]
SURFACES = ["cliff_2", "cliff_4", "valley_3"]
NAMES = [*LOSS_TABLES, *ERROR_TABLES, *SURFACES]

_LEAST_ERROR = 1e-3  # a run with no errors has no logarithm
_NOISE = 0.15  # between a surface's seeds, in logs
_BUDGET = 30.0  # where a surface's run is cut off, as a multiple of its least cost


@dataclass(frozen=True)
class Problem:
    """Each flag is a position from 0 to 1, or one of a few words. Costs are in logs."""

    words: Sequence[int]  # for each flag, how many words it chooses among, or 0 for a number
    seeds_at: Callable[[Sequence[float]], np.ndarray]  # the costs that a run there may have
    best: Sequence[float]  # the positions with the least mean cost

    @property
    def least(self) -> float:
        return float(self.seeds_at(self.best).mean())


@dataclass(frozen=True)
class Copy:
    """A problem with its flags reordered and flipped, which makes it no better and no worse."""

    problem: Problem
    order: Sequence[int]
    is_flipped: Sequence[bool]

    @staticmethod
    def of(problem: Problem, seed: int) -> "Copy":
        rng = np.random.default_rng(seed)
        count = len(problem.words)
        return Copy(problem, rng.permutation(count).tolist(), (rng.random(count) < 0.5).tolist())

    @property
    def ranges(self) -> Ranges:
        counts = [self.problem.words[flag] for flag in self.order]
        return {
            f"x{n}": Choice(tuple("abcdef"[:count])) if count else Range(0.0, 1.0)
            for n, count in enumerate(counts)
        }

    def seeds_at(self, point: Point) -> np.ndarray:
        positions = [0.0] * len(self.order)
        for flag, (name, own) in zip(self.order, self.ranges.items(), strict=True):
            position = own.position(point[name])
            positions[flag] = 1 - position if self.is_flipped[flag] else position
        return self.problem.seeds_at(positions)

    def run(self, point: Point, seed: int) -> float:
        """One run's cost, not in logs. It is NaN if the run fell off a cliff or was cut off."""
        cost = math.exp(np.random.default_rng(seed).choice(self.seeds_at(point)))
        return math.nan if math.isclose(cost, _BUDGET, rel_tol=1e-12) else cost


@functools.cache
def problem(name: str) -> Problem:
    return _surface(name) if name in SURFACES else _table(name)


def _table(name: str) -> Problem:
    from hpo_benchmarks import HPOBench, HPOLib

    table: Any = HPOLib(name) if name in LOSS_TABLES else HPOBench(name)
    grids = list(table.search_space.values())
    costs = {}
    for cell in itertools.product(*(range(len(grid)) for grid in grids)):
        results = table._dataset["".join(map(str, cell))]  # its call gives only one seed's
        if name in LOSS_TABLES:
            costs[cell] = np.log(results["val_loss"])
        else:
            costs[cell] = np.log(np.maximum(1 - np.array(results["val_acc"]), _LEAST_ERROR))

    def seeds_at(positions: Sequence[float]) -> np.ndarray:
        pairs = zip(positions, grids, strict=True)
        return costs[tuple(min(int(at * len(grid)), len(grid) - 1) for at, grid in pairs)]

    best = min(costs, key=lambda cell: costs[cell].mean())
    return Problem(
        [len(grid) if isinstance(grid[0], str) else 0 for grid in grids],
        seeds_at,
        [(index + 0.5) / len(grid) for index, grid in zip(best, grids, strict=True)],
    )


def _surface(name: str) -> Problem:
    """A higher rate, the first flag, helps until runs diverge. Just short of that, some do."""
    count = int(name[-1])
    rng = np.random.default_rng(0)
    noise = rng.normal(0, _NOISE, 200)
    tolerance = rng.normal(0, 0.02, 200)

    def seeds_at(positions: Sequence[float]) -> np.ndarray:
        rate = positions[0]
        others = np.array(positions[1:])
        if name.startswith("valley"):  # as when only the product of a rate and a decay matters
            others[0] += rate - 0.7
        cost = 2.5 * (0.75 - rate) + 4 * ((others - 0.35) ** 2).sum() + noise
        has_diverged = rate > 0.75 + tolerance
        return np.where(has_diverged, math.log(_BUDGET), np.minimum(cost, math.log(_BUDGET)))

    def along_the_floor(rate: float) -> list[float]:
        second = 0.35 - (rate - 0.7) * name.startswith("valley")
        return [rate, second, *[0.35] * (count - 2)]

    floor = [along_the_floor(rate) for rate in np.linspace(0.5, 0.8, 301)]
    return Problem([0] * count, seeds_at, min(floor, key=lambda at: seeds_at(at).mean()))
