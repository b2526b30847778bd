"""Read the checkpoints of earlier releases, which hold no fingerprints."""

import ast
import itertools
import re
import zlib
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from normlab.runs.resume import clocks, frames, proof
from normlab.runs.resume.objects import is_users_module
from normlab.runs.resume.state import State
from normlab.runs.tensors import is_packed_array, unpacked

# Version 0.3 hashed with these. With others, none of its proofs would hold.
_TIMING_WORDS = clocks.TIMING_WORDS - {"timing", "stopwatch", "latency", "sps", "fps"}
_SAMPLE_SIZE = 32
_SAMPLE_DEPTH = 4


def in_todays_form(state: State) -> State:
    """A checkpoint of any version, with the keys that today's has."""
    if "on_device" not in state:  # version 0.1
        if "random" in state:
            state["random"]["device"] = state["random"].pop("cuda")
        # nGPT's losses since its last row, which are now a part.
        state["parts"]["this_epoch"] = state["memo"].pop("this_epoch", [])
    if later := state.pop("one_step_later", None):  # version 0.2
        by = ast.literal_eval(later["by"])
        state["proof"] = {"step": state["step"] + 1, proof.TENSORS: later["hash"], "by": by}
    return {"on_device": [], "gradients": {}, "training": {}, "kept": [], "seconds": 0} | state


def observed_as_by_version_0_3(then: proof.Proof, states: State) -> proof.Proof:
    """Observe today's loop as version 0.3 did, to compare it with a proof of that version.

    Such a proof holds a sample of each object that the stretch changed, under the object's name.
    """
    numbers = proof.hash_of_numbers(_with_arrays_as_lists(states), _named_a_timing_in_0_3)
    observed: proof.Proof = {"the numbers in the parts and the outcome": numbers}
    for frame in frames.loop_frames():
        if not is_users_module(frame.f_globals.get("__name__", "")):
            continue
        for name in {*frame.f_locals, *frame.f_code.co_names}:
            value = frame.f_locals.get(name, frame.f_globals.get(name))
            if f"`{name}`" in then and not isinstance(value, int | float | None):
                sample = _sample(value, _SAMPLE_DEPTH)
                observed[f"`{name}`"] = zlib.crc32(repr(sample).encode())
    return observed


def _with_arrays_as_lists(value: Any) -> Any:
    if is_packed_array(value):
        return {"items": unpacked(value, Tensor.cpu).tolist()}
    if isinstance(value, dict):
        return {key: _with_arrays_as_lists(member) for key, member in value.items()}
    return list(map(_with_arrays_as_lists, value)) if isinstance(value, list | tuple) else value


def _named_a_timing_in_0_3(name: str, _: object = None) -> bool:
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    return any(word in _TIMING_WORDS or word.removesuffix("s") in _TIMING_WORDS for word in words)


def _sample(value: Any, depth: int) -> Any:
    """A few of the value's numbers."""
    if isinstance(value, int | float | np.number):
        return value
    if isinstance(value, Tensor):
        is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_meta
        if not is_plain or value.layout != torch.strided:
            return None
        value = value.detach()
    if isinstance(value, Tensor | np.ndarray):
        corner = value[(slice(4),) * min(value.ndim, 3)].flatten()[:_SAMPLE_SIZE]
        return _sample(corner.tolist(), 1)
    if not depth:
        return None
    if isinstance(value, list | tuple | deque):
        latest = itertools.islice(reversed(value), _SAMPLE_SIZE)
        return len(value), [_sample(member, depth - 1) for member in latest]
    if isinstance(value, dict):
        latest = itertools.islice(reversed(value.items()), _SAMPLE_SIZE)
        return [
            _sample(one, depth - 1) for key, one in latest if not _named_a_timing_in_0_3(str(key))
        ]
    if not hasattr(value, "__dict__"):
        return None
    state = value.state_dict() if isinstance(value, nn.Module | Optimizer) else {}
    if is_users_module(type(value).__module__):
        state = state | {key: one for key, one in vars(value).items() if not key.startswith("_")}
    return _sample(state, depth)
