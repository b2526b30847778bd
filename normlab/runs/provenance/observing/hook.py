"""The audit hook, through which Python tells us of each file that it opens or executes."""

import ast
import atexit
import os
import sys
from collections.abc import Callable
from typing import Any

from normlab.runs.provenance.observing import journal, opens, sources

_NO_DESCRIPTOR = -1


def install() -> None:
    """Catch up with what the process has done so far, and see the rest as it happens."""
    sources.catch_up()
    _wrap_torch_save()
    os.register_at_fork(after_in_child=opens.after_fork)
    atexit.register(journal.discard)
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    match event:
        case "open":
            file, _, flags = arguments
            opens.on_open(file, flags)
        case "builtins.id" | "object.__getattr__" | "sys._getframe":
            pass  # these are so frequent that they should not be tried against each case
        case "os.rename":
            _, target, _, target_folder = arguments
            if target_folder == _NO_DESCRIPTOR:  # or else the target is relative to that folder
                opens.on_rename(target)
        case "os.system" | "subprocess.Popen":
            opens.on_program()
        case "os.chdir":
            opens.on_chdir()
        case "import":
            _wrap_torch_save()
        case "compile" if isinstance(arguments[0], ast.Module | ast.Interactive):
            sources.on_compile(arguments[0])
        case "exec" if getattr(arguments[0], "co_name", None) == "<module>":
            _on_exec(arguments[0].co_filename)


def _on_exec(file: str) -> None:
    """A module, or a statement of a notebook's cell, is about to run."""
    caller = sys._getframe(1).f_back  # the frame above the hook's
    if sources.is_users_module(file):
        sources.on_module(file)
        opens.note_module(file)
    elif caller and caller.f_globals.get("__name__", "").startswith("IPython.core"):
        sources.on_cell(file)


def _wrap_torch_save() -> None:
    """`torch.save` opens its file in C++, which raises no audit event. So wrap that one call."""
    module: Any = sys.modules.get("torch.serialization")
    open_writer: Callable[[Any], Any] | None = getattr(module, "_open_zipfile_writer", None)
    if not open_writer or open_writer.__module__ == __name__:  # not imported yet, or wrapped
        return

    def note_and_open(file: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            opens.note_write(os.fspath(file), is_emptied=True)
        return open_writer(file)

    module._open_zipfile_writer = note_and_open
