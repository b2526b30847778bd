"""How fast is an nGPT training step, beside textbook PyTorch and the floor?

    python -m benchmarks.ngpt_step

Textbook PyTorch is the plain engine, with PyTorch's fused attention. The floor is a step's matrix
products at the machine's best rate. The three take turns, so that all see the same machine.
"""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
from threadpoolctl import threadpool_limits

import ngpt_train
from benchmarks.measure import best_flops_per_second, peak_megabytes, seconds
from normlab import tables
from normlab.ngpt.fast import FastEngine
from normlab.ngpt.model import NGPT, PlainEngine

VOCABULARY, BATCH, CONTEXT, HEADS, HEAD_DIM = 75, 16, 512, 8, 8
ATTENTION_FLOPS = 1.9e9  # a layer, forward and backward, causal
ROUNDS = {(32, 4): 9, (128, 12): 3}


def training_step(engine: FastEngine | PlainEngine) -> Callable[[], None]:
    model, windows = engine.model, torch.randint(VOCABULARY, (BATCH, CONTEXT + 1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=isinstance(engine, FastEngine))

    def step() -> None:
        engine.backward(windows)
        optimizer.step()
        model.normalize_weights()

    step()
    return step


def time_steps(width: int, depth: int) -> dict[str, str]:
    model = NGPT(VOCABULARY, width, depth, HEADS, HEAD_DIM, CONTEXT)
    nparam = sum(weight.numel() for weight in model.parameters())
    flops = 6 * nparam * BATCH * CONTEXT + depth * ATTENTION_FLOPS
    fast, textbook = training_step(FastEngine(model)), training_step(PlainEngine(model))
    samples = pd.DataFrame(
        {
            "textbook": seconds(textbook),
            "fast": seconds(fast),
            "floor": flops / best_flops_per_second(),
        }
        for _ in range(ROUNDS[width, depth])
    )
    return {
        "width x depth": f"{width} x {depth}",
        **{
            f"{name} (s)": f"{samples[name].median():.2f}" for name in ("fast", "textbook", "floor")
        },
        "textbook / fast": f"{(samples['textbook'] / samples['fast']).median():.2f}",
        "fast / floor": f"{(samples['fast'] / samples['floor']).median():.2f}",
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text")
        text.write_text("".join(chr(48 + random.randrange(VOCABULARY)) for _ in range(50_000)))
        flags = ["--width", "128", "--depth", "12", "--epochs", "1", "--steps_per_epoch", "3"]
        peak = peak_megabytes(
            [ngpt_train.__file__, *flags, f"--text={text}", f"--log_dir={folder}"]
        )
    torch.set_num_threads(1)
    with threadpool_limits(1):
        print(tables.render(time_steps(*size) for size in ROUNDS))
    print(f"peak memory of a short run at 128 x 12: {peak:.0f} MB")


if __name__ == "__main__":
    main()
