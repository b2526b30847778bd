"""From a queue's text to its lines: join continued ones, drop comments, and expand braces."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import bracex

from normlab.runs.files import TRAINERS
from normlab.support.cli import UserError, require

MOST_RUNS = 100_000

QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""  # in single or double quotes, or after a backslash
LAUNCHER = re.compile(r"uv|poetry|run|(.*/)?(python[\d.]*|py)|--?[um]")  # words before a script

_COMMENT = r"\s#.*"
_DASHES = "\u2010-\u2015\u2212"  # which word processors make of hyphens
_BYTE_ORDER_MARK = "\ufeff"


def expanded_lines(text: str, path: Path, problems: dict[int, str]) -> dict[int, list[str]]:
    """Each line's expansions, by its number. A bad line goes to `problems` instead."""
    expanded = {}
    count = 0
    for number, parts in _logical_lines(text):
        try:
            _check_one_line(parts)
            expanded[number] = _expand(" ".join(parts).strip())
            count += len(expanded[number])
            if count > MOST_RUNS:
                raise bracex.ExpansionLimitException
        except bracex.ExpansionLimitException:
            message = f"{path}, line {number}: the queue expands past {MOST_RUNS:,} runs; split it"
            raise UserError(message) from None
        except UserError as error:
            problems[number] = str(error)
    return expanded


def _logical_lines(text: str) -> Iterator[tuple[int, list[str]]]:
    """Join the lines that end in a backslash, and yield each result after its first line's number.

    A result is a list of parts: a new part begins wherever a comment interrupted it.
    """
    first_number = 0
    parts = [""]
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        raw = raw.replace(_BYTE_ORDER_MARK, "").strip()
        line = _without_comment(raw)
        if not any(parts):
            first_number = number
        if line:
            parts[-1] += " " + line.removesuffix("\\")

        goes_on = raw.startswith("#") or line.endswith("\\")
        if not goes_on:
            if "".join(parts).strip():
                yield first_number, parts
            parts = [""]
        elif line != raw and parts[-1]:  # a comment has interrupted it
            parts.append("")


def _without_comment(line: str) -> str:
    return re.sub(f"({QUOTED})|{_COMMENT}", r"\1", " " + line).strip()


def _check_one_line(parts: list[str]) -> None:
    """Refuse two lines that were joined by mistake.

    That happens when the last part of a continued line is commented out, and its backslash stays.
    """
    earlier_flags: set[str] = set()
    for number, part in enumerate(parts):
        flags = _flags_in(part)
        clues = [f"repeats --{name}" for name in sorted(flags & earlier_flags)]
        first_word = next(iter(part.split()), "").strip("'\"")
        is_script = first_word.endswith(".py") or f"{first_word}.py" in TRAINERS
        if number > 0 and (is_script or LAUNCHER.fullmatch(first_word)):
            clues.append(f"names {first_word}")
        if clues:
            raise UserError(
                f"it goes on past a comment into what seems another line, which {clues[0]}; "
                "remove the backslash before the comment"
            )
        earlier_flags |= flags


def _flags_in(part: str) -> set[str]:
    unquoted = re.sub(QUOTED, "''", part)
    with_hyphens = re.sub(f"[{_DASHES}]", "--", unquoted)
    names = re.findall(r"(?<![^\s{,])--+([a-z][\w-]*)", with_hyphens)
    return {name.replace("-", "_") for name in names}


def _expand(line: str) -> list[str]:
    """Undo what word processors do, and expand braces and ~; all only outside quotes."""
    require("\0" not in line, "this is not plain text; save the queue as UTF-8")
    line = re.sub(f"({QUOTED})|[“”]", lambda match: match[1] or '"', line)
    pattern = ""
    depth = 0
    # Bare pieces alternate with those that are quoted, or are a brace with the spaces inside it.
    for number, piece in enumerate(re.split(rf"({QUOTED}|\{{\s*|\s*\}})", line)):
        if piece.strip() in ("{", "}"):
            depth += 1 if "{" in piece else -1
            pattern += piece.strip()
        elif number % 2:
            pattern += _escaped(piece)
        else:
            pattern += _tidied(piece, in_braces=depth > 0)
    require(depth == 0, "a brace is not closed")
    return list(bracex.iexpand(pattern, limit=MOST_RUNS))


def _tidied(bare: str, in_braces: bool) -> str:
    """Text that lies outside quotes, with plain spaces, hyphens and dots, and with ~ expanded."""
    require(not re.search("['\"]", bare), "a quote is not closed")
    bare = re.sub(r"\s", " ", bare)
    bare = re.sub(f"(?<!\\S)(-?[{_DASHES}][-{_DASHES}]?)(?=[a-z])", "--", bare)
    bare = re.sub(f"[{_DASHES}]", "-", bare).replace("…", "..")
    if in_braces:
        require(
            not re.search(r"\d,0\d|^\d+,\d+(, +\d+,\d+)+$", bare),
            f"{{{bare}}} seems to hold a comma inside a number; write 0.5 and 8000",
        )
        bare = re.sub(r" *(,|\.\.(?!/)) *", r"\1", bare)
    home = _escaped(shlex.quote(os.path.expanduser("~")))
    return re.sub(r"(?<![^ =,])~(?=/| |$)", lambda _: home, bare)


def _escaped(text: str) -> str:
    """Text that the expansion of braces will leave as it is."""
    return re.sub(r"[\\{},]", r"\\\g<0>", text)
