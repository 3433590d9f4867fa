"""What a frame would do if its current instruction raised, read from its exception table."""

from __future__ import annotations

import bisect
import functools
import types
from typing import NamedTuple

from tracer.record.python.assembler import decode, handlers_of


class Protection(NamedTuple):
    """The handlers around one instruction, other than `with` blocks."""

    may_catch: bool  # One of them may do something that a call without an exception does not show.
    finally_lines: frozenset[int]  # The lines that run either way.


@functools.lru_cache(maxsize=1024)
def protection_at(code: types.CodeType, offset: int) -> Protection:
    """`offset` is in bytes, as `f_lasti` gives it."""
    instructions, handlers, positions = decode(code), handlers_of(code), list(code.co_positions())
    starts = [instruction.start for instruction in instructions]
    lines: set[int] = set()
    place = offset // 2
    while handler := next((each for each in handlers if each.start <= place < each.end), None):
        place = handler.target
        body = instructions[bisect.bisect_left(starts, place) :]
        if body[0].name != "PUSH_EXC_INFO":  # The compiler's own, which tidies up and raises again.
            continue
        for instruction in body:
            if instruction.name in ("RERAISE", "WITH_EXCEPT_START"):
                break
            if instruction.name in ("POP_EXCEPT", "CHECK_EXC_MATCH", "RAISE_VARARGS") or instruction.target:
                return Protection(True, frozenset())
            lines.add(positions[instruction.start][0] or 0)
    return Protection(False, frozenset(lines))
