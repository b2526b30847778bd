"""Tell which locals of a paused function are temporaries: set again before they are read.

Nothing can depend on the present value of such a local, be it a message with a timing in it or the
score of the latest evaluation, so a resume need not reproduce it. The answer comes from following
every path through the function's bytecode. Where there is any doubt, a local is no temporary.
"""

import dis
import functools
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FrameType

_NEVER_FALLS_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RERAISE")
_WAYS_TO_ASK_FOR_A_LOCAL = {"locals", "vars", "dir", "eval", "NameError", "UnboundLocalError"}


@functools.lru_cache(maxsize=64)
def asks_which_locals_exist(code: CodeType) -> bool:
    """Whether the function may read a local by its name as text, or get by without it."""
    names = {one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"}
    return not names.isdisjoint(_WAYS_TO_ASK_FOR_A_LOCAL)


def temporaries(frame: FrameType) -> set[str]:
    """The locals that every path from here sets before it reads them."""
    code = frame.f_code
    if asks_which_locals_exist(code):
        return set()
    uses = _next_uses(code, frame.f_lasti, loops_may_be_empty=True)
    only_set = {name for name in uses if uses[name] == {"STORE"}}
    shared_with_closures = set(code.co_cellvars)
    return only_set - shared_with_closures - _outer_loop_variables(code, frame.f_lasti)


def needed_by_later_steps(frame: FrameType) -> set[str]:
    """The locals whose present value is needed even if every `for` runs its body."""
    uses = _next_uses(frame.f_code, frame.f_lasti, loops_may_be_empty=False)
    read = {name for name in uses if "LOAD" in uses[name]}
    return read | _outer_loop_variables(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=64)
def _next_uses(code: CodeType, paused_at: int, loops_may_be_empty: bool) -> dict[str, set[str]]:
    """For each local, what the paths from this offset do with it first: LOAD it, or STORE it."""
    uses_at = {one.offset: list(_uses(one)) for one in dis.get_instructions(code)}
    successors = _successors(code, loops_may_be_empty)
    start = max(offset for offset in uses_at if offset <= paused_at)
    next_uses: dict[str, set[str]] = {name: set() for name in code.co_varnames}
    for name, found in next_uses.items():
        to_visit = [start]
        visited = {start}
        while to_visit:
            offset = to_visit.pop()
            uses = [use for use, local in uses_at[offset] if local == name]
            if uses:
                found.add(uses[0])
            else:
                to_visit += successors[offset] - visited
                visited |= successors[offset]
    return next_uses


def _successors(code: CodeType, loops_may_be_empty: bool) -> dict[int, set[int]]:
    """For each instruction's offset, the offsets of those that may run next."""
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    loop_exits = {one.offset: one.argval for one in instructions if one.opname == "FOR_ITER"}
    successors: dict[int, set[int]] = {one.offset: set() for one in instructions}
    for one, following in itertools.pairwise(instructions):
        if one.opname not in _NEVER_FALLS_THROUGH:
            successors[one.offset].add(following.offset)
        if one.opname == "EXTENDED_ARG" and following.offset in loop_exits:
            loop_exits[one.offset] = following.argval  # a long loop is entered at this prefix
    may_swallow_errors = "suppress" in (*code.co_names, *code.co_varnames)
    never_taken = set() if may_swallow_errors else _jumps_that_swallow(instructions)
    for one in instructions:
        if one.opcode not in dis.hasjrel:
            continue
        if one.offset in never_taken:
            continue
        if one.opname != "FOR_ITER" or loops_may_be_empty:
            successors[one.offset].add(one.argval)
        if one.argval in loop_exits and one.argval < one.offset:  # the body has run, and may end
            successors[one.offset].add(loop_exits[one.argval])
    for handler in bytecode.exception_entries:  # type: ignore[attr-defined]
        for offset in successors:
            if handler.start <= offset < handler.end:
                successors[offset].add(handler.target)
    return successors


def _jumps_that_swallow(instructions: list[dis.Instruction]) -> set[int]:
    """Where a `with` would go on after an exception. In practice only `suppress` does."""
    without_casts = [one for one in instructions if one.opname not in ("TO_BOOL", "EXTENDED_ARG")]
    pairs = itertools.pairwise(without_casts)
    return {jump.offset for one, jump in pairs if one.opname == "WITH_EXCEPT_START"}


def _uses(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Each LOAD or STORE of a local. From Python 3.13 on, one instruction may make two."""
    if instruction.opcode in dis.haslocal:
        argument = instruction.argval
        names = argument if isinstance(argument, tuple) else [argument]
        uses = re.findall("LOAD|STORE", instruction.opname)
        yield from zip(uses, names, strict=False)


@functools.lru_cache(maxsize=64)
def _outer_loop_variables(code: CodeType, paused_at: int) -> frozenset[str]:
    """The variables of each `for` whose body holds this offset. They show how far it has come."""
    instructions = list(dis.get_instructions(code))
    names = set()
    for number, (loop, body) in enumerate(itertools.pairwise(instructions)):
        if loop.opname != "FOR_ITER" or not body.offset <= paused_at < loop.argval:
            continue
        for one in instructions[number + 1 :]:
            if not one.opname.startswith(("STORE", "UNPACK", "EXTENDED_ARG")):
                break
            names |= {name for use, name in _uses(one) if use == "STORE"}
    return frozenset(names)
