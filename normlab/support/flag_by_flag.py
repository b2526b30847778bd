"""Parse the flags of thousands of queue lines. tyro is slow, so it sees each distinct flag once."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

from normlab.support.cli import UserError, call_tyro, require, suggestion
from normlab.support.fields import fields_of


def parse_each_flag(kind: Any, argv: Sequence[str]) -> dict[str, Any]:
    """The values that these words give to the fields of a dataclass, by name."""
    try:
        return dict(_parse_one_flag(kind, words) for words in _by_flag(argv))
    except UserError:
        annotations = [annotation for annotation, _ in fields_of(kind).values()]
        has_tyro_markers = any("tyro" in repr(annotation) for annotation in annotations)
        if not has_tyro_markers:
            raise
    # A marker may have renamed a flag, or made it positional, so tyro must see the whole line.
    try:
        parsed = _parse_quietly(kind, argv)
    except SystemExit:
        raise UserError("its script does not take these flags; see --help") from None
    return {name: getattr(parsed, name) for name in fields_of(kind)}


def flag_names(argv: Sequence[str]) -> set[str]:
    return {_name(word) for word in argv} - {""}


@functools.cache
def _parse_one_flag(kind: Any, words: tuple[str, ...]) -> tuple[str, Any]:
    """A field's name and value, from words such as `--lr 0.1`, `--lr=0.1` or `--no_bias`."""
    fields = fields_of(kind)
    flag, has_equals, joined_value = words[0].partition("=")
    value = " ".join([joined_value, *words[1:]] if has_equals else words[1:])
    name = _name(flag)
    if name not in fields:
        name = name.removeprefix("no_")
    if name not in fields:
        raise UserError(f"{flag} is not a flag{suggestion(flag.lstrip('-'), fields, '--')}")
    annotation, field = fields[name]

    # A queue may hold thousands of seeds or norms, so plain numbers do without tyro.
    is_plain = name == _name(flag) and re.fullmatch(r"\d\S*", value)
    for number_type in (int, float):
        if is_plain and annotation in (number_type, number_type | None):
            with contextlib.suppress(ValueError):
                return name, number_type(value)

    alone = dataclasses.make_dataclass("Flag", [(name, annotation, copy.copy(field))])
    with contextlib.suppress(SystemExit):
        return name, getattr(_parse_quietly(alone, words), name)
    require(value, f"{flag} needs a value")
    has_comma = re.search(r"\d,\d", value)
    advice = "a number takes no comma, and a list takes {}" if has_comma else "see --help"
    raise UserError(f"{flag} cannot be `{value}`; {advice}")


def _parse_quietly(kind: Any, words: Sequence[str]) -> Any:
    """tyro's own message is a box of many lines, which could not name the queue's line."""
    return call_tyro(kind, words, add_help=False, console_outputs=False)


def _by_flag(argv: Sequence[str]) -> list[tuple[str, ...]]:
    """Each flag with its values."""
    starts = [n for n, word in enumerate(argv) if n == 0 or word.startswith("--")]
    return [tuple(argv[start:end]) for start, end in itertools.pairwise([*starts, len(argv)])]


def _name(word: str) -> str:
    return word.partition("=")[0][2:].replace("-", "_") if word.startswith("--") else ""
