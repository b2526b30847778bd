"""Find the variables that a loop can reach, and take a **look**: a fingerprint of each, right now.

They are the locals of the loop's functions, the globals of the user's modules, the attributes of
the user's classes, and what the parts hold besides their saved state. A closure's variables count
toward the fingerprint of its function.
"""

import contextlib
import inspect
import itertools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from normlab.runs.resume import clocks, temporaries
from normlab.runs.resume.fingerprint import Fingerprinter, holds_timings
from normlab.runs.resume.frames import draws_the_steps, module_of, sources_of
from normlab.runs.resume.objects import is_users_module, only_holds_attributes, package_of
from normlab.runs.resume.randomness import RANDOM_GENERATORS
from normlab.runs.resume.saved import SavedObjects

_EMPTY = object()  # stands for a variable that has no value


@dataclass(frozen=True)
class Variable:
    """One variable at one moment."""

    # By the names that the user would write: its own, and `name.attribute` for an object of theirs.
    fingerprints: dict[str, bytes]
    lengths: dict[str, int]  # of the lists, sets and dicts among those
    identity: int  # the `id` of its value
    is_meant_as_state: bool  # it has a `state_dict`, or draws random numbers or a loader's batches
    may_be_saved: bool  # by the `state_dict` of a part that holds it


@dataclass
class Scope:
    """The variables of one function call, module, class or part."""

    variables: dict[str, Variable]
    frame: FrameType | None = None  # of a function call
    is_of_a_part: bool = False  # then these are its attributes, but for those known to be saved
    has_state_dict: bool = False  # whether that part has one, in which it may save them


Look = dict[str, Scope]  # by titles, such as `call of train`, that are the same in every process


class Looker:
    """Takes one look at all that the loop can reach."""

    def __init__(
        self, frames: list[FrameType], saved: SavedObjects, readings: clocks.Readings
    ) -> None:
        # The package that holds the loop counts as the user's, even if it is installed.
        calls = [frame for frame in frames if not frame.f_code.co_flags & inspect.CO_GENERATOR]
        self._loops_package = package_of(module_of(calls[0])) if calls else None
        self._verdicts: dict[str, bool] = {}  # of `_is_users`, by module
        self._frames = [frame for frame in frames if self._is_users(module_of(frame))]
        self._saved = saved
        self._fingerprinter = Fingerprinter(saved, readings, self._is_users, self._meet_code)
        # Fingerprinting a value may turn up a class or module, whose variables are looked at later.
        self._met: set[int] = set()
        self._to_look_at: deque[tuple[str, Mapping[str, Any]]] = deque()
        self._look: Look = {}
        readings.begin_a_look()

    def look(self, iterators: list[tuple[Any, int]]) -> Look:
        """`iterators` are those that the steps are drawn through, each with its steps so far."""
        for frame in reversed(self._frames):
            ignored = temporaries.temporaries(frame)
            needed = {name: one for name, one in frame.f_locals.items() if name not in ignored}
            scope = self._add(f"call of {frame.f_code.co_qualname}", needed)
            scope.frame = frame
            self._meet_globals(frame.f_globals, frame.f_code)
        # In `zip(run.steps(...), loader)` only the `zip` holds the place in the loader.
        for iterator, steps in iterators:
            # From Python 3.14 on, an `islice` does not show how far it has come.
            is_counting = type(iterator) is itertools.islice and draws_the_steps(iterator)
            state = steps if is_counting else iterator
            self._add("iterator", {f"{type(iterator).__name__}(...)": state})
        for name, part in self._saved.parts.items():
            self._add_part(name, part)
        while self._to_look_at:
            title, values = self._to_look_at.popleft()
            self._add(title, values)
        return self._look

    def _is_users(self, module: str) -> bool:
        if module not in self._verdicts:
            is_the_loops = package_of(module) == self._loops_package
            self._verdicts[module] = is_the_loops or is_users_module(module)
        return self._verdicts[module]

    def _add_part(self, name: str, part: Any) -> None:
        """Look at those attributes of a part that a checkpoint is not known to hold."""
        if name not in self._saved.attributes and not self._is_users(type(part).__module__):
            return  # a library knows what its own object must save
        attributes = self._fingerprinter.attributes_to_see(part)
        saved = self._saved.attributes.get(name, set())
        values = {f"{name}.{key}": attributes[key] for key in attributes if key not in saved}
        scope = self._add(f"part {name}", values, holds_timings(part, name))
        scope.is_of_a_part = True
        scope.has_state_dict = hasattr(type(part), "state_dict")

    def _add(self, title: str, values: Mapping[str, Any], among_timings: bool = False) -> Scope:
        while title in self._look:  # two functions or classes may share a name
            title += " again"
        scope = self._look[title] = Scope({})
        for name, value in values.items():
            scope.variables[name] = self._variable(name, value, among_timings)
        return scope

    def _variable(self, name: str, value: Any, among_timings: bool) -> Variable:
        members = {name: value}
        if self._is_compared_by_attribute(value):
            among_timings = among_timings or holds_timings(value, name)
            members[name] = type(value)
            for key, attribute in self._fingerprinter.attributes_to_see(value).items():
                members[f"{name}.{key}"] = attribute

        fingerprints = {}
        lengths = {}
        for full_name, member in members.items():
            own_name = full_name.rpartition(".")[2]
            fingerprints[full_name] = self._fingerprinter.of(member, own_name, among_timings)
            if type(member) in (list, set, dict, deque):
                lengths[full_name] = len(member)
        return Variable(
            fingerprints,
            lengths,
            identity=id(value),
            is_meant_as_state=self._is_meant_as_state(value),
            may_be_saved=self._saved.may_hold(value),
        )

    def _is_meant_as_state(self, value: Any) -> bool:
        if issubclass(type(value), RANDOM_GENERATORS) or hasattr(type(value), "state_dict"):
            return True
        return any(
            issubclass(type(source), _BaseDataLoaderIter)
            and not self._saved.is_iterator_of_a_part(source)
            for source in sources_of(value)
        )

    def _is_compared_by_attribute(self, value: Any) -> bool:
        """Whether its attributes are all that it holds, so that a note can name `stopper.best`."""
        kind = type(value)
        if self._fingerprinter.is_left_out(value) or self._saved.place_of(value):
            return False
        bases = kind.__mro__[:-1]  # all but `object`
        return only_holds_attributes(kind) or all(self._is_users(base.__module__) for base in bases)

    def _meet_code(self, code: FunctionType | type | ModuleType) -> dict[str, Any]:
        """Plan to look at the variables that this code can reach.

        Returns what counts toward the code's own fingerprint: a function's defaults and closure.
        """
        if isinstance(code, FunctionType):
            self._meet_globals(code.__globals__, code.__code__)
            own = {"defaults": [code.__defaults__, code.__kwdefaults__], "attributes": vars(code)}
            return own | dict(self._closure_of(code))
        if isinstance(code, ModuleType):
            self._meet_module(vars(code))
            return {}
        for base in code.__mro__:
            if self._is_users(base.__module__) and id(base) not in self._met:
                self._met.add(id(base))
                values = {f"{base.__name__}.{name}": one for name, one in _own(vars(base)).items()}
                self._to_look_at.append((f"class {base.__qualname__}", values))
        return {}

    def _meet_globals(self, namespace: dict[str, Any], code: CodeType) -> None:
        self._meet_module(namespace)
        for name in code.co_names:  # among which are the modules that the function itself imports
            if name in sys.modules and self._is_users(name):
                self._fingerprinter.of(sys.modules[name])  # only so that it calls `_meet_code`

    def _meet_module(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._met:
            self._met.add(id(namespace))
            # A script is called `__main__` only in some processes, and its file the same in all.
            title = Path(namespace.get("__file__") or namespace.get("__name__", "")).stem
            package = namespace.get("__package__") or ""
            title = f"{package}.{title}" if title == "__init__" else title
            self._to_look_at.append((f"module {title}", _own(namespace)))

    def _closure_of(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        """The function's closed-over variables, but for the loop's locals, which have a scope."""
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # the cell is empty
                value = cell.cell_contents
                if not any(_shares(frame, name, value) for frame in self._frames):
                    yield name, value


def _shares(frame: FrameType, name: str, value: Any) -> bool:
    is_cell = name in frame.f_code.co_cellvars or name in frame.f_code.co_freevars
    return is_cell and frame.f_locals.get(name, _EMPTY) is value


def _own(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """A namespace without what Python keeps there for itself, such as `__warningregistry__`."""
    return {
        name: value
        for name, value in list(namespace.items())
        if not name.startswith("__") or type(value) is FunctionType
    }
