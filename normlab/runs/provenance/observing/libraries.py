"""Which files belong to Python or to an installed library, rather than to the user."""

import contextlib
import csv
import functools
import glob
import os
import sysconfig
from pathlib import Path

_STANDARD_FOLDER = sysconfig.get_path("stdlib")
_STANDARD = (_STANDARD_FOLDER + os.sep, os.path.realpath(_STANDARD_FOLDER) + os.sep, "<frozen")


def is_installed(file: str | Path) -> bool:
    """Whether a file is a part of Python or of a library."""
    return is_in_environment(file) or target_of(file) is not None


def is_in_environment(file: str | Path) -> bool:
    """Whether a file lies where Python keeps its libraries."""
    name = str(file)
    return "site-packages" in name or "dist-packages" in name or name.startswith(_STANDARD)


def target_of(file: str | Path) -> str | None:
    """The folder into which `pip install --target`, or a tool like it, has put this file."""
    path = os.path.abspath(file)
    for folder, listed in _installed_in_or_above(os.path.dirname(path)).items():
        if os.path.relpath(path, folder) in listed:
            return folder
    return None


def packages_in(target: str) -> set[str]:
    """The names of the installed packages and modules in such a folder, as `tool` or `six.py`."""
    files = _installed_in_or_above(target).get(target, set())
    return {file.partition(os.sep)[0] for file in files}


def look_again() -> None:
    """Forget which files were found installed, since a process may outlive an upgrade."""
    _installed_in_or_above.cache_clear()


@functools.lru_cache(maxsize=1024)
def _installed_in_or_above(folder: str) -> dict[str, set[str]]:
    """The installed files of this folder and of each one above it, by folder."""
    parent = os.path.dirname(folder)
    above = {} if parent == folder else _installed_in_or_above(parent)
    listed = _installed_in(folder)
    return above | {folder: listed} if listed else above


def _installed_in(folder: str) -> set[str]:
    """An installer lists each package's files in NAME.dist-info/RECORD, beside the package."""
    listed: set[str] = set()
    for record in glob.glob("*.dist-info/RECORD", root_dir=folder):
        with (
            contextlib.suppress(OSError, ValueError, csv.Error),
            open(os.path.join(folder, record), encoding="utf-8", newline="") as file,
        ):
            listed.update(row[0] for row in csv.reader(file) if row)
    return listed
