"""Run the kernels on PyTorch's own threads.

After each of PyTorch's operations its idle threads spin for milliseconds, on the very cores that
a pool of ours would need. Given our work instead, they also start at once.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# OpenMP's entry to a parallel region, from whichever library PyTorch is linked with.
_in_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def share_out(job: Callable[[int], Result], count: int, threads: int) -> list[Result]:
    """[job(0), job(1), ...], on up to `threads` threads."""
    if min(count, threads) == 1:
        return [job(n) for n in range(count)]
    if _in_parallel is None:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(job, range(count)))
    waiting, results, errors = iter(range(count)), {}, []

    def take_jobs(_: object) -> None:
        try:
            for n in waiting:
                results[n] = job(n)
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    _in_parallel(_TASK(take_jobs), None, threads, 0)
    if errors:
        raise errors[0]
    return [results[n] for n in range(count)]


@functools.cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(internal_api="openblas").lib_controllers


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """NumPy's threads would spin too. `threadpool_limits` takes longer than a small step."""
    counts = [(blas, count) for blas in _blas_libraries() if (count := blas.num_threads) > 1]
    for blas, _ in counts:
        blas.set_num_threads(1)
    try:
        yield
    finally:
        for blas, count in counts:
            blas.set_num_threads(count)
