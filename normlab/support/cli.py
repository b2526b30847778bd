"""Flags from dataclasses, and one way to tell users of their mistakes."""

import atexit
import contextlib
import contextvars
import copy
import dataclasses
import difflib
import functools
import inspect
import io
import itertools
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

import docstring_parser
import tyro

from normlab.support import exiting, terminal

Argv = Sequence[str] | None
Flags = TypeVar("Flags")

# The file of the `main` that is running.
command_file = contextvars.ContextVar[Path | None]("command_file", default=None)
# Whether the script is run only to learn its flags, and must not train.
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
    """torch's allocators, and a thread with no room for its stack, say so only in words."""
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
    return _call_tyro(kind, argv)


def parse_own_flags(kind: type[Flags], argv: Argv) -> tuple[Flags, list[str]]:
    """An instance of this dataclass, and the words that are not its flags, to be passed on."""
    return _call_tyro(kind, argv, return_unknown_args=True)


def parse_each_flag(kind: Any, argv: Sequence[str]) -> dict[str, Any]:
    """The values given, by name. tyro is slow, so it sees each distinct flag once."""
    try:
        return dict(_parse_one_flag(kind, words) for words in _by_flag(argv))
    except UserError:
        if not any("tyro" in repr(annotation) for annotation, _ in _fields(kind).values()):
            raise
    try:  # tyro's own markers may have renamed a flag, or made it positional
        parsed = _call_tyro(kind, argv, add_help=False, console_outputs=False)
    except SystemExit:
        raise UserError("its script does not take these flags; see --help") from None
    return {name: getattr(parsed, name) for name in _fields(kind)}


def flag_names(argv: Sequence[str]) -> set[str]:
    return {_name(word) for word in argv} - {""}


def _call_tyro(kind: Any, argv: Argv, **options: Any) -> Any:
    """Parse the words. tyro reports a mistake itself, and exits 2."""
    argv = sys.argv[1:] if argv is None else [str(word) for word in argv]
    if hasattr(kind, "help_groups") and {"-h", "--help"} & set(argv):
        kind, argv = _in_groups(kind), ["--help"]
    config = (tyro.conf.FlagCreatePairsOff,)
    return tyro.cli(kind, args=argv, use_underscores=True, config=config, **options)


@functools.cache
def _parse_one_flag(kind: Any, words: tuple[str, ...]) -> tuple[str, Any]:
    name, flag = _name(words[0]), words[0].partition("=")[0]
    name = name if name in _fields(kind) else name.removeprefix("no_")
    if name not in _fields(kind):
        raise UserError(f"{flag} is not a flag{suggestion(flag.lstrip('-'), _fields(kind), '--')}")
    annotation, field = _fields(kind)[name]
    value = " ".join([*words[0].split("=", 1)[1:], *words[1:]])
    is_plain = name == _name(flag) and re.fullmatch(r"\d\S*", value)
    for number in (int, float):  # a queue may hold thousands of seeds or norms
        if is_plain and annotation in (number, number | None):
            with contextlib.suppress(ValueError):
                return name, number(value)
    alone = dataclasses.make_dataclass("Flag", [(name, annotation, copy.copy(field))])
    with contextlib.suppress(SystemExit):  # tyro's box of many lines could not name the queue's
        return name, getattr(_call_tyro(alone, words, add_help=False, console_outputs=False), name)
    require(value, f"{flag} needs a value")
    has_comma = re.search(r"\d,\d", value)
    advice = "a number takes no comma, and a list takes {}" if has_comma else "see --help"
    raise UserError(f"{flag} cannot be `{value}`; {advice}")


def _by_flag(argv: Sequence[str]) -> list[tuple[str, ...]]:
    """Each flag with its values."""
    starts = [n for n, word in enumerate(argv) if n == 0 or word.startswith("--")]
    return [tuple(argv[start:end]) for start, end in itertools.pairwise([*starts, len(argv)])]


def _name(word: str) -> str:
    return word.partition("=")[0][2:].replace("-", "_") if word.startswith("--") else ""


@functools.cache
def _fields(kind: Any) -> dict[Any, tuple[Any, Any]]:
    """A dataclass's fields by name, each after its annotation."""
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: (hints[field.name], field) for field in dataclasses.fields(kind)}


def _in_groups(kind: Any) -> Any:
    """The same flags in nested dataclasses, since tyro's --help draws a box for each of those.

    `help_groups` maps the first field of each group to the group's title.
    """
    about = {}
    for ancestor in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        with contextlib.suppress(TypeError, OSError):  # a class that has no source file
            for one in docstring_parser.parse_from_object(ancestor).params:
                about[one.arg_name] = one.description
    base = next(one for one in kind.__mro__ if "help_groups" in vars(one))
    groups: dict[str, list[Any]] = {title: [] for title in base.help_groups.values()}
    title = ""
    for name, (annotation, field) in _fields(kind).items():
        title = base.help_groups.get(name, title) if name in _fields(base) else "your_own"
        help_text = tyro.conf.arg(help=about.get(name), prefix_name=False)
        described = Annotated[annotation, help_text]  # type: ignore[valid-type]
        groups.setdefault(title, []).append((name, described, copy.copy(field)))
    nested = [
        (title, dataclasses.make_dataclass(title, own, namespace={"__doc__": " "}))
        for title, own in groups.items()
    ]
    return dataclasses.make_dataclass("Help", nested, namespace={"__doc__": kind.__doc__})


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
        if status == terminal.INTERRUPTED and argv is None and os.isatty(0):
            atexit.register(terminal.end_interrupted)
            atexit.register(exiting.flush_open_files)  # which runs first
        return status

    return guarded


def _status_of(main: Callable[[Argv], int | None], argv: Argv) -> int:
    try:
        return main(argv) or next((128 + number for number in terminal.stop_signals), 0)
    except BrokenPipeError:  # piped into `head`; Python would complain again as it exits
        terminal.discard_output(sys.stdout)
        return 141
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except SystemExit as stop:
        if stop.code != 2:
            raise
        return 2  # tyro has reported a bad command line
    except KeyboardInterrupt:
        return terminal.INTERRUPTED
