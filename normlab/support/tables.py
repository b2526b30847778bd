"""Tables in and out: CSV files as spreadsheets save them, and text tables for people."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import pandas as pd
import tyro
from tabulate import tabulate, tabulate_formats

from normlab.support.cli import UserError, require

Row = dict[str, object]  # of a text table, by heading
_HELP = "Of printed tables: one of tabulate's, such as github, latex_booktabs or tsv."
Format: Any = Annotated[Literal[tuple(tabulate_formats)], tyro.conf.arg(metavar="NAME", help=_HELP)]


def csv_lines(text: str, column: str, source: object) -> tuple[list[str], str]:
    """The lines from the header that names `column` on, less blank ones, and their separator."""
    lines = [line for line in text.splitlines() if line.strip(' ,;\t"`')]
    for start, line in enumerate(lines):
        for separator in ",;\t":
            names = [name.strip().strip('" ').lower() for name in line.split(separator)]
            if column in names and len(names) > 1:
                return lines[start:], separator
    raise UserError(f"{source} has no header row with a `{column}` column")


def parse_csv(lines: list[str], separator: str, source: object) -> pd.DataFrame:
    """A table from these lines, with its column names in lower case and with underscores."""
    decimal_comma = '"0,' if separator == "," else ","  # between commas it has to be quoted
    has_decimal_comma = any(decimal_comma in line for line in lines[1:])
    has_decimal_comma &= not any(re.search(r"\d\.\d", line) for line in lines[1:])
    width = len(next(csv.reader(lines, delimiter=separator)))
    if any(line.count(separator) >= width for line in lines):
        for row in csv.reader(lines, delimiter=separator):
            beyond = "".join(row[width:]).strip()  # empty cells at the end are harmless
            require(not beyond, f"{source} has more cells than column names")
    try:
        table = pd.read_csv(
            io.StringIO("\n".join(lines)),
            sep=separator,
            decimal="," if has_decimal_comma else ".",
            skipinitialspace=True,
            index_col=False,
            usecols=range(width),
        )
    except ValueError as error:
        raise UserError(f"{source} cannot be read as a table ({str(error).strip()})") from None
    unnamed = [name for name in table if name.startswith("Unnamed: ")]
    if empty := [name for name in unnamed if table[name].isna().all()]:
        table = table.drop(columns=empty)
    table.columns = [name.strip().lower().replace(" ", "_") for name in table.columns]
    require(table.columns.is_unique, f"{source} names a column twice")
    return table


def cell(value: Any, spec: str = ".10g") -> str:
    return "-" if pd.isna(value) else format(value, spec)


def render(rows: Iterable[Mapping[str, object]], table_format: str = "pipe") -> str:
    """A text table, with its first column to the left, and every cell as it is given."""
    rows = list(rows)
    if not rows:
        return "None."
    align = ["left"] + ["right"] * (len(rows[0]) - 1)
    text = tabulate(rows, "keys", tablefmt=table_format, disable_numparse=True, colalign=align)
    if table_format.startswith("latex"):  # bounds, as a paper sets them
        text = text.replace(r"\ensuremath{>}=", r"$\geq$").replace(r"\ensuremath{<}=", r"$\leq$")
        text = text.replace(", inf]", r", $\infty$]")
    return text


def provenance(script: str, folders: Iterable[object]) -> str:
    """The sentence that opens each page."""
    names = ", ".join(_as_text(str(folder)) for folder in sorted(set(map(str, folders))))
    return f"Written by `{script}` from the logs in {names or 'no folder'}."


def bullets(notes: Iterable[str]) -> str:
    return "\n".join(f"- {_as_text(note)}" for note in notes)


def _as_text(words: str) -> str:
    """Escape the words, so that Markdown shows a file's name as it is."""
    return re.sub(r"[\\`*<\[|]|\b_|_\b", r"\\\g<0>", " ".join(words.split()))
