"""What does it cost to watch a loop's variables, with much data in a local?

    python -m benchmarks.fingerprints

Each loop trains for a while under `execute`, and the processor time inside the watch is summed.
"""

import contextlib
import functools
import io
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

import normlab
from normlab.runs.resume.watch import Watch
from normlab.support.cli import Argv, command, parse_flags

_GIGABYTE = 10**9
_DATA: dict[str, Callable[[], Any]] = {
    "none": list,
    "a tensor of 1 GB": lambda: torch.ones(_GIGABYTE // 4),
    "a data frame of 1 GB": lambda: pd.DataFrame(np.ones((_GIGABYTE // 80, 10))),
    "a list of a million pairs": lambda: [(f"{n}.png", n % 10) for n in range(10**6)],
}


@dataclass(frozen=True)
class Flags:
    """Measure the share of a run that goes to fingerprints."""

    seconds: float = 60.0
    """How long each loop trains, by the processor's clock."""


def measure(make_data: Callable[[], Any], seconds: float) -> dict[str, float]:
    spent: dict[str, list[float]] = {"look": [], "follow_the_loop": []}
    total = []

    def timed(name: str) -> Any:
        method = getattr(Watch, name)

        @functools.wraps(method)
        def call(watch: Watch) -> None:
            began = time.process_time()
            method(watch)
            spent[name].append(time.process_time() - began)

        return mock.patch.object(Watch, name, call)

    def train(settings: normlab.RunSettings, run: normlab.Run) -> None:
        data = make_data()
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 1))
        optimizer = torch.optim.Adam(model.parameters())
        began = time.process_time()
        for step in run.steps(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss = model(torch.randn(64, 256)).square().mean()
            loss.backward()
            optimizer.step()
            if step % 100 == 0:
                run.log(loss=loss, examples=len(data))
            if time.process_time() - began > seconds:
                break
        total.append(time.process_time() - began)

    with tempfile.TemporaryDirectory() as folder, timed("look"), timed("follow_the_loop"):
        with contextlib.redirect_stdout(io.StringIO()):
            normlab.execute(normlab.RunSettings(steps=10**9, log_dir=Path(folder)), train)
    at_the_start, *between_steps = spent["follow_the_loop"]
    return {
        "at the start (s)": at_the_start,
        "at a checkpoint (s)": float(np.mean(spent["look"])),
        "checkpoints": len(spent["look"]),
        "share after the start (%)": 100 * (sum(spent["look"]) + sum(between_steps)) / total[0],
    }


@command
def main(argv: Argv = None) -> int:
    seconds = parse_flags(Flags, argv).seconds
    rows = {name: measure(make_data, seconds) for name, make_data in _DATA.items()}
    print(pd.DataFrame(rows).T.to_markdown(floatfmt=".3g"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
