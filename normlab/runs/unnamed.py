"""Sketch the objects that a loop can see, so that a proof covers those that are not its parts."""

import itertools
import sys
import zlib
from collections import deque
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from normlab.runs.proof import is_clock
from normlab.support.sources import is_installed

_SAMPLE = 32  # of a tensor's numbers or a container's members, since a dataset may be huge
_DEPTH = 4


class Unnamed:
    def __init__(self, frames: list[FrameType]) -> None:
        """It follows the names that these frames have before the first step."""
        self._names = [
            (frame, name)
            for frame in frames
            for name in {*frame.f_locals, *frame.f_code.co_names}
            if not is_clock(name) and not isinstance(_value(frame, name), int | float | None)
        ]

    def sketches(self) -> dict[str, int]:
        return {
            name: zlib.crc32(repr(_sketch(_value(frame, name), _DEPTH)).encode())
            for frame, name in self._names
        }


def _value(frame: FrameType, name: str) -> Any:
    return frame.f_locals.get(name, frame.f_globals.get(name))


def _sketch(value: Any, depth: int) -> Any:
    """Plain numbers that would be the same in another process."""
    if isinstance(value, int | float | np.number):
        return value
    if isinstance(value, Tensor):
        is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_meta
        value = value.detach() if is_plain and str(value.layout) == "torch.strided" else None
    if isinstance(value, Tensor | np.ndarray):
        corner = value[(slice(4),) * min(value.ndim, 3)].flatten()[:_SAMPLE]
        return _sketch(corner.tolist(), 1)
    if depth and isinstance(value, list | tuple | deque):
        latest = itertools.islice(reversed(value), _SAMPLE)
        return len(value), [_sketch(member, depth - 1) for member in latest]
    if depth and isinstance(value, dict):
        latest = itertools.islice(reversed(value.items()), _SAMPLE)
        return [_sketch(member, depth - 1) for key, member in latest if not is_clock(str(key))]
    if not depth or not hasattr(value, "__dict__"):
        return None
    state = value.state_dict() if isinstance(value, nn.Module | Optimizer) else {}
    if _is_users(type(value)):
        state = state | {key: one for key, one in vars(value).items() if not key.startswith("_")}
    return _sketch(state, depth)


def _is_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    is_foreign = kind.__module__.partition(".")[0] in ("builtins", "normlab")
    return not is_foreign and not is_installed(getattr(module, "__file__", None) or "")
