"""Files and folders, with errors that name the mend."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from normlab.support.cli import UserError, require


@contextlib.contextmanager
def trying_to(verb: str, path: Path) -> Iterator[None]:
    """Report a failure of our own use of a file plainly. Any other OSError keeps its traceback."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {verb} {path} ({error.strerror})") from None


def read_text(path: Path) -> str:
    try:
        with trying_to("read", path):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def make_folder(path: Path, flag: str) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot make the folder {path} ({error.strerror}); use another {flag}"
        ) from None
    require(os.access(path, os.W_OK | os.X_OK), f"{path} is read-only; use another {flag}")


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a kill, sees the old file or the new one. For one writer at a time."""
    temporary = path.with_name(path.name + ".tmp")
    with trying_to("write", path):
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def lock(path: Path, mend: str) -> FileLock:
    """A lock that the operating system drops when its process dies."""
    # Without flock, filelock would fail obscurely, or use a lock file that outlives a kill.
    with trying_to("write to", path.parent), tempfile.TemporaryFile(dir=path.parent) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            lack = f"the file system of {path.parent} has no file locks (flock)"
            raise UserError(f"{lack}; {mend} on one that has, such as a local disk") from None
    return FileLock(path)
