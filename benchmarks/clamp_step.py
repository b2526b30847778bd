"""How fast is a ref training step, beside textbook PyTorch and the floor?

    python -m benchmarks.clamp_step

One real run of clamp_gen.py is timed, logging included. After every 50 steps it pauses while the
textbook step (on the same weights, without logging) and the floor are timed, so that all three see
the same machine.
"""

import copy
import tempfile
import time
from unittest import mock

import pandas as pd
import torch

import clamp_gen
from benchmarks.measure import best_flops_per_second, peak_megabytes, seconds
from normlab import tables
from normlab.clamp.model import MLP, clamp_norm, make_task
from normlab.clamp.settings import ClampSettings
from normlab.runs.run import Run

SETTINGS = ClampSettings(clamp="total", norm=100, steps=3000)
FLAGS = ["--clamp", "total", "--norm", "100", "--steps", "3000"]
FLOPS = 3 * 2 * SETTINGS.n_train * SETTINGS.d_hid * SETTINGS.p  # the output layer's three products
PHASES = {"fresh": (50, 1000), "saturated": (2050, 3000)}  # by step


def textbook_seconds(model: MLP) -> float:
    model, (train, _) = copy.deepcopy(model), make_task(SETTINGS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-9)  # stay in the same state

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(train.pairs), train.labels).backward()
        optimizer.step()
        clamp_norm(model, 100)

    step()
    return seconds(step, calls=4)


def time_steps(log_dir: str) -> pd.DataFrame:
    samples, reached, resumed = [], Run.reached, 0.0

    def timed(run: Run, step: int) -> None:
        nonlocal resumed
        reached(run, step)
        if step % SETTINGS.log_every == 0:
            fast = (time.perf_counter() - resumed) / SETTINGS.log_every
            floor = FLOPS / best_flops_per_second()
            samples.append((step, fast, textbook_seconds(run._parts["model"]), floor))
            resumed = time.perf_counter()

    with mock.patch.object(Run, "reached", timed):
        clamp_gen.main([*FLAGS, "--log_dir", log_dir])
    return pd.DataFrame(samples, columns=["step", "fast", "textbook", "floor"]).set_index("step")


def main() -> None:
    with tempfile.TemporaryDirectory() as log_dir:
        peak = peak_megabytes([clamp_gen.__file__, *FLAGS, "--log_dir", log_dir])
        samples = time_steps(f"{log_dir}/timed")
    rows = []
    for phase, (first, last) in PHASES.items():
        own = samples.loc[first:last]
        row = {
            "state": phase,
            **{f"{name} (ms)": f"{1e3 * own[name].median():.1f}" for name in own},
        }
        row["textbook / fast"] = f"{(own['textbook'] / own['fast']).median():.2f}"
        row["fast / floor"] = f"{(own['fast'] / own['floor']).median():.2f}"
        rows.append(row)
    print(tables.render(rows))
    print(f"peak memory of a whole run: {peak:.0f} MB")


if __name__ == "__main__":
    main()
