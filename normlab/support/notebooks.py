"""The statements in a notebook's cells that some functions depend on."""

import ast
import functools
import inspect
import symtable
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from normlab.support import sources


def statements_for(values: Iterable[Any], flags: type) -> list[tuple[str, ast.AST]]:
    """Each after its cell's name. Of an instance of `flags`, only its class counts."""
    live = vars(sys.modules["__main__"])
    found, names, done = [], {"*"}, set[str]()
    for value in values:
        names |= {name for name, one in live.items() if one is value and name[0] != "_"}
        names.add(getattr(value, "__qualname__", type(value).__name__).partition(".")[0])
        if inspect.isfunction(value) and value.__qualname__ == "<lambda>":
            found += _lambdas_at(value.__code__.co_filename, value.__code__.co_firstlineno)
    names.update(*(_names(node)[1] for _, node in found))
    while name := min(names - done, default=None):
        done.add(name)
        if isinstance(value := live.get(name), flags):
            names.add(type(value).__name__)
            continue
        if isinstance(value, dict):  # which a decorator may have filled
            names.update(one.__name__ for one in value.values() if inspect.isroutine(one))
        for cell, statement in _latest_to_bind(name):
            found.append((cell, statement))
            names |= _names(statement)[1]
    return found


def _lambdas_at(file: str, line: int) -> list[tuple[str, ast.AST]]:
    nodes = [node for cell, one in sources.statements if cell == file for node in ast.walk(one)]
    return [(file, node) for node in nodes if isinstance(node, ast.Lambda) and node.lineno == line]


def _latest_to_bind(name: str) -> Iterator[tuple[str, ast.AST]]:
    """With those that have changed it since, and those whose value it has built on."""
    for cell, statement in reversed(sources.statements):
        bound, used, changed = _names(statement)
        if name in bound | changed:
            yield cell, statement
            is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            if name not in changed and (is_definition or name not in used):
                return


@functools.cache
def _names(statement: ast.AST) -> tuple[set[str], set[str], set[str]]:
    """The global names that it binds, that it uses, and that it changes in place."""
    source = ast.unparse(statement).replace("await ", "")  # IPython allows it outside a function
    tables = [symtable.symtable(source, "cell", "exec")]
    symbols = tables[0].get_symbols()
    bound = {one.get_name() for one in symbols if one.is_assigned() or one.is_imported()}
    for table in tables:
        tables += table.get_children()
    symbols = [one for table in tables for one in table.get_symbols()]
    used = {one.get_name() for one in symbols if one.is_global() and one.is_referenced()}
    match statement:
        case ast.Assign(targets=[ast.Subscript() | ast.Attribute() as at]) | ast.AugAssign(at):
            changed = {ast.unparse(at).replace("[", ".").partition(".")[0]}
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "update" | "append" | "extend"))):
            changed = {name}
        case _:
            changed = {"*"} if source.endswith("import *") else set()
    return bound, used, changed
