"""The global random generators, which every checkpoint holds, and the types of all others."""

import random
from typing import Any

import numpy as np
import torch

RANDOM_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def random_state(device: str) -> dict[str, Any]:
    of_device = None if device == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "device": of_device,
    }


def set_random_state(device: str, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device != "cpu" and state["device"] is not None:
        torch.get_device_module(device).set_rng_state(state["device"], device)
