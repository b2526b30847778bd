"""A warm process: it imports the slow libraries once, and then forks for each run. See `warm.py`.

This file is run as a script, and imports nothing of normlab, so that each run reads our code
afresh. multiprocessing's forkserver would not do: it imports the caller's script again in every
child, and cannot be given an environment, from which torch takes its number of threads.

For each request it sends two messages back: the fork's process id, and later how the fork ended.
"""

import builtins
import contextlib
import gc
import importlib
import mmap
import os
import runpy
import signal
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_LIBRARIES = ("torch", "torch._dynamo", "pandas", "filelock", "threadpoolctl", "tqdm", "tyro")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Each library may read variables with these prefixes as it is imported.
_OF_MATHS = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_")
_READ_AT_IMPORT = {
    "numpy": (*_OF_MATHS, "NPY_", "NUMPY_"),
    "torch": (
        *_OF_MATHS,
        *("TORCH", "PYTORCH", "ATEN_", "C10_", "DNNL_", "ONEDNN_", "TRITON_"),
        *("CUDA_", "HIP_", "HSA_", "ROCR_"),
    ),
    "pandas": ("PANDAS_",),
    "numba": ("NUMBA_",),
    "tqdm": ("TQDM_",),
}


class _Request(NamedTuple):
    command: list[str]  # Python, then a script or `-P -m MODULE`, and its flags
    console: str
    env: dict[str, str]
    folder: str


def _import_libraries() -> None:
    with contextlib.suppress(Exception):  # a run will meet the same fault, and report it
        for name in _LIBRARIES:
            importlib.import_module(name)
        importlib.import_module("numba").njit(lambda: 0)()  # it imports most of itself only now
    gc.freeze()  # or each run would copy all of this memory as it collects garbage


def _serve(pipe: Connection, needs_cold: mmap.mmap) -> _Request:
    """Fork for each request, and return only in the fork. The loop ends when the worker does."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = _Request(*pipe.recv())
            with open(request.console, "ab") as file:  # before the fork, so that its failure shows
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(file.fileno(), stream.fileno())
            needs_cold[0] = False
            if (pid := os.fork()) == 0:
                pipe.send(os.getpid())
                pipe.close()
                return request
            _, status = os.waitpid(pid, 0)
            pipe.send((os.waitstatus_to_exitcode(status), needs_cold[0]))
    os._exit(1)


def _pass_for(command: list[str]) -> None:
    """Look like a new process: to ps and pkill, and in having random numbers of its own."""
    import numpy
    import torch
    from setproctitle import setproctitle

    name = Path("/proc/self/comm")
    before = name.read_text().strip()
    setproctitle(" ".join(command))
    name.write_text(before)
    numpy.random.seed()
    torch.default_generator.seed()


def _watch_variables(on_too_late: Callable[[], None]) -> None:
    """Call back if the script changes a variable for a library that it has yet to import."""
    not_yet_imported = dict(_READ_AT_IMPORT)
    real_import = builtins.__import__

    # Python raises no audit event for the import of a module that is loaded already.
    def note_and_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        library = name.partition(".")[0]
        if library in not_yet_imported and level == 0:
            del not_yet_imported[library]
            if library in ("torch", "pandas", "numba"):  # which import it themselves
                not_yet_imported.pop("numpy", None)
        return real_import(name, globals, locals, fromlist, level)

    def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.putenv", "os.unsetenv"):
            name = os.fsdecode(arguments[0])
            value = os.fsdecode(arguments[1]) if event == "os.putenv" else None
            is_read = any(name.startswith(starts) for starts in not_yet_imported.values())
            if is_read and value != os.environ.get(name):
                on_too_late()

    # Code that looks up the stack for its importer, as a warning does, skips frames of this name.
    machinery = "<frozen importlib._bootstrap>"
    note_and_import.__code__ = note_and_import.__code__.replace(co_filename=machinery)
    builtins.__import__ = note_and_import
    sys.addaudithook(on_audit_event)


def _run_as_main(script: str) -> None:
    """Unlike `runpy.run_path`, leave the script as `__main__` for whatever runs at the exit."""
    path = os.path.abspath(script)
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = path
    module.__loader__ = SourceFileLoader("__main__", path)
    vars(module).update(__builtins__=builtins, __cached__=None)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))


def _main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # they are the runs' to answer
    _import_libraries()
    has_threads = len(os.listdir("/proc/self/task")) > 1
    needs_cold = mmap.mmap(-1, 1)  # one byte, which each fork shares with this process
    command, _, env, folder = _serve(Connection(int(sys.argv[1])), needs_cold)

    # From here on, this is a fork.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    os.chdir(folder)
    is_asking = command[1] == "-P"  # the module that asks a script for its flags
    process = os.getpid()

    def start_cold() -> None:
        os.chdir(folder)
        os.execve(command[0], command, env)

    def on_too_late() -> None:
        if os.getpid() == process:  # and not a child, such as a loader's worker
            needs_cold[0] = True
            if not is_asking:  # a script's flags are the same either way
                start_cold()

    if has_threads:  # a fork lacks them, and the locks that they held stay locked
        start_cold()
    _pass_for(command)
    os.environ.update(env)
    _watch_variables(on_too_late)
    sys.orig_argv = command
    if is_asking:
        sys.argv = command[3:]
        runpy.run_module(command[3], run_name="__main__")
    else:
        sys.argv = command[1:]
        _run_as_main(command[1])


if __name__ == "__main__":
    _main()
