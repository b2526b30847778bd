"""What a flag may be tuned over: a range of numbers, `LOW:HIGH`, or a choice, `A|B|C`.

Either is called a **span**. Both give each value a position from 0 to 1, which is all that a search
needs to know of it.
"""

import math
import re
import shlex
from dataclasses import dataclass

from normlab.runs.tags import spell
from normlab.support.cli import require
from normlab.sweeps.lines import QUOTED

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_ROUNDING = 0.002  # how far a value may move, in position, to get by with fewer digits

LINEAR = "a linear scale"
LOG = "a log scale"
LOG_OF_THE_REST = "a log scale of the distance from 1"

Value = float | str


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_integer: bool = False

    def __str__(self) -> str:
        return f"{word_of(self.low)}:{word_of(self.high)}"

    @property
    def scale(self) -> str:
        if self.low >= 0.5 and self.high < 1:  # such as a beta
            return LOG_OF_THE_REST
        return LOG if self.low > 0 else LINEAR

    @property
    def description(self) -> str:
        whole = ", whole numbers" if self.is_integer else ""
        return f"from {word_of(self.low)} to {word_of(self.high)}, on {self.scale}{whole}"

    @property
    def ends(self) -> tuple[Value, ...]:
        return self.low, self.high

    def position(self, value: Value) -> float:
        low = self._stretched(self.low)
        high = self._stretched(self.high)
        return (self._stretched(float(value)) - low) / (high - low)

    def at(self, position: float, slack: float = _ROUNDING) -> Value:
        """The value at a position, or a rounder one within `slack` of it. The ends come first."""
        low = self._stretched(self.low)
        high = self._stretched(self.high)
        exact = self._unstretched(low + position * (high - low))
        if self.is_integer:
            return round(exact)
        rounded = [float(f"{exact:.{digits}g}") for digits in range(1, 18)]
        for value in (self.low, self.high, *rounded):
            if self.low <= value <= self.high and abs(self.position(value) - position) < slack:
                return value
        return min(max(exact, self.low), self.high)

    def beyond(self, end: Value) -> Value | None:
        """A value just past this end. None at 0, or at a count of 1, which are natural limits."""
        if end == 0 or (self.is_integer and end == self.low == 1):
            return None
        if self.is_integer:
            return int(end) + (1 if end == self.high else -1)
        span = self._stretched(self.high) - self._stretched(self.low)
        step = span / 100 if end == self.high else -span / 100
        return self._unstretched(self._stretched(float(end)) + step)

    def covers(self, other: "Range | Choice") -> bool:
        return isinstance(other, Range) and self.low <= other.low and other.high <= self.high

    def value_of(self, word: str) -> Value:
        return int(word) if self.is_integer else float(word)

    def _stretched(self, value: float) -> float:
        """A value's place on the axis along which the range is searched evenly."""
        if self.scale == LINEAR:
            return value
        return math.log(value) if self.scale == LOG else -math.log1p(-value)

    def _unstretched(self, place: float) -> float:
        if self.scale == LINEAR:
            return place
        return math.exp(place) if self.scale == LOG else -math.expm1(-place)


@dataclass(frozen=True)
class Choice:
    options: tuple[str, ...]  # numbers are in order of size

    def __str__(self) -> str:
        return "|".join(map(shlex.quote, self.options))

    @property
    def is_ordered(self) -> bool:
        """A search takes neighbouring numbers to be alike, but not neighbouring words."""
        return all(map(is_number, self.options))

    @property
    def description(self) -> str:
        return f"one of {', '.join(self.options)}"

    @property
    def ends(self) -> tuple[Value, ...]:
        return self.options

    def position(self, value: Value) -> float:
        return self.options.index(self.value_of(str(value))) / (len(self.options) - 1)

    def at(self, position: float) -> Value:
        return self.options[min(int(position * len(self.options)), len(self.options) - 1)]

    def covers(self, other: "Range | Choice") -> bool:
        own = set(map(meaning, self.options))
        return isinstance(other, Choice) and set(map(meaning, other.options)) <= own

    def value_of(self, word: str) -> Value:
        return self.options[list(map(meaning, self.options)).index(meaning(word))]


Ranges = dict[str, Range | Choice]  # by flag
Point = dict[str, Value]  # a value for each of a contender's ranges


def parse(flag: str, typed: str) -> Range | Choice | None:
    """What this word stands for, as it was typed with any quotes. None for a plain value."""
    if match := re.fullmatch(f"({_NUMBER}):({_NUMBER})", typed):
        low, high = map(float, match.groups())
        is_sound = low < high and math.isfinite(high - low)
        require(is_sound, f"--{flag} {typed} must be LOW:HIGH, with LOW smaller")
        return Range(low, high)

    pieces = [""]  # split at each | that is outside quotes
    for token in re.findall(f"{QUOTED}|.", typed):
        if token == "|":
            pieces.append("")
        else:
            pieces[-1] += token
    if len(pieces) == 1:
        return None
    require(all(pieces), f"--{flag} {typed} has an empty choice; if that is text, quote it")
    options = [shlex.split(piece)[0] for piece in pieces]
    require(len(set(map(meaning, options))) == len(options), f"--{flag} {typed} repeats a choice")
    if all(map(is_number, options)):
        options.sort(key=float)
    return Choice(tuple(options))


def is_number(word: str) -> bool:
    return bool(re.fullmatch(_NUMBER, word))


def meaning(word: str) -> Value:
    """A word's value, which is the same for 1e-3 as for 0.001."""
    return float(word) if is_number(word) else word


def word_of(value: Value) -> str:
    """A value as a command line has it. A whole number has no point, so an int flag takes it."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return spell(value)
