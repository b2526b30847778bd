"""Does an MLP grok the parity of a few hidden bits, from minibatches of a small training set?

    python examples/own_loop.py --wd 0.3 --log_dir mine/parity

The loop is ordinary PyTorch. normlab gives it flags, a log, checkpoints, the queue and figures.
"""

import sys
from dataclasses import dataclass

import normlab

import torch
from torch import nn
from torch.nn import functional as F


@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    """Train an MLP on the parity of the first 3 of 30 random bits."""

    examples: int = 800
    """The size of the training set."""
    batch_size: int = 64
    lr: float = 3e-3
    wd: float = 1.0
    eps: float = 1e-8
    steps: int = 6_000


def train(settings: Settings, run: normlab.Run) -> None:
    bits = torch.randint(2, (settings.examples + 2_000, 30)).to(settings.device)
    inputs, labels = 2.0 * bits - 1, bits[:, :3].sum(dim=1) % 2
    model = nn.Sequential(nn.Linear(30, 256), nn.ReLU(), nn.Linear(256, 2)).to(settings.device)
    optimizer = torch.optim.AdamW(
        model.parameters(), settings.lr, eps=settings.eps, weight_decay=settings.wd
    )

    run.outcome["T"] = None  # if it stays so, the run is censored
    for step in run.steps(model=model, optimizer=optimizer):
        batch = torch.randint(settings.examples, (settings.batch_size,))
        loss = F.cross_entropy(model(inputs[batch]), labels[batch])
        if step % 20 == 0:
            with torch.no_grad():
                is_right = (model(inputs).argmax(dim=1) == labels).float()
            train_acc, test_acc = (
                part.mean() for part in is_right.tensor_split([settings.examples])
            )
            share = normlab.step_share(optimizer) if step else None
            run.log(loss=loss, train_acc=train_acc, test_acc=test_acc, step_share=share)
            if test_acc >= 0.99:
                run.outcome["T"] = step
                break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@normlab.command
def main(argv: list[str] | None = None) -> int:
    return normlab.execute(normlab.parse_flags(Settings, argv), train)


if __name__ == "__main__":
    sys.exit(main())
