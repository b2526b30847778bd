"""Made the runs in these folders with release 0.3. Never rewrite it, or them."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import normlab

import torch


@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    steps: int = 8
    many: bool = False


def train(settings, run):
    rate = json.loads(Path("rate.json").read_text())
    if settings.many:
        rate += sum(int(path.read_text()) for path in Path("many").glob("*.txt"))
    total = torch.zeros(())
    for step in run.steps(total=total):
        if step == 0:
            Path("notes.txt").write_text(str(settings.seed))
        if step == 7:
            total += int(Path("notes.txt").read_text())
        total += rate
        run.log(loss=total)


@normlab.command
def main(argv=None):
    return normlab.execute(normlab.parse_flags(Settings, argv), train)


if __name__ == "__main__":
    sys.exit(main())
