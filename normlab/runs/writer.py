"""Write a log's rows by name, and take them up again from a checkpoint."""

import contextlib
import csv
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from normlab.support.cli import require
from normlab.support.disk import make_folder, trying_to, write_atomically


class LogWriter:
    """A log, kept as lines in memory. From the first `sync` on, its file follows those lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: list[str] = []  # the header, then the rows
        self._bytes_written: int | None = None

    @property
    def rows(self) -> int:
        return max(len(self.lines) - 1, 0)

    def append(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Add a row, and return it as Python's own numbers."""
        numbers = {name: _number(name, value) for name, value in row.items()}
        require(isinstance(numbers["step"], int), "the logged `step` must be a whole number")
        columns = self.lines[0].split(",") if self.lines else []
        new = [name for name in row if name not in columns]
        if new:
            _check_names(columns + new)
            earlier = [old + "," * len(new) for old in self.lines[1:]]
            self.lines = [",".join(columns + new), *earlier]
        self.lines.append(",".join(_cell(numbers.get(name)) for name in columns + new))
        if self._bytes_written is None:  # a resume writes nothing until it has been proved
            return numbers
        if new or not self.path.exists() or self.path.stat().st_size != self._bytes_written:
            self.sync()  # it may have been replaced or deleted, as by `git stash`
        else:
            with trying_to("write", self.path), self.path.open("ab") as file:
                self._bytes_written += file.write(_as_bytes(self.lines[-1:]))
        return numbers

    def sync(self) -> None:
        """Make the file on disk hold exactly the lines."""
        content = _as_bytes(self.lines)
        make_folder(self.path.parent, "--log_dir")
        with trying_to("write", self.path), self.path.open("a+b") as file:
            file.seek(0)
            if file.read() == content:
                os.fsync(file.fileno())
            else:
                write_atomically(self.path, content)
        self._bytes_written = len(content)

    def columns_after(self, rows: int) -> dict[str, list[str]]:
        """For each column, the filled cells of the later rows, each as `step:cell`."""
        reader = csv.DictReader(self.lines[:1] + self.lines[1 + rows :])
        columns: dict[str, list[str]] = {name: [] for name in reader.fieldnames or []}
        for row in reader:
            for name, cells in columns.items():
                if row[name]:
                    cells.append(f"{row['step']}:{row[name]}")
        return columns

    def mark(self) -> dict[str, Any]:
        """The size and hash of the lines so far, by which a checkpoint finds them again."""
        content = _as_bytes(self.lines)
        return {"log_bytes": len(content), "log_sha256": hashlib.sha256(content).hexdigest()}

    def marked_lines(self, mark: Mapping[str, Any]) -> list[str] | None:
        """The lines up to a mark, or None if the file no longer holds them.

        The log may have gained columns since, so each narrower form of it is tried too.
        """
        lines = self.path.read_text(encoding="utf-8", errors="replace").split("\n")
        rows = [line.split(",") for line in lines]
        for width in range(len(rows[0]), 0, -1):
            narrowed = [",".join(cells[:width]) for cells in rows]
            content = _as_bytes(narrowed)[: mark["log_bytes"]]
            if hashlib.sha256(content).hexdigest() == mark["log_sha256"]:
                return content.decode().split("\n")[:-1]
        return None


def _as_bytes(lines: list[str]) -> bytes:
    return "".join(line + "\n" for line in lines).encode()


def _number(name: str, value: Any) -> float | None:
    with contextlib.suppress(ValueError, RuntimeError):
        value = value.item() if hasattr(value, "item") else value  # of torch or NumPy
    require(isinstance(value, int | float | None), f"the logged value `{name}` is not one number")
    return value


def _cell(number: float | None) -> str:
    if number is None:
        return ""
    return f"{number:d}" if isinstance(number, int) else f"{number:.9g}"


def _check_names(columns: list[str]) -> None:
    """A log is read in any letter case, and with spaces for underscores."""
    as_read = [name.strip().lower().replace(" ", "_") for name in columns]
    for name, read in zip(columns, as_read, strict=True):
        require(
            re.fullmatch(r'[^,"\r\n]+', name) and as_read.count(read) == 1,
            f"cannot log `{name}`: a column needs a name of its own, without commas or quotes",
        )
