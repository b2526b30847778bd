"""Flags from dataclasses, and one way to tell users of their mistakes."""

import atexit
import contextlib
import dataclasses
import functools
import io
import itertools
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tyro

from normlab import terminal

Argv = Sequence[str] | None
Flags = TypeVar("Flags")


class UserError(Exception):
    """A mistake that the user can mend. The message names the flag, file or line, and the mend."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocators, and a thread with no room for its stack, say so only in words."""
    words = "out of memory|allocate memory|not enough memory|bad_alloc|start new thread"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))


def parse_flags(kind: type[Flags], argv: Argv, *, add_help: bool = True) -> Flags:
    return _call_tyro(kind, argv, add_help=add_help)


def parse_own_flags(kind: type[Flags], argv: Argv) -> tuple[Flags, list[str]]:
    """Also returns the words that are not this dataclass's, to be passed on."""
    return _call_tyro(kind, argv, return_unknown_args=True)


def _call_tyro(kind: Any, argv: Argv, **options: Any) -> Any:
    """Raises `UserError` where tyro would print a box and exit."""
    box = io.StringIO()
    try:
        with contextlib.redirect_stderr(box):
            config = (tyro.conf.FlagCreatePairsOff,)
            return tyro.cli(kind, args=argv, use_underscores=True, config=config, **options)
    except SystemExit as stop:
        if not stop.code:
            raise
    # The box is drawn in ASCII where the terminal is not UTF-8.
    text = re.sub(r"\x1b\[[0-9;]*m", "", box.getvalue())
    text = re.sub(r"^[│|]|[│|]$", "", text.lstrip().partition("\n")[2], flags=re.MULTILINE)
    cause = " ".join(re.split("╰|─{5}|-{5}|Got errors", text.lstrip("-\n "))[0].split())
    cause = re.sub(r"no type matching (\S+) could be instantiated from", r"wanted \1, not", cause)
    if hint := re.search(r"Perhaps you meant:\s+(\S+)", text):
        cause += f" (did you mean {hint[1]}?)"
    if re.search(r"\d,\d", cause):
        cause += " (no comma in a number: decimals take a point, and a list spaces or a queue's {})"
    if cause.startswith("Missing value"):
        cause += " (a value that starts with -- needs the form --flag=value)"
    raise UserError(cause)


def parse_flags_quickly(kind: Callable[..., Flags], argv: Sequence[str]) -> Flags:
    """For many similar lines: tyro takes 10 ms a call, so it sees each distinct flag once."""
    starts = [n for n, word in enumerate(argv) if n == 0 or word.startswith("--")]
    flags = (tuple(argv[start:end]) for start, end in itertools.pairwise([*starts, len(argv)]))
    return kind(**dict(_parse_one_flag(kind, words) for words in flags))


@functools.cache
def _parse_one_flag(kind: Any, words: tuple[str, ...]) -> tuple[str, Any]:
    name = words[0].partition("=")[0].removeprefix("--").replace("-", "_")
    field = [(f.name, f.type, f.default) for f in dataclasses.fields(kind) if f.name == name]
    parsed = parse_flags(
        dataclasses.make_dataclass("Flag", field) if field else kind, words, add_help=False
    )
    require(field, f"{words[0]} is not a flag")
    return name, getattr(parsed, name)


def command(main: Callable[[Argv], int | None]) -> Callable[..., int]:
    """Make `main(argv)` return an exit status, and report mistakes without a traceback."""

    @functools.wraps(main)
    def guarded(argv: Argv = None) -> int:
        if isinstance(sys.stdout, io.TextIOWrapper):  # for letters that the locale lacks
            sys.stdout.reconfigure(errors="backslashreplace")
        if signal.getsignal(signal.SIGINT) is terminal.end_interrupted:  # the imports are over
            signal.signal(signal.SIGINT, signal.default_int_handler)
        with terminal.outliving_the_terminal():
            status = _status_of(main, None if argv is None else [str(word) for word in argv])
        if status == terminal.INTERRUPTED and argv is None and os.isatty(0):
            atexit.register(terminal.end_interrupted)
        return status

    return guarded


def _status_of(main: Callable[[Argv], int | None], argv: Argv) -> int:
    try:
        return main(argv) or 0
    except BrokenPipeError:  # piped into `head`; Python would complain again as it exits
        terminal.discard_output(sys.stdout)
        return 141
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return terminal.INTERRUPTED
