"""Start a run quickly, by forking a **warm** process, which has imported the slow libraries.

`warm_server.py` is that process, and this file is the worker's end of it.

A script may set a variable that a library reads as it is imported, such as OMP_NUM_THREADS. In a
fork that would come too late, so such a script is started **cold**, as a new process.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive a fork

_SERVER = Path(__file__).with_name("warm_server.py")

_needing_cold: set[str] = set()  # the scripts that have set such a variable
_idle: list[tuple[subprocess.Popen[bytes], Connection]] = []  # warm processes, and their pipes


class Fork:
    """A forked run, with the methods of a `Popen`. It borrows a warm process until it has ended."""

    def __init__(
        self, command: Sequence[str], console: Path, env: Mapping[str, str], script: str = ""
    ) -> None:
        self._script = script
        _idle[:] = [(server, pipe) for server, pipe in _idle if server.poll() is None]
        self._server, self._pipe = _idle.pop() if _idle else _new_server(env)
        self._pipe.send((list(command), str(console), dict(env), os.getcwd()))
        self._pid: int | None = None
        self._status: int | None = None

    def poll(self, timeout: float | None = 0) -> int | None:
        """The exit status, or None while it runs. Its process id comes first, and then its end."""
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
        command = [sys.executable, "-P", str(_SERVER), str(theirs.fileno())]
        quiet: dict[str, Any] = dict(stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
        return subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], **quiet), ours
