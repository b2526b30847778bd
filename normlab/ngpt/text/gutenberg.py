"""Cut Project Gutenberg's headers, credits and licences, and keep all that is joined to them."""

import re
import sys
from pathlib import Path

from normlab.support.cli import require

_FLAGS = re.MULTILINE | re.IGNORECASE
_SMALL_PRINT_END = r"^.?\*END\*? ?THE SMALL PRINT.*"  # of older ebooks' terms, before or after them
_START = r"^\ufeff?\*\*\* ?START OF TH(?:IS|E) PROJECT GUTENBERG"
_FOOTER = r"^(?:\*\*\* ?)?End of (?:the |this )?Project Gutenberg"
_MARK = re.compile(
    rf"(?P<footer>{_FOOTER})|(?:{_START}.*(?:\n.+\*\*\*)?|{_SMALL_PRINT_END})\s*"  # titles may wrap
    r"(?:(?:Produced by|E-?text prepared by).*(?:\n.+)*)?",  # the credits
    _FLAGS,
)
_TITLE = re.compile(
    r"(?:\A.*, an? |\**(?:The )?)Project Gutenberg(?:['’]s| E-?book| E-?text)", _FLAGS
)
# Of a header that has lost its stock sentences.
_FIELD = re.compile(
    r"\ufeff?(?:Title|Author|Translator|Editor|Illustrator|Language|Edition|Credits|"
    r"(?:Release|Posting) Date|Character set encoding|\[?Last updated):",
    _FLAGS,
)
_HEADER_WORDS = re.compile(
    "This eBook is for the use of anyone|Copyright laws are changing|"
    r"Please take a look at the important information|START\**THE SMALL PRINT",
    _FLAGS,
)
_FOOTER_LINES = re.compile(
    rf"(?:.*(?:\n.+){{0,2}}\n\s*(?={_FOOTER}))?"  # the first of two, which may wrap
    r"(?:\*\*\*.*?(?:\n.*?)??\*\*\*|.*)",
    _FLAGS,
)
_LICENCE_WORDS = re.compile(r"This file should be named|Project Gutenberg(?:-tm|™)", _FLAGS)
_LICENCE_END = re.compile(
    r"to\s+hear\s+about\s+new\s+eBooks\.(?:\s*Each eBook is in a[\s\S]{0,2000}GUTINDEX\.ALL)?"
    r"(?:\s*\*\*\* END: FULL LICENSE \*\*\*)?",
    _FLAGS,
)
_TITLE_REACH = 1_000  # characters from a header's title to its first stock sentence
_STRAY_LINE = re.compile(r".{1,20}")


def has_boilerplate(text: str) -> bool:
    return bool(_MARK.search(text))


def without_boilerplate(text: str, source: Path) -> str:
    kept = []
    position = 0
    while mark := _MARK.search(text, position):
        before = text[position : mark.start()]
        if mark["footer"]:
            kept.append(before)
            position = _licence_end(text, mark.start(), source)
        else:
            kept.append(_before_header(before, source))
            position = mark.end()
    kept.append(text[position:])
    return "\n\n".join(filter(None, (_trim(piece) for piece in kept)))


def _trim(text: str) -> str:
    return text.strip().strip("\ufeff").strip()  # `cat` leaves each file's byte-order mark


def _before_header(text: str, source: Path) -> str:
    """`text` runs up to a header's last line."""
    if words := _HEADER_WORDS.search(text):
        titles = list(_TITLE.finditer(text, max(0, words.start() - _TITLE_REACH), words.start()))
        require(titles, _unclear(source, "header begins"))
        # An old header names its book twice, in lines of stars.
        starred = [title for title in titles if title[0].startswith("*")]
        return text[: (starred[0] if starred else titles[-1]).start()]
    lines = text.split("\n")
    while lines and (not (last := _trim(lines[-1])) or _FIELD.match(last) or _TITLE.match(last)):
        lines.pop()
    text = "\n".join(lines)
    return "" if _is_stray(text, source) else text


def _licence_end(text: str, footer: int, source: Path) -> int:
    start = footer + len(_FOOTER_LINES.match(text, footer)[0])  # type: ignore[index]
    next_book = re.compile(_START, _FLAGS).search(text, start)
    rest = text[start : next_book.start() if next_book else len(text)]
    if end := _LICENCE_END.search(rest):
        return start + end.end()
    if header := _HEADER_WORDS.search(rest):  # perhaps of the next book
        licence = rest[: header.start()]
        if not _LICENCE_WORDS.search(licence) or re.search("Copyright laws", header[0], _FLAGS):
            rest = licence
    if end := re.search(_SMALL_PRINT_END, rest, _FLAGS):
        return start + end.end()
    require(not _LICENCE_WORDS.search(rest), _unclear(source, "licence ends"))
    lines = rest.strip().split("\n")
    is_stray = len(lines) <= 1 + bool(next_book) and all(_is_stray(n, source) for n in lines)
    return start + len(rest) if is_stray else start


def _is_stray(text: str, source: Path) -> bool:
    """A word or two beside a marker is taken for what is left of a header or a licence."""
    if stray := _STRAY_LINE.fullmatch(_trim(text)):
        print(f"{source}: cut `{stray[0]}` with Gutenberg's boilerplate", file=sys.stderr)
    return bool(stray)


def _unclear(source: Path, edge: str) -> str:
    return (
        f"{source}: cannot tell where Project Gutenberg's {edge}, and so which text is yours; "
        "delete the boilerplate from the file, or use --keep_boilerplate"
    )
