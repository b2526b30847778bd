"""A fingerprint is a few bytes that stand for all that a value holds, in any process.

Taking one never raises, and never changes the value.
"""

import array as python_array
import contextlib
import dataclasses
import datetime
import gc
import io
import itertools
import marshal
import numbers
import os
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import (
    BuiltinMethodType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from normlab.runs.resume import clocks
from normlab.runs.resume.objects import attributes_of, is_record, package_of
from normlab.runs.resume.parts import Saved
from normlab.runs.settings import Settings
from normlab.runs.tensors import bytes_of

LEFT_OUT = b""  # the fingerprint of a timing, a progress bar and all else that is not state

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
_CHUNK = 2**24  # numbers or characters, so that nothing large is ever copied whole
_MARSHAL_VERSION = 2  # later ones also tell which equal values are one object
_NANOSECONDS = 10**9


class Fingerprinter:
    """Takes the fingerprints of one moment, and goes through a shared object only once."""

    def __init__(
        self,
        saved: Saved,
        readings: clocks.Readings,
        is_users: Callable[[str], bool],
        meet_code: Callable[[Any], dict[str, Any]],
    ) -> None:
        """`is_users` is given a module's name.

        `meet_code` is given each function, class and module of the user's that turns up, since
        these lead to more variables. It returns what belongs to that object alone.
        """
        self._saved, self._readings = saved, readings
        self._is_users, self._meet_code = is_users, meet_code
        # Each value stays here beside its fingerprint, so that no other can take its id.
        self._known: dict[tuple[int, bool], tuple[Any, bytes]] = {}
        self._depth = 0

    def of(self, value: Any, name: str = "", is_in_timer: bool = False) -> bytes:
        """`name` is that of the value's variable, attribute or key."""
        if self._is_timing(value, name, is_in_timer):
            return LEFT_OUT
        if type(value) in _PLAIN:
            return _of_plain(value)
        is_in_timer = is_in_timer or is_timer(value, name)
        key = id(value), is_in_timer
        if key in self._known:
            return self._known[key][1]
        fingerprint = _of_plain(type(value).__name__)
        self._known[key] = value, fingerprint  # for now, in case it holds itself
        if self._depth < _MOST_DEPTH:
            self._depth += 1
            with contextlib.suppress(Exception):  # a library's object may raise anything
                fingerprint = self._of_object(value, is_in_timer)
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

    def _is_timing(self, value: Any, name: str, is_in_timer: bool) -> bool:
        kind = type(value)
        if kind is int and _NANOSECONDS < value < 2**63:
            return self._readings.is_reading(name, value / _NANOSECONDS)
        if kind is int and is_in_timer and name in clocks.COUNTS:
            return True
        if kind is datetime.datetime:
            with contextlib.suppress(ValueError, OverflowError):
                return self._readings.is_reading(name, value.timestamp())
        if kind is datetime.timedelta:
            return True
        if not issubclass(kind, float):
            return False
        return is_in_timer or clocks.names_a_clock(name) or self._readings.is_reading(name, value)

    def _of_object(self, value: Any, is_in_timer: bool) -> bytes:
        if self.is_left_out(value) or self._saved.is_iterator_of_a_part(value):
            return LEFT_OUT
        if place := self._saved.place_of(value):
            return _of_plain(place)
        if isinstance(value, io.IOBase):
            return _of_file(value)
        digest = xxhash.xxh3_128(type(value).__name__.encode())
        for piece in self._pieces(value, is_in_timer):
            digest.update(piece)
        return digest.digest()

    def _pieces(self, value: Any, is_in_timer: bool) -> Iterator[Any]:
        """Buffers that together stand for the value's content."""
        if isinstance(value, Tensor):
            yield from _pieces_of_tensor(value)
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            yield from _pieces_of_array(value)
        elif isinstance(value, set | frozenset):
            yield from sorted(self.of(member, "", is_in_timer) for member in value)
        elif isinstance(value, list | tuple | deque) and not hasattr(value, "_fields"):
            yield from self._pieces_of_sequence(value, is_in_timer)
        elif isinstance(value, dict):
            yield from self._pieces_of_mapping(value, is_in_timer)
        else:
            yield from self._pieces_of_mapping(self._content_of(value), is_in_timer)
            return
        if self._is_users(type(value).__module__):  # a subclass, which may hold more
            yield from self._pieces_of_mapping(self.attributes_to_see(value), is_in_timer)

    def _pieces_of_sequence(self, members: Iterable[Any], is_in_timer: bool) -> Iterator[bytes]:
        if not is_in_timer and _is_plain_throughout(members):
            yield marshal.dumps(list(members), _MARSHAL_VERSION)  # many times quicker
        else:
            yield b"".join([self.of(member, "", is_in_timer) for member in members])

    def _pieces_of_mapping(self, mapping: Mapping[Any, Any], is_in_timer: bool) -> Iterator[bytes]:
        if len(mapping) > _MOST_NAMED_ENTRIES and not is_in_timer:
            yield self.of([list(mapping.keys()), list(mapping.values())])
            return
        for key, member in list(mapping.items()):
            name = key if isinstance(key, str) else ""
            fingerprint = self.of(member, name, is_in_timer)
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
                return _content_of_generator(value)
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
            return _content_of_table(value)
        return self.attributes_to_see(value) | _content_kept_in_c(value)

    def _content_of_code(self, code: FunctionType | type | ModuleType) -> dict[str, Any]:
        if isinstance(code, ModuleType):
            module = name = code.__name__
        else:
            module, name = str(code.__module__), code.__qualname__
        if isinstance(code, FunctionType):  # a decorator's wrapper borrows its `__module__`
            module = code.__globals__.get("__name__", "")
        content = {"name": name, "wrapped": vars(code).get("__wrapped__")}
        return content | self._meet_code(code) if self._is_users(module) else content

    def attributes_to_see(self, value: Any) -> dict[str, Any]:
        """A library keeps caches and counters in private attributes, so those are mostly hidden."""
        kind, attributes = type(value), attributes_of(value)
        if self._is_users(kind.__module__) or is_record(kind):
            self.of(kind)  # to meet the class
            return attributes
        if hasattr(kind, "state_dict") or hasattr(kind, "__next__"):
            return attributes
        return {
            name: attribute
            for name, attribute in attributes.items()
            if not name.startswith("_") or name == "__wrapped__"
        }


def is_timer(value: Any, name: str) -> bool:
    """Whether all the floats in the value are timings, as its name or its class's name says."""
    return clocks.names_a_timer(name) or clocks.names_a_timer(type(value).__name__)


def _is_plain_throughout(members: Iterable[Any], depth: int = 3) -> bool:
    """Whether these are numbers and text, or lists and tuples of nothing else."""
    kinds = set(map(type, members))
    if depth and kinds and kinds <= {list, tuple}:
        return _is_plain_throughout(list(itertools.chain.from_iterable(members)), depth - 1)
    return kinds <= _PLAIN


def _of_plain(value: Any) -> bytes:
    if not isinstance(value, str | bytes):
        return marshal.dumps(value, _MARSHAL_VERSION)
    digest = xxhash.xxh3_128()
    for start in range(0, len(value) + 1, _CHUNK):
        digest.update(marshal.dumps(value[start : start + _CHUNK], _MARSHAL_VERSION))
    return digest.digest()


def _is_bystander(kind: type) -> bool:
    return any(package_of(base.__module__) in _BYSTANDERS for base in kind.__mro__)


def _pieces_of_tensor(tensor: Tensor) -> Iterator[Any]:
    # A parameter that no optimiser trains may gather gradients that nothing reads.
    if tensor.is_leaf and not isinstance(tensor, nn.Parameter) and tensor.grad is not None:
        yield from _pieces_of_tensor(tensor.grad)
    tensor = tensor.detach()
    if tensor.is_nested:
        for member in tensor.unbind():
            yield from _pieces_of_tensor(member)
        return
    yield f"{tensor.dtype} {tensor.shape}".encode()
    if tensor.is_meta:
        return
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        yield bytes_of(sparse.indices())
        yield bytes_of(sparse.values())
    else:
        yield from map(bytes_of, _chunks(tensor.dequantize() if tensor.is_quantized else tensor))


def _pieces_of_array(array: Any) -> Iterator[Any]:
    yield f"{array.dtype.str} {array.shape}".encode()
    if isinstance(array, np.ma.MaskedArray):
        yield np.ma.getmaskarray(array).tobytes()
    if isinstance(array, np.memmap) and array.mode == "r":
        # The loop cannot write to it, and it may be far larger than the memory.
        yield os.path.basename(array.filename or "").encode() + array.flat[:1024].tobytes()
        return
    array = np.asarray(array)
    for chunk in _chunks(array.T if array.flags.f_contiguous else array):
        yield np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)


def _chunks(array: Any) -> Iterator[Any]:
    """Slices of a tensor or array that hold all its numbers, in order."""
    count = array.numel() if isinstance(array, Tensor) else array.size
    if count <= _CHUNK:
        yield array
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        half = len(array) // 2
        yield from _chunks(array[:half])
        yield from _chunks(array[half:])


def _of_file(file: Any) -> bytes:
    """The place in a file that is being read is state. A file that is written to is not."""
    if file.closed or file.writable() or not file.seekable():
        return LEFT_OUT
    try:
        return _of_plain(file.tell())
    except OSError:  # a text file does not tell while `next` is reading it
        return _of_plain(file.buffer.tell())


def _content_of_generator(generator: Any) -> dict[str, Any]:
    if generator.gi_running:  # so it is `run.steps`, or its frame is among the loop's own
        return {}
    if generator.gi_frame is None:
        return {"has ended": True}
    # Only the garbage collector can list the iterators of the generator's own loops.
    referents = gc.get_referents(generator)
    inside = [one for one in referents if one is not None and not isinstance(one, FrameType)]
    # A generator that only passes a part's items on holds no more than it did before it began.
    is_at_own_yield = generator.gi_suspended and generator.gi_yieldfrom is None
    return {"inside": inside, "place": generator.gi_frame.f_lasti if is_at_own_yield else None}


def _content_of_table(table: Any) -> dict[str, Any]:
    """Of pandas: a data frame, a series or an index."""
    if table.ndim == 2:
        columns = [column.to_numpy() for _, column in table.items()]
        return {"names": table.columns, "index": table.index, "columns": columns}
    return {"index": getattr(table, "index", None), "values": table.to_numpy()}


def _content_kept_in_c(value: Any) -> dict[str, Any]:
    """Types such as `bytearray`, `zip` and `partial` show what they hold only to pickle."""
    if isinstance(value, BuiltinMethodType):  # as `scores.append`
        return {"name": value.__name__, "object": value.__self__}
    if isinstance(value, python_array.array | memoryview):
        return {"bytes": value.tobytes()}
    reduce = type(value).__reduce__
    if isinstance(reduce, MethodDescriptorType) and reduce is not object.__reduce__:
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(TypeError):
            return {"reduced": reduce(value)}
    return {}
