"""Watch the variables that no checkpoint holds, and tell when a resume has lost one.

The rule is that a resume must bring each variable that the loop has changed to the same value by
the end of its stretch. One that every step sets anew passes by itself, and a lost counter does not.

The watch takes a look at all variables as the loop begins, and at the end of each stretch. It has
two uses. `changes` and `differences` test a resume. `unsaved` warns the user before any stop.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from normlab.runs.resume import clocks, frames, temporaries
from normlab.runs.resume.contents import LEFT_OUT
from normlab.runs.resume.parts import LoopParts
from normlab.runs.resume.reach import Look, Looker, Scope, Variable

Place = tuple[str, str]  # the title of a scope, and the name of a variable or of its attribute
Changes = dict[str, Any]  # as a checkpoint holds them
_UNSET = b"unset"  # in place of the fingerprint of what does not exist


class Watch:
    def __init__(self, parts: LoopParts, readings: clocks.Readings) -> None:
        """The loop is about to take its first step, and no part has been restored yet."""
        self._parts = parts
        self._readings = readings
        self._first: Look = {}  # each scope as it was when we first saw it
        self._before: Look = {}  # as the latest stretch began
        self._latest: Look = {}  # as it ended
        self._step_count = 0  # of this process
        # Each `zip` or the like that draws the steps, with the step count at which it was found.
        self._iterators: list[tuple[Any, int]] = []
        self._steps_frame = frames.frame_of_steps()
        self._call_sites: set[tuple[int, ...]] = set()
        self.follow_the_loop()
        self._latest = dict(self._first)

    def follow_the_loop(self) -> None:
        """Called at each step. A new line may draw it, as in a second phase, with new variables."""
        self._step_count += 1
        call_site = frames.call_site(self._steps_frame)
        if call_site in self._call_sites:
            return
        self._call_sites.add(call_site)
        known = {id(iterator) for iterator, _ in self._iterators}
        for iterator in frames.iterators_around_steps():
            if id(iterator) not in known:
                self._iterators.append((iterator, self._step_count))
        self._remember_new_scopes(self._take_a_look())

    def end_stretch(self) -> None:
        """Take a look. The methods below compare it with the earlier ones."""
        self._before = self._latest
        self._latest = self._take_a_look()
        self._remember_new_scopes(self._latest)

    def changes(self) -> Changes:
        """What a resume must reproduce: the fingerprint of all that differs from the first look."""
        fingerprints = {}
        may_be_unset = []
        for change in self._changes():
            for name in change.names:
                fingerprints[change.title, name] = change.now.fingerprints.get(name, _UNSET).hex()
                if change.may_be_unset():
                    may_be_unset.append((change.title, name))
        return {"fingerprints": fingerprints, "may be unset": may_be_unset}

    def differences(self, then: Changes) -> list[str]:
        """The names of what this resume holds differently from the run that made those changes."""
        places = self._not_reproduced(then) + self._changed_only_here(then)
        return _most_exact([name for _title, name in places])

    def unsaved(self) -> tuple[list[str], list[str]]:
        """The names of what a resume would surely lose, and of what it might lose."""
        surely = []
        perhaps = []
        for change in self._changes():
            if change.now.may_be_saved or change.scope.has_state_dict:
                continue
            if change.would_surely_be_lost():
                surely += change.names
            elif change.first:
                perhaps += change.names
        return _most_exact(surely), _most_exact(perhaps)

    def _not_reproduced(self, then: Changes) -> list[Place]:
        """What the stopped run had changed, and this resume has not brought to the same value."""
        now: dict[Place, str] = {}
        for title, scope in self._latest.items():
            for variable in scope.variables.values():
                for name, fingerprint in variable.fingerprints.items():
                    now[title, name] = fingerprint.hex()

        places = []
        for place, expected in then["fingerprints"].items():
            is_excused = place not in now and place in then["may be unset"]
            if now.get(place, _UNSET.hex()) != expected and not is_excused:
                places.append(place)
        return places

    def _changed_only_here(self, then: Changes) -> list[Place]:
        """What this resume has changed, though the stopped run had left it as it was at first."""
        here = self.changes()
        return [
            place
            for place in here["fingerprints"]
            if place not in then["fingerprints"] and place not in here["may be unset"]
        ]

    def _take_a_look(self) -> Look:
        looker = Looker(frames.loop_frames(), self._parts.saved_objects(), self._readings)
        return looker.look([(one, self._step_count - found) for one, found in self._iterators])

    def _remember_new_scopes(self, look: Look) -> None:
        self._first = look | self._first

    def _changes(self) -> Iterator["_Change"]:
        for title, scope in self._latest.items():
            first_scope = self._first[title]
            scope_before = self._before.get(title, first_scope)
            for name, now in scope.variables.items():
                first = first_scope.variables.get(name)
                before = scope_before.variables.get(name)
                change = _Change(title, scope, name, first, before, now)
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
        latest = dict.fromkeys(first, _UNSET) | self.now.fingerprints
        return [
            name
            for name, fingerprint in latest.items()
            if fingerprint != first.get(name) and fingerprint != LEFT_OUT
        ]

    def may_be_unset(self) -> bool:
        """Whether a resume may lack this variable, as it may a local that the loop has made.

        That is safe because to read such a local raises an error, upon which the run starts again.
        """
        frame = self.scope.frame
        if self.first or not frame:
            return False
        return not temporaries.asks_which_locals_exist(frame.f_code)

    def would_surely_be_lost(self) -> bool:
        """Whether the variable plainly holds more than a resume's one stretch could put back.

        This decides the early warning. It also judges a resume from version 0.3, whose checkpoints
        have no fingerprints.
        """
        if self.first is None:
            # The loop has made it, so it is mostly a temporary. But not if it is an attribute of a
            # part that has come to hold what cannot be saved, as `stopper.best_model` may.
            is_substantial = self.now.is_meant_as_state or any(self.now.lengths.values())
            return self.scope.is_of_a_part and is_substantial
        if self.before is None:
            return False

        frame = self.scope.frame
        is_reassigned = self.now.identity != self.first.identity
        if frame and self.name in frame.f_code.co_varnames and is_reassigned:
            return self.name in temporaries.needed_by_later_steps(frame)  # as `best` is

        if self.now.fingerprints == self.before.fingerprints:
            # Only an earlier stretch changed it, so to repeat this one cannot bring it back.
            return True
        if _keeps_growing(self.first, self.before, self.now):
            return True  # such as a list of scores
        return self.now.is_meant_as_state  # such as a second model


def _keeps_growing(first: Variable, before: Variable, now: Variable) -> bool:
    """Whether a list or the like has been longer at each of these three looks."""
    for name, length in now.lengths.items():
        has_changed = now.fingerprints[name] != before.fingerprints.get(name)
        if has_changed and first.lengths.get(name, 0) < before.lengths.get(name, 0) < length:
            return True
    return False


def _most_exact(names: list[str]) -> list[str]:
    """Each name once, and not `stopper` where there is `stopper.best`."""
    owners = {name.rpartition(".")[0] for name in names}
    return [name for name in dict.fromkeys(names) if name not in owners]
