"""Does the MLP grok (a^k + b) mod p under the clamp?

    python examples/own_task.py --power 3 --clamp total --norm 60 --log_dir mine/own_task

It takes every flag of clamp_gen.py, and trains on the fast engine.
"""

import sys
from dataclasses import dataclass

import clamp_gen
from normlab import ClampSettings, command, parse_flags, require

import torch


@dataclass(frozen=True, kw_only=True)
class Settings(ClampSettings):
    """Train the MLP on (a^power + b) mod p."""

    power: int = 2
    """The power of a."""


@command
def main(argv: list[str] | None = None) -> int:
    settings = parse_flags(Settings, argv)
    require(settings.power >= 0, "--power must be 0 or more")
    # Python's own integers, since a tensor's would overflow.
    powers = torch.tensor([pow(a, settings.power, settings.p) for a in range(settings.p)])
    return clamp_gen.train(settings, task=lambda a, b: powers[a] + b)


if __name__ == "__main__":
    sys.exit(main())
