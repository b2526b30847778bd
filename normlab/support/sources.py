"""What this process executes and opens, as an audit hook sees it. Quick to import."""

import ast
import contextlib
import importlib.util
import json
import os
import sys
import sysconfig
import time
import traceback
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

JOURNAL = "NORMLAB_JOURNAL"  # during a run, the file in which all its processes note what they open

_WRITING = os.O_WRONLY | os.O_RDWR
_STANDARD = tuple({f(sysconfig.get_path("stdlib")) + os.sep for f in (str, os.path.realpath)})

loaded: dict[Path, bytes | None] = {}  # None for a module that was edited before we could read it
# Outside runs: each file's time of change as it was read, and the files or cells then running.
reads: dict[str, tuple[float, set[str]]] = {}
journaled: set[tuple[Any, bool]] = set()
statements: list[tuple[str, ast.stmt]] = []  # that IPython has run, each after its cell's name
_compiled: list[ast.stmt] = []


def is_installed(file: str | Path) -> bool:
    """Whether it is a part of Python or of a library, rather than the user's."""
    name = str(file)
    is_library = "site-packages" in name or "dist-packages" in name
    return is_library or name.startswith((*_STANDARD, "<frozen"))


def as_loaded(path: Path) -> bytes | None:
    return loaded[path] if path in loaded else path.read_bytes()


def imported() -> set[Path]:
    modules = [one for one in list(sys.modules.values()) if isinstance(one, ModuleType)]
    files = {vars(module).get("__file__") or "" for module in modules}
    return {Path(file).resolve() for file in files if _is_users_module(file)}


def watch() -> None:
    began = _process_began()
    for path in imported():
        is_edited = began < path.stat().st_mtime <= time.time()
        loaded[path] = None if is_edited else path.read_bytes()
    for cell in getattr(sys.modules["__main__"], "_ih", []):  # IPython's cells so far
        with contextlib.suppress(SyntaxError):
            statements.extend(("", statement) for statement in ast.parse(cell).body)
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
    if event == "open":
        file, _, flags = arguments
        if type(file) is not str or (file, flags & _WRITING > 0) not in journaled:
            note(file, flags & _WRITING > 0, sys._getframe().f_back)
    elif event == "os.rename":
        note(arguments[1], True)
    elif event == "compile" and isinstance(arguments[0], ast.Module | ast.Interactive):
        _compiled[:] = arguments[0].body
    elif event == "exec" and getattr(arguments[0], "co_name", None) == "<module>":
        file, caller = arguments[0].co_filename, sys._getframe().f_back
        if _is_users_module(file):
            loaded[Path(file).resolve()] = Path(file).read_bytes()
            note(file, False)
        elif caller and caller.f_globals.get("__name__", "").startswith("IPython.core"):
            statements.extend((file, statement) for statement in _compiled)
            _compiled.clear()


def note(file: Any, is_write: bool, opener: FrameType | None = None) -> None:
    """What normlab opens for itself is left out."""
    while opener:
        if opener.f_globals.get("__name__", "").startswith("normlab."):
            return
        opener = opener.f_back if is_installed(opener.f_code.co_filename) else None
    journal = os.environ.get(JOURNAL)
    if isinstance(file, int) or is_installed(file := os.fsdecode(file)) or file == journal:
        return
    if (file, is_write) in journaled:
        return
    with contextlib.suppress(OSError, ValueError):  # the program's own call must not fail by ours
        path, changed_at = os.path.abspath(file), 0 if is_write else os.stat(file).st_ctime
        if file.endswith(".pyc") and not is_write:
            # Python would trust it after an edit that kept the source's size, within one second.
            if os.stat(importlib.util.source_from_cache(path)).st_ctime >= changed_at:
                os.unlink(path)
        elif journal:
            journaled.add((file, is_write))
            with open(journal, "ab", buffering=0) as stream:
                stream.write(json.dumps([file, is_write, path, changed_at]).encode() + b"\n")
        elif not is_write:
            frames = traceback.walk_stack(sys._getframe())
            reads[path] = changed_at, {frame.f_code.co_filename for frame, _ in frames}
        elif not statements:  # in a notebook, that is how one edits a file
            reads.pop(path, None)
