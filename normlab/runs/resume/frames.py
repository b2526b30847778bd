"""Find the user's calls that are running the loop, and the iterators that draw its steps."""

import gc
import inspect
import itertools
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any

from normlab.runs.resume.objects import package_of

_COUNTING_WRAPPERS = (zip, enumerate, itertools.islice)


def loop_frames() -> list[FrameType]:
    """The calls that lead from `execute` to here, without our own, the innermost first."""
    frames = []
    frame = inspect.currentframe()
    while frame and module_of(frame) != "normlab.runs.execute":
        if package_of(module_of(frame)) != "normlab":
            frames.append(frame)
        frame = frame.f_back
    return frames


def frame_of_steps() -> Any:
    """The frame of `Run.steps`, which is the last of ours on the way to the user's code."""
    frame: Any = inspect.currentframe()
    while frame.f_back and package_of(module_of(frame.f_back)) == "normlab":
        frame = frame.f_back
    return frame


def call_site(steps: FrameType) -> tuple[int, ...]:
    """A key for the line that is drawing a step. Every step asks, so this must be quick."""
    site: tuple[int, ...] = ()
    caller = steps.f_back
    for _ in range(3):  # since a progress bar or a helper may stand between
        if caller:
            site += id(caller.f_code), caller.f_lasti
            caller = caller.f_back
    return site


def iterators_around_steps() -> list[Any]:
    """Each `zip`, `enumerate` and `islice` that is now drawing a step. No variable holds them."""
    wrappers = [one for one in gc.get_objects() if type(one) in _COUNTING_WRAPPERS]
    return list(filter(draws_the_steps, wrappers))


def draws_the_steps(wrapper: Any) -> bool:
    """Whether it draws from a generator that is running now, as `run.steps` is while we look."""
    return any(type(one) is GeneratorType and one.gi_running for one in sources_of(wrapper))


def sources_of(iterator: Any, depth: int = 5) -> Iterator[Any]:
    """The iterator, and what it draws from."""
    yield iterator
    if not depth or type(iterator) not in (*_COUNTING_WRAPPERS, itertools.chain, GeneratorType):
        return
    for held in gc.get_referents(iterator):
        inner_iterators = held if type(held) is tuple else [held]  # a `zip` holds a tuple of them
        for inner in inner_iterators:
            yield from sources_of(inner, depth - 1)


def module_of(frame: Any) -> str:
    return frame.f_globals.get("__name__", "")
