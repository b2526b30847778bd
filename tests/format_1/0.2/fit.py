"""A loop that follows the docs of version 0.2, and made the runs of `fit` here."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

import normlab


@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    steps: int = 30
    n_embd: int = 4
    n_embd2: int = 4
    forgets: bool = False


def train(settings, run):
    import shapes

    model = shapes.build(settings.n_embd % 8 + settings.n_embd2 % 8)
    rate = json.loads(Path(__file__).with_name("rate.json").read_text())
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 20)
    recent = {"losses": []}
    named = {} if settings.forgets else {"optimizer": optimizer}
    for _ in run.steps(model=model, recent=recent, **named):
        x = torch.randn(8, 3)
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        recent["losses"].append(loss.item())
        run.log(loss=loss, least=min(recent["losses"]))


@normlab.command
def main(argv=None):
    return normlab.execute(normlab.parse_flags(Settings, argv), train)


if __name__ == "__main__":
    sys.exit(main())
