"""The source of each module as this process loaded it, whatever is edited afterwards."""

import contextlib
import os
import struct
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

_STANDARD = tuple({f(sysconfig.get_path("stdlib")) + os.sep for f in (str, os.path.realpath)})

_loaded: dict[Path, bytes | None] = {}  # None for a file that was edited before we could read it
_pinned: dict[Path, bytes] = {}


def is_installed(file: str | Path) -> bool:
    """Whether it is a part of Python or of a library, rather than the user's."""
    name = str(file)
    return name.startswith(_STANDARD) or "site-packages" in name or "dist-packages" in name


def as_loaded(path: Path) -> bytes | None:
    """Or as it is on disk, if it has not been loaded. None if what was loaded is lost."""
    return _loaded[path] if path in _loaded else path.read_bytes()


def forget_unless_imported(path: Path) -> None:
    """A module that has left `sys.modules` will be loaded afresh."""
    files = filter(None, map(_file_of, list(sys.modules.values()))) if path in _loaded else []
    alike = [file for file in files if file.endswith(path.name) and not is_installed(file)]
    if not any(Path(file).resolve() == path for file in alike):
        _loaded.pop(path, None)


def _file_of(module: object) -> str | None:
    return vars(module).get("__file__") if isinstance(module, ModuleType) else None


def watch_imports() -> None:
    """Keep the user's modules that are loaded by now, and each one that is loaded later."""
    for module in list(sys.modules.values()):
        if (file := _file_of(module)) and (path := _keep(file)) and _was_edited(module, path):
            _loaded[path] = None
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "exec" and getattr(arguments[0], "co_name", None) == "<module>":
        _keep(arguments[0].co_filename)


def _keep(file: str) -> Path | None:
    if is_installed(file) or not file.endswith(".py") or not os.path.isfile(file):
        return None
    path = Path(file).resolve()
    _loaded[path] = _pinned[path] if path in _pinned else path.read_bytes()
    return path


def _was_edited(module: ModuleType, path: Path) -> bool:
    """Since it was loaded, which may be seconds ago if it imports torch before normlab."""
    if module.__name__ == "__main__":
        frame: FrameType | None = sys._getframe()
        while frame and (frame.f_globals is not vars(module) or frame.f_code.co_name != "<module>"):
            frame = frame.f_back
        try:
            now = compile(_loaded[path] or b"", module.__file__ or "", "exec", dont_inherit=True)
        except SyntaxError:
            return True
        return frame is not None and frame.f_code != now
    # Python has noted the source's time and size at the head of its compiled copy.
    cached = Path(getattr(module, "__cached__", None) or "")
    if sys.dont_write_bytecode or not cached.is_file() or not os.access(cached.parent, os.W_OK):
        return False
    is_by_hash, *noted = struct.unpack_from("<4xIII", cached.read_bytes())
    return not is_by_hash and noted != [int(path.stat().st_mtime), path.stat().st_size]


class _PinnedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(_pinned[Path(self.path).resolve()], self.path)


class _PinnedFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if not spec or not spec.origin or Path(spec.origin).resolve() not in _pinned:
            return None
        spec.loader = _PinnedLoader(name, spec.origin)
        return spec


@contextlib.contextmanager
def pinned(sources: Mapping[Path, bytes]) -> Iterator[None]:
    """An import inside a function gets these sources, however late it comes."""
    _pinned.update(sources)
    sys.meta_path.insert(0, finder := _PinnedFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _pinned.clear()
