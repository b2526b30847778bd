"""One search, as pure functions of its trials so far: where to try next, and which point won.

A trial's cost is what the search minimises. It is infinite for a trial that ended without the
outcome, as by missing its goal, and NaN, which is worse still, for one that diverged or failed.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from numpy.typing import ArrayLike, NDArray
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from threadpoolctl import threadpool_limits

from normlab.tuning.ranges import LOG, Choice, Point, Range, Ranges, Value

FIRST_ROUND = 8  # trials
LATER_ROUNDS = 4  # trials in each
_MOST_TO_FIT = 200  # trials from which a kernel is fitted, since the time grows as their cube


def next_points(
    ranges: Ranges, tried: Sequence[Point], costs: ArrayLike, trials: int, seed: int
) -> list[Point]:
    """The next round of a search that is to have `trials` trials in all."""
    if len(tried) < FIRST_ROUND:
        return _spread_evenly(ranges, seed)[len(tried) : trials]
    left_in_round = LATER_ROUNDS - len(tried) % LATER_ROUNDS
    count = min(left_in_round, trials - len(tried))
    with threadpool_limits(1):  # so that the number of cores changes no proposal
        return _ask_optuna(ranges, tried, costs, count, seed + len(tried))


def best_trial(ranges: Ranges, tried: Sequence[Point], costs: ArrayLike) -> int:
    """The trial with the best mean under a Gaussian process, which discounts a lucky one."""
    has_cost = np.isfinite(costs)
    if not has_cost.any():
        return int(tamed(costs).argmin())
    coordinates = np.array([_coordinates(ranges, point) for point in tried])
    with threadpool_limits(1):
        means = _smoothed(coordinates, tamed(costs))
    return int(np.where(has_cost, means, np.inf).argmin())


def tamed(costs: ArrayLike) -> NDArray[np.float64]:
    """The costs' ranks as normal scores, so that a few blown-up trials cannot flatten the rest."""
    # An infinite cost becomes the largest float, so that NaN can rank behind it as infinity.
    numbers = np.minimum(np.asarray(costs, float), np.finfo(float).max)
    ranks = stats.rankdata(np.where(np.isnan(numbers), np.inf, numbers))
    return stats.norm.ppf((ranks - 0.5) / len(ranks))


def _spread_evenly(ranges: Ranges, seed: int) -> list[Point]:
    sobol = stats.qmc.Sobol(len(ranges), scramble=True, seed=seed)
    points = []
    for positions in sobol.random(FIRST_ROUND).tolist():
        pairs = zip(ranges, positions, strict=True)
        points.append({flag: ranges[flag].at(position) for flag, position in pairs})
    return points


def _ask_optuna(
    ranges: Ranges, tried: Sequence[Point], costs: ArrayLike, count: int, seed: int
) -> list[Point]:
    """Ask a new Optuna study each time, since each new cost changes the others' ranks."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {flag: _distribution(span) for flag, span in ranges.items()}
    sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=FIRST_ROUND)
    study = optuna.create_study(sampler=sampler)
    for point, cost in zip(tried, tamed(costs), strict=True):
        study.enqueue_trial({flag: _for_optuna(ranges[flag], point[flag]) for flag in ranges})
        study.tell(study.ask(space), cost)
    points = []
    for _ in range(count):
        asked = study.ask(space).params
        points.append({flag: _from_optuna(ranges[flag], asked[flag]) for flag in ranges})
    return points


def _distribution(span: Range | Choice) -> BaseDistribution:
    """Optuna sees a choice as its options' numbers, and a range of floats as positions."""
    if isinstance(span, Choice):
        numbers = range(len(span.options))
        if span.is_ordered:
            return IntDistribution(0, numbers[-1])
        return CategoricalDistribution(numbers)
    if span.is_integer:
        return IntDistribution(int(span.low), int(span.high), log=span.scale == LOG)
    return FloatDistribution(0, 1)


def _for_optuna(span: Range | Choice, value: Value) -> Any:
    if isinstance(span, Choice):
        return span.options.index(str(value))
    return value if span.is_integer else span.position(value)


def _from_optuna(span: Range | Choice, asked: Any) -> Value:
    if isinstance(span, Choice):
        return span.options[asked]
    return asked if span.is_integer else span.at(asked)


def _coordinates(ranges: Ranges, point: Point) -> list[float]:
    """Each value's position, or for a choice of words, a 0 or 1 for each word."""
    coordinates: list[float] = []
    for flag, span in ranges.items():
        if isinstance(span, Choice) and not span.is_ordered:
            coordinates += [float(option == point[flag]) for option in span.options]
        else:
            coordinates.append(span.position(point[flag]))
    return coordinates


def _smoothed(coordinates: NDArray[np.float64], values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The posterior mean at each trial, with the noise between seeds fitted as well."""
    shape = kernels.Matern([0.5] * coordinates.shape[1], (0.1, 10), nu=2.5)
    kernel = kernels.ConstantKernel(1, (0.1, 10)) * shape + kernels.WhiteKernel(0.1, (1e-3, 1))
    some = np.random.default_rng(0).permutation(len(coordinates))[:_MOST_TO_FIT]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a flag that hardly matters
        kernel = GaussianProcessRegressor(kernel).fit(coordinates[some], values[some]).kernel_
    process = GaussianProcessRegressor(kernel, optimizer=None).fit(coordinates, values)
    return process.predict(coordinates)
