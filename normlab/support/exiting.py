"""As the process exits, a script's open files must be written out, as under plain Python."""

import atexit
import contextlib
import gc
import io
import os
import typing
from collections.abc import Callable

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)

after_the_scripts_handlers: list[Callable[[], None]] = []


def register() -> None:
    """Python runs its exit handlers in reverse order, so the first to be registered runs last."""
    atexit.register(_last_of_all)


def _last_of_all() -> None:
    _let_go_of_the_script()
    for callback in after_the_scripts_handlers:
        callback()


def _let_go_of_the_script() -> None:
    """Python closes a script's files as it frees the script's globals.

    Parsing flags leaves the script's settings class, and so its globals, in the caches of `typing`.
    Once PyTorch has been imported, those caches are never freed.
    """
    for clear_cache in getattr(typing, "_cleanups", []):
        clear_cache()
    flush_open_files()  # in case something else holds on to them too


def flush_open_files() -> set[str]:
    """Write out every file that is open for writing, and return their real paths."""
    paths = set()
    for one in gc.get_objects():
        if issubclass(type(one), _BUFFERED):
            with contextlib.suppress(OSError, ValueError):  # it may be closed, or a broken pipe
                one.flush()
                if isinstance(getattr(one, "name", None), str) and one.writable():
                    paths.add(os.path.realpath(one.name))
    return paths
