"""The source of the user's modules and notebook cells, as it was when this process ran it.

A file may be edited while a run trains, and the run's record must name the code that really ran.
"""

import ast
import contextlib
import importlib.util
import os
import sys
import time
from pathlib import Path
from types import ModuleType

from normlab.runs.provenance.observing.libraries import is_installed

# Each module's source. It is None for a module that was edited before normlab could read it.
loaded: dict[Path, bytes | None] = {}
# The statements that IPython has run, as pairs of a cell's name and a statement.
statements: list[tuple[str, ast.stmt]] = []

_compiled_but_not_run: list[ast.stmt] = []


def as_loaded(path: Path) -> bytes | None:
    """A module's source as it was loaded or, if it has not been loaded, as it is now."""
    return loaded[path] if path in loaded else path.read_bytes()


def imported() -> set[Path]:
    """The files of the user's modules that this process has imported."""
    modules = [one for one in list(sys.modules.values()) if isinstance(one, ModuleType)]
    files = {vars(module).get("__file__") or "" for module in modules}
    return {Path(file).resolve() for file in files if is_users_module(file)}


def is_users_module(file: str) -> bool:
    return file.endswith(".py") and not is_installed(file) and os.path.isfile(file)


def catch_up() -> None:
    """Take in the modules and cells that ran before normlab was imported."""
    began = _process_began()
    for path in imported():
        is_edited = began < path.stat().st_mtime <= time.time()
        loaded[path] = None if is_edited else path.read_bytes()
    earlier_cells = getattr(sys.modules["__main__"], "_ih", [])  # IPython's history of input
    for cell in earlier_cells:
        with contextlib.suppress(SyntaxError):
            statements.extend(("", statement) for statement in ast.parse(cell).body)


def on_module(file: str) -> None:
    loaded[Path(file).resolve()] = Path(file).read_bytes()


def on_compile(tree: ast.Module | ast.Interactive) -> None:
    """IPython compiles each statement of a cell just before it runs it."""
    _compiled_but_not_run[:] = tree.body


def on_cell(name: str) -> None:
    statements.extend((name, statement) for statement in _compiled_but_not_run)
    _compiled_but_not_run.clear()


def remove_if_stale(bytecode_file: str) -> None:
    """Delete a .pyc that Python is about to read, unless it is surely newer than its source.

    Python judges by the source's size and its time in whole seconds. After a quick edit, it would
    run the old code while the record named the new.
    """
    with contextlib.suppress(OSError, ValueError):
        source = importlib.util.source_from_cache(os.path.abspath(bytecode_file))
        if os.stat(source).st_ctime >= os.stat(bytecode_file).st_ctime:
            os.unlink(bytecode_file)


def _process_began() -> float:
    """When this process started, in Unix time."""
    if sys.platform != "linux":
        return time.time() - time.process_time()
    fields_after_name = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    ticks_after_boot = int(fields_after_name[19]) + 1  # `starttime` in proc(5), rounded up
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks_after_boot / os.sysconf("SC_CLK_TCK")
    return time.time() - age
