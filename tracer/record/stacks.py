"""The program's frames around the steps that follow an effect.

An error there cannot be had again from an eager run, so its traceback is given the lines that eager's would show.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterable

from tracer.record.frames import is_own
from tracer.trace.ir import Site

Place = tuple[types.CodeType, int]  # With the offset of an instruction.
_UNSTARTED = (lambda: (yield)).__code__  # A generator's frame has no caller to keep alive.


class Stacks:
    """Filed by the identity of each step's site, which passes hand on to the steps that replace it."""

    def __init__(self) -> None:
        self._by_site: dict[int, tuple[Site, list[Place]]] = {}

    def note(self, site: Site, frames: Iterable[types.FrameType]) -> None:
        self._by_site[id(site)] = site, [(f.f_code, f.f_lasti) for f in frames if not is_own(f.f_code.co_filename)]

    def add_to_traceback(self, error: BaseException, site: Site) -> None:
        """Call it in the frame that has just caught `error` from a trace."""
        _, places = self._by_site.get(id(site), (site, []))
        if caught := error.__traceback__:
            for code, offset in places:
                line = line_of(code, offset)
                caught.tb_next = types.TracebackType(caught.tb_next, _frame_at(code, line), -1, line)


def line_of(code: types.CodeType, offset: int) -> int:
    return next(line for start, end, line in code.co_lines() if start <= offset < end) or 0


def _frame_at(code: types.CodeType, line: int) -> types.FrameType:
    named = _UNSTARTED.replace(
        co_filename=code.co_filename, co_name=code.co_name, co_qualname=code.co_qualname, co_firstlineno=line
    )
    return types.FunctionType(named, {"__name__": inspect.getmodulename(code.co_filename) or ""})().gi_frame
