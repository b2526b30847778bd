"""Ask a user's script what settings it makes of some flags, without letting it train."""

import runpy
import sys
from collections.abc import Sequence
from contextvars import Context, ContextVar
from pathlib import Path
from unittest.mock import patch

from normlab.runs.settings import Settings
from normlab.support.cli import UserError, require

_is_asking = ContextVar("is_asking", default=False)


class _Answer(BaseException):
    """Not an `Exception`, so that it passes through whatever the script catches."""


def settings_of(script: Path, argv: Sequence[str]) -> Settings:
    """Run it as a command, up to the point where it would start its first run."""
    require(script.is_file() and script.suffix == ".py", f"there is no Python script {script}")
    context = Context()  # a new one, in which no command is running
    context.run(_is_asking.set, True)
    try:
        with patch.multiple(sys, argv=[str(script), *argv], path=[str(script.parent), *sys.path]):
            context.run(runpy.run_path, str(script), run_name="__main__")
    except _Answer as answered:
        return answered.args[0]
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
    raise UserError(f"with these flags, {script} ended without calling a trainer")


def answer(settings: Settings) -> None:
    """For a trainer that is about to start."""
    if _is_asking.get():
        raise _Answer(settings)
