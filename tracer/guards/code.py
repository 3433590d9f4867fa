"""Guards as straight-line Python, which also fetches the inputs of the trace."""

from __future__ import annotations

import math
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import torch

from tracer.guards import rules
from tracer.objects import readers
from tracer.objects.kinds import ABSENT, find_member
from tracer.objects.sources import ARGS, KWARGS, Guard, Source, Test
from tracer.trace.expressions import is_identifier
from tracer.trace.names import Names

_PLAIN_CONTAINERS = (dict, OrderedDict, list, tuple, set, frozenset, deque, torch.Size)
_SPELLINGS: dict[Any, str] = {
    readers.item: "{}[{}]",
    readers.index: "{}[{}]",
    readers.length: "len({})",
    readers.members: "(*{},)",
    readers.has_member: "({1} in {0})",
}


class GuardWriter:
    """Writes statements that run `miss` unless the guards hold. A broken path raises one of `rules.BROKEN_PATH`."""

    def __init__(self, guards: Iterable[Guard], names: Names, miss: str) -> None:
        self.names, self.miss = names, miss
        self.lines: list[str] = []
        self._variables: dict[Source, str] = {ARGS: "args", KWARGS: "kwargs"}
        self._types: dict[Source, type] = {ARGS: tuple, KWARGS: dict}
        self._types.update((guard.source, guard.expected) for guard in guards if guard.test is Test.HAS_TYPE)

    def require(self, failure: str) -> None:
        self.lines.append(f"if {failure}: {self.miss}")

    def add(self, guard: Guard) -> None:
        self.require(self.failure(guard))

    def bind(self, thing: Any) -> str:
        is_literal = thing is None or type(thing) is bool or (type(thing) is int and abs(thing) < 1 << 62)
        return repr(thing) if is_literal or (type(thing) is str and len(thing) < 200) else self.names.bind(thing, "k")

    def variable(self, source: Source) -> str:
        """The name of what a path leads to, which is fetched once."""
        waiting, start = [], source
        while not start.is_fixed and start not in self._variables:
            assert start.parent
            waiting.append(start)
            start = start.parent
        for step in reversed(waiting):
            expression = self.expression(step)
            self._variables[step] = name = f"v{len(self._variables)}"
            self.lines.append(f"{name} = {expression}")
        return self.bind(source.value) if source.is_fixed else self._variables[source]

    def failure(self, guard: Guard) -> str:
        """The condition under which a guard fails."""
        source, test, expected = guard
        if test is Test.HAS_TYPE:
            return self.other_type(self.variable(source), expected)
        if test in (Test.IS_ALIAS, Test.IS_NO_ALIAS):
            found = self.expression(source) if test is Test.IS_ALIAS else self.variable(source)
            return f"{found} {'is not' if test is Test.IS_ALIAS else 'is'} {self.variable(expected)}"
        if shortcut := self._failure_by_truth(source, expected):
            return shortcut
        found = self._variables.get(source) or self.expression(source, may_be_absent=expected is ABSENT)
        if test is Test.IS or expected is None or type(expected) in (bool, torch.dtype) or expected is ABSENT:
            return self.other_object(found, expected)
        if source.read is readers.length or test is Test.EQUALS:
            return f"{found} != {self.bind(expected)}"
        if source.parent is KWARGS and source.read is readers.members:
            return f"{found} != {self.bind(expected)}"
        if type(expected) in (int, str) or (type(expected) is float and expected and not math.isnan(expected)):
            return f"type(found := {found}) is not {type(expected).__name__} or found != {self.bind(expected)}"
        return f"not {self.bind(rules.PASSES[test])}({found}, {self.bind(expected)})"

    def other_type(self, variable: str, cls: type) -> str:
        return f"type({variable}) is not {self.bind(cls)}"

    def other_object(self, found: str, expected: Any) -> str:
        is_literal = expected is None or type(expected) is bool
        return f"{found} is not {expected if is_literal else self.names.bind(expected, 'k')}"

    def _failure_by_truth(self, source: Source, expected: Any) -> str:
        """For the commonest guards, that an item is absent or a container empty."""
        assert source.parent
        cls = self._type_of(source.parent)
        if source.read is readers.has_attributes and self._has_plain_attributes(cls):
            return f"{'not ' * expected}{self.variable(source.parent)}.__dict__"
        if cls not in _PLAIN_CONTAINERS:
            return ""
        if source.read is readers.item and expected is ABSENT:
            return f"{self._argument(source.args[0])} in {self.variable(source.parent)}"
        if source.read is readers.is_filled or (source.read is readers.members and not expected):
            return f"{'not ' * bool(expected)}{self.variable(source.parent)}"
        return ""

    def expression(self, source: Source, *, may_be_absent: bool = False) -> str:
        assert source.parent
        parent, cls, read = self.variable(source.parent), self._type_of(source.parent), source.read
        if read in _SPELLINGS and cls in _PLAIN_CONTAINERS:
            return _SPELLINGS[read].format(parent, *map(self._argument, source.args[:1]))
        if read is operator.call:
            return f"{parent}({', '.join(map(self._argument, source.args))})"
        if not may_be_absent and (name := self._attribute(source, cls)):
            return f"{parent}.{name}"
        return f"{self.bind(read)}({', '.join((parent, *map(self._argument, source.args)))})"

    def _attribute(self, source: Source, cls: type) -> str:
        """The name of the attribute that gives the same as the source's reader, if there is one."""
        if not self._has_plain_attributes(cls):
            return ""
        if source.read is readers.field:
            name = source.args[0].__name__
            is_inherited = find_member(cls, name) is source.args[0]
            has_fallback = find_member(cls, "__getattr__") is not ABSENT  # It would answer for a slot that is not set.
            return name if is_inherited and is_identifier(name) and not has_fallback else ""
        names = {
            readers.instance_dict: "__dict__",
            readers.cell_contents: "cell_contents",
            readers.class_order: "__mro__",
        }
        return names.get(source.read, "")

    def _argument(self, argument: Any) -> str:
        return self.variable(argument) if type(argument) is Source else self.bind(argument)

    def _type_of(self, source: Source) -> type:
        return type(source.value) if source.is_fixed else self._types.get(source, object)

    @staticmethod
    def _has_plain_attributes(cls: type) -> bool:
        return type(cls.__getattribute__) is types.WrapperDescriptorType or cls is type
