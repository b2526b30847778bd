"""A fingerprint is a few bytes that stand for all that a value holds, in any process.

Taking one never raises, and never changes the value.
"""

import contextlib
import dataclasses
import datetime
import io
import itertools
import marshal
import numbers
import os
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import (
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from normlab.runs.resume import clocks, contents
from normlab.runs.resume.contents import LEFT_OUT
from normlab.runs.resume.objects import attributes_of, only_holds_attributes, package_of
from normlab.runs.resume.saved import SavedObjects
from normlab.runs.settings import Settings

# The objects of these packages show, record or schedule the work, and no result depends on them.
_BYSTANDERS = {
    *("tqdm", "rich", "logging", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX"),
    *("matplotlib", "IPython", "ipykernel", "ipywidgets", "psutil"),
    *("threading", "_thread", "multiprocessing", "concurrent", "subprocess", "socket"),
    *("accelerate", "numba", "triton"),
}
_PLAIN = {type(None), bool, int, float, complex, str, bytes}
_MOST_NAMED_ENTRIES = 1000  # a larger dict is data, whose keys name no timings
_MOST_DEPTH = 100  # of objects within objects, which Python's stack must hold
_NANOSECONDS = 10**9


class Fingerprinter:
    """Takes the fingerprints of one moment, and goes through a shared object only once."""

    def __init__(
        self,
        saved: SavedObjects,
        readings: clocks.Readings,
        is_users: Callable[[str], bool],
        meet_code: Callable[[Any], dict[str, Any]],
    ) -> None:
        """`is_users` is given a module's name.

        `meet_code` is given each function, class and module of the user's that turns up, since
        these lead to more variables. It returns what belongs to that object alone.
        """
        self._saved = saved
        self._readings = readings
        self._is_users = is_users
        self._meet_code = meet_code
        # Each value stays here beside its fingerprint, so that no other can take its id.
        self._known: dict[tuple[int, bool], tuple[Any, bytes]] = {}
        self._depth = 0

    def of(self, value: Any, name: str = "", among_timings: bool = False) -> bytes:
        """The value's fingerprint. `name` is that of its variable, attribute or key.

        `among_timings` says that it lies in something like `step_times`, all of whose floats are
        timings.
        """
        if self._is_timing(value, name, among_timings):
            return LEFT_OUT
        if type(value) in _PLAIN:
            return contents.of_plain(value)
        among_timings = among_timings or holds_timings(value, name)
        key = id(value), among_timings
        if key in self._known:
            return self._known[key][1]
        fingerprint = contents.of_plain(type(value).__name__)
        self._known[key] = value, fingerprint  # for now, in case it holds itself
        if self._depth < _MOST_DEPTH:
            self._depth += 1
            with contextlib.suppress(Exception):  # a library's object may raise anything
                fingerprint = self._of_object(value, among_timings)
            self._depth -= 1
        self._known[key] = value, fingerprint
        return fingerprint

    def is_left_out(self, value: Any) -> bool:
        """Whether the value is a bystander, or an object of ours that holds none of the user's."""
        kind = type(value)
        if issubclass(kind, Settings) or _is_bystander(kind):
            return True
        may_hold_the_users = issubclass(kind, nn.Module | tuple) or dataclasses.is_dataclass(kind)
        return package_of(kind.__module__) == "normlab" and not may_hold_the_users

    def _is_timing(self, value: Any, name: str, among_timings: bool) -> bool:
        kind = type(value)
        if kind is int and _NANOSECONDS < value < 2**63:
            return self._readings.is_reading(name, value / _NANOSECONDS)
        if kind is int and among_timings and name in clocks.COUNTS:
            return True
        if kind is datetime.datetime:
            with contextlib.suppress(ValueError, OverflowError):
                return self._readings.is_reading(name, value.timestamp())
        if kind is datetime.timedelta:
            return True
        if not issubclass(kind, float):
            return False
        return (
            among_timings or clocks.names_a_timing(name) or self._readings.is_reading(name, value)
        )

    def _of_object(self, value: Any, among_timings: bool) -> bytes:
        if self.is_left_out(value) or self._saved.is_iterator_of_a_part(value):
            return LEFT_OUT
        if place := self._saved.place_of(value):  # the proof covers what a checkpoint holds
            return contents.of_plain(place)
        if isinstance(value, io.IOBase):
            return contents.of_file(value)
        digest = xxhash.xxh3_128(type(value).__name__.encode())
        for piece in self._pieces(value, among_timings):
            digest.update(piece)
        return digest.digest()

    def _pieces(self, value: Any, among_timings: bool) -> Iterator[Any]:
        """Buffers that together stand for the value's content."""
        if isinstance(value, Tensor):
            yield from contents.pieces_of_tensor(value)
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            yield from contents.pieces_of_array(value)
        elif isinstance(value, set | frozenset):
            yield from sorted(self.of(member, "", among_timings) for member in value)
        elif isinstance(value, list | tuple | deque) and not hasattr(value, "_fields"):
            yield from self._pieces_of_sequence(value, among_timings)
        elif isinstance(value, dict):
            yield from self._pieces_of_mapping(value, among_timings)
        else:
            yield from self._pieces_of_mapping(self._content_of(value), among_timings)
            return
        if self._is_users(type(value).__module__):  # a subclass, which may hold more
            yield from self._pieces_of_mapping(self.attributes_to_see(value), among_timings)

    def _pieces_of_sequence(self, members: Iterable[Any], among_timings: bool) -> Iterator[bytes]:
        if not among_timings and _is_plain_throughout(members):
            yield marshal.dumps(list(members), contents.MARSHAL_VERSION)  # many times quicker
        else:
            yield b"".join([self.of(member, "", among_timings) for member in members])

    def _pieces_of_mapping(
        self, mapping: Mapping[Any, Any], among_timings: bool
    ) -> Iterator[bytes]:
        if len(mapping) > _MOST_NAMED_ENTRIES and not among_timings:
            yield self.of([list(mapping.keys()), list(mapping.values())])
            return
        for key, member in list(mapping.items()):
            name = key if isinstance(key, str) else ""
            fingerprint = self.of(member, name, among_timings)
            if fingerprint != LEFT_OUT:
                yield self.of(key) + fingerprint

    def _content_of(self, value: Any) -> dict[str, Any]:
        """What any other object holds, in forms that have a fingerprint."""
        match value:
            case FunctionType() | type() | ModuleType():
                return self._content_of_code(value)
            case MethodType():
                return {"function": value.__func__, "object": value.__self__}
            case staticmethod() | classmethod():
                return {"function": value.__func__}
            case property():
                return {"functions": [value.fget, value.fset]}
            case GeneratorType():
                return contents.content_of_generator(value)
            case torch.Generator() | np.random.RandomState():
                return {"state": value.get_state()}
            case np.random.Generator():
                seeds = value.bit_generator.seed_seq  # which count the generators that it spawns
                return {"state": value.bit_generator.state, "seeds": seeds}
            case random.Random():
                return {"state": value.getstate()}
            case np.ndarray() | np.generic():  # of Python objects
                return {"members": value.tolist()}
            case tuple():  # a named one
                return dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
            case numbers.Number() | os.PathLike() | itertools.count():
                return {"text": repr(value)}
        if package_of(type(value).__module__) == "pandas" and hasattr(value, "to_numpy"):
            return contents.content_of_table(value)
        return self.attributes_to_see(value) | contents.content_kept_in_c(value)

    def _content_of_code(self, code: FunctionType | type | ModuleType) -> dict[str, Any]:
        if isinstance(code, ModuleType):
            module = name = code.__name__
        else:
            module = str(code.__module__)
            name = code.__qualname__
        if isinstance(code, FunctionType):  # a decorator's wrapper borrows its `__module__`
            module = code.__globals__.get("__name__", "")
        content = {"name": name, "wrapped": vars(code).get("__wrapped__")}
        return content | self._meet_code(code) if self._is_users(module) else content

    def attributes_to_see(self, value: Any) -> dict[str, Any]:
        """The attributes that count toward the value's fingerprint.

        A library keeps caches in private attributes, so those count only if the object is plainly
        meant to hold state.
        """
        kind = type(value)
        attributes = attributes_of(value)
        if self._is_users(kind.__module__) or only_holds_attributes(kind):
            self.of(kind)  # so that the class's own attributes are looked at too
            return attributes
        if hasattr(kind, "state_dict") or hasattr(kind, "__next__"):
            return attributes
        return {
            name: attribute
            for name, attribute in attributes.items()
            if not name.startswith("_") or name == "__wrapped__"
        }


def holds_timings(value: Any, name: str) -> bool:
    """Whether all the floats in the value are timings, as its name or its class's name says."""
    return clocks.names_many_timings(name) or clocks.names_many_timings(type(value).__name__)


def _is_plain_throughout(members: Iterable[Any], depth: int = 3) -> bool:
    """Whether these are numbers and text, or lists and tuples of nothing else."""
    kinds = set(map(type, members))
    if depth and kinds and kinds <= {list, tuple}:
        return _is_plain_throughout(list(itertools.chain.from_iterable(members)), depth - 1)
    return kinds <= _PLAIN


def _is_bystander(kind: type) -> bool:
    return any(package_of(base.__module__) in _BYSTANDERS for base in kind.__mro__)
