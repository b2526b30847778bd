"""Ctrl-C, other signals that ask for a stop, and a terminal that closes. Quick to import."""

import contextlib
import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

INTERRUPTED = 128 + signal.SIGINT

_is_stopping = threading.Event()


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
        _is_stopping.set()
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
            if error.errno != errno.EIO and not _is_stopping.is_set():
                raise
            discard_output(self._stream)
        return len(text)


def discard_output(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def outliving_the_terminal() -> Iterator[None]:
    _is_stopping.clear()
    # A terminal that has closed already is no longer `isatty`, so files are wrapped as well.
    stdout: Any = _Output(sys.stdout)
    stderr: Any = _Output(sys.stderr)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        yield
