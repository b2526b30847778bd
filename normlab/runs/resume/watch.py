"""Watch the variables that no checkpoint holds, and tell when a resume has lost one.

The rule is that a resume must bring each variable that the loop has changed to the same value by
the end of its stretch. One that every step sets anew passes by itself, and a lost counter does not.
"""

from collections.abc import Iterator
from typing import Any

from normlab.runs.resume import clocks, reach, temporaries
from normlab.runs.resume.parts import LoopParts
from normlab.runs.resume.reach import Look, Scope, Variable

Place = tuple[str, str]  # the title of a scope, and the name of a variable or of its attribute
Changes = dict[str, Any]  # as a checkpoint holds them


class Watch:
    def __init__(self, parts: LoopParts, readings: clocks.Readings) -> None:
        """The loop is about to take its first step, and no part has been restored yet."""
        self._parts, self._readings = parts, readings
        self._first: Look = {}  # each scope as it was when we first saw it
        self._before: Look = {}
        self._latest: Look = {}
        self._iterators: list[Any] = []
        self._call_sites: set[Any] = set()
        self.follow_the_loop()
        self._latest = dict(self._first)

    def follow_the_loop(self) -> None:
        """A loop in phases may draw its next step from a new place, which has new variables."""
        frames = reach.loop_frames()
        call_site = tuple((id(frame.f_code), frame.f_lineno) for frame in frames)
        if call_site in self._call_sites:
            return
        self._call_sites.add(call_site)
        known = {id(iterator) for iterator in self._iterators}
        self._iterators += [one for one in reach.iterators_around_steps() if id(one) not in known]
        self._take_a_look()

    def look(self) -> None:
        """At the end of a stretch. The methods below speak of the latest look."""
        self._before, self._latest = self._latest, self._take_a_look()

    def changes(self) -> Changes:
        """What a resume must reproduce."""
        fingerprints, may_be_unset = {}, []
        for title, scope, name, variable in self._variables():
            for place in self._changed_places(title, name, variable):
                fingerprints[title, place] = variable.fingerprints[place].hex()
                # A resume may lack a local that the loop itself has set, since to read it would
                # raise an error. `Checkpoints.blame` then starts the run again.
                is_new = name not in self._first[title].variables
                if is_new and scope.frame and not temporaries.asks_which_locals_exist(scope.frame):
                    may_be_unset.append((title, place))
        return {"fingerprints": fingerprints, "may be unset": may_be_unset}

    def differences(self, then: Changes) -> list[str]:
        """The names of what this resume holds differently from the run that made those changes."""
        now: dict[Place, str] = {}
        for title, _, _, variable in self._variables():
            for place, fingerprint in variable.fingerprints.items():
                now[title, place] = fingerprint.hex()

        differing = []
        for place, expected in then["fingerprints"].items():
            is_excused = place not in now and place in then["may be unset"]
            if now.get(place) != expected and not is_excused:
                differing.append(place)
        changed_here = self.changes()
        for place in changed_here["fingerprints"]:
            if place not in then["fingerprints"] and place not in changed_here["may be unset"]:
                differing.append(place)
        return _most_exact([name for _, name in differing])

    def surely_unsaved(self) -> list[str]:
        """The names of what a resume would lose, as far as this run alone can show it."""
        names = []
        for title, scope, name, variable in self._variables():
            changed = self._changed_places(title, name, variable)
            if changed and not variable.may_be_saved and self._is_carried(title, scope, name):
                names += changed
        return _most_exact(names)

    def _is_carried(self, title: str, scope: Scope, name: str) -> bool:
        """Whether a variable that has changed holds more than the latest step has put in it."""
        now = scope.variables[name]
        first = self._first[title].variables.get(name)
        before = self._before.get(title, self._first[title]).variables.get(name)
        if first is None or before is None:
            return False
        is_plain_local = scope.frame and name in scope.frame.f_code.co_varnames
        if scope.frame and is_plain_local and now.identity != first.identity:
            return name in temporaries.needed_by_later_steps(scope.frame)
        has_stood_still = now.fingerprints == before.fingerprints
        keeps_growing = any(
            first.lengths.get(place, 0) < before.lengths.get(place, 0) < length
            for place, length in now.lengths.items()
            if now.fingerprints[place] != before.fingerprints.get(place)
        )
        return has_stood_still or keeps_growing or now.is_meant_as_state

    def _take_a_look(self) -> Look:
        looker = reach.Looker(reach.loop_frames(), self._parts.saved(), self._readings)
        look = looker.look(self._iterators)
        self._first = look | self._first
        return look

    def _variables(self) -> Iterator[tuple[str, Scope, str, Variable]]:
        for title, scope in self._latest.items():
            for name, variable in scope.variables.items():
                yield title, scope, name, variable

    def _changed_places(self, title: str, name: str, now: Variable) -> list[str]:
        first = self._first[title].variables.get(name)
        at_first = first.fingerprints if first else {}
        return [place for place, one in now.fingerprints.items() if one != at_first.get(place)]


def _most_exact(names: list[str]) -> list[str]:
    """Each name once, and not `stopper` where there is `stopper.best`."""
    owners = {name.rpartition(".")[0] for name in names}
    return [name for name in dict.fromkeys(names) if name not in owners]
