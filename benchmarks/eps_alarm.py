"""Does `watch_eps` keep quiet on healthy models, and what does it cost them?

python -m benchmarks.eps_alarm
"""

import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

import clamp_gen
import ngpt_train
from normlab import ClampSettings, NGPTSettings, step_share, watch_eps
from normlab.ngpt.settings import Arch
from normlab.support import tables

Watch = Callable[[Optimizer], Optimizer]

_STEPS = 1_000


def _ngpt(arch: Arch, watch: Watch, folder: Path) -> None:
    settings = NGPTSettings(arch=arch, width=32, context=64, log_dir=folder)
    ngpt_train.train(
        settings, optimizer=lambda model: watch(ngpt_train._make_optimizer(settings, "fast", model))
    )


def _clamp(watch: Watch, folder: Path) -> None:
    settings = ClampSettings(steps=_STEPS, log_dir=folder)
    clamp_gen.train(
        settings, optimizer=lambda model: watch(clamp_gen._make_optimizer(settings, "fast", model))
    )


def _convolutions(watch: Watch) -> None:
    """A small net tells ten noisy patterns apart. A bias before a batch norm has no gradient."""
    torch.manual_seed(0)
    patterns = torch.randn(10, 1, 12, 12)
    labels = torch.randint(10, (4_096,))
    images = patterns[labels] + 3 * torch.randn(len(labels), 1, 12, 12)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 16, 10)),
    )
    optimizer = watch(torch.optim.Adam(model.parameters()))
    for _ in range(_STEPS):
        batch = torch.randint(len(labels), (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()


def _row(name: str, train: Callable[[Watch], None]) -> tables.Row:
    shares = list[float]()
    costs = list[float]()
    ends = list[float]()

    def watch(optimizer: Optimizer) -> Optimizer:
        def begin(*_: object) -> None:
            costs.append(-time.thread_time())

        def end(*_: object) -> None:
            costs[-1] += time.thread_time()
            if len(costs) % 100 == 0:
                shares.append(step_share(optimizer))
            ends.append(time.process_time())

        optimizer.register_step_post_hook(begin)  # hooks run in this order
        watch_eps(optimizer)
        optimizer.register_step_post_hook(end)
        return optimizer

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(watch)
    step = statistics.median(
        later - earlier for earlier, later in zip(ends, ends[1:], strict=False)
    )
    return {
        "model": name,
        "least step share": f"{min(shares):.3f}",
        "warnings": sum("step share" in str(one.message) for one in caught),
        "cost, of a step": f"{statistics.fmean(costs) / step:.2%}",
    }


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = [
            _row("nGPT, 32 x 4, context 64", lambda watch: _ngpt("simple", watch, folder)),
            _row("gpt, the same", lambda watch: _ngpt("gpt", watch, folder)),
            _row("a convolutional net with batch norm", _convolutions),
            _row("the clamp's MLP, free", lambda watch: _clamp(watch, folder)),
        ]
    print(tables.render(rows))


if __name__ == "__main__":
    main()
