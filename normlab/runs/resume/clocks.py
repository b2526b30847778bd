"""Recognise timings. They differ between any two runs, so a resume need not reproduce them."""

import functools
import itertools
import re
import time

TIMING_WORDS = {
    *("time", "timer", "runtime", "walltime", "timestamp", "clock", "elapsed", "duration", "dt"),
    *("hour", "minute", "second", "sec", "s", "ms", "speed", "throughput", "mfu"),
    *("timing", "stopwatch", "latency", "sps", "fps"),
}
_UNITS = {"s", "ms"}
COUNTS = {"count", "n", "calls"}  # a timer's attributes that say how often it has timed
_WHOLE_NAMES = {"t0", "t1", "tic", "toc", "start", "started", "began", "now", "spent"}
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")  # functions of the time module


def words_of(name: str) -> list[str]:
    """For example, `stepTime_ms` has the words step, time and ms."""
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z][a-z0-9]*", name)]


@functools.lru_cache(maxsize=4096)
def names_a_timing(name: str) -> bool:
    """Whether a number of this name is a timing, as `step_time` and `tokens_per_sec` are."""
    words = words_of(name)
    if words[:1] == ["second"] or words == ["s"]:  # as in `second_moment`, or `s` for a score
        words = words[1:]
    if words[-2:] == ["over", "time"]:  # which is a history of something else
        return False
    # A unit ends a name, or stands before "per". Elsewhere it is a letter, as in `ms_ssim`.
    for word, following in itertools.pairwise([*words, "per"]):
        is_only_a_letter = word in _UNITS and following != "per"
        if _is_timing_word(word) and not is_only_a_letter:
            return True
    return name.strip("_") in _WHOLE_NAMES


@functools.lru_cache(maxsize=4096)
def names_many_timings(name: str) -> bool:
    """Whether a list or object of this name holds timings: `step_times` does, `time_series` not."""
    return names_a_timing(name) and any(map(_is_timing_word, words_of(name)[-1:]))


def _is_timing_word(word: str) -> bool:
    word = word.rstrip("0123456789")
    return word in TIMING_WORDS or word.removesuffix("s") in TIMING_WORDS


def is_a_timing(name: str, value: object) -> bool:
    """Whether an entry of a part is a timing. Unlike `Readings`, every process judges it alike."""
    is_unix_time = isinstance(value, float) and 1.7e9 < value < 4e9
    return names_a_timing(name) or is_unix_time


class Readings:
    """Recognises a clock's reading by its value, as in `mark = time.perf_counter()`.

    Some clocks count from near zero, where a loss may lie too. So a variable is taken for one of
    their readings only if it showed that clock's time before the loop, and has kept up since.
    """

    def __init__(self) -> None:
        self._before_setup = self._read_the_clocks()
        self._now = self._before_setup
        self._looks = 0
        self._first_readings: dict[tuple[str, str], float] = {}  # by clock and variable

    def begin_a_look(self) -> None:
        self._now = self._read_the_clocks()
        self._looks += 1

    def is_reading(self, name: str, value: float) -> bool:
        """Whether this variable holds the time of some clock. The first look remembers which do."""
        if self._before_setup["time"] <= value <= self._now["time"]:
            return True  # seconds since 1970 look like nothing else
        if value == round(value, 3):  # such a number was typed, and not measured
            return False
        is_reading = False
        for clock, now in self._now.items():
            if self._looks == 1 and self._before_setup[clock] <= value <= now:
                earlier = self._first_readings.get((clock, name), value)
                self._first_readings[clock, name] = min(earlier, value)
            first = self._first_readings.get((clock, name))
            is_reading |= first is not None and first <= value <= now
        return is_reading

    @staticmethod
    def _read_the_clocks() -> dict[str, float]:
        return {clock: getattr(time, clock)() for clock in _CLOCKS}
