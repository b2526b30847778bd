"""A loop that follows the docs of version 0.3, and made the runs of `fit` here."""

import sys
import time
from dataclasses import dataclass

import normlab
import torch


@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    steps: int = 30
    forgets: str = "nothing"


class Counter:
    calls = 0


def train(settings, run):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    early = {"best": float("inf"), "second_best": float("inf"), "seconds": 0.0}
    x, counter = torch.empty(8, 3), Counter()
    for step in run.steps(model=model, optimizer=optimizer, early=early):
        began = time.time()
        loss = (model(x.normal_()) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 5 == 0 and loss < early["best"]:
            early.update(best=loss.item(), second_best=early["best"])
        if settings.forgets == "object":
            counter.calls += 1
        early["seconds"] += time.time() - began
        run.log(loss=loss)
    run.log(best=early["best"], calls=counter.calls)


@normlab.command
def main(argv=None):
    return normlab.execute(normlab.parse_flags(Settings, argv), train)


if __name__ == "__main__":
    sys.exit(main())
