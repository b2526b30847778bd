"""As the process exits, a script's open files must be written out, as under plain Python."""

import contextlib
import gc
import io
import typing

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def let_go_of_the_script() -> None:
    """Python closes a script's files as it frees the script's globals.

    Parsing flags leaves the script's settings class, and so its globals, in the caches of `typing`.
    Once PyTorch has been imported, those caches are never freed.
    """
    for clear_cache in getattr(typing, "_cleanups", []):
        clear_cache()
    flush_open_files()  # in case something else holds on to them too


def flush_open_files() -> None:
    for one in gc.get_objects():
        if issubclass(type(one), _BUFFERED):
            with contextlib.suppress(OSError, ValueError):  # it may be closed, or a broken pipe
                one.flush()
