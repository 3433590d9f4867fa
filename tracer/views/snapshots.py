"""A copy of every tensor that a run of a trace makes."""

from __future__ import annotations

import cmath
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from tracer import pytree
from tracer.trace import Trace, operators
from tracer.trace.interpreter import Interpreter
from tracer.trace.ir import Call, Step, Value
from tracer.views.dry_run import DryRun
from tracer.views.numerics import Range


class Snapshot(NamedTuple):
    """A tensor as it was just after `call`, or on entry if that is None."""

    name: str
    value: Value
    call: Call | None
    tensor: torch.Tensor
    range: Range


class Culprit(NamedTuple):
    """A tensor with a NaN or an infinity that its inputs did not have."""

    snapshot: Snapshot
    operands: list[tuple[str, Range]]


def take_snapshots(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Snapshot], list[Culprit]]:
    dry_run = DryRun(trace, args, kwargs, "values")
    dry_run.run(collector := _Collector(trace, dry_run.trace.inputs))
    return list(collector.snapshots.values()), list(collector.culprits.values())


class _Collector(Interpreter):
    def __init__(self, trace: Trace, inputs: list[Value]) -> None:
        super().__init__({})
        self.snapshots: dict[str, Snapshot] = {}
        self.culprits: dict[str, Culprit] = {}
        self._names, self._inputs, self._state = trace.source.names, inputs, trace.state

    def run(self, steps: Sequence[Step], keep: Iterable[Value] = ()) -> None:
        for value in self._inputs:
            self._take(self._names[value], value, None)
        super().run(steps, keep)

    def call(self, call: Call) -> None:
        before = {value: _range_of(self.variables[value]) for value in call.writes}
        super().call(call)
        taken = [self._take(self._names[value], value, call) for value in call.outputs() if value in self._names]
        made = [self.variables[value] for value in call.outputs() if value in self._names] if call.writes else []
        for value in dict.fromkeys(call.writes):
            if not any(result is self.variables[value] for result in made):
                taken.append(self._take(self._name_after(call, value), value, call))
        for snapshot in taken:
            if snapshot and (snapshot.range.nans or snapshot.range.infinities):
                self._blame(call, snapshot, before)

    def _take(self, name: str, value: Value, call: Call | None) -> Snapshot | None:
        tensor = self.variables[value]
        if not isinstance(tensor, torch.Tensor):
            return None
        tensor = tensor.detach().clone()
        snapshot = self.snapshots[name] = Snapshot(name, value, call, tensor, Range.of(tensor))
        return snapshot

    def _name_after(self, call: Call, value: Value) -> str:
        name = first = f"{self._names[value]} after {operators.name_of(call) or 'a write'}"
        count = 1
        while name in self.snapshots:
            count += 1
            name = f"{first} #{count}"
        return name

    def _blame(self, call: Call, snapshot: Snapshot, before: dict[Value, Range]) -> None:
        """An infinity that was given, as in a mask, is meant. A NaN in an argument or a weight is not."""
        if "empty" in operators.name_of(call):  # Its elements are whatever the memory held.
            return
        if self.culprits and self._inherits(call, snapshot.range):  # This spares reading every later weight.
            return
        operands = {value: before.get(value) or _range_of(self.variables[value]) for value in call.inputs()}
        constants = [_range_of(leaf) for leaf in pytree.tree_leaves((call.args, call.kwargs))]
        given, found = Range.over([*operands.values(), *constants]), snapshot.range
        if (found.nans and not given.nans) or (found.infinities and not given.infinities):
            named = [(self._names[value], span) for value, span in operands.items() if value in self._names]
            self.culprits[snapshot.name] = Culprit(snapshot, named)
            return
        for value, span in operands.items():
            if found.nans and span.nans and (value in self._state or value in self._inputs):
                name = self._names[value]
                if outside := self.snapshots.get(name) or self._take(name, value, None):
                    self.snapshots[snapshot.name] = self.snapshots.pop(snapshot.name)  # It follows its operand.
                    self.culprits[name] = Culprit(outside, [])
                    return

    def _inherits(self, call: Call, found: Range) -> bool:
        earlier = (self.snapshots.get(self._names.get(value, "")) for value in call.inputs())
        return any(item and (item.range.nans or (item.range.infinities and not found.nans)) for item in earlier)


def _range_of(thing: Any) -> Range:
    if isinstance(thing, torch.Tensor):
        return Range.of(thing.detach())
    if isinstance(thing, float | complex) and not cmath.isfinite(thing):
        return Range(nans=cmath.isnan(thing), infinities=cmath.isinf(thing))
    return Range(thing, thing) if type(thing) in (int, float) else Range()
