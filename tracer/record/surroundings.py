"""The `try` and `with` statements around each step, for an interrupt that ends a replay there."""

from __future__ import annotations

import types
from collections.abc import Hashable, Iterable

from tracer.record.frames import is_library
from tracer.record.python.cleanup import protection_at
from tracer.record.stacks import Place, line_of
from tracer.trace.ir import Site


class Surroundings:
    """Keeps where the frames stood. They are judged only if an interrupt comes, as that takes long."""

    def __init__(self) -> None:
        self._caller: Hashable = None
        self._by_line: dict[Hashable, tuple[bool, list[Place]]] = {}
        self._by_site: dict[int, tuple[Site, Hashable]] = {}  # By id, as passes hand a step's site on.

    def note_call(self, frame: types.FrameType) -> None:
        """A line has other handlers around it when it is reached through another call."""
        if frame.f_code.co_exceptiontable and not is_library(frame.f_code.co_filename):
            self._caller = id(frame.f_code), frame.f_lasti

    def note(self, site: Site, frames: Iterable[types.FrameType], *, in_a_block: bool) -> None:
        """`in_a_block` tells whether a `with` block or a generator might handle an exception."""
        key = site.file, site.line, self._caller
        self._by_site[id(site)] = site, key
        if key not in self._by_line:
            self._by_line[key] = in_a_block, [(frame.f_code, frame.f_lasti) for frame in frames]

    def lines_to_handle(self, site: Site) -> frozenset[tuple[str, int]]:
        """The files and lines by which an eager run knows the step at `site`. Empty if no handler is around it."""
        _, key = self._by_site.get(id(site), (site, None))
        in_a_block, places = self._by_line.get(key, (False, []))
        if not (in_a_block or any(any(protection_at(*place)) for place in places)):
            return frozenset()
        own = ((code.co_filename, line_of(code, offset)) for code, offset in places if not is_library(code.co_filename))
        return frozenset([(site.file, site.line), *own])
