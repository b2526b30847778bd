"""Which of the user's files this process opens, and on whose behalf. `hook.py` feeds it.

What is opened during a run belongs to that run. A script also opens files outside its runs, as
when it loads a config at its top. Those are kept by their **callers**, the files of the user's
that were running at that moment. One process may train the runs of several scripts, and each run
takes only what its own code has opened.
"""

import contextlib
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from normlab.runs.provenance.observing import journal, libraries, listings, sights, sources
from normlab.runs.provenance.observing.activity import EVERY_FILE, Activity, Read, Write

Callers = frozenset[str]  # the names of files, or of a notebook's cells
# In place of the callers, for what a run or a helper has opened, all of which counts.
RUN_OR_HELPER: Callers = frozenset({"*"})

_PACKAGE = str(Path(os.path.abspath(__file__)).parents[3]) + os.sep  # normlab's own folder
_IMPORTER = "<frozen importlib"
_MOST_SHORTCUTS = 100_000

outside_runs: defaultdict[Callers, Activity] = defaultdict(Activity)
write_listeners: list[Callable[[Callers, Write], None]] = []

_run: Activity | None = None  # of the run that is training
# Shortcuts: the names by which the run has read files, so that a later epoch costs one look-up.
_read_in_run: set[str] = set()
# The programs that this process has started, each by the thread that is waiting for it.
_awaited: dict[int, tuple[Callers, Write]] = {}
_sender: journal.Sender | None = None  # only in a helper
_lock = threading.RLock()


@contextlib.contextmanager
def during_a_run() -> Iterator[Activity]:
    """Yield the run's activity, which grows as the run goes on."""
    global _run
    outer = _run
    _run = Activity()
    try:
        with journal.offered_to_programs():
            yield _run
    finally:
        _run = outer
        _read_in_run.clear()


def hear_from_helpers() -> None:
    """Count what this process's helpers have opened as if the process had opened it itself."""
    for use in journal.take():
        is_known_read = isinstance(use, Read) and _activity_of(RUN_OR_HELPER).reads.find(use.path)
        if not is_known_read:
            _add(RUN_OR_HELPER, use)


def on_open(file: Any, flags: int) -> None:
    """The process is about to open a file. A loop may do that all the time, so this is quick."""
    if not isinstance(file, (str, bytes, os.PathLike)):  # a descriptor
        return
    if _awaited:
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
    is_read = access != os.O_WRONLY and not is_emptied
    if is_read and name.endswith(".pyc"):
        sources.remove_if_stale(name)
    elif is_read:
        note_read(name)
    if access != os.O_RDONLY:
        note_write(name, is_emptied)


def on_rename(target: Any) -> None:
    if not _is_for_normlab(_source_of_event()):
        note_write(os.fsdecode(target), is_emptied=True)


def on_program() -> None:
    """The process starts another program. We cannot see its writes, so it may write any file."""
    starter = _source_of_event()
    while starter and starter.f_globals.get("__name__") in ("subprocess", "os"):
        starter = starter.f_back
    if starter and _is_users_file(starter.f_code.co_filename):
        _end_wait()
        callers = _callers()
        program = Write(EVERY_FILE, time.time())
        _add(callers, program)
        _awaited[threading.get_ident()] = callers, program


def on_chdir() -> None:
    """A relative name now means another file."""
    _read_in_run.clear()


def after_fork() -> None:
    """A child of a process in a run is a helper, and has no run of its own."""
    global _run, _sender, _lock
    _run = None
    _sender = None
    _lock = threading.RLock()
    _read_in_run.clear()
    _awaited.clear()
    outside_runs.pop(RUN_OR_HELPER, None)


def note_module(file: str) -> None:
    path = os.path.abspath(file)
    if _is_users_file(path) and (sight := sights.glance(path)):
        _add(_callers(), Read(path, sight, is_module=True))


def note_read(file: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the program's own call must not fail by ours
        path = os.path.abspath(file)
        callers = _callers()
        earlier = _activity_of(callers).reads.find(path)
        # A run goes by its first read of a file. Outside runs, a file may be read again on purpose.
        is_outside_runs = callers != RUN_OR_HELPER
        if not earlier or (is_outside_runs and not listings.is_listing(earlier.path)):
            _add_read(callers, path, earlier)
        elif _run and len(_read_in_run) < _MOST_SHORTCUTS:
            _read_in_run.add(file)


def note_write(file: str, is_emptied: bool) -> None:
    with contextlib.suppress(OSError, ValueError):
        path = os.path.abspath(file)
        if not _is_users_file(path):
            return
        callers = _callers()
        write = _activity_of(callers).writes.find(path)
        if not write:
            replaces = (is_emptied and not _has_been_read(path)) or not os.path.exists(path)
            before = None if replaces else sights.glance(path)
            write = Write(path, time.time(), replaces=replaces, before=before)
        _add(callers, write)


def _add_read(callers: Callers, path: str, earlier: Read | None) -> None:
    if not _is_users_file(path):
        return
    # A loader starts new workers for each epoch, so their files are hashed by the run, once.
    sight = sights.glance(path, earlier and earlier.sight, may_hash=not _is_helping())
    if sight:
        _add(callers, Read(path, sight))


def _add(callers: Callers, use: Read | Write) -> None:
    """Note a use, and pass it on to the listeners and to the process that this one helps."""
    with _lock, contextlib.suppress(OSError):
        activity = _activity_of(callers)
        was_sent_before = activity.writes.get(use.path) is use
        stored = activity.add(use)
        if isinstance(stored, Write):
            for listener in write_listeners:
                listener(callers, stored)
        if _sender and _is_helping() and not was_sent_before:
            _sender.send(stored)


def _activity_of(callers: Callers) -> Activity:
    """Where these callers' files are noted. A helper starts afresh once its parent has heard it."""
    global _sender
    if _run:
        return _run
    if journal.is_helper():
        _sender = _sender or journal.Sender()
        if _sender.was_taken():
            outside_runs.pop(RUN_OR_HELPER, None)
    return outside_runs[callers]


def _is_helping() -> bool:
    return not _run and journal.is_helper()


def _callers() -> Callers:
    if _run or journal.is_helper():
        return RUN_OR_HELPER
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
    """A thread opens no file while it waits for a program, so its next open marks its end."""
    if waiting := _awaited.pop(threading.get_ident(), None):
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


def _is_users_file(path: str) -> bool:
    is_compiled = "/__pycache__/" in path
    return not (is_compiled or path.startswith(_PACKAGE) or libraries.is_installed(path))


def _has_been_read(path: str) -> bool:
    activities = [*outside_runs.values(), *([_run] if _run else [])]
    return any(activity.reads.find(path) for activity in activities)
