"""A sight is what was seen of a file, or of a listing, at one moment."""

import hashlib
import os
import stat
import time
from typing import NamedTuple

from normlab.runs.provenance.observing import listings
from normlab.runs.provenance.syntax import meaning_hash

LARGE_BYTES = 2**24
_TICK_SECONDS = 2.0  # of the coarsest clock that a file system stamps its files by


class Sight(NamedTuple):
    at: float  # when it was taken, in Unix time
    content: str = ""  # a hash, or empty if the file was not hashed
    stamp: str = ""  # differs after any change to the file, and also after a touch or a copy
    changed_at: float = 0.0  # when the file last changed, in Unix time


def glance(path: str, earlier: Sight | None = None, *, may_hash: bool = True) -> Sight | None:
    """A quick sight, which hashes only a small file. None if there is no such file."""
    now = time.time()
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return None
        stamp = f"{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
        content = ""
        # Two changes within one tick have the same stamp, so only a later sight can be trusted.
        if earlier and earlier.stamp == stamp and earlier.at > status.st_ctime + _TICK_SECONDS:
            content = earlier.content
        elif path.endswith(".py"):
            pass  # source is hashed by its meaning, which is slow, so that is left to `look`
        elif status.st_size == 0:  # not opened, since a file in /proc says so too, and may block
            content = hashlib.sha256().hexdigest()[:16]
        elif may_hash and status.st_size <= LARGE_BYTES:
            content = _digest(path, stamp)
    except OSError:
        return None
    return Sight(now, content, stamp, status.st_ctime)


def look(path: str, earlier: Sight | None = None) -> Sight | None:
    """A sight that always has the content. An `earlier` one may spare the hashing."""
    if listings.is_listing(path):
        return _look_at_listing(path)
    sight = glance(path, earlier)
    if not sight or sight.content:
        return sight
    try:
        return sight._replace(content=_content(path, sight.stamp))
    except OSError:
        return None


def _look_at_listing(listing: str) -> Sight | None:
    """The names, sizes and times of a listing's files stand for their contents."""
    now = time.time()
    changed_at = 0.0
    files = []
    for name, status in listings.files_in(listing):
        files.append((name, status.st_size, int(status.st_mtime)))
        changed_at = max(changed_at, status.st_ctime)
    if not files:
        return None
    content = hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()[:16]
    return Sight(now, content, changed_at=changed_at)


def _content(path: str, stamp: str) -> str:
    if path.endswith(".py"):
        with open(path, "rb") as file:
            return meaning_hash(file.read())
    if os.path.getsize(path) <= LARGE_BYTES:
        return _digest(path, stamp)

    import joblib  # both are slow to import
    import platformdirs

    memory = joblib.Memory(platformdirs.user_cache_dir("normlab"), verbose=0)
    return memory.cache(_digest)(os.path.realpath(path), stamp)


def _digest(path: str, stamp: str) -> str:
    """The stamp is a part of the key under which a large file's hash is kept."""
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
