"""Which files a piece of Python source imports, found without importing any of them."""

import ast
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from normlab.runs.provenance.syntax import parsed
from normlab.support.cli import search_path

Found = Iterator[tuple[str, Path]]  # pairs of a name, such as `tasks/parity.py`, and its file


def imported_files(source: bytes, folder: Path, package: str) -> Found:
    """Each module that a file in this folder imports, in its functions too.

    `package` starts the names of the modules that the file imports relatively.
    """
    for node in ast.walk(parsed(source)):
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    yield from _find(alias.name, folder)
            case ast.ImportFrom():
                yield from _imported_from(node, folder, package)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield from _find(name, folder)


def _imported_from(node: ast.ImportFrom, folder: Path, package: str) -> Found:
    """In `from a import b`, `b` may be a module as well."""
    is_relative = node.level > 0
    prefix = ""
    if is_relative:
        steps_up = node.level - 1
        folder = [folder, *folder.parents][steps_up]
        prefix = os.path.normpath(os.path.join(package, "../" * steps_up)).lstrip("./")
    for alias in node.names:
        dotted = f"{node.module}.{alias.name}" if node.module else alias.name
        for name, path in _find(dotted, folder, is_relative):
            yield Path(prefix, name).as_posix(), path


def _find(dotted: str, folder: Path, is_relative: bool = False) -> Found:
    """The module of this name, after the packages that it is in."""
    places = [str(folder)]
    parts = dotted.split(".")
    for count, part in enumerate(parts, 1):
        is_top_level = count == 1 and not is_relative and part != ""
        spec = _find_top_level(part) if is_top_level else None
        spec = spec or PathFinder.find_spec(part, places)
        if not spec:
            return
        places = list(spec.submodule_search_locations or [])
        if spec.origin and spec.origin.endswith(".py"):
            name = "/".join(parts[:count]) + ("/__init__.py" if places else ".py")
            yield name, Path(spec.origin).resolve()


def _find_top_level(name: str) -> ModuleSpec | None:
    for finder in sys.meta_path:
        path = (search_path or sys.path) if finder is PathFinder else None
        if spec := finder.find_spec(name, path):
            return spec
    return None
