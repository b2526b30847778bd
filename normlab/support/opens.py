"""Which files this process opens, and on whose behalf. `sources.py` feeds it. Quick to import."""

import contextlib
import importlib.util
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from normlab.support import journal, libraries, listings, sights
from normlab.support.activity import ANY_FILE, Activity, Read, Write

Callers = frozenset[str]  # the user's files, or cells, that were running as a file was opened
ANY_CODE: Callers = frozenset({"*"})  # in a run, and in a helper, callers are not told apart

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_IMPORTER = "<frozen importlib"
_MOST_SHORTCUTS = 100_000

outside_runs: defaultdict[Callers, Activity] = defaultdict(Activity)
write_listeners: list[Callable[[Callers, Write], None]] = []

_run: Activity | None = None  # of the run that is training
_read_in_run: set[str] = set()  # as they were spelled, so that a later epoch costs one look-up
_programs: dict[int, tuple[Callers, Write]] = {}  # by the thread that is waiting for each
_sender: journal.Sender | None = None
_lock = threading.RLock()


@contextlib.contextmanager
def during_a_run() -> Iterator[Activity]:
    """Yield the run's activity, which grows as the run goes on."""
    global _run
    outer, _run = _run, Activity()
    try:
        with journal.offered_to_programs():
            yield _run
    finally:
        _run = outer
        _read_in_run.clear()


def hear_from_helpers() -> None:
    """Count what this process's helpers have opened as if the process had opened it itself."""
    for use in journal.take():
        if isinstance(use, Write) or not _activity_of(ANY_CODE).reads.find(use.path):
            _add(ANY_CODE, use)


def on_open(file: Any, flags: int) -> None:
    """The process is about to open a file. A loop may do that all the time, so this is quick."""
    if not isinstance(file, (str, bytes, os.PathLike)):  # a descriptor
        return
    if _programs:
        _end_wait()
    access = flags & os.O_ACCMODE
    name = file if type(file) is str else os.fsdecode(file)
    if access == os.O_RDONLY and name in _read_in_run:
        return
    opener = _source_of_event()
    if libraries.is_in_environment(name) or _is_for_normlab(opener):
        return
    if name.endswith(".py") and opener and opener.f_code.co_filename.startswith(_IMPORTER):
        return  # it is about to be executed, which `note_module` is told of
    is_emptied = bool(flags & os.O_TRUNC)
    if access != os.O_WRONLY and not is_emptied:
        note_read(name)
    if access != os.O_RDONLY:
        note_write(name, is_emptied)


def on_rename(target: Any) -> None:
    if not _is_for_normlab(_source_of_event()):
        note_write(os.fsdecode(target), is_emptied=True)


def on_program() -> None:
    """The process starts another program, whose writes no hook of ours can see."""
    starter = _source_of_event()
    while starter and starter.f_globals.get("__name__") in ("subprocess", "os"):
        starter = starter.f_back
    if starter and _is_users(starter.f_code.co_filename):
        _end_wait()
        callers, program = _callers(), Write(ANY_FILE, time.time())
        _add(callers, program)
        _programs[threading.get_ident()] = callers, program


def on_chdir() -> None:
    _read_in_run.clear()


def after_fork() -> None:
    """A child of a process in a run is a helper, and has no run of its own."""
    global _run, _sender, _lock
    _run, _sender, _lock = None, None, threading.RLock()
    _read_in_run.clear()
    _programs.clear()
    outside_runs.pop(ANY_CODE, None)


def note_module(file: str) -> None:
    path = os.path.abspath(file)
    if _is_users(path) and (sight := sights.glance(path)):
        _add(_callers(), Read(path, sight, is_module=True))


def note_read(file: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the program's own call must not fail by ours
        path = os.path.abspath(file)
        if path.endswith(".pyc"):
            _remove_if_stale(path)
            return
        callers = _callers()
        earlier = _activity_of(callers).reads.find(path)
        # A run goes by its first read of a file. Outside runs, a file may be read again on purpose.
        if not earlier or (callers != ANY_CODE and not listings.is_listing(earlier.path)):
            _add_read(callers, path, earlier)
        elif _run and len(_read_in_run) < _MOST_SHORTCUTS:
            _read_in_run.add(file)


def note_write(file: str, is_emptied: bool) -> None:
    with contextlib.suppress(OSError, ValueError):
        path = os.path.abspath(file)
        if not _is_users(path):
            return
        callers = _callers()
        write = _activity_of(callers).writes.find(path)
        if not write:
            replaces = (is_emptied and not _has_been_read(path)) or not os.path.exists(path)
            before = None if replaces else sights.glance(path)
            write = Write(path, time.time(), replaces=replaces, before=before)
        _add(callers, write)


def _add_read(callers: Callers, path: str, earlier: Read | None) -> None:
    if not _is_users(path):
        return
    # A loader starts new workers for each epoch, so their files are hashed by the run, once.
    sight = sights.glance(path, earlier and earlier.sight, may_hash=not _is_helping())
    if sight:
        _add(callers, Read(path, sight))


def _add(callers: Callers, use: Read | Write) -> None:
    """Note a use, and pass it on to the listeners and to the process that this one helps."""
    with _lock, contextlib.suppress(OSError):
        activity = _activity_of(callers)
        is_repeated = activity.writes.get(use.path) is use
        stored = activity.add(use)
        if isinstance(stored, Write):
            for listener in write_listeners:
                listener(callers, stored)
        if _sender and _is_helping() and not is_repeated:
            _sender.send(stored)


def _activity_of(callers: Callers) -> Activity:
    """Where these callers' files are noted. A helper starts afresh once its parent has heard it."""
    global _sender
    if _run:
        return _run
    if journal.is_helper():
        _sender = _sender or journal.Sender()
        if _sender.was_taken():
            outside_runs.pop(ANY_CODE, None)
    return outside_runs[callers]


def _is_helping() -> bool:
    return not _run and journal.is_helper()


def _callers() -> Callers:
    if _run or journal.is_helper():
        return ANY_CODE
    files = _files_running(sys._getframe(1))
    if threading.current_thread() is not threading.main_thread():
        # A pool's thread may have no frame of the user's, and works for the main thread.
        files |= _files_running(sys._current_frames().get(threading.main_thread().ident or 0))
    return frozenset(file for file in files if not libraries.is_in_environment(file))


def _files_running(frame: FrameType | None) -> set[str]:
    files = set()
    while frame:
        files.add(frame.f_code.co_filename)
        frame = frame.f_back
    return files


def _end_wait() -> None:
    """A thread opens no file while it waits for a program, so its next open marks the end."""
    if waiting := _programs.pop(threading.get_ident(), None):
        callers, program = waiting
        _add(callers, program._replace(until=time.time()))


def _source_of_event() -> FrameType | None:
    """The frame that raised the audit event, which lies above its handler and the hook."""
    return sys._getframe(2).f_back


def _is_for_normlab(opener: FrameType | None) -> bool:
    """Whether normlab opens the file for itself, directly or through a library."""
    while opener:
        if opener.f_globals.get("__name__", "").startswith("normlab."):
            return True
        opener = opener.f_back if libraries.is_installed(opener.f_code.co_filename) else None
    return False


def _is_users(path: str) -> bool:
    is_compiled = "/__pycache__/" in path
    return not (is_compiled or path.startswith(_PACKAGE) or libraries.is_installed(path))


def _has_been_read(path: str) -> bool:
    activities = [*outside_runs.values(), *([_run] if _run else [])]
    return any(activity.reads.find(path) for activity in activities)


def _remove_if_stale(compiled: str) -> None:
    """Python would trust a .pyc after an edit that kept the source's size, within one second."""
    source = importlib.util.source_from_cache(compiled)
    if os.stat(source).st_ctime >= os.stat(compiled).st_ctime:
        os.unlink(compiled)
