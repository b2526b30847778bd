"""The statements in a notebook's cells that some functions depend on."""

import ast
import functools
import inspect
import itertools
import re
import symtable
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from normlab.support import sources

_CHANGING = r"update|append|extend|load_state_dict|[a-z]\w*_"  # methods that work in place


def statements_for(values: Iterable[Any], flags: type) -> list[tuple[str, ast.AST]]:
    """Each after its cell's name. Of an instance of `flags`, only its class counts."""
    live = vars(sys.modules["__main__"])
    end, found = len(sources.statements), list[tuple[str, ast.AST]]()
    names = {"*"}
    for value in values:
        names |= {name for name, one in live.items() if one is value and name[0] != "_"}
        names.add(getattr(value, "__qualname__", type(value).__name__).partition(".")[0])
        if inspect.isfunction(value) and value.__qualname__ == "<lambda>":
            found += _lambdas_at(value.__code__.co_filename, value.__code__.co_firstlineno)
    names.update(*(_names(node).later for _, node in found))

    # Each name is looked up as it stood before some statement, or as it stands now.
    due, done, taken = {(name, end) for name in names}, set[tuple[str, int]](), set[object]()
    while due - done:
        name, place = min(due - done)
        done.add((name, place))
        if isinstance(value := live.get(name), flags):
            due.add((type(value).__name__, end))
            continue
        if isinstance(value, dict):  # which a decorator may have filled
            due |= {(one.__name__, end) for one in value.values() if inspect.isroutine(one)}
        for number in reversed(range(place)):
            cell, statement = sources.statements[number]
            if name in (uses := _names(statement)).bound | uses.changed:
                builds_on = uses.bound & uses.now or isinstance(statement, ast.AugAssign | ast.Expr)
                if (key := number if builds_on else ast.dump(statement)) not in taken:
                    taken.add(key)
                    found.append((cell, statement))
                due |= {(one, number) for one in uses.now | uses.changed}
                due |= {(one, when) for one in uses.later for when in (place, end)}
                break
    return found


def _lambdas_at(file: str, line: int) -> list[tuple[str, ast.AST]]:
    nodes = [node for cell, one in sources.statements if cell == file for node in ast.walk(one)]
    return [(file, node) for node in nodes if isinstance(node, ast.Lambda) and node.lineno == line]


class _Names(NamedTuple):
    bound: set[str]
    changed: set[str]  # in place
    now: set[str]  # that it uses as it runs
    later: set[str]  # that its functions use


@functools.cache
def _names(statement: ast.AST) -> _Names:
    source = ast.unparse(statement).replace("await ", "")  # IPython allows it outside a function
    tables = [symtable.symtable(source, "cell", "exec")]
    for table in tables:
        tables += table.get_children()
    top, *inner = ([one for one in table.get_symbols() if one.is_global()] for table in tables)
    bound = {one.get_name() for one in top if one.is_assigned() or one.is_imported()}
    now = {one.get_name() for one in top if one.is_referenced()}
    now -= {ast.unparse(node.target) for node in ast.walk(statement) if isinstance(node, ast.For)}
    later = {one.get_name() for one in itertools.chain(*inner)}
    changed = {"*"} if source.endswith("import *") else set()
    for node in (
        [] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else ast.walk(statement)
    ):
        match node:
            case (
                ast.Subscript(at, ctx=ast.Store())
                | ast.Attribute(at, ctx=ast.Store())
                | ast.AugAssign(at)
            ):
                changed.add(re.split(r"\W", ast.unparse(at))[0])
            case ast.Call(ast.Attribute(at, method)) if re.fullmatch(_CHANGING, method):
                changed.add(re.split(r"\W", ast.unparse(at))[0])
    return _Names(bound, changed, now, later)
