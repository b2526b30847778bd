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

    checkpoints: int = 2
    """How many each loop trains for."""


def measure(make_data: Callable[[], Any], checkpoints: int) -> dict[str, float]:
    spent: dict[str, list[float]] = {"look": [], "follow_the_loop": []}
    total = []

    def timed(name: str) -> Any:
        method = getattr(Watch, name)

        @functools.wraps(method)
        def call(watch: Watch) -> None:
            before = time.process_time()
            began = time.process_time()
            method(watch)
            cost_of_timing = began - before
            spent[name].append(time.process_time() - began - cost_of_timing)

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
            if len(spent["look"]) == checkpoints:
                break
        total.append(time.process_time() - began)

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch("time.monotonic", time.process_time),  # as if the machine were idle
        timed("look"),
        timed("follow_the_loop"),
    ):
        normlab.execute(normlab.RunSettings(steps=10**9, log_dir=Path(folder)), train)
    at_the_start, *between_steps = spent["follow_the_loop"]
    later = sum(spent["look"]) + sum(between_steps)
    return {
        "at the start (s)": at_the_start,
        "at a checkpoint (s)": float(np.mean(spent["look"])),
        "between checkpoints (s)": (total[0] - at_the_start) / checkpoints,
        "share after the start (%)": 100 * later / (total[0] - at_the_start),
    }


@command
def main(argv: Argv = None) -> int:
    checkpoints = parse_flags(Flags, argv).checkpoints
    rows = {name: measure(make_data, checkpoints) for name, make_data in _DATA.items()}
    print(pd.DataFrame(rows).T.to_markdown(floatfmt=".3g"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
