"""Flags from dataclasses, and one way to tell users of their mistakes."""

import atexit
import contextvars
import difflib
import functools
import inspect
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from normlab.support import exiting, terminal
from normlab.support.fields import in_groups

Argv = Sequence[str] | None
Flags = TypeVar("Flags")

# The file of the `main` that is running.
command_file = contextvars.ContextVar[Path | None]("command_file", default=None)
# Whether the worker is running the script only to learn its flags, so that it must not train.
is_asked = contextvars.ContextVar("is_asked", default=False)
# `sys.path` as the flags were parsed, so that the worker and the run find the same modules.
search_path: list[str] = []
after_each_command: list[Callable[[], None]] = []


class Asked(BaseException):
    """Ends a script that `is_asked`, with the class and the words that it was about to parse."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the flag, file or line, and the mend."""


def require(condition: object, message: str) -> None:
    """Refuse bad input: a `command` prints the message, and exits 2."""
    if not condition:
        raise UserError(message)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. torch's allocators, and a thread that cannot start, only say so."""
    words = "out of memory|allocate memory|not enough memory|bad_alloc|start new thread"
    words += "|STATUS_ALLOC_FAILED|Invalid buffer size"  # of cuBLAS and cuDNN, and of MPS
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A hint at the nearest known name, for the end of a message about an unknown one."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" (did you mean {prefix}{nearest[0]}?)" if nearest else ""


def parse_flags(kind: type[Flags], argv: Argv = None) -> Flags:
    """An instance of this dataclass, from these words or else from the command line."""
    search_path[:] = sys.path
    if is_asked.get():
        raise Asked(kind, list(map(str, sys.argv[1:] if argv is None else argv)))
    return call_tyro(kind, argv)


def parse_own_flags(kind: type[Flags], argv: Argv) -> tuple[Flags, list[str]]:
    """An instance of this dataclass, and the words that are not its flags, to be passed on."""
    return call_tyro(kind, argv, return_unknown_args=True)


def call_tyro(kind: Any, argv: Argv, **options: Any) -> Any:
    """Parse the words. tyro reports a mistake itself, and exits 2."""
    argv = sys.argv[1:] if argv is None else [str(word) for word in argv]
    if hasattr(kind, "help_groups") and {"-h", "--help"} & set(argv):
        kind = in_groups(kind)
        argv = ["--help"]
    config = (tyro.conf.FlagCreatePairsOff,)
    return tyro.cli(kind, args=argv, use_underscores=True, config=config, **options)


def command(main: Callable[[Any], int | None]) -> Callable[..., int]:
    """Make `main(argv)` return an exit status, and report mistakes without a traceback."""

    file = inspect.unwrap(main).__globals__.get("__file__")
    script = Path(file).resolve() if file else None  # now, in case `main` changes the folder

    @functools.wraps(main)
    def guarded(argv: Argv = None) -> int:
        if isinstance(sys.stdout, io.TextIOWrapper):  # for letters that the locale lacks
            sys.stdout.reconfigure(errors="backslashreplace")
        if signal.getsignal(signal.SIGINT) is terminal.end_interrupted:  # the imports are over
            signal.signal(signal.SIGINT, signal.default_int_handler)
        words = None if argv is None else [str(word) for word in argv]
        context = contextvars.copy_context()
        context.run(command_file.set, script)
        try:
            with terminal.outliving_the_terminal():
                status = context.run(_status_of, main, words)
        finally:
            for callback in after_each_command:
                callback()
        is_from_a_shell = argv is None and os.isatty(0)
        if status == terminal.INTERRUPTED and is_from_a_shell:
            atexit.register(terminal.end_interrupted)
            atexit.register(exiting.flush_open_files)  # which runs first
        return status

    return guarded


def _status_of(main: Callable[[Argv], int | None], argv: Argv) -> int:
    try:
        return main(argv) or terminal.status_of_stop()
    except BrokenPipeError:  # piped into `head`; Python would complain again as it exits
        terminal.discard_output(sys.stdout)
        return 128 + signal.SIGPIPE
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except SystemExit as stop:
        if stop.code != 2:
            raise
        return 2  # tyro has reported a bad command line
    except KeyboardInterrupt:
        return terminal.INTERRUPTED
