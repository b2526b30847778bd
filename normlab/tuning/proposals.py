"""proposals.txt: every run that the searches have asked for, written down before it trains.

Resuming and reporting read this file and ask Optuna nothing, so another version of it, or another
processor, orphans no run. The file is a queue, in which a comment gives each line's origin:

    # objective: minimise T
    mine.py --lr 0.02 --seed 5170321 --log_dir mine  # search 1, trial 9, from --lr=0.001:0.1
    mine.py --lr 0.02 --seed 100 --log_dir mine  # search 1, winner of 32, from --lr=0.001:0.1

The user may edit their queue between two commands, and no line is dropped for that. A line belongs
to the contender with the same fixed flags whose ranges include the line's. So a range can be
widened, and its trials still count.
"""

import json
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from normlab.support.cli import UserError
from normlab.support.disk import read_text, write_atomically
from normlab.sweeps.lines import QUOTED
from normlab.tuning.contenders import (
    Contender,
    fixed_values,
    flags_in,
    split_off_ranges,
    typed_words,
)
from normlab.tuning.ranges import Point, Ranges
from normlab.tuning.search import FIRST_ROUND

# A proposal's role, as the file words it: a trial, or a winner's run on a fresh seed.
TRIAL = "trial"
FRESH = "winner of"

_OBJECTIVE = re.compile(r"# objective: (minimise|maximise) (.+)")
_PROPOSAL = re.compile(
    r'(?:# refused (?P<refusal>"(?:\\.|[^"\\])*"): )?'
    rf"(?P<command>(?!#)(?:{QUOTED}|[^'\"\\])+?)"
    rf"\s+# search (?P<search>\d+), (?P<role>{TRIAL}|{FRESH}) (?P<number>\d+), from (?P<ranges>.+)"
)


class Objective(NamedTuple):
    y: str  # the outcome that chooses the winners
    maximize: bool

    def __str__(self) -> str:
        return f"{'maximise' if self.maximize else 'minimise'} {self.y}"


class Search(NamedTuple):
    contender: Contender
    number: int  # from 1


@dataclass(frozen=True)
class Proposal:
    """One run: a trial, or a winner on a fresh seed."""

    search: Search
    role: str  # TRIAL or FRESH
    # A trial's number, from 1. For a fresh run, how many trials its winner was chosen from.
    number: int
    point: Point
    seed: int
    refusal: str = ""  # why the script would not take these values
    ranges_then: Ranges = field(default_factory=dict)  # its contender's, when it was written down

    @property
    def is_of_narrower_ranges(self) -> bool:
        return not _covers(self.ranges_then, self.search.contender.ranges)

    def line(self, folder: Path) -> str:
        return self.search.contender.line_at(self.point, self.seed, folder)


class _Line(NamedTuple):
    text: str
    owner: Contender | None  # None for a comment, or a contender that has left the queue
    depends_on_results: bool = False  # it was chosen from earlier trials


class Proposals:
    """The file, as these contenders see it."""

    def __init__(self, folder: Path, contenders: Sequence[Contender]) -> None:
        self.path = folder / "proposals.txt"
        self.objective: Objective | None = None
        self._contenders = contenders
        self._lines: list[_Line] = []
        self._by_search: dict[Search, list[Proposal]] = {}
        text = read_text(self.path) if self.path.exists() else ""
        for number, line in enumerate(text.splitlines(), 1):
            try:
                self._read(line.strip())
            except (ValueError, KeyError, IndexError, UserError):
                message = "is not as tune.py wrote it; restore it, or use another --log_dir"
                raise UserError(f"{self.path}, line {number} {message}") from None

    @property
    def has_used_the_objective(self) -> bool:
        """Whether any proposal depends on it. A first round is the same for every objective."""
        return any(line.depends_on_results for line in self._lines)

    def of(self, search: Search) -> list[Proposal]:
        return self._by_search.get(search, [])

    def of_contenders(self, contenders: Collection[Contender]) -> list[Proposal]:
        searches = [search for search in self._by_search if search.contender in contenders]
        return [proposal for search in searches for proposal in self.of(search)]

    def trials(self, search: Search) -> list[Proposal]:
        """The search's trials in order, through any widenings of its ranges.

        Suppose that the user ran 16 trials over 1:10, then 8 over 2:5, which was a new contender,
        and has now gone back to 1:10. Both sets lie within that range, and both have a trial 1.
        The search is the set that began the wider.
        """
        every = [run for run in self.of(search) if run.role == TRIAL]
        beginnings = [trial for trial in every if trial.number == 1]
        if not beginnings:
            return []
        widest = beginnings[0]
        for beginning in beginnings:
            if _can_follow(beginning, widest):
                widest = beginning

        trials = [widest]
        for trial in every:
            if trial.number == len(trials) + 1 and _can_follow(trial, trials[-1]):
                trials.append(trial)
        return trials

    def winners_runs(self, search: Search, trials: int) -> list[Proposal]:
        """The fresh runs of the point that was chosen after this many trials, if one has been."""
        so_far = self.trials(search)
        if len(so_far) < trials:
            return []
        last_trial = so_far[trials - 1]
        fresh = [run for run in self.of(search) if run.role == FRESH and run.number == trials]
        return [run for run in fresh if _can_follow(run, last_trial)]

    def add(self, proposals: Sequence[Proposal]) -> None:
        """Write them down. Each is read back from its text, just as a later command would."""
        for one in proposals:
            refused = f"# refused {json.dumps(one.refusal)}: " if one.refusal else ""
            origin = f"search {one.search.number}, {one.role} {one.number}"
            origin += f", from {one.search.contender.ranges_text}"
            self._read(f"{refused}{one.line(self.path.parent)}  # {origin}")
        self.save()

    def forget(self, contenders: Collection[Contender] | None) -> None:
        """Drop these contenders' lines, or with None the whole file's. old/ keeps them."""
        kept = []
        dropped = []
        for line in self._lines:
            if contenders is None or line.owner in contenders:
                dropped.append(line.text)
            else:
                kept.append(line.text)
        if dropped:
            old = self.path.parent / "old" / self.path.name
            old.parent.mkdir(exist_ok=True)
            earlier = read_text(old) if old.exists() else ""
            write_atomically(old, (earlier + "\n".join(dropped) + "\n").encode())
        self._lines = []
        self._by_search = {}
        for text in kept:
            self._read(text)
        self.save()

    def save(self) -> None:
        header = [f"# objective: {self.objective}"] if self.objective else []
        lines = header + [line.text for line in self._lines]
        write_atomically(self.path, "".join(f"{line}\n" for line in lines).encode())

    def _read(self, text: str) -> None:
        if match := _OBJECTIVE.fullmatch(text):
            self.objective = Objective(match[2], match[1] == "maximise")
        elif match := _PROPOSAL.fullmatch(text):
            self._read_proposal(match)
        elif text.startswith("#"):
            self._lines.append(_Line(text, None))
        elif text:
            raise ValueError(text)

    def _read_proposal(self, match: re.Match[str]) -> None:
        script, *words = shlex.split(match["command"])
        _, searched = split_off_ranges(typed_words(match["ranges"]))
        owner = self._owner(Path(script).name, words, searched)
        role = match["role"]
        number = int(match["number"])
        depends_on_results = role == FRESH or number > FIRST_ROUND
        self._lines.append(_Line(match[0], owner, depends_on_results))
        if owner:
            values = dict(flags_in(words))
            point = {flag: span.value_of(values[flag][0]) for flag, span in owner.ranges.items()}
            search = Search(owner, int(match["search"]))
            seed = int(values["seed"][0])
            refusal = json.loads(match["refusal"] or '""')
            proposal = Proposal(search, role, number, point, seed, refusal, searched)
            self._by_search.setdefault(search, []).append(proposal)

    def _owner(self, script: str, words: list[str], searched: Ranges) -> Contender | None:
        """The contender with this line's fixed flags and its ranges, or else with wider ranges."""
        fixed = fixed_values(words, leave_out=[*searched, "seed"])
        wide_enough = [
            one
            for one in self._contenders
            if (one.script.name, fixed_values(one.fixed)) == (script, fixed)
            and _covers(one.ranges, searched)
        ]
        exact = [one for one in wide_enough if _covers(searched, one.ranges)]
        return next(iter(exact + wide_enough), None)


def _can_follow(later: Proposal, earlier: Proposal) -> bool:
    """Within one search, the ranges may widen, but they never narrow."""
    return _covers(later.ranges_then, earlier.ranges_then)


def _covers(wide: Ranges, narrow: Ranges) -> bool:
    return wide.keys() == narrow.keys() and all(wide[flag].covers(narrow[flag]) for flag in wide)
