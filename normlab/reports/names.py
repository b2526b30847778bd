"""The names that --rename gives to columns and values, in tables and figures."""

import itertools
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import tyro

from normlab.reports.reader import plain_name
from normlab.runs.where import value_text
from normlab.support.cli import require

_HELP = "Names for tables and figures, as in --rename adamw=AdamW val_loss='validation loss'."
RenameFlag = Annotated[
    tyro.conf.UseAppendAction[list[list[str]]], tyro.conf.arg(metavar="OLD=NEW ...", help=_HELP)
]


class Names:
    def __init__(self, flag: Iterable[Iterable[str]] = ()) -> None:
        self._new: dict[str, str] = {}
        for pair in itertools.chain(*flag):
            old, _, new = pair.partition("=")
            advice = "such as adamw=AdamW; quote a name that has spaces"
            require(old and new.strip(), f"--rename takes OLD=NEW, {advice}, not `{pair}`")
            self._new[old] = " ".join(new.split())
        self._used: set[str] = set()

    def column(self, name: str, usual: str | None = None) -> str:
        """`val_loss=...` also names `final_val_loss`. `usual` is for one that is not renamed."""
        return self._find(name) or self._find(plain_name(name)) or usual or name

    def value(self, value: Any) -> str:
        """A contender's label may be several values, with commas between them."""
        text = value_text(value)
        pieces = [self._find(piece) or piece for piece in text.split(", ")]
        return self._find(text) or ", ".join(pieces)

    def setting(self, name: str, value: Any) -> str:
        """A setting in words, as in `method adamw`. A value that has been renamed stands alone."""
        flags = name.split(", ")
        values = value_text(value).split(", ")
        if len(flags) == len(values) > 1 and not self._find(value_text(value)):
            return ", ".join(map(self.setting, flags, values))
        shown = self.value(value)
        return shown if shown != value_text(value) else f"{self.column(name)} {shown}"

    def note_unused(self) -> None:
        if unused := [old for old in self._new if old not in self._used]:
            print(f"note: --rename found no {', '.join(unused)} to rename", file=sys.stderr)

    def _find(self, text: str) -> str | None:
        for old, new in self._new.items():
            if old == text or _as_number(old) == text:
                self._used.add(old)
                return new
        return None


def _as_number(word: str) -> str | None:
    """The word as tables spell that number, so that 1e-8 finds 1e-08."""
    try:
        return value_text(float(word))
    except ValueError:
        return None


PLAIN = Names()
