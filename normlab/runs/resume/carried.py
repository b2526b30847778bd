"""Find the locals that a loop carries from step to step, which no checkpoint can restore."""

import ast
import inspect
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from normlab.runs.resume.proof import is_clock
from normlab.support import sources
from normlab.support.syntax import parsed

_Binding = tuple[str, ast.AST]  # a name, and the value or the statement that it is given
_LOOPS = ast.For | ast.While
_EXITS = ast.Break | ast.Return | ast.Raise
_SCOPES = (
    ast.FunctionDef | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
)
_EVERY_NAME = "*"  # is bound on a path that goes no further


def loop_frames() -> list[FrameType]:
    """Those of the user's code between the caller and `execute`, the innermost first."""
    frames = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "normlab.runs.execute":
            break
        if not module.startswith("normlab.") and not sources.is_installed(frame.f_code.co_filename):
            frames.append(frame)
    return frames


def carried_locals(frames: list[FrameType], parts: Iterable[Any]) -> list[str]:
    found, part_ids = set(), {id(part) for part in parts}
    for frame in frames:
        if function := _function_of(frame):
            values = frame.f_globals | frame.f_locals
            named = {name for name, value in values.items() if id(value) in part_ids}
            found |= carried_in(function, frame.f_lineno, named, set(values), frame is frames[0])
    return sorted(name for name in found if not is_clock(name))


def _function_of(frame: FrameType) -> ast.AST | None:
    file, name = frame.f_code.co_filename, frame.f_code.co_name
    source = sources.loaded.get(Path(file).resolve()) or "".join(linecache.getlines(file)).encode()
    nodes = ast.walk(parsed(source))
    alike = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name]
    return next((node for node in alike if _spans(node, frame.f_lineno)), None)


def _spans(node: Any, line: int) -> bool:
    return node.lineno <= line <= node.end_lineno


def carried_in(
    function: ast.AST, line: int, parts: set[str], existing: set[str], may_follow: bool = False
) -> set[str]:
    """By the outermost loop at this line, or else by one that follows `next(steps)`.

    `existing` are the names that it begins with.
    """
    loops = [node for node in ast.walk(function) if isinstance(node, _LOOPS)]
    later_loops = [loop for loop in loops if may_follow and loop.lineno > line]
    if not (loop := next(iter([one for one in loops if _spans(one, line)] or later_loops), None)):
        return set()
    read_early: set[str] = set()
    head = loop.target if isinstance(loop, ast.For) else loop.test
    bound = _follow([head, *loop.body], set(), read_early)

    # After the loop, a name that only some steps bind would silently have its first value.
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    later = [name for name in names if name.lineno > (loop.body[-1].end_lineno or 0)]
    bound |= {name.id for name in later if isinstance(name.ctx, ast.Store)}
    read_early |= {name.id for name in later} & existing - bound

    bindings = list(_bindings(loop.body, in_inner_loop=False))
    carried = {name for name, value in bindings if not _keeps_a_part(name, value, parts)}
    return carried & read_early - _timers(bindings) | _place_in(loop, line, parts)


def _place_in(loop: ast.For | ast.While, line: int, parts: set[str]) -> set[str]:
    """A loop over epochs or phases begins anew, unless it takes its start from what is restored."""
    if isinstance(loop, ast.While) or _spans(loop.iter, line) or line == loop.lineno:
        return set()
    is_restored = {*parts, "step", "outcome"} & set(re.findall(r"\w+", ast.unparse(loop.iter)))
    return set() if is_restored and loop.lineno > line else _own_names(loop.target)


def _follow(nodes: Iterable[ast.AST | None], bound: set[str], read_early: set[str]) -> set[str]:
    """The names that are bound on every path through these nodes. Notes those read before."""

    def after(*nodes: ast.AST | None, more: Iterable[str] = ()) -> set[str]:
        return _follow(nodes, {*bound, *more}, read_early)

    for node in filter(None, nodes):
        match node:
            case ast.Name(id=name, ctx=ast.Load()) if not {name, _EVERY_NAME} & bound:
                read_early.add(name)
            case ast.Name(id=name) | ast.MatchAs(name=str(name)):
                bound = bound | {name}
            case ast.Assign(targets=targets, value=value):
                bound = after(value, *targets)
            case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target, value):
                bound = after(value, target)
            case ast.AugAssign(target=ast.Name(id=name), value=value):
                bound = after(ast.Name(name, ast.Load()), value) | {name}
            case ast.For(target=target, iter=items, body=body, orelse=otherwise):
                bound = after(items, target, *body, *otherwise) - {_EVERY_NAME}  # at least once
            case ast.While():
                bound = after(*ast.iter_child_nodes(node)) - {_EVERY_NAME}
            case ast.If(test=test, body=body, orelse=otherwise):
                # What an earlier `if` has bound is known to a later one with the same test.
                bound, prefix = after(test), ast.dump(test)
                known = [name.removeprefix(prefix) for name in bound if name.startswith(prefix)]
                if_true = after(*body, more=known)
                bound = _on_all([if_true, after(*otherwise)]) | {prefix + name for name in if_true}
            case ast.Try(body=body, handlers=handlers, orelse=otherwise, finalbody=last):
                bound = _on_all([after(*body, *otherwise), *map(after, handlers)])
                bound = after(*last)
            case ast.Match(subject=subject, cases=cases):
                bound = _on_all([after(subject, case) for case in cases])
            case _ if isinstance(node, _SCOPES):
                after(*ast.iter_child_nodes(node), more=_own_names(node))
            case _:
                bound = after(*ast.iter_child_nodes(node))
                if isinstance(node, _EXITS | ast.Continue):
                    bound = bound | {_EVERY_NAME}
    return bound


def _on_all(paths: list[set[str]]) -> set[str]:
    going_on = [path for path in paths if _EVERY_NAME not in path]
    return set.intersection(*(going_on or paths))


def _own_names(scope: ast.AST) -> set[str]:
    nodes = list(ast.walk(scope))
    stored = {one.id for one in nodes if isinstance(one, ast.Name) and type(one.ctx) is ast.Store}
    return stored | {one.arg for one in nodes if isinstance(one, ast.arg)}


def _bindings(nodes: Iterable[ast.AST], in_inner_loop: bool) -> Iterator[_Binding]:
    """Those that a later step can see."""
    for node in nodes:
        match node:
            case ast.If(body=[*_, last]) if isinstance(last, _EXITS) and not in_inner_loop:
                yield from _bindings([node.test, *node.orelse], in_inner_loop)
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                pairs = zip(targets, values, strict=False)
                yield from _bindings([ast.Assign([a], b) for a, b in pairs], in_inner_loop)
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                yield name, value
                yield from _bindings([value], in_inner_loop)
            case ast.AugAssign(target=ast.Name(id=name)):
                yield name, node
            case ast.Name(id=name, ctx=ast.Store()):
                yield name, node
            case _ if not isinstance(node, _SCOPES):
                children = ast.iter_child_nodes(node)
                yield from _bindings(children, in_inner_loop or isinstance(node, _LOOPS))


def _keeps_a_part(name: str, value: ast.AST, parts: set[str]) -> bool:
    """It changes one in place or hands it through a call, or only starts to iterate over one."""
    match value:
        case ast.AugAssign():
            return name in parts
        case ast.Call(func=ast.Name(id="iter"), args=[ast.Name(id=source)]):
            return source in parts
        case ast.Call(args=args, keywords=keywords):
            return name in parts and name in map(ast.unparse, [*args, *(k.value for k in keywords)])
    return False


def _timers(bindings: list[_Binding]) -> set[str]:
    """The names that are given a clock's reading, or arithmetic on one."""
    timers: set[str] = set()

    def is_timing(value: ast.AST) -> bool:
        match value:
            case ast.Call(func=function):
                clocks = r"\b(time|process_time|perf_counter|monotonic|default_timer|now)(_ns)?$"
                return bool(re.search(clocks, ast.unparse(function)))
            case ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right):
                return is_timing(left) or is_timing(right)
        return isinstance(value, ast.Name) and value.id in timers

    while more := {name for name, value in bindings if is_timing(value)} - timers:
        timers |= more
    return timers
