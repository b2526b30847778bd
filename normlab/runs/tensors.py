"""Files of tensors and plain values: checkpoints and weights."""

import copy
import io
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normlab.runs.files import FORMAT
from normlab.support.disk import write_atomically

_KIND = "stored as"  # the key of a dict that stands for something else
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def save(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **content}, buffer)
    write_atomically(path, buffer.getvalue())


def load(path: Path) -> dict[str, Any] | None:
    """The file's content, on the CPU. None if the file is missing, damaged or not one of ours."""
    try:
        # torch.load skips the archive's checksums, and would read flipped bits as weights.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return None
        content = torch.load(path, map_location="cpu", weights_only=True)
        return content if isinstance(content["format"], int) else None
    except Exception:  # a damaged archive can raise nearly anything
        return None


def bytes_of(tensor: Tensor) -> np.ndarray:
    """The bytes of a dense tensor's numbers, in order. They are copied only if they must be."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().flatten()
    flat = flat.as_strided([flat.numel()], [1])  # one number counts as contiguous at any stride
    return np.from_dlpack(flat.view(torch.uint8))  # `numpy()` would forbid resizing the tensor


def packed(value: Any, each_tensor: Callable[[Tensor], Tensor]) -> Any:
    """A copy that `torch.load(weights_only=True)` can open. Raises TypeError if there is none."""
    if isinstance(value, Tensor):
        return each_tensor(value)
    if isinstance(value, np.ndarray) and value.size and value.dtype.kind in "biufc":
        about = {"dtype": value.dtype.str, "shape": value.shape}
        return {_KIND: "array", "bytes": value.tobytes(), **about}
    if isinstance(value, np.ndarray | np.generic):
        return {_KIND: "numpy", "items": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, deque):
        return {_KIND: "deque", "items": packed(list(value), each_tensor), "most": value.maxlen}
    if type(value) in (dict, OrderedDict, Counter, defaultdict):
        # A `state_dict` is an OrderedDict with metadata, which a copy keeps.
        result = {} if isinstance(value, defaultdict) else copy.copy(value)
        result.clear()
        for key, member in value.items():
            result[_as_key(key)] = packed(member, each_tensor)
        return result
    if type(value) is set:
        return set(map(_as_key, value))
    if type(value) in (list, tuple):
        return type(value)(packed(one, each_tensor) for one in value)
    if type(value) not in _PLAIN:
        raise TypeError(f"a {type(value).__name__}")
    return value


def is_packed_array(value: Any) -> bool:
    return isinstance(value, dict) and value.get(_KIND) == "array"


def _as_key(key: Any) -> Any:
    """A NumPy number becomes Python's, which finds the same entry."""
    if isinstance(key, Tensor):
        raise TypeError("a dict whose keys are tensors")  # they would come back as other tensors
    if type(key) is tuple:
        return tuple(map(_as_key, key))
    return packed(key.item() if isinstance(key, np.generic) else key, Tensor.cpu)


def unpacked(value: Any, each_tensor: Callable[[Tensor], Tensor]) -> Any:
    """The value that `packed` was given."""
    if isinstance(value, Tensor):
        return each_tensor(value)
    if type(value) in (list, tuple):
        return type(value)(unpacked(one, each_tensor) for one in value)
    if not isinstance(value, dict):
        return value
    if is_packed_array(value):
        return np.frombuffer(value["bytes"], value["dtype"]).reshape(value["shape"]).copy()
    if value.get(_KIND) == "numpy":
        return np.array(value["items"], value["dtype"])[()]
    if value.get(_KIND) == "deque":
        return deque(unpacked(value["items"], each_tensor), value["most"])
    value = copy.copy(value)
    for key in value:
        value[key] = unpacked(value[key], each_tensor)
    return value
