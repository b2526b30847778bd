"""A journal is the file through which helpers, such as a loader's workers, report what they open.

The file's name comes from the parent's process id and from the key that multiprocessing gives to
every child. So a helper finds it however it was started, and whether or not a run had begun.
"""

import contextlib
import hashlib
import json
import multiprocessing
import os
from collections.abc import Iterator

from normlab.runs.provenance.observing.activity import Read, Write
from normlab.runs.provenance.observing.sights import Sight

_VARIABLE = "NORMLAB_JOURNAL"  # for the helpers that multiprocessing did not start
_MOST_BYTES = 2**26  # since a process that never trains a run never empties its journal


def _path_for(pid: int | None) -> str:
    secret = bytes(multiprocessing.current_process().authkey)
    digest = hashlib.sha256(secret).hexdigest()[:16]
    # `tempfile.gettempdir` holds a lock while it opens a file, so our hook must not call it.
    return os.path.join(os.environ.get("TMPDIR") or "/tmp", f"normlab_{digest}_{pid}")


@contextlib.contextmanager
def offered_to_programs() -> Iterator[None]:
    """Meanwhile, any program that this process starts is its helper, if it imports normlab."""
    os.environ[_VARIABLE] = _path_for(os.getpid())
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)


def is_helper() -> bool:
    return bool(multiprocessing.parent_process()) or _VARIABLE in os.environ


def take() -> list[Read | Write]:
    """What this process's helpers have reported since the last call."""
    path = _path_for(os.getpid())
    try:
        with open(path, "rb") as file:
            os.unlink(path)  # first, so that a helper can tell that its line may have come too late
            *lines, _unfinished = file.read().split(b"\n")
    except OSError:
        return []
    return [_decoded(line) for line in lines]


def discard() -> None:
    with contextlib.suppress(OSError):
        os.unlink(_path_for(os.getpid()))


class Sender:
    """A helper's end of its parent's journal."""

    def __init__(self) -> None:
        parent = multiprocessing.parent_process()
        self._path = _path_for(parent.pid) if parent else os.environ[_VARIABLE]
        self._descriptor: int | None = None

    def was_taken(self) -> bool:
        """Whether the parent has taken, and so deleted, the journal. If so, close it.

        The parent's next run must then be told of every file afresh.
        """
        if self._descriptor is None or os.fstat(self._descriptor).st_nlink:
            return False
        os.close(self._descriptor)
        self._descriptor = None
        return True

    def send(self, use: Read | Write) -> None:
        """Add a line to the journal, and again to the next one if the parent took it meanwhile."""
        line = json.dumps([type(use).__name__, *use]).encode() + b"\n"
        while True:
            if self._descriptor is None:
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
                self._descriptor = os.open(self._path, flags, 0o600)
            if os.fstat(self._descriptor).st_size < _MOST_BYTES:
                os.write(self._descriptor, line)
            if not self.was_taken():
                return


def _decoded(line: bytes) -> Read | Write:
    kind, *fields = json.loads(line)
    if kind == Read.__name__:
        path, sight, is_module = fields
        return Read(path, Sight(*sight), is_module)
    path, at, until, replaces, before = fields
    return Write(path, at, until, replaces, Sight(*before) if before else None)
