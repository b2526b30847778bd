"""Imports a library that `pip install --target libs` has installed."""

import sys

import normlab

sys.path.insert(0, "libs")
import tool


def train(settings, run):
    run.log(loss=tool.value)


@normlab.command
def main(argv=None):
    return normlab.execute(normlab.parse_flags(normlab.RunSettings, argv), train)


if __name__ == "__main__":
    sys.exit(main())
