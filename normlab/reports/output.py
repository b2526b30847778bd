"""Where a report's files go, so that none replaces the answer to another question.

A report's inputs are its log folders and the flags that choose its runs and axes. A folder's
`.inputs.json` has those of each file in it, except for the files of a script's default report.
"""

import itertools
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import pandas as pd
from matplotlib.figure import Figure

from normlab.reports import plot
from normlab.support import tables
from normlab.support.cli import UserError
from normlab.support.disk import make_folder, read_text, write_atomically

RESULTS = Path("results")
_INPUTS = ".inputs.json"

Page = Sequence[str | list[tables.Row]]  # paragraphs and tables


@dataclass(frozen=True)
class Output:
    folder: Path
    log_dirs: Sequence[Path]
    choices: Mapping[str, Any] | None  # None for a script's default report

    def under(self, name: str) -> "Output":
        return replace(self, folder=self.folder / name)

    def write_csv(self, name: str, table: pd.DataFrame, float_format: str = "%.10g") -> None:
        table = table.rename(columns=_no_formula)
        for column in table.select_dtypes(exclude="number"):
            table[column] = pd.Series(map(_no_formula, table[column]), table.index, dtype=object)
        text = table.to_csv(index=False, float_format=float_format)
        write_atomically(self._claim(name), text.encode())

    def write_page(self, name: str, page: Page) -> None:
        paragraphs = [part if isinstance(part, str) else tables.render(part) for part in page]
        self.write_text(name, "\n\n".join(paragraphs) + "\n")

    def write_text(self, name: str, text: str) -> None:
        write_atomically(self._claim(name), text.encode(errors="replace"))

    def save(self, figure: Figure, stem: str, file_format: plot.Format) -> None:
        """Save the figure in this format, and in each that is there already and would be stale."""
        for one in get_args(plot.Format):
            if one == file_format or (self.folder / f"{stem}.{one}").exists():
                plot.save(figure, self._claim(f"{stem}.{one}"))

    def set_aside(self, patterns: Iterable[str], *, even_if_ours: bool) -> None:
        """Move to old/ the files of this script's that it is not about to write."""
        for path in [path for pattern in patterns for path in self.folder.glob(pattern)]:
            is_stale = even_if_ours or _recorded(self.folder).get(path.name) != self._inputs
            if is_stale and path.suffix[1:] in ("csv", "md", *get_args(plot.Format)):
                _move_to_old(path)

    @property
    def _inputs(self) -> Any:
        if self.choices is None:
            return None
        logs = [os.path.relpath(one.resolve(), self.folder.resolve()) for one in self.log_dirs]
        return json.loads(json.dumps({"logs": logs, "choices": self.choices}, default=str))

    def _claim(self, name: str) -> Path:
        make_folder(self.folder, "--out_dir")
        path = self.folder / name
        if path.exists() and _recorded(self.folder).get(name) != self._inputs:
            _move_to_old(path)
        self._record(name, self._inputs)
        print(f"wrote {path}", file=sys.stderr)
        return path

    def _record(self, name: str, inputs: Any) -> None:
        before = _recorded(self.folder)
        after = {file: one for file, one in (before | {name: inputs}).items() if one is not None}
        if not after:
            (self.folder / _INPUTS).unlink(missing_ok=True)
        elif after != before:
            write_atomically(self.folder / _INPUTS, json.dumps(after, indent=1).encode())


def _no_formula(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def output_for(
    out_dir: Path | None,
    log_dirs: Sequence[Path],
    usual_log_dir: Path | None,
    choices: Mapping[str, Any],
) -> Output:
    """`choices` are those that differ from the script's defaults."""
    usual = [usual_log_dir.resolve()] if usual_log_dir else None
    if not choices and [one.resolve() for one in log_dirs] == usual:
        return Output(out_dir or RESULTS, log_dirs, None)
    return Output(out_dir or log_dirs[0] / "reports", log_dirs, choices)


def changed(flags: Any, names: Iterable[str]) -> dict[str, Any]:
    """The values of the named flags that are not at their defaults."""
    usual = type(flags)()
    return {
        name: getattr(flags, name) for name in names if getattr(flags, name) != getattr(usual, name)
    }


def beside(table: str, out_dir: Path | None, log_dirs: Sequence[Path]) -> tuple[Path, Output]:
    """The folder of another script's table, and the output of a script that reads that table.

    The output has the same inputs as the table.
    """
    source = output_for(None, log_dirs or [Path("logs")], Path("logs"), {}).folder
    if out_dir and (not log_dirs or _logs_of(out_dir, table) == [x.resolve() for x in log_dirs]):
        source = out_dir
    choices = _recorded(source).get(table, {}).get("choices")
    return source, Output(out_dir or source, _logs_of(source, table), choices)


def _logs_of(folder: Path, name: str) -> list[Path]:
    if inputs := _recorded(folder).get(name):
        return [(folder / one).resolve() for one in inputs["logs"]]
    return [Path("logs").resolve()] if (folder / name).exists() else []


def _recorded(folder: Path) -> dict[str, Any]:
    path = folder / _INPUTS
    try:
        return dict(json.loads(read_text(path))) if path.exists() else {}
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged; restore it, or use another --out_dir") from None


def _move_to_old(path: Path) -> None:
    old = path.parent / "old"
    make_folder(old, "--out_dir")
    names = (f"{path.stem}.{n}{path.suffix}" if n else path.name for n in itertools.count())
    free = next(old / name for name in names if not (old / name).exists())
    path.replace(free)
    print(f"moved the earlier {path.name} to {free}", file=sys.stderr)
