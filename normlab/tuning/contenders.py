"""Read the contenders from a queue. A contender is one expansion of a line, with its ranges."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from normlab.runs.settings import MACHINE_FLAGS
from normlab.runs.where import frozen
from normlab.support.cli import UserError, require
from normlab.support.disk import read_text
from normlab.sweeps import queue, trainers
from normlab.sweeps.job import Job
from normlab.sweeps.lines import QUOTED, expanded_lines
from normlab.tuning import ranges
from normlab.tuning.ranges import Point, Range, Ranges, Value, meaning, word_of

_TYPED_WORD = re.compile(rf"(?:{QUOTED}|[^\s'\"\\])+")  # with its quotes


@dataclass(frozen=True, eq=False)
class Contender:
    script: Path
    fixed: Sequence[str]  # the words of its line, without the flags that have ranges
    ranges: Ranges
    settings: dict[str, Any] = field(default_factory=dict)  # all of them, as its script has them

    def __str__(self) -> str:
        return " ".join([self.script.name, *self.fixed, self.ranges_text]).strip()

    @property
    def is_tuned(self) -> bool:
        return bool(self.ranges)

    def words_at(self, point: Point, seed: int, folder: Path) -> list[str]:
        """The flags of one run of this contender."""
        words = list(self.fixed)
        values = dict(point, seed=seed, log_dir=str(folder))
        for flag, value in values.items():
            word = word_of(value)
            words += [f"--{flag}={word}"] if word.startswith("-") else [f"--{flag}", word]
        return words

    def line_at(self, point: Point, seed: int, folder: Path) -> str:
        """One run as a queue line, for a worker that starts in the same folder as tune.py."""
        script = self.script.name if self.script in trainers.OURS else os.path.relpath(self.script)
        return shlex.join([script, *self.words_at(point, seed, folder)])

    @property
    def ranges_text(self) -> str:
        return " ".join(f"--{flag}={span}" for flag, span in self.ranges.items())

    def random_number(self, *purpose: object) -> int:
        """A seed that depends on this contender and purpose, and not on the queue's other lines."""
        key = self.script.name, fixed_values(self.fixed), self.ranges_text, purpose
        return int(hashlib.sha256(ascii(key).encode()).hexdigest()[:7], 16)

    def accepts(self, point: Point) -> bool:
        """Whether its script would take these values."""
        (answer,) = trainers.jobs_of([(self.script, self.words_at(point, 0, Path()))])
        return isinstance(answer, Job)


def flags_in(words: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Each flag's name, with the words that follow it. Words before any flag have no name."""
    flags: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags.append((name.replace("-", "_"), [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            flags.append(("", [word]))
    return flags


def fixed_values(words: Iterable[str], leave_out: Iterable[str] = ()) -> list[tuple[str, Any]]:
    """What a line fixes, however it is spelled or ordered, and whichever machine it is for."""
    values = {name: list(map(meaning, given)) for name, given in flags_in(words)}
    names = values.keys() - MACHINE_FLAGS - set(leave_out)
    return [(name, values[name]) for name in sorted(names)]


def split_off_ranges(typed: Sequence[str]) -> tuple[list[str], Ranges]:
    """Split a line's words into those of its fixed flags, and its ranges.

    The words must still have their quotes, since a quoted `80:20` is text and no range.
    """
    fixed: list[str] = []
    found = {}
    names = [name for name, _ in flags_in(typed)]
    for name, values in flags_in(typed):
        span = ranges.parse(name, values[0]) if name and len(values) == 1 else None
        if span:
            require(names.count(name) == 1, f"--{name} has two ranges, or a range and a value")
            found[name] = span
        else:
            fixed += _unquoted(name, values)
    return fixed, dict(sorted(found.items()))


def typed_words(line: str) -> list[str]:
    return _TYPED_WORD.findall(line)


def _unquoted(name: str, typed: list[str]) -> list[str]:
    values = ["".join(shlex.split(word)) for word in typed]
    if not name:
        return values
    if len(values) == 1 and values[0].startswith("-"):
        return [f"--{name}={values[0]}"]
    return [f"--{name}", *values]


def read_contenders(path: Path, folder: Path) -> tuple[list[Contender], list[Job]]:
    """The contenders, and a job of each. A bad line is refused before anything trains."""
    problems: dict[int, str] = {}  # by line number
    unchecked = []
    for number, lines in expanded_lines(read_text(path), path, problems).items():
        try:
            unchecked += [(number, _parse(line, path.parent)) for line in lines]
        except UserError as error:
            problems[number] = str(error)

    # To ask a script takes seconds, so all contenders' corners are asked about together.
    commands = []
    for _, one in unchecked:
        commands += [(one.script, one.words_at(at, 0, folder)) for at in _corners(one.ranges)]
    answers = iter(trainers.jobs_of(commands))

    contenders: list[Contender] = []
    jobs: list[Job] = []
    for number, one in unchecked:
        own_answers = [(corner, next(answers)) for corner in _corners(one.ranges)]
        try:
            contender, job = _checked(one, own_answers)
            has_twin = any(job.name == other.name and job.steps != other.steps for other in jobs)
            require(not has_twin, "another contender is this one with other --steps")
        except UserError as error:
            problems.setdefault(number, str(error))
        else:
            contenders.append(contender)
            jobs.append(job)

    require(not problems, "\n".join(queue.described(problems, path)))
    require(contenders, f"{path} has no lines")
    scripts = {one.script for one in contenders}
    have_own_names = len({script.name for script in scripts}) == len(scripts)
    require(have_own_names, "two scripts have the same name; rename one")
    return contenders, jobs


def _parse(line: str, queue_dir: Path) -> Contender:
    script, words = queue.command_of(shlex.split(line), queue_dir, None)
    typed = typed_words(line)
    typed = typed[len(typed) - len(words) :]  # without the script, and any `python` before it
    has_seed = "seed" in dict(flags_in(words))
    require(not has_seed, "tune.py chooses the seeds; remove --seed, and see --seeds")
    return Contender(script, *split_off_ranges(typed))


def _corners(spans: Ranges) -> list[Point]:
    """Every end and every choice, once with the other flags all low, and once with them high."""
    all_low = {flag: spans[flag].ends[0] for flag in spans}
    all_high = {flag: spans[flag].ends[-1] for flag in spans}
    corners = []
    for base in (all_low, all_high):
        for flag in spans:
            corners += [base | {flag: end} for end in spans[flag].ends]
    return corners or [{}]


def _checked(contender: Contender, answers: list[tuple[Point, Job | str]]) -> tuple[Contender, Job]:
    """Complete a contender from its script's answers at its corners, and return one of its jobs."""
    accepted = [(point, answer) for point, answer in answers if isinstance(answer, Job)]
    _require_every_end_accepted(answers, [point for point, _ in accepted])
    _, job = accepted[0]
    # `job.wanted` describes the run. It is None if the script never came to `parse_flags`.
    if not job.wanted:
        raise UserError(f"{contender.script.name} must start with normlab.parse_flags")

    with_integers = dict(contender.ranges)
    for flag, span in contender.ranges.items():
        makes_a_new_run = flag not in job.wanted.may_differ  # unlike --threads
        require(makes_a_new_run, f"--{flag} takes no range; it makes no new run")
        if isinstance(span, Range):
            takes_numbers = all(other.config.get(flag) == at[flag] for at, other in accepted)
            require(takes_numbers, f"--{flag} takes no range; if that is text, quote it")
            if isinstance(job.config[flag], int):
                with_integers[flag] = Range(int(span.low), int(span.high), is_integer=True)
    settings = {"script": contender.script.name} | frozen(job.config)
    return replace(contender, ranges=with_integers, settings=settings), job


def _require_every_end_accepted(
    answers: list[tuple[Point, Job | str]], accepted: list[Point]
) -> None:
    """A script may refuse some combinations, but it must take every end in at least one of them."""
    accepted_ends: set[tuple[str, Value]] = set()
    for point in accepted:
        accepted_ends.update(point.items())
    for point, answer in answers:
        has_impossible_end = not accepted_ends.issuperset(point.items())
        if isinstance(answer, str) and (has_impossible_end or not accepted):
            raise UserError(answer)
