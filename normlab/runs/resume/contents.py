"""What tensors, arrays, files, generators and tables hold, in forms that `fingerprint.py` hashes.

**Pieces** are buffers of bytes, which are hashed one after another so that nothing large is copied.
A **content** is a dict of other values, each of which then gets a fingerprint.
"""

import array as python_array
import contextlib
import gc
import marshal
import os
import warnings
from collections.abc import Iterator
from types import BuiltinMethodType, FrameType, MethodDescriptorType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from normlab.runs.tensors import bytes_of

LEFT_OUT = b""  # the fingerprint of a timing, a progress bar and all else that is not state
MARSHAL_VERSION = 2  # later ones also tell which equal values are one object

_CHUNK = 2**24  # numbers or characters, so that nothing large is ever copied whole


def of_plain(value: Any) -> bytes:
    """The fingerprint of a number or a text."""
    if not isinstance(value, str | bytes):
        return marshal.dumps(value, MARSHAL_VERSION)
    digest = xxhash.xxh3_128()
    for start in range(0, len(value) + 1, _CHUNK):
        digest.update(marshal.dumps(value[start : start + _CHUNK], MARSHAL_VERSION))
    return digest.digest()


def pieces_of_tensor(tensor: Tensor) -> Iterator[Any]:
    # A parameter that no optimiser trains may gather gradients that nothing reads.
    if tensor.is_leaf and not isinstance(tensor, nn.Parameter) and tensor.grad is not None:
        yield from pieces_of_tensor(tensor.grad)
    tensor = tensor.detach()
    if tensor.is_nested:
        for member in tensor.unbind():
            yield from pieces_of_tensor(member)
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


def pieces_of_array(array: Any) -> Iterator[Any]:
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


def of_file(file: Any) -> bytes:
    """The place in a file that is being read is state. A file that is written to is not."""
    if file.closed or file.writable() or not file.seekable():
        return LEFT_OUT
    try:
        return of_plain(file.tell())
    except OSError:  # a text file does not tell while `next` is reading it
        return of_plain(file.buffer.tell())


def content_of_generator(generator: Any) -> dict[str, Any]:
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


def content_of_table(table: Any) -> dict[str, Any]:
    """What a data frame, a series or an index of pandas holds."""
    if table.ndim == 2:
        columns = [column.to_numpy() for _, column in table.items()]
        return {"names": table.columns, "index": table.index, "columns": columns}
    return {"index": getattr(table, "index", None), "values": table.to_numpy()}


def content_kept_in_c(value: Any) -> dict[str, Any]:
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
