"""A script's first import. It prepares for the slow ones that follow."""

import atexit
import gc
import importlib.util
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from normlab.support.exiting import flush_open_files
from normlab.support.terminal import end_interrupted


def _importer_is_the_command() -> bool:
    """Whether our importer runs as a script or an installed command, and not inside a program."""
    files = [frame.filename for frame in traceback.extract_stack()]
    outside = [name for name in files if name != __file__ and not name.startswith("<frozen")]
    importer = outside[-1]
    command = Path(sys.argv[0]).stem
    return command in (Path(importer).stem, f"width_{Path(importer).stem}")


def _keep_progress_bars_in_one_process() -> None:
    """tqdm's own lock spans processes. On Python 3.14 it starts a helper that would outlive us."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())


if _importer_is_the_command():
    atexit.register(gc.freeze)  # or Python spends a second on the libraries' objects as it exits
    atexit.register(flush_open_files)  # runs before the freeze, after which no file is closed
    # Inside an import, a KeyboardInterrupt ends in a traceback, or is swallowed by the library.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, end_interrupted)
    _keep_progress_bars_in_one_process()

# A notebook hands its backend on to environments that lack it. Our figures need none.
_kind, _, _module = os.environ.get("MPLBACKEND", "").partition("://")
if _kind == "module" and not importlib.util.find_spec(_module.partition(".")[0]):
    del os.environ["MPLBACKEND"]
