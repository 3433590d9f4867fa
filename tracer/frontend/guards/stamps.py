"""Cheap tests, made in bulk, that many watches still hold. Only where a stamp differs is the exact watch asked.

Each group writes its `test` as an expression. Its `refresh` takes new stamps, or returns a watch that fails.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tracer import torch_private
from tracer.frontend.guards.watches import ANY
from tracer.pytree import layout
from tracer.record.changes import identical
from tracer.record.kinds import ABSENT
from tracer.trace.expressions import is_identifier
from tracer.trace.names import Names

MOST_INLINE = 8  # Below this many, a test written out is faster than `map`.
_INLINE_VALUES = 1 << 2
_SPELLINGS: dict[Any, str] = {operator.is_: "{} is {}", operator.eq: "{} == {}"}


def expose_attribute_writes(thing: Any) -> None:
    """From 3.13 attributes live in their object, where a write changes no version, until `__dict__` is set."""
    if sys.version_info >= (3, 13) and type(thing).__flags__ & _INLINE_VALUES:
        object.__setattr__(thing, "__dict__", layout.instance_dict(thing))


def _first_failing(watches: Iterable[Any]) -> Any:
    return next((watch for watch in dict.fromkeys(watches) if any(watch.failures())), None)


class Stamps:
    """`read(*row)` for many rows, each of which stands for a watch."""

    def __init__(self, read: Callable[..., Any], agree: Callable[[Any, Any], bool]) -> None:
        self.read, self.agree = read, agree
        self.rows: list[tuple[Any, ...]] = []
        self.watches: list[Any] = []
        self.stamps: list[Any] = []

    def add(self, watch: Any, *row: Any) -> None:
        self.rows.append(row)
        self.watches.append(watch)
        self.stamps.append([ANY] if self.agree is identical else ANY)  # Agrees with nothing, until first taken.

    def test(self, names: Names) -> str:
        stamps, read = names.bind(self.stamps, "stamps"), names.bind(self.read, "read")
        if len(self.rows) > MOST_INLINE:
            columns = ", ".join(names.bind(column, "column") for column in zip(*self.rows, strict=True))
            if self.agree is operator.eq:
                return f"[*map({read}, {columns})] == {stamps}"
            return f"all(map({names.bind(self.agree, 'agree')}, map({read}, {columns}), {stamps}))"
        template = _SPELLINGS.get(self.agree) or names.bind(self.agree, "agree") + "({}, {})"
        tests = (template.format(self._reading(row, names), f"{stamps}[{at}]") for at, row in enumerate(self.rows))
        return " and ".join(tests)

    def _reading(self, row: tuple[Any, ...], names: Names) -> str:
        subject, *more = (names.bind(part, "subject") for part in row)
        if self.read is getattr and is_identifier(row[1]):
            return f"{subject}.{row[1]}"
        if self.read is dict.get:
            return f"{subject}.get({', '.join(more)})"
        return f"{names.bind(self.read, 'read')}({', '.join((subject, *more))})"

    def refresh(self) -> Any:
        try:
            now = list(itertools.starmap(self.read, self.rows))
        except (AttributeError, ValueError):
            now = [self._attempt(row) for row in self.rows]
        changed = map(operator.not_, map(self.agree, now, self.stamps))
        failing = _first_failing(itertools.compress(self.watches, changed))
        if failing is None:
            self.stamps[:] = now
        return failing

    def _attempt(self, row: tuple[Any, ...]) -> Any:
        try:
            return self.read(*row)
        except (AttributeError, ValueError):  # An unset slot, an empty cell.
            return ABSENT


class ManyVersions:
    """The versions of a model's dicts. Those that never changed are compared in C++; the others one by one."""

    def __init__(self, group: Stamps) -> None:
        self._all = group
        self._restless_at: set[int] = set()
        self._tests: tuple[Callable[[], bool], Stamps] | None = None  # Replaced whole, as other threads read it.

    def test(self, names: Names) -> str:
        return f"{names.bind(self.hold, 'versions_hold')}()"

    def hold(self) -> bool:
        tests = self._tests
        return tests is not None and tests[0]() and not (tests[1].rows and tests[1].refresh())

    def refresh(self) -> Any:
        if (tests := self._tests) and tests[0]():
            return tests[1].refresh()
        group, before = self._all, list(self._all.stamps)
        if failing := group.refresh():
            return failing
        after = list(group.stamps)
        self._restless_at.update(at for at, stamp in enumerate(before) if stamp is not ANY and stamp != after[at])
        restless, steady = Stamps(group.read, group.agree), []
        for at, (table,) in enumerate(group.rows):
            if at in self._restless_at:
                restless.add(group.watches[at], table)
            else:
                steady.append(table)
        check = torch_private.versions_check(steady)
        if list(itertools.starmap(group.read, group.rows)) == after:  # Or another thread wrote in between.
            self._tests = check, restless
        return None


class Identities:
    """The class and `__dict__` of a model's objects, compared in C++."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.watches: list[Any] = []
        self.hold: Callable[[], bool] = bool  # False, until it has been built.

    def test(self, names: Names) -> str:
        return f"{names.bind(self, 'identities')}.hold()"

    def refresh(self) -> Any:
        if self.hold():
            return None
        failing = _first_failing(self.watches)
        if not failing:
            check = torch_private.identities_check(self.objects)
            if not _first_failing(self.watches):  # Or another thread wrote in between.
                self.hold = check
        return failing
