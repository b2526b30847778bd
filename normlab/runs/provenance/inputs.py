"""The files that a run reads beside its code, each by its path from the script and its hash."""

import fnmatch
import functools
import hashlib
import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import joblib
import platformdirs

from normlab.runs.provenance.code import Code
from normlab.support import sources
from normlab.support.syntax import meaning_hash

MOST_INPUTS = 200  # past this, a folder's listing stands for its files
_LARGE_BYTES = 2**24
_PACKAGE = f"{Path(__file__).parents[2]}/"  # as Python opens it, which may be through a link
_TOPS = "bin dev etc lib lib64 nix proc run sys usr var/cache var/lib Library System private/etc"
_SYSTEM = (f"{sys.prefix}/", f"{sys.base_prefix}/", *(f"/{top}/" for top in _TOPS.split()))
_CACHE = re.compile(r"(^|/)(\.[^./][^/]*|__pycache__|Caches|torchinductor_\w*|[^/]*-info)/")

_of_earlier_runs: dict[tuple[Path, str], dict[str, str]] = {}


class Inputs:
    """While it is entered, it sees what this process and its children open."""

    def __init__(self, code: Code, own_files: Path) -> None:
        """`own_files` is the run's log without its suffix."""
        self._code, self._own_files = code, f"{own_files}."
        self._began, self._read, self._written = time.time(), set[str](), set[str]()
        self._due = {path: at for path, (at, by) in sources.reads.items() if code.is_among(by)}
        # What an earlier run of this process has read, this one may take from memory.
        earlier = _of_earlier_runs.get((code.folder, code.version), {})
        self._hashes = {
            name: then for name, then in earlier.items() if hash_today(code, name) == then
        }

    def __enter__(self) -> "Inputs":
        self._journal = tempfile.NamedTemporaryFile("r", prefix="normlab_")
        self._unread = ""  # a line that is still being written
        os.environ[sources.JOURNAL] = self._journal.name
        return self

    def __exit__(self, *_: object) -> None:
        os.environ.pop(sources.JOURNAL, None)
        sources.journaled.clear()
        self._journal.close()

    def go_on(self, earlier: dict[str, Any]) -> None:
        self._began = earlier.get("began", self._began)
        self._hashes = earlier.get("inputs", {}) | self._hashes
        self._written.update(earlier.get("written", []))

    def for_record(self, has_ended: bool) -> dict[str, Any]:
        *lines, self._unread = (self._unread + self._journal.read()).split("\n")
        for file, is_write, path, changed_at in map(json.loads, lines):
            sources.journaled.add((file, is_write))  # so that a loader's next workers skip it
            if is_write:
                self._written.add(self._name(path))
            elif path not in self._read:
                self._read.add(path)
                self._due[path] = changed_at
        while self._due:
            self._add(*self._due.popitem())
        inputs = {name: self._hashes[name] for name in sorted(self._hashes.keys() - self._written)}
        _of_earlier_runs[self._code.folder, self._code.version] = inputs
        written = {} if has_ended else {"written": sorted(self._written - {""})}
        return {"began": self._began, "inputs": inputs, **written}

    def _name(self, path: str) -> str:
        """Empty for a file that is not the user's."""
        name = os.path.relpath(path, self._code.folder)
        is_system = path.startswith(_SYSTEM) or os.path.basename(path).startswith(".")
        is_ours = path.startswith((_PACKAGE, self._own_files))
        return "" if is_ours or _CACHE.search(name) or (name[:3] == "../" and is_system) else name

    def _add(self, file: str, changed_at: float) -> None:
        name, path = self._name(file), Path(file)
        is_listed = any(one in self._hashes for one in _listings_with(name))
        if not name or is_listed or name in self._written or not os.access(file, os.R_OK):
            return
        if not path.is_file() or path.resolve() in self._code.paths.values():
            return
        with path.open("rb") as stream:  # torch.save writes from C++, where no hook sees it
            if self._began < changed_at <= time.time() and b"\0" in stream.read(1024):
                self._written.add(name)
                return
        is_lost = path.stat().st_ctime != changed_at
        self._hashes[name] = f"edited{changed_at:.0f}" if is_lost else _hash(path)
        if len(self._hashes) > MOST_INPUTS:
            counts = Counter(listing for one in self._hashes for listing in _listings_with(one))
            most = max(counts.values())
            listing = max((one for one in counts if counts[one] > most / 2), key=len)
            self._hashes = {
                k: v for k, v in self._hashes.items() if listing not in _listings_with(k)
            }
            self._hashes[listing] = _hash(self._code.folder / listing)


def _listings_with(name: str) -> list[str]:
    folders, suffix = name.split("/")[:-1], os.path.splitext(name)[1]
    depths = range(folders.count(".."), len(folders) + 1)
    return ["/".join([*folders[:depth], "**", f"*{suffix}"]) for depth in depths]


@functools.lru_cache(maxsize=4096)
def hash_today(code: Code, name: str) -> str:
    """Empty if it is absent."""
    return _hash(code.folder / name)


def _hash(path: Path) -> str:
    if path.parent.name == "**":
        top, listing = path.parents[1], []
        for folder, inner, names in os.walk(top, followlinks=True):
            logs = [name for name in inner if Path(folder, name, "code/history.lock").exists()]
            inner[:] = [name for name in inner if name[0] != "." and name not in logs]
            files = [Path(folder, name) for name in fnmatch.filter(names, path.name)]
            for file in filter(Path.exists, files):
                status = file.stat()
                listing.append((str(file.relative_to(top)), status.st_size, int(status.st_mtime)))
        return hashlib.sha256(ascii(sorted(listing)).encode()).hexdigest()[:16] if listing else ""
    if not path.is_file():
        return ""
    if path.suffix == ".py":
        return meaning_hash(path.read_bytes())
    status = path.stat()
    memory = platformdirs.user_cache_dir("normlab") if status.st_size > _LARGE_BYTES else None
    return joblib.Memory(memory, verbose=0).cache(_digest)(path.resolve(), status.st_ctime_ns)


def _digest(path: Path, changed_at: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
