"""What the passes need to know about a trace: who makes and reads each value, and who can see its memory."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch

from tracer.trace import Trace, operators
from tracer.trace.ir import Call, Step, TensorInfo, Value, Varies


class Dataflow:
    """Values that may share memory form a group. Whatever is not known to be harmless exposes the groups it touches."""

    def __init__(self, trace: Trace) -> None:
        self.maker: dict[Value, Call] = {}
        self.readers: dict[Value, list[Step]] = defaultdict(list)
        self.outputs = set(trace.outputs())
        self.epoch: dict[Step, int] = {}  # No tensor changes between two steps of one epoch.
        self.pure: set[Step] = set()
        self._autocast = bool(trace.settings.get("autocast"))
        self._parent: dict[Value, Value] = {}
        exposed = [*trace.inputs, *trace.state, *self.outputs]
        written: list[Value] = []
        saved: list[Value] = []
        epoch = 0
        for step in trace.steps:
            inputs = step.inputs()
            for value in inputs:
                self.readers[value].append(step)
            self.epoch[step] = epoch
            if type(step) is not Call:
                continue
            outputs = step.outputs()
            self.maker.update(dict.fromkeys(outputs, step))
            if operators.is_pure(step):
                self.pure.add(step)
                if step.target is operator.is_:
                    exposed += inputs
            else:
                epoch += 1
                written += step.writes
                if step.eager or not (step.writes and operators.name_of(step)):
                    exposed += inputs + outputs
            if any(context.target is torch.inference_mode for context in step.contexts):
                exposed += outputs  # Whether they may be written to depends on the mode.
            if any(value.tensor and value.tensor.requires_grad for value in (*outputs, *step.writes)):
                saved += inputs + outputs
            if step not in self.pure or not gives_only_numbers(step):
                self._join([*operators.may_alias(step)], outputs)
        self._exposed, self._written, self._saved = (set(map(self.group, found)) for found in (exposed, written, saved))

    def group(self, value: Value) -> Value:
        """The one value that stands for all those that may share memory with `value`."""
        while value in self._parent:
            value = self._parent[value]
        return value

    def _join(self, sources: list[Value], results: list[Value]) -> None:
        if sources:
            first = self.group(sources[0])
            self._parent.update((root, first) for root in set(map(self.group, sources + results)) if root is not first)

    def is_private(self, value: Value) -> bool:
        """Whether only known calls of this trace can ever see the memory of `value`."""
        return self.group(value) not in self._exposed

    def is_written(self, value: Value) -> bool:
        return self.group(value) in self._written

    def is_read_only(self, value: Value) -> bool:
        return self.is_private(value) and not self.is_written(value)

    def is_scratch(self, value: Value) -> bool:
        """Whether the memory of `value` is free once the trace has read it: autograd keeps none of it either."""
        return self.is_private(value) and self.group(value) not in self._saved

    def only_reader(self, value: Value) -> Call | None:
        """The call that alone reads `value`, if it can run right after the call that makes it."""
        readers, maker = self.readers[value], self.maker[value]
        if len(readers) != 1 or value in self.outputs or type(reader := readers[0]) is not Call:
            return None
        return reader if self.run_alike(maker, reader) else None

    def run_alike(self, first: Call, second: Call) -> bool:
        return self.epoch[first] == self.epoch[second] and first.contexts == second.contexts

    def is_plain(self, call: Call) -> bool:
        """Whether `call` makes one floating-point CPU tensor from others of that dtype, with autocast off."""
        made = call.result.tensor if type(call.result) is Value else None
        if not made or made.device.type != "cpu" or not made.dtype.is_floating_point or call.eager or self._autocast:
            return False
        if any(context.target is torch.autocast and context.args[2] for context in call.contexts):
            return False
        tensors = [value.tensor for value in call.inputs() if value.tensor]
        return all(
            info.device == made.device and info.dtype in (made.dtype, torch.bool) and not _may_be_sparse(info)
            for info in (made, *tensors)
        )


def _may_be_sparse(info: TensorInfo) -> bool:
    return info.varies is Varies.WITH_VALUES and not any(info.stride)


def redirected(call: Call, target: Any, *args: Any, **kwargs: Any) -> Call:
    """A pure call that makes the result of `call`, in its place, in another way."""
    return Call(target, args, kwargs, call.result, call.site, call.contexts)


def gives_only_numbers(call: Call) -> bool:
    name = operators.name_of(call)
    return name in operators.SIZE_READS or name in operators.VALUE_READS or operators.is_arithmetic(call)


def is_fixed(value: object) -> bool:
    """Whether `value` is a tensor with the same sizes and strides on every replay."""
    return type(value) is Value and value.tensor is not None and value.tensor.varies is Varies.NEVER


def needs_grad(call: Call) -> bool:
    return any(value.tensor and value.tensor.requires_grad for value in call.outputs())
