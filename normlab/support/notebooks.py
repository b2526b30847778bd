"""The source of functions that may have been written in a notebook's cells, and not in a file."""

import ast
import contextlib
import functools
import inspect
import linecache
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any


def sources_of(functions: Iterable[Any]) -> tuple[list[Path], str, bool]:
    """The files of those that have one, the text of the others, and whether Python kept it all."""
    paths, texts, has_source = [], [], True
    for one in _reached_from(functions, set()):
        path = Path(getattr(one, "__file__", None) or one.__code__.co_filename)
        if path.is_file() and path.suffix == ".py":
            paths.append(path.resolve())
        elif not inspect.ismodule(one):
            source = _source_in_cell(one.__code__)
            has_source &= source is not None
            texts.append(source or f"bytecode = {_bytecode(one.__code__)!r}")
    return paths, "\n\n\n".join(dict.fromkeys(texts)), has_source


def _reached_from(values: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """These functions and, through a cell's, the functions, classes and modules that they name."""
    for value in values:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            yield from _reached_from([value.func, *value.args, *value.keywords.values()], seen)
        elif inspect.ismodule(value) and getattr(value, "__file__", None):
            yield value
        elif inspect.isclass(value):
            methods = filter(inspect.isfunction, vars(value).values())
            # Those that a dataclass generates are nobody's code.
            written = [one for one in methods if one.__code__.co_filename != "<string>"]
            yield from _reached_from([*written, *_in_cells(value.__bases__)], seen)
        elif inspect.isfunction(value) or inspect.ismethod(value):
            function = inspect.unwrap(value)
            if not hasattr(function, "__code__"):  # a wrapper of one that is compiled
                continue
            yield function
            if not Path(function.__code__.co_filename).is_file():
                names = sorted(_global_names(function.__code__) & function.__globals__.keys())
                named = [function.__globals__[name] for name in names]
                yield from _reached_from([*named, *_enclosed(function)], seen)
        else:
            yield from _reached_from(_in_cells([type(value)]), seen)


def _in_cells(classes: Iterable[type]) -> list[type]:
    return [one for one in classes if one.__module__ == "__main__"]


def _enclosed(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # one that has no value yet
            yield cell.cell_contents


def _global_names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*map(_global_names, filter(inspect.iscode, code.co_consts)))


def _source_in_cell(code: CodeType) -> str | None:
    found = []
    for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", []), node][0]
            if first.lineno == code.co_firstlineno:
                found.append(ast.unparse(node))
    return "\n".join(found) or None


def _bytecode(code: CodeType) -> tuple[Any, ...]:
    constants = [_bytecode(one) if inspect.iscode(one) else one for one in code.co_consts]
    return code.co_code.hex(), code.co_names, constants
