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
        return " ".join(f"--{flag}={own}" for flag, own in self.ranges.items())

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
    values = {name: list(map(meaning, own)) for name, own in flags_in(words)}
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
        own = ranges.parse(name, values[0]) if name and len(values) == 1 else None
        if own:
            require(names.count(name) == 1, f"--{name} has two ranges, or a range and a value")
            found[name] = own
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


def _corners(own: Ranges) -> list[Point]:
    """Every end and every choice, once with the other flags all low, and once with them high."""
    all_low = {flag: one.ends[0] for flag, one in own.items()}
    all_high = {flag: one.ends[-1] for flag, one in own.items()}
    corners = []
    for base in (all_low, all_high):
        for flag, one in own.items():
            corners += [base | {flag: end} for end in one.ends]
    return corners or [{}]


def _checked(one: Contender, answers: list[tuple[Point, Job | str]]) -> tuple[Contender, Job]:
    """Complete a contender from its script's answers at its corners, and return one of its jobs.

    A script may refuse some combinations, but it must take every end in at least one of them.
    """
    accepted = [(point, answer) for point, answer in answers if isinstance(answer, Job)]
    taken: set[tuple[str, Value]] = set()
    for point, _ in accepted:
        taken.update(point.items())
    for point, answer in answers:
        require(accepted and taken.issuperset(point.items()), str(answer))
    job = accepted[0][1]
    if not job.wanted:
        raise UserError(f"{one.script.name} must start with normlab.parse_flags")

    own_ranges = dict(one.ranges)
    for flag, own in one.ranges.items():
        require(flag not in job.wanted.may_differ, f"--{flag} takes no range; it makes no new run")
        if isinstance(own, Range):
            is_number = all(other.config.get(flag) == at[flag] for at, other in accepted)
            require(is_number, f"--{flag} takes no range; if that is text, quote it")
            if isinstance(job.config[flag], int):
                own_ranges[flag] = Range(int(own.low), int(own.high), is_integer=True)
    settings = {"script": one.script.name} | frozen(job.config)
    return replace(one, ranges=own_ranges, settings=settings), job
