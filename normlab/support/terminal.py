"""Ctrl-C, other signals that ask for a stop, and a terminal that closes. Quick to import."""

import contextlib
import errno
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from normlab.support.exiting import flush_open_files

INTERRUPTED = 128 + signal.SIGINT

_ECHO_SECONDS = 0.25  # a signal to a group comes again from a parent that passes it on
_FIRST_FOLDER = os.getcwd()

stop_signals: list[int] = []  # the numbers of those that have come since the command began


def status_of_stop() -> int:
    """The exit status that shells use for the first signal to stop, or 0 if none has come."""
    return 128 + stop_signals[0] if stop_signals else 0


def end_interrupted(*_: object) -> None:
    """End the process. A shell leaves its loop only for a command that SIGINT itself has killed."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    if os.isatty(0):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(INTERRUPTED)


@contextlib.contextmanager
def on_stop_signal(handle: Callable[[int], None]) -> Iterator[None]:
    """Pass SIGINT, SIGTERM and SIGHUP to `handle`. Under `nohup` the last stays ignored."""

    def caught(number: int, _: object) -> None:
        stop_signals.append(number)
        handle(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.signal(number, caught)
                stack.callback(signal.signal, number, before)
        yield


@contextlib.contextmanager
def stopping_at_once() -> Iterator[None]:
    """The first signal raises KeyboardInterrupt, and a second one kills."""
    first_at = 0.0

    def stop(number: int) -> None:
        nonlocal first_at
        if not first_at:
            first_at = time.monotonic()
            if "torch" in getattr(signal.getsignal(signal.SIGCHLD), "__module__", ""):
                # A DataLoader's handler would raise an error as the same signal ends its workers.
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            raise KeyboardInterrupt
        if time.monotonic() - first_at > _ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    stop_signals.clear()
    with on_stop_signal(stop):
        yield


def raise_if_stopping() -> None:
    """Raise KeyboardInterrupt again, in case the script or a `__del__` swallowed the first."""
    if stop_signals:
        raise KeyboardInterrupt


def restart(script: Path) -> None:
    """Become a new process with the same command, if that command is Python and this script."""
    started = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
    if Path(_FIRST_FOLDER, started).resolve() == Path(_FIRST_FOLDER, script).resolve():
        for child in multiprocessing.active_children():
            child.terminate()
        sys.stdout.flush()
        sys.stderr.flush()
        flush_open_files()
        os.chdir(_FIRST_FOLDER)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


class _Output:
    """A terminal's stream, which drops what it is given once the terminal has closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # Ctrl-C also ends a `tee`, whose broken pipe must not hide the interrupt.
            if error.errno != errno.EIO and not stop_signals:
                raise
            discard_output(self._stream)
        return len(text)


def discard_output(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Meanwhile, to print to a terminal that has closed is no error."""
    stop_signals.clear()
    # A terminal that has closed already is no longer `isatty`, so files are wrapped as well.
    stdout: Any = _Output(sys.stdout)
    stderr: Any = _Output(sys.stderr)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        yield
