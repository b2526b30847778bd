"""How numba compiles the kernels, and keeps them on disk."""

import os
import pickle
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba import config, njit
from numba.core import codegen

from normlab.support.disk import lock

FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_PROCESSOR = f"{config.CPU_NAME or binding.get_host_cpu_name()} {FEATURES}"
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_BUILD_HASH = zlib.crc32(_SOURCES + _PROCESSOR.encode())
_CACHED_KERNELS: list[Any] = []
# Kernels allocate nothing, so they can do without counting references to every array they pass.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

inline: Callable[[Any], Any] = njit(forceinline=True, **_OPTIONS)


def kernel(function: Any) -> Any:
    """Compile on first use and cache on disk."""
    # numba notices edits to a kernel's own file only, and a cluster's nodes share the cache but
    # not the lock on it. So an entry is named after all of kernels/ and the processor.
    function.__qualname__ += f"_{_BUILD_HASH:x}"
    try:
        _CACHED_KERNELS.append(njit(cache=True, nogil=True, **_OPTIONS)(function))
    except RuntimeError:  # neither this package's folder nor the user's cache can be written to
        return njit(nogil=True, **_OPTIONS)(function)
    return _CACHED_KERNELS[-1]


def compile_kernels(first_call: Callable[[], object]) -> None:
    """Make their first call under a lock, since numba's disk cache races between processes."""
    path = Path(tempfile.gettempdir(), f"normlab-kernels-{os.getuid()}.lock")
    with lock(path, "set TMPDIR to a folder"):
        try:
            first_call()
        except (EOFError, pickle.UnpicklingError):  # a crash or a full disk cut a cached file short
            for cached in _CACHED_KERNELS:
                cached.recompile()  # which empties its cache
            first_call()
