"""What a frame would do if its current instruction raised, read from its exception table."""

from __future__ import annotations

import bisect
import functools
import itertools
import types
from typing import NamedTuple

from tracer.record.python.assembler import Handler, Instruction, decode, handlers_of
from tracer.record.python.instrument import original_of

_PLAIN_TESTS = ("LOAD_FAST", "LOAD_CONST", "IS_OP", "TO_BOOL", "UNARY_NOT", "POP_JUMP", "JUMP", "PUSH_EXC_INFO", "NOP")


class Protection(NamedTuple):
    """The handlers around one instruction, other than `with` blocks."""

    may_catch: bool  # One of them may do something that a call without an exception does not show.
    finally_lines: frozenset[int]  # The lines that run either way.


_UNKNOWN = Protection(True, frozenset())


@functools.lru_cache(maxsize=1024)
def protection_at(code: types.CodeType, offset: int) -> Protection:
    """`offset` is in bytes, as `f_lasti` gives it. Instrumented code is judged by its original."""
    position = next(itertools.islice(code.co_positions(), offset // 2, None))
    original = original_of(code)
    if original is None:
        return _UNKNOWN
    instructions, handlers, positions = decode(original), handlers_of(original), list(original.co_positions())
    starts = [instruction.start for instruction in instructions]
    lines: set[int] = set()
    place = offset // 2 if original is code else positions.index(position)
    while handler := next((each for each in handlers if each.start <= place < each.end), None):
        place = handler.target
        rest = instructions[bisect.bisect_left(starts, place) :]
        if rest[0].name != "PUSH_EXC_INFO" or rest[1].name == "WITH_EXCEPT_START":
            continue  # A `with` block, or the compiler's own, which tidies up and raises again.
        body = _body_of_finally(rest)
        if body is None or not _branches_alike(body, positions, _assigned_under(handler, instructions, handlers)):
            return _UNKNOWN
        lines.update(positions[instruction.start][0] or 0 for instruction in body)
    return Protection(False, frozenset(lines))


def _body_of_finally(instructions: list[Instruction]) -> list[Instruction] | None:
    """The instructions of a handler that always raises the same exception again; None for any other."""
    reach = 0  # How far its jumps lead.
    for at, instruction in enumerate(instructions):
        if instruction.name in ("POP_EXCEPT", "CHECK_EXC_MATCH", "RAISE_VARARGS", "FOR_ITER"):
            return None
        reach = max(reach, instruction.target or 0)
        if instruction.name == "RERAISE" and instruction.start >= reach:
            return instructions[:at]
    return None


def _assigned_under(handler: Handler, instructions: list[Instruction], handlers: list[Handler]) -> set[int]:
    """The numbers of the variables that a `try` block may set. Fused instructions hold two."""
    start = min(each.start for each in handlers if each.target == handler.target)
    stores = (each for each in instructions if start <= each.start < handler.target and "STORE_FAST" in each.name)
    return {number for store in stores for number in _variables(store)}


def _variables(instruction: Instruction) -> tuple[int, ...]:
    return divmod(instruction.argument, 16) if instruction.name.count("FAST") == 2 else (instruction.argument,)


def _branches_alike(body: list[Instruction], positions: list[tuple[int | None, ...]], assigned: set[int]) -> bool:
    """Whether a `finally` block tests only variables that are the same however far its `try` block got."""
    lines = {positions[each.start][0] for each in body if each.name.startswith(("POP_JUMP", "JUMP_IF"))}
    tests = [each for each in body if positions[each.start][0] in lines and each.name != "RERAISE"]
    if not all(each.name.startswith(_PLAIN_TESTS) for each in tests):
        return False
    return all(assigned.isdisjoint(_variables(each)) for each in tests if each.name.startswith("LOAD_FAST"))
