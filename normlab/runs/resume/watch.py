"""Watch the variables that no checkpoint holds, and tell when a resume has lost one.

The rule is that a resume must bring each variable that the loop has changed to the same value by
the end of its stretch. One that every step sets anew passes by itself, and a lost counter does not.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from normlab.runs.resume import clocks, reach, temporaries
from normlab.runs.resume.fingerprint import LEFT_OUT
from normlab.runs.resume.parts import LoopParts
from normlab.runs.resume.reach import Look, Scope, Variable

Place = tuple[str, str]  # the title of a scope, and the name of a variable or of its attribute
Changes = dict[str, Any]  # as a checkpoint holds them
_UNSET = b"unset"  # in place of the fingerprint of what does not exist


class Watch:
    def __init__(self, parts: LoopParts, readings: clocks.Readings) -> None:
        """The loop is about to take its first step, and no part has been restored yet."""
        self._parts, self._readings = parts, readings
        self._first: Look = {}  # each scope as it was when we first saw it
        self._before: Look = {}  # as the latest stretch began
        self._latest: Look = {}
        self._step_count = 0  # of this process
        # What the steps are drawn through, each with that count when it was found.
        self._iterators: list[tuple[Any, int]] = []
        self._steps = reach.frame_of_steps()
        self._call_sites: set[tuple[int, ...]] = set()
        self.follow_the_loop()
        self._latest = dict(self._first)

    def follow_the_loop(self) -> None:
        """A loop in phases may draw its next step from a new place, which has new variables."""
        self._step_count += 1
        call_site = reach.call_site(self._steps)
        if call_site in self._call_sites:
            return
        self._call_sites.add(call_site)
        known = {id(iterator) for iterator, _ in self._iterators}
        for iterator in reach.iterators_around_steps():
            if id(iterator) not in known:
                self._iterators.append((iterator, self._step_count))
        self._take_a_look()

    def look(self) -> None:
        """Take a look at the end of a stretch. The methods below speak of the latest one."""
        self._before, self._latest = self._latest, self._take_a_look()

    def changes(self) -> Changes:
        """What a resume must reproduce."""
        fingerprints, may_be_unset = {}, []
        for change in self._changes():
            for name in change.names:
                fingerprints[change.title, name] = change.now.fingerprints.get(name, _UNSET).hex()
                if change.may_be_unset():
                    may_be_unset.append((change.title, name))
        return {"fingerprints": fingerprints, "may be unset": may_be_unset}

    def differences(self, then: Changes) -> list[str]:
        """The names of what this resume holds differently from the run that made those changes."""
        now: dict[Place, str] = {}
        for title, scope in self._latest.items():
            for variable in scope.variables.values():
                now |= {(title, name): one.hex() for name, one in variable.fingerprints.items()}

        differing = []
        for place, expected in then["fingerprints"].items():
            is_excused = place not in now and place in then["may be unset"]
            if now.get(place, _UNSET.hex()) != expected and not is_excused:
                differing.append(place)
        here = self.changes()
        for place in here["fingerprints"]:  # the earlier run may have left it as it was
            if place not in then["fingerprints"] and place not in here["may be unset"]:
                differing.append(place)
        return _most_exact([name for _, name in differing])

    def unsaved(self) -> tuple[list[str], list[str]]:
        """The names of what a resume would lose, and of what it might: only a resume can tell."""
        surely, perhaps = [], []
        for change in self._changes():
            if change.now.may_be_saved or change.scope.has_state_dict:
                continue
            if change.is_carried():
                surely += change.names
            elif change.first:
                perhaps += change.names
        return _most_exact(surely), _most_exact(perhaps)

    def _take_a_look(self) -> Look:
        looker = reach.Looker(reach.loop_frames(), self._parts.saved(), self._readings)
        look = looker.look([(one, self._step_count - at) for one, at in self._iterators])
        self._first = look | self._first
        return look

    def _changes(self) -> Iterator["_Change"]:
        for title, scope in self._latest.items():
            first_scope = self._first[title]
            scope_before = self._before.get(title, first_scope)
            for name, now in scope.variables.items():
                first = first_scope.variables.get(name)
                change = _Change(title, scope, name, first, scope_before.variables.get(name), now)
                if change.names:
                    yield change


@dataclass(frozen=True)
class _Change:
    """A variable as it is now, and as it was."""

    title: str
    scope: Scope
    name: str
    first: Variable | None  # as the loop began, or None if the loop has made it
    before: Variable | None  # as the latest stretch began
    now: Variable

    @property
    def names(self) -> list[str]:
        """The variable's own name, or those of its attributes that have changed."""
        first = self.first.fingerprints if self.first else {}
        now = dict.fromkeys(first, _UNSET) | self.now.fingerprints
        return [name for name in now if now[name] not in (first.get(name), LEFT_OUT)]

    def may_be_unset(self) -> bool:
        """A resume may lack a local that the loop has made, since to read it raises an error.

        `Checkpoints.blame` then starts the run again.
        """
        frame = self.scope.frame
        if self.first or not frame:
            return False
        return not temporaries.asks_which_locals_exist(frame.f_code)

    def is_carried(self) -> bool:
        """Whether it plainly holds more than the latest step has put in it."""
        first, before, now, frame = self.first, self.before, self.now, self.scope.frame
        if first is None:  # a part's attribute turns up here once it holds what cannot be saved
            is_substantial = now.is_meant_as_state or any(now.lengths.values())
            return self.scope.is_of_a_part and is_substantial
        if before is None:
            return False
        if frame and self.name in frame.f_code.co_varnames and now.identity != first.identity:
            return self.name in temporaries.needed_by_later_steps(frame)
        has_stood_still = now.fingerprints == before.fingerprints
        keeps_growing = any(
            first.lengths.get(name, 0) < before.lengths.get(name, 0) < length
            for name, length in now.lengths.items()
            if now.fingerprints[name] != before.fingerprints.get(name)
        )
        return has_stood_still or keeps_growing or now.is_meant_as_state


def _most_exact(names: list[str]) -> list[str]:
    """Each name once, and not `stopper` where there is `stopper.best`."""
    owners = {name.rpartition(".")[0] for name in names}
    return [name for name in dict.fromkeys(names) if name not in owners]
