"""A notebook has no script, so a run's code is the statements that its functions depend on."""

import ast
import copy
import functools
import inspect
import re
import symtable
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from normlab.runs.provenance.observing import sources

Found = list[tuple[str, ast.AST]]  # pairs of a cell's name and one of its statements

_IN_PLACE = r"update|append|extend|load_state_dict|[a-z]\w*_"  # methods that change their object
_EVERY_NAME = "*"  # which `from module import *` may have changed
_COMPREHENSION = ast.ListComp | ast.SetComp | ast.DictComp
_OWN_VARIABLE = "_comprehension_variable"


class _Names(NamedTuple):
    """What one statement does with the notebook's globals."""

    bound: set[str]
    changed: set[str]  # in place
    used_now: set[str]  # as the statement runs
    used_later: set[str]  # by the functions that it defines


def statements_for(values: Iterable[Any], flags: type) -> Found:
    """The statements that these values depend on, found by following names backwards.

    Of an instance of `flags`, only its class counts, since other flags are another run and no edit.
    The order of the result is a part of the code's version, so it must not change.
    """
    live = vars(sys.modules["__main__"])
    end = len(sources.statements)
    names, found = _starting_points(values, live)

    # Each question is a name and a place: which statement before that place last set the name?
    due = {(name, end) for name in names}
    done: set[tuple[str, int]] = set()
    taken: set[int | str] = set()
    while due - done:
        name, place = min(due - done)
        done.add((name, place))
        value = live.get(name)
        if isinstance(value, flags):
            due.add((type(value).__name__, end))
            continue
        if isinstance(value, dict):  # which a decorator may have filled with functions
            due |= {(one.__name__, end) for one in value.values() if inspect.isroutine(one)}
        number = _latest_to_set(name, place)
        if number is None:
            continue
        cell, statement = sources.statements[number]
        key = number if _counts_each_time(statement) else ast.dump(statement)
        if key not in taken:
            taken.add(key)
            found.append((cell, statement))
        uses = _names(statement)
        due |= {(one, number) for one in uses.used_now | uses.changed}
        # A function may be called at the place that named it, or now.
        due |= {(one, place) for one in uses.used_later}
        due |= {(one, end) for one in uses.used_later}
    return found


def _starting_points(values: Iterable[Any], live: dict[str, Any]) -> tuple[set[str], Found]:
    """The names that lead to these values, and the lambdas among them, which have no name."""
    names = {_EVERY_NAME}
    lambdas = []
    for value in values:
        names |= {name for name, one in live.items() if one is value and name[0] != "_"}
        names.add(getattr(value, "__qualname__", type(value).__name__).partition(".")[0])
        if inspect.isfunction(value) and value.__qualname__ == "<lambda>":
            lambdas += _lambdas_at(value.__code__.co_filename, value.__code__.co_firstlineno)
    for _, node in lambdas:
        names |= _names(node).used_later
    return names, lambdas


def _lambdas_at(cell: str, line: int) -> Found:
    statements = [statement for name, statement in sources.statements if name == cell]
    found: Found = []
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.Lambda) and node.lineno == line:
                found.append((cell, node))
    return found


def _latest_to_set(name: str, place: int) -> int | None:
    """The number of the last statement before this place that binds or changes the name."""
    for number in reversed(range(place)):
        uses = _names(sources.statements[number][1])
        if name in uses.bound or name in uses.changed:
            return number
    return None


def _counts_each_time(statement: ast.AST) -> bool:
    """Whether running a statement twice differs from running it once, as with `x = x / 255`."""
    uses = _names(statement)
    return bool(uses.bound & uses.used_now) or isinstance(statement, ast.AugAssign | ast.Expr)


@functools.cache
def _names(statement: ast.AST) -> _Names:
    source = ast.unparse(_without_comprehension_variables(statement))
    source = source.replace("await ", "")  # IPython allows it outside a function
    top = symtable.symtable(source, "cell", "exec")
    symbols = _globals_in(top)
    bound = {one.get_name() for one in symbols if one.is_assigned() or one.is_imported()}
    used_now = {one.get_name() for one in symbols if one.is_referenced()}
    loops = [node for node in ast.walk(statement) if isinstance(node, ast.For)]
    used_now -= {ast.unparse(loop.target) for loop in loops}

    used_later = set()
    inner = top.get_children()
    while inner:
        table = inner.pop()
        used_later |= {one.get_name() for one in _globals_in(table)}
        inner += table.get_children()

    changed = {_EVERY_NAME} if source.endswith("import *") else _changed_in_place(statement)
    return _Names(bound, changed, used_now, used_later)


def _globals_in(table: symtable.SymbolTable) -> list[symtable.Symbol]:
    symbols = table.get_symbols()
    return [one for one in symbols if one.is_global() and one.get_name() != _OWN_VARIABLE]


def _without_comprehension_variables(statement: ast.AST) -> ast.AST:
    """A copy in which a comprehension's variables cannot be mistaken for the notebook's.

    Since Python 3.12 (PEP 709), `symtable` lists them among the names of the enclosing scope.
    """
    statement = copy.deepcopy(statement)
    comprehensions = [node for node in ast.walk(statement) if isinstance(node, _COMPREHENSION)]
    for node in comprehensions:
        targets = [name for loop in node.generators for name in _name_nodes(loop.target)]
        variables = {name.id for name in targets if isinstance(name.ctx, ast.Store)}
        outside = _name_nodes(node.generators[0].iter)  # the one part in the enclosing scope
        for name in _name_nodes(node):
            if name.id in variables and name not in outside:
                name.id = _OWN_VARIABLE
    return statement


def _name_nodes(tree: ast.AST) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _changed_in_place(statement: ast.AST) -> set[str]:
    """The `x` of `x[0] = 1`, `x.a = 1`, `x += 1` and `x.mul_(2)`."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return set()
    objects = []
    for node in ast.walk(statement):
        match node:
            case ast.Subscript(owner, ctx=ast.Store()) | ast.Attribute(owner, ctx=ast.Store()):
                objects.append(owner)
            case ast.AugAssign(target):
                objects.append(target)
            case ast.Call(ast.Attribute(owner, method)) if re.fullmatch(_IN_PLACE, method):
                objects.append(owner)
    return {re.split(r"\W", ast.unparse(one))[0] for one in objects}
