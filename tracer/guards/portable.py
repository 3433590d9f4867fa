"""The guards on the arguments as source that needs only torch, for a saved model."""

from __future__ import annotations

import math
from typing import Any

import torch

from tracer.guards import rules
from tracer.guards.code import GuardWriter
from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.objects.sources import Guard, Source, TensorSpec, Test
from tracer.trace.names import Names

_READS = {
    readers.item: "dict.__getitem__({}, {})",
    readers.frozen_item: "frozendict.__getitem__({}, {})",
    readers.has_member: "({1} in {0})",
    readers.length: "len({})",
    readers.is_filled: "(len({}) > 0)",
    readers.members: "(*{},)",
    readers.instance_dict: "vars({})",
    readers.has_attributes: "bool(vars({}))",
}


def argument_source(guards: list[Guard], inputs: tuple[Source, ...]) -> str:
    """The text of `unpack(args, kwargs)`, which gives the inputs of the trace, or None if the arguments do not fit."""
    if outside := next((source for source in inputs if not source.is_argument), None):
        raise ValueError(f"it reads {outside}, which changes from call to call")
    writer = _PortableWriter(guards, Names(), "return None")
    for guard in guards:
        if guard.source.is_argument and not rules.is_on_state(guard):
            writer.add(guard)
    lines = [f"return [{', '.join(map(writer.variable, inputs))}]"]
    body = "".join(f"        {line}\n" for line in writer.lines + lines)
    errors = ", ".join(error.__name__ for error in rules.BROKEN_PATH)
    return f"def unpack(args, kwargs):\n    try:\n{body}    except ({errors}):\n        return None\n"


class _PortableWriter(GuardWriter):
    """Classes are told by their names, and constants by their `repr`."""

    def bind(self, thing: Any) -> str:
        if type(thing) is float and not math.isfinite(thing):
            return f"float('{thing}')"
        if type(thing) is tuple:
            return f"({''.join(f'{self.bind(item)}, ' for item in thing)})"
        if thing is None or type(thing) in (bool, int, float, str, bytes, torch.dtype):
            return repr(thing)
        raise ValueError(f"it takes a {type(thing).__name__}, which cannot be checked without tracer")

    def failure(self, guard: Guard) -> str:
        source, test, expected = guard
        if test in (Test.IS_ALIAS, Test.IS_NO_ALIAS):
            return super().failure(guard)
        if expected is ABSENT and source.parent and source.read in (readers.item, readers.frozen_item):
            base = "dict" if source.read is readers.item else "frozendict"
            return f"{base}.__contains__({self.variable(source.parent)}, {self.bind(source.args[0])})"
        if test is Test.HAS_TYPE:
            return f"type({self.variable(source)}).__qualname__ != {expected.__qualname__!r}"
        if test is Test.IS_TENSOR:
            return _tensor_differs(self.variable(source), expected)
        if not (kinds.is_constant_nest(expected) or isinstance(expected, type)):
            raise ValueError(f"it takes {source}, a {type(expected).__name__}, which cannot be checked without tracer")
        return f"repr({self.expression(source)}) != {repr(expected)!r}"

    def expression(self, source: Source, *, may_be_absent: bool = False) -> str:
        assert source.parent
        parent = self.variable(source.parent)
        if source.read is readers.field:
            return f"getattr({parent}, {source.args[0].__name__!r})"
        if source.read is readers.index:
            return (
                f"{kinds.container_base(self._type_of(source.parent)).__name__}.__getitem__({parent}, {source.args[0]})"
            )
        if source.read not in _READS:
            raise ValueError(f"it reads {source}, which cannot be checked without tracer")
        return _READS[source.read].format(parent, *map(self._argument, source.args[:1]))


def _tensor_differs(tensor: str, spec: TensorSpec) -> str:
    tests = [f"{tensor}.dtype != {spec.info.dtype}", f"{tensor}.ndim != {len(spec.info.shape)}"]
    for dim, size in enumerate(spec.info.shape):
        tests.append(f"{tensor}.shape[{dim}] == 0" if dim in spec.free_dims else f"{tensor}.shape[{dim}] != {size}")
    return " or ".join(tests)
