"""Which file is the user's script? Its name is a part of each of its runs' tags."""

import sys
import traceback
from pathlib import Path

from normlab.support.cli import command_file

_OUR_MODULES = ("normlab", "clamp_gen", "ngpt_train")


def users_script() -> Path:
    """The file whose `@command` is running, or else the one that has called into normlab."""
    if running := command_file.get():
        return running
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals
        if module.get("__name__", "").partition(".")[0] not in _OUR_MODULES:
            break
    return Path(module["__file__"]).resolve() if "__file__" in module else Path("notebook")
