"""All that a run's next step depends on, as plain values that a checkpoint can hold."""

import copy
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from normlab.support.cli import UserError, is_out_of_memory

Parts = Mapping[str, Any]  # by name; each has a `state_dict`
State = dict[str, Any]


def capture(parts: Parts, step: int, memo: dict[str, Any]) -> State:
    """A copy, which later steps leave alone."""
    generators = {
        "python": random.getstate(),
        "numpy": _plain(np.random.get_state()),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }
    states = {name: part.state_dict() for name, part in parts.items()}
    return {"step": step, "memo": _plain(memo), "parts": _plain(states), "random": generators}


def restore(parts: Parts, state: State) -> None:
    for name, part in parts.items():
        try:
            part.load_state_dict(state["parts"][name])
        except (KeyError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise edited(f"its checkpoint does not fit the {name}") from None
    if generators := state.get("random"):
        random.setstate(generators["python"])
        np.random.set_state(generators["numpy"])
        torch.set_rng_state(generators["torch"])
        if generators["cuda"] is not None:
            torch.cuda.set_rng_state(generators["cuda"])


def edited(evidence: str) -> UserError:
    return UserError(
        f"the code has changed since this run began: {evidence}. "
        "Undo the edit to go on; or use --force to start again, or another --log_dir"
    )


def _plain(value: Any) -> Any:
    """A deep copy without NumPy's types, which `torch.load(weights_only=True)` refuses."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        value = copy.copy(value)  # of the same type, and with a `state_dict`'s metadata
        for key in value:
            value[key] = _plain(value[key])
    elif type(value) in (list, tuple):
        value = type(value)(map(_plain, value))
    return value
