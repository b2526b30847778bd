"""An audit hook keeps the source that this process executes, and tells `opens.py` of its files.

Quick to import.
"""

import ast
import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from normlab.support import journal, opens
from normlab.support.libraries import is_installed

loaded: dict[Path, bytes | None] = {}  # None for a module that was edited before we could read it
statements: list[tuple[str, ast.stmt]] = []  # that IPython has run, each after its cell's name
_compiled: list[ast.stmt] = []  # and not yet run


def as_loaded(path: Path) -> bytes | None:
    return loaded[path] if path in loaded else path.read_bytes()


def imported() -> set[Path]:
    """The files of the user's modules that this process has imported."""
    modules = [one for one in list(sys.modules.values()) if isinstance(one, ModuleType)]
    files = {vars(module).get("__file__") or "" for module in modules}
    return {Path(file).resolve() for file in files if _is_users_module(file)}


def note(file: str | Path, is_write: bool) -> None:
    """Count a file that is opened for the user by normlab, or by C code that no hook sees."""
    if is_write:
        opens.note_write(os.fspath(file), is_emptied=True)
    else:
        opens.note_read(os.fspath(file))


def watch() -> None:
    """Catch up with what the process has done so far, and see the rest as it happens."""
    began = _process_began()
    for path in imported():
        is_edited = began < path.stat().st_mtime <= time.time()
        loaded[path] = None if is_edited else path.read_bytes()
    for cell in getattr(sys.modules["__main__"], "_ih", []):  # IPython's cells so far
        with contextlib.suppress(SyntaxError):
            statements.extend(("", statement) for statement in ast.parse(cell).body)
    _watch_torch_save()
    os.register_at_fork(after_in_child=opens.after_fork)
    atexit.register(journal.discard)
    sys.addaudithook(_on_audit_event)


def _process_began() -> float:
    if sys.platform != "linux":
        return time.time() - time.process_time()
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def _is_users_module(file: str) -> bool:
    return file.endswith(".py") and not is_installed(file) and os.path.isfile(file)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    match event:
        case "open":
            file, _, flags = arguments
            opens.on_open(file, flags)
        case "builtins.id" | "object.__getattr__" | "sys._getframe":
            pass  # these are so frequent that they should not be tried against each case
        case "os.rename":
            _, target, _, target_folder = arguments
            if target_folder == -1:  # or else the target is relative to that descriptor
                opens.on_rename(target)
        case "os.system" | "subprocess.Popen":
            opens.on_program()
        case "os.chdir":
            opens.on_chdir()
        case "import":
            _watch_torch_save()
        case "compile" if isinstance(arguments[0], ast.Module | ast.Interactive):
            _compiled[:] = arguments[0].body
        case "exec" if getattr(arguments[0], "co_name", None) == "<module>":
            _on_exec(arguments[0].co_filename)


def _on_exec(file: str) -> None:
    caller = sys._getframe(1).f_back
    if _is_users_module(file):
        loaded[Path(file).resolve()] = Path(file).read_bytes()
        opens.note_module(file)
    elif caller and caller.f_globals.get("__name__", "").startswith("IPython.core"):
        statements.extend((file, statement) for statement in _compiled)
        _compiled.clear()


def _watch_torch_save() -> None:
    """`torch.save` opens its file in C++, which raises no audit event. So wrap that one call."""
    module: Any = sys.modules.get("torch.serialization")
    open_writer: Callable[[Any], Any] | None = getattr(module, "_open_zipfile_writer", None)
    if not open_writer or open_writer.__module__ == __name__:
        return

    def note_and_open(file: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            note(os.fspath(file), is_write=True)
        return open_writer(file)

    module._open_zipfile_writer = note_and_open
