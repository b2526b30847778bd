"""How far a queue or a study is: one bar on a terminal, and a line for each run anywhere else."""

import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

_REDRAW_SECONDS = 0.5


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"


def longest_silence(silences: Mapping[str, float]) -> str:
    """Name the run that has gone longest without a row, from each one's seconds since its last."""
    name = max(silences, key=lambda one: silences[one])
    return f"longest without a row: {duration(silences[name])}, {name}"


class Progress:
    """A whole command's progress. A study in rounds sets `done_earlier` and `due_later`."""

    def __init__(self) -> None:
        self.done_earlier = 0
        self.due_later = 0
        self.trained = 0  # runs that this command has ended, which set its pace
        self._done = 0
        self._running = 0
        self._waiting = 0
        self._began = time.monotonic()
        self._drawn = 0.0
        self._lines: list[tqdm] = []  # the bar, and the line under it

    def count(self, done: int, running: int, waiting: int) -> None:
        """Take in the state of the queue that is being trained."""
        self._done = self.done_earlier + done
        self._running = running
        self._waiting = waiting + self.due_later

    @property
    def is_due_for_drawing(self) -> bool:
        return sys.stderr.isatty() and time.monotonic() - self._drawn > _REDRAW_SECONDS

    def draw(self, silences: Mapping[str, float]) -> None:
        if not self._lines:
            forms = ("{percentage:3.0f}%|{bar}| {n}/{total} runs{postfix}", "{desc}")
            self._lines = [
                tqdm(total=1, bar_format=form, leave=False, dynamic_ncols=True) for form in forms
            ]
        bar, below = self._lines
        bar.n = self._done
        bar.total = max(1, self._done + self._running + self._waiting)
        bar.set_postfix_str(f"{self._time_left} left" if self._time_left else "")
        below.set_description_str(longest_silence(silences) if silences else "")
        self._drawn = time.monotonic()

    def say(self, message: str, *, is_error: bool = False, is_routine: bool = False) -> None:
        """Print a message after the counts. On a terminal, the bar stands for routine ones."""
        stream = sys.stderr if is_error else sys.stdout
        if is_routine and stream.isatty() and sys.stderr.isatty():
            return
        counts = f"{self._done} done, {self._running} running, {self._waiting} left"
        if self._time_left:
            counts += f", {self._time_left}"
        with tqdm.external_write_mode(stream):
            print(f"[{counts}] {message}", file=stream, flush=True)

    def close(self) -> None:
        """Take the bar off the terminal."""
        while self._lines:
            self._lines.pop().close()

    @property
    def _time_left(self) -> str:
        """The time left in words, if the runs to come take as long as those so far."""
        to_come = self._running + self._waiting
        if not self.trained or not to_come:
            return ""
        seconds_each = (time.monotonic() - self._began) / self.trained
        return f"about {duration(seconds_each * to_come)}"
