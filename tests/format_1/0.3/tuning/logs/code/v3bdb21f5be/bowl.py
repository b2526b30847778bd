import math
import random
import sys
from dataclasses import dataclass

import normlab


@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    method: str = "old"
    lr: float = 0.01


def train(settings, run):
    least = {"old": 400, "new": 200}[settings.method]
    run.outcome["T"] = round(least * (1 + math.log10(settings.lr / 0.003) ** 2 + random.random() / 9))
    run.log(loss=1.0)


@normlab.command
def main(argv=None):
    return normlab.execute(normlab.parse_flags(Settings, argv), train)


if __name__ == "__main__":
    sys.exit(main())
