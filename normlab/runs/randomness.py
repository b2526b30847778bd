"""The global random generators of Python, NumPy, torch and a device."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state(device: str) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state()}
    own = None if device == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return state | {"torch": torch.get_rng_state(), "device": own}


def set_random_state(device: str, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device != "cpu" and state["device"] is not None:
        torch.get_device_module(device).set_rng_state(state["device"], device)


@contextlib.contextmanager
def undisturbed_randomness(device: str) -> Iterator[None]:
    """Whatever is drawn inside leaves training's random numbers as they were."""
    before = random_state(device)
    yield
    set_random_state(device, before)
