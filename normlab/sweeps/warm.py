"""Start runs by forking a process that has already imported the slow libraries.

That process runs this file as a script and imports nothing of normlab, so each run reads our code
afresh. multiprocessing's forkserver would not do: it imports the caller's script again in every
child, and cannot be given an environment, from which torch takes its number of threads.

A script may set a variable that a library reads as it is imported, such as OMP_NUM_THREADS. In a
fork that would come too late, so such a script is started cold, as a new process.
"""

import builtins
import contextlib
import gc
import importlib
import mmap
import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from subprocess import DEVNULL
from types import ModuleType
from typing import Any, NamedTuple

CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive a fork

_LIBRARIES = ("torch", "torch._dynamo", "pandas", "filelock", "threadpoolctl", "tqdm", "tyro")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# How the names begin of the variables that each library may read as it is imported.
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

_needing_cold: set[str] = set()  # the scripts that have set one of those too late
_idle: list[tuple[subprocess.Popen[bytes], Connection]] = []  # warm processes, and their pipes


class _Request(NamedTuple):
    command: list[str]  # Python, then a script or `-P -m MODULE`, and its flags
    console: str
    env: dict[str, str]
    folder: str


class Fork:
    """Stands in for a `Popen`. It borrows a warm process, until its exit status has come."""

    def __init__(
        self, command: Sequence[str], console: Path, env: Mapping[str, str], script: str = ""
    ) -> None:
        self._script = script
        _idle[:] = [(server, pipe) for server, pipe in _idle if server.poll() is None]
        self._server, self._pipe = _idle.pop() if _idle else _new_server(env)
        # As a plain tuple, since the warm process knows this module by another name.
        self._pipe.send(tuple(_Request(list(command), str(console), dict(env), os.getcwd())))
        self._pid: int | None = None
        self._status: int | None = None

    def poll(self, timeout: float | None = 0) -> int | None:
        """Two messages come for each command: its process id, and then how it ended."""
        while self._status is None and self._pipe.poll(timeout):
            try:
                message = self._pipe.recv()
            except (EOFError, ConnectionResetError):  # the run ends with its parent
                self.send_signal(signal.SIGKILL)
                self._status = self._server.wait()
            else:
                self._take(message)
        return self._status

    def _take(self, message: Any) -> None:
        if self._pid is None:
            self._pid = message
            return
        self._status, needs_cold = message
        if needs_cold:
            _needing_cold.add(self._script)
        _idle.append((self._server, self._pipe))

    def wait(self) -> int:
        return self.poll(timeout=None) or 0

    def send_signal(self, number: int) -> None:
        if self._pid is None:  # it is still importing
            self._server.kill()
        elif self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)


Process = subprocess.Popen[bytes] | Fork


def start(
    command: Sequence[str],
    console: Path,
    env: Mapping[str, str],
    may_fork: bool,
    asks: Path | None = None,
) -> Process:
    """Start a script, or the module that `asks` a script for its flags."""
    script = str(asks or command[1])
    with console.open("ab") as file:
        if may_fork and CAN_FORK and script not in _needing_cold:
            return Fork(command, console, env, script)
        return subprocess.Popen(command, stdin=DEVNULL, stdout=file, stderr=file, env=env)


@contextlib.contextmanager
def warm_processes() -> Iterator[None]:
    """Keep the warm processes for any number of queues, and then end them."""
    try:
        yield
    finally:
        _needing_cold.clear()
        while _idle:
            server, _ = _idle.pop()
            server.kill()
            server.wait()


def _new_server(env: Mapping[str, str]) -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        quiet: dict[str, Any] = dict(stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
        return subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], **quiet), ours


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
    not_yet_imported, real_import = dict(_READ_AT_IMPORT), builtins.__import__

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
    module.__file__, module.__loader__ = path, SourceFileLoader("__main__", path)
    vars(module).update(__builtins__=builtins, __cached__=None)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))


def _main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # they are the runs' to answer
    _import_libraries()
    has_threads = len(os.listdir("/proc/self/task")) > 1
    needs_cold = mmap.mmap(-1, 1)  # one byte, which each fork shares with this process
    command, _, env, folder = _serve(Connection(int(sys.argv[1])), needs_cold)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    os.chdir(folder)
    is_asking, process = command[1] == "-P", os.getpid()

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
