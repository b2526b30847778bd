"""How fast is a training step, beside what a user would pick instead, and beside the floor?

    python -m benchmarks.steps
    python -m benchmarks.steps transformer p31 --without torch.compile

In a row with `states`, nGPT has a loss on every hidden state. Those, `mse`, `p31` and
`transformer-loop` are loops of one's own on `fast(model)`.

Each contender has its own process on the same core, and the same weights and data. They take turns,
so that all see the same machine, and must agree on the loss. The floor is at the machine's best
rate, so each ratio is between best turns. The caches of compiled code start empty, so the first
warm-up that needs a kernel includes compiling it.
"""

import normlab.support.startup

import argparse
import importlib
import importlib.util
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from normlab.support import tables
from normlab.sweeps.job import job_environment

FAST = "fast"
TWO_THREADS = "fast, two threads"
JAX = "jax.jit"
TEXTBOOK = "textbook PyTorch"
COMPILED = "torch.compile"
BUILT_IN = "fast, built-in loss"  # beside a loss of one's own
PLAIN = "plain engine"  # where that is not the textbook's form
_FLOOR = "floor"


class Shape(NamedTuple):
    width: int
    depth: int
    heads: int = 8
    head_dim: int = 8
    context: int = 512
    batch: int = 16


class Case(NamedTuple):
    experiment: str
    start: tuple[Any, ...]  # the arguments of its start in `torch_steps.py`
    contenders: tuple[str, ...]
    turns: int
    steps_a_round: int


_TURN_SECONDS = 0.75
_PEERS = (TEXTBOOK, COMPILED, JAX)
_OWN_LOSS = (FAST, TWO_THREADS, BUILT_IN, TEXTBOOK, COMPILED)
_TRANSFORMER = {"model": "transformer", "p": 113, "train_frac": 0.3, "d_emb": 128, "d_hid": 512}
CASES = {
    # 50 steps hold one row of the log.
    "clamp": Case("clamp", (0, {}), (FAST, TWO_THREADS, *_PEERS), 5, 50),
    "saturated": Case("clamp", (2500, {}), (FAST, TEXTBOOK), 3, 50),
    "32x4": Case("ngpt", Shape(32, 4), (FAST, TWO_THREADS, *_PEERS), 4, 1),
    "128x12": Case("ngpt", Shape(128, 12), (FAST, TWO_THREADS, *_PEERS), 3, 1),
    "64x4-states": Case("ngpt", (*Shape(64, 4, context=64, batch=64), True), _OWN_LOSS, 4, 1),
    "32x4-states": Case("ngpt", (*Shape(32, 4), True), _OWN_LOSS, 4, 1),
    "transformer": Case(
        "clamp", (0, _TRANSFORMER), (FAST, TWO_THREADS, PLAIN, TEXTBOOK, COMPILED), 4, 5
    ),
    "transformer-loop": Case("clamp", (0, _TRANSFORMER, True), (FAST, TWO_THREADS, TEXTBOOK), 4, 5),
    "mse": Case("clamp", (0, {"loss": "mse"}, True), _OWN_LOSS, 4, 10),
    "p31": Case("clamp", (0, {"p": 31}, True), (FAST, BUILT_IN, TEXTBOOK), 4, 50),
}

_step: Callable[[], Any]  # in a contender's process; returns the loss before its update


def _call(module: str, function: str, *args: object) -> Any:
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*args)


def _pin(cores: int) -> None:
    if hasattr(os, "sched_setaffinity"):  # jax takes every core that it may
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def _warm_up(contender: str, experiment: str, start: dict[str, Any]) -> tuple[float, list[float]]:
    """The seconds to the end of the first step, and the first losses."""
    global _step
    module = "jax_steps" if contender == JAX else "torch_steps"
    importlib.import_module(f"benchmarks.{module}")
    began = time.perf_counter()
    _step = _call(module, experiment, contender, start)
    first = float(_step())
    result = time.perf_counter() - began, [first, float(_step())]
    _wait_until_idle()
    return result


def _wait_until_idle() -> None:
    """jax goes on freeing memory after it has answered, which would slow whoever comes next."""
    used = -1.0
    while time.process_time() - used > 0.005:
        used = time.process_time()
        time.sleep(0.1)


def _seconds_a_step(steps: int) -> float:
    """The best of as many rounds as fill a turn, since an idle core is slow to wake."""
    rounds: list[float] = []
    while sum(rounds) < _TURN_SECONDS:
        began = time.perf_counter()
        float([_step() for _ in range(steps)][-1])  # which waits for jax
        rounds.append(time.perf_counter() - began)
    _wait_until_idle()
    return min(rounds) / steps


def _peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def _race(name: str, without: list[str], stack: ExitStack) -> list[dict[str, str]]:
    def process(cores: int) -> Callable[..., Any]:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _pin, (cores,))
        stack.enter_context(pool)
        return lambda *call: pool.submit(*call).result()

    case = CASES[name]
    referee = process(1)
    start = referee(_call, "torch_steps", f"{case.experiment}_start", *case.start)
    present = [one for one in case.contenders if one not in without]
    ask = {one: process(1 + (one == TWO_THREADS)) for one in present}
    warm_ups = {one: ask[one](_warm_up, one, case.experiment, start) for one in present}
    for one, (_, losses) in warm_ups.items():
        if one != BUILT_IN:
            np.testing.assert_allclose(losses, warm_ups[TEXTBOOK][1], 1e-4, 1e-7, err_msg=one)

    def turn(one: str) -> float:
        if one == _FLOOR:
            return start["flops"] / referee(_call, "torch_steps", "best_flops_per_second")
        return ask[one](_seconds_a_step, case.steps_a_round)

    turns = pd.DataFrame({one: turn(one) for one in [*present, _FLOOR]} for _ in range(case.turns))
    return [
        {
            "step": name if one == FAST else "",
            "by": one,
            "best (ms)": f"{1e3 * turns[one].min():,.1f}",
            "median (ms)": f"{1e3 * turns[one].median():,.1f}",
            "over fast": f"{turns[one].min() / turns[FAST].min():.2f}",
            "over the floor": f"{turns[one].min() / turns[_FLOOR].min():.2f}",
            "warm-up (s)": f"{warm_ups[one][0]:.0f}" if one in ask else "",
            "peak (MB)": f"{ask[one](_peak_megabytes):,.0f}" if one in ask else "",
        }
        for one in turns
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time training steps.")
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(CASES)}; all unless given")
    parser.add_argument("--without", nargs="+", default=[], choices=[TWO_THREADS, COMPILED, JAX])
    flags = parser.parse_args()
    if unknown := set(flags.steps) - CASES.keys():
        parser.error(f"there is no step {min(unknown)}; choose from {', '.join(CASES)}")
    if not importlib.util.find_spec("optax"):
        flags.without.append(JAX)
        print("jax.jit is left out; pip install '.[bench]' adds it")
    os.environ.update(job_environment())
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(NUMBA_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
        for name in flags.steps or CASES:
            with ExitStack() as stack:
                print(tables.render(_race(name, flags.without, stack)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
