"""What the benchmarks share."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable

import torch


def seconds(function: Callable[[], object], calls: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - began) / calls


def best_flops_per_second(size: int = 1024) -> float:
    """Of a large float32 product, by PyTorch's BLAS or NumPy's, whichever is faster."""
    x = torch.rand(size, size)
    best = min(seconds(lambda m=m: m @ m) for m in (x, x.numpy()) * 2)  # type: ignore[misc]
    return 2 * size**3 / best


def peak_megabytes(script_and_flags: list[str]) -> float:
    """Call it once and early: a child starts out with its parent's peak."""
    subprocess.run([sys.executable, *script_and_flags], check=True, stdout=subprocess.DEVNULL)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6
