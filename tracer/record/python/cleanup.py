"""What a frame would do if its current instruction raised, read from its exception table."""

from __future__ import annotations

import bisect
import functools
import itertools
import types
from collections.abc import Sequence
from typing import NamedTuple

from tracer.record.python.assembler import Handler, Instruction, Position, decode, handlers_of
from tracer.record.python.dialects import simple_instructions
from tracer.record.python.instrument import original_of, variables_of

_PLAIN_TESTS = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_SMALL_INT", "IS_OP", "TO_BOOL", "UNARY_NOT"),
    *("POP_JUMP", "JUMP", "NOT_TAKEN", "PUSH_EXC_INFO", "NOP"),
)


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
    instructions, handlers = simple_instructions(original), handlers_of(original)
    positions = list(original.co_positions())
    starts = [instruction.start for instruction in instructions]
    lines: set[int] = set()
    place = offset // 2 if original is code else positions.index(position)
    while handler := next((each for each in handlers if each.start <= place < each.end), None):
        place = handler.target
        rest = instructions[bisect.bisect_left(starts, place) :]
        if rest[0].name != "PUSH_EXC_INFO" or rest[1].name == "WITH_EXCEPT_START":
            continue  # A `with` block, or the compiler's own, which tidies up and raises again.
        body = _body_of_finally(rest)
        if body is None:
            return _UNKNOWN
        own_lines = {positions[instruction.start][0] for instruction in body}
        stores = _stores_under(handler, instructions, handlers)
        stores_in_try = [store for store in stores if positions[store.start][0] not in own_lines]
        if (
            _reads_any(body, stores_in_try)
            or _reads_a_nonlocal(body, original)
            or not _branches_alike(body, positions, stores)
        ):
            return _UNKNOWN  # What it does depends on how far the `try` block got.
        lines.update(line or 0 for line in own_lines)
    return Protection(False, frozenset(lines))


def is_guarded(code: types.CodeType, offset: int) -> bool:
    """Whether any `try` or `with` statement lies around the instruction at `offset`, in bytes."""
    handlers = [each for each in handlers_of(code) if each.start <= offset // 2 < each.end]
    names = {instruction.start: instruction.name for instruction in decode(code)} if handlers else {}
    # A whole generator has a handler that only turns a StopIteration into another error.
    return any(names[handler.target] != "CALL_INTRINSIC_1" for handler in handlers)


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


def _stores_under(handler: Handler, instructions: list[Instruction], handlers: list[Handler]) -> list[Instruction]:
    """The stores of a `try` block, and of the copy of its `finally` block that runs when nothing was raised."""
    start = min(each.start for each in handlers if each.target == handler.target)
    return [each for each in instructions if start <= each.start < handler.target and _acts(each, "STORE")]


def _acts(instruction: Instruction, action: str) -> bool:
    """Whether an instruction does a LOAD, a STORE or a DELETE of a variable."""
    return instruction.name.startswith((f"{action}_FAST", f"{action}_DEREF"))


def _reads_any(instructions: list[Instruction], stores: list[Instruction]) -> bool:
    assigned = {store.argument for store in stores}
    return any((_acts(each, "LOAD") or _acts(each, "DELETE")) and each.argument in assigned for each in instructions)


def _reads_a_nonlocal(instructions: list[Instruction], code: types.CodeType) -> bool:
    """Whether they read a variable that a function inside `code` assigns to."""
    read = {variables_of(code)[each.argument] for each in instructions if each.name == "LOAD_DEREF"}
    inner = [each for each in code.co_consts if type(each) is types.CodeType] if read else []
    for function in inner:
        inner += [each for each in function.co_consts if type(each) is types.CodeType]
        stores = (each for each in simple_instructions(function) if each.name == "STORE_DEREF")
        if any(variables_of(function)[store.argument] in read for store in stores):
            return True
    return False


def _branches_alike(body: list[Instruction], positions: Sequence[Position], stores: list[Instruction]) -> bool:
    """Whether a `finally` block tests only variables that are the same however far its `try` block got."""
    lines = {positions[each.start][0] for each in body if each.name.startswith("POP_JUMP")}
    tests = [each for each in body if positions[each.start][0] in lines and each.name != "RERAISE"]
    return all(each.name.startswith(_PLAIN_TESTS) for each in tests) and not _reads_any(tests, stores)
