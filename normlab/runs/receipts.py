"""A receipt lists the runs that one queue line trains. Free of torch.

A user's line may train other runs than the one that its flags name, as when its script loops over
seeds. The worker must know of them all, to tell whether the line is done. So it starts an empty
receipt, and `execute` adds the log of each run. If the line exits 0, the worker **closes** the
receipt by adding the line's --steps. A receipt that lists only the line's own run is deleted.
"""

import contextlib
import os
from contextvars import ContextVar
from pathlib import Path

from normlab.support import cli
from normlab.support.disk import make_folder

# The worker sets this to the receipt's path. It is empty for our trainers, which need none.
VARIABLE = "NORMLAB_RECEIPT"

_first_log = ContextVar[Path]("first_log")  # of the command that is running


class Receipt:
    def __init__(self, log: Path) -> None:
        """The receipt of the line whose flags name the run with this log."""
        self.path = log.parent / "code/lines" / log.with_suffix(".txt").name

    def begin(self) -> None:
        make_folder(self.path.parent, "--log_dir")
        self.path.write_text("")

    def close(self, steps: int) -> None:
        with self.path.open("a") as file:
            print(steps, file=file)

    def logs(self) -> list[Path]:
        names = [line for line in self._lines() if line.endswith(".csv")]
        return list(dict.fromkeys((self.path.parent / name).resolve() for name in names))

    def is_closed(self, steps: int) -> bool:
        """Whether the line has trained some runs and exited 0, with at least these --steps."""
        budgets = [int(line) for line in self._lines() if line.isdigit()]
        return max(budgets, default=-1) >= steps and bool(self.logs())

    def _lines(self) -> list[str]:
        return self.path.read_text("utf-8").splitlines() if self.path.exists() else []


def note_run(log: Path) -> None:
    """`execute` has been called for the run with this log."""
    if receipt := os.environ.get(VARIABLE):
        with open(receipt, "a", encoding="utf-8") as file:
            print(os.path.relpath(log, Path(receipt).parent), file=file)
    elif cli.command_file.get():
        _note_run_by_hand(log)


def _note_run_by_hand(log: Path) -> None:
    """At a command's second run, an empty receipt tells later workers that there are several."""
    first = _first_log.get(log)
    _first_log.set(first)
    path = Receipt(first).path
    if log != first and not path.exists():
        with contextlib.suppress(OSError):  # a finished study may be read-only
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()


def is_under_a_worker() -> bool:
    return VARIABLE in os.environ


def tag_of_line() -> str:
    """The tag that the flags of this process's queue line name. Empty if it has no receipt."""
    return Path(os.environ.get(VARIABLE, "")).stem
