"""What the passes need to know about a trace: who makes and reads each value, and who can see its memory."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from tracer.trace import Trace, operators
from tracer.trace.ir import Call, Doubt, Step, TensorInfo, Value, Varies, calls_in, doubt_of


class _Groups:
    """Sets of values that may share memory."""

    def __init__(self) -> None:
        self._parent: dict[Value, Value] = {}

    def root(self, value: Value) -> Value:
        while value in self._parent:
            parent = self._parent[value]
            self._parent[value] = self._parent.get(parent, parent)  # Halves the path, so long chains stay cheap.
            value = parent
        return value

    def join(self, values: Iterable[Value]) -> None:
        first, *others = dict.fromkeys(map(self.root, values))
        self._parent.update(dict.fromkeys(others, first))


class _Aliasing(NamedTuple):
    groups: _Groups
    exposed: set[Value]  # The roots of the groups that anything but known calls of this trace can see.
    written: set[Value]
    relaid: set[Value]  # Those in which a call may change a tensor's sizes, strides or autograd state in place.


class Dataflow:
    """The makers and readers of a trace's values. Whatever is not known to be harmless exposes what it touches."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.maker: dict[Value, Call] = {}
        self.readers: dict[Value, dict[Step, None]] = defaultdict(dict)  # Ordered sets.
        self.outputs = set(trace.outputs())
        self.epoch: dict[Step, int] = {}  # No tensor changes between two steps of one epoch.
        self.pure: set[Step] = set()
        self._autocast = bool(trace.settings.get("autocast"))
        epoch = 0
        for step in trace.steps:
            self.note(step, epoch)
            if type(step) is Call:
                if operators.is_pure(step) and _is_sure(step):
                    self.pure.add(step)
                else:
                    epoch += 1

    def note(self, step: Step, epoch: int) -> None:
        self.epoch[step] = epoch
        for value in step.inputs():
            self.readers[value][step] = None
        if type(step) is Call:
            for value in step.outputs():
                self.maker[value] = step

    @functools.cached_property
    def _aliasing(self) -> _Aliasing:
        groups, exposed = _Groups(), [*self.trace.inputs, *self.trace.state, *self.outputs]
        written: list[Value] = []
        relaid: list[Value] = []
        for call in calls_in(self.trace.steps):
            is_pure = call in self.pure or operators.is_pure(call)
            if call.target is operator.is_ or not (is_pure or (call.writes and operators.name_of(call))) or call.eager:
                exposed += call.inputs() + call.outputs()
            if call.writes:
                written += call.writes
                relaid += call.writes if operators.may_reshape(call) else ()
            if any(context.target is torch.inference_mode for context in call.contexts):
                exposed += call.outputs()  # Whether they may be written to depends on the mode.
            if not (is_pure and gives_only_numbers(call)) and (sources := operators.may_alias(call)):
                groups.join([*sources, *call.outputs()])
        return _Aliasing(groups, *(set(map(groups.root, found)) for found in (exposed, written, relaid)))

    def group(self, value: Value) -> Value:
        """The one value that stands for all those that may share memory with `value`."""
        return self._aliasing.groups.root(value)

    def is_private(self, value: Value) -> bool:
        """Whether only known calls of this trace can ever see the memory of `value`."""
        return self.group(value) not in self._aliasing.exposed

    def is_read_only(self, value: Value) -> bool:
        return self.is_private(value) and not self.is_written(value)

    def is_written(self, value: Value) -> bool:
        return self.group(value) in self._aliasing.written

    def is_relaid(self, value: Value) -> bool:
        return self.group(value) in self._aliasing.relaid

    def only_reader(self, value: Value) -> Call | None:
        """The call that alone reads `value`, if it can run right after the call that makes it."""
        readers = self.readers[value]
        if len(readers) != 1 or value in self.outputs or type(reader := next(iter(readers))) is not Call:
            return None
        return reader if self.run_alike(self.maker[value], reader) else None

    def run_alike(self, first: Call, second: Call) -> bool:
        return self.epoch[first] == self.epoch[second] and first.contexts == second.contexts

    def records_gradients(self, call: Call) -> bool:
        is_enabled = self.trace.settings.get("grad", True)
        for target, args in call.contexts:
            if target in (torch.no_grad, torch.enable_grad, torch.inference_mode):
                is_enabled = target is torch.enable_grad or args == (False,)
        return is_enabled

    def is_plain(self, call: Call) -> bool:
        """Whether `call` makes one floating-point CPU tensor from dense CPU tensors, with autocast off."""
        made = call.result.tensor if type(call.result) is Value else None
        if not made or not made.dtype.is_floating_point or call.eager or self._autocast or not _is_sure(call):
            return False
        if any(context.target is torch.autocast and context.args[2] for context in call.contexts):
            return False
        tensors = [made, *(value.tensor for value in call.inputs() if value.tensor)]
        return all(info.device == _CPU and not _may_be_sparse(info) for info in tensors)


_CPU = torch.device("cpu")


def _is_sure(call: Call) -> bool:
    """A kernel looks at its operands' dtypes when it runs, but makes no node of autograd's graph."""
    return Doubt.HISTORY not in doubt_of(call.inputs())


def _may_be_sparse(info: TensorInfo) -> bool:
    return info.varies is Varies.WITH_VALUES and not any(info.stride)


def redirected(call: Call, target: Any, *args: Any, **kwargs: Any) -> Call:
    """A pure call that makes the result of `call`, in its place, in another way."""
    return Call(target, args, kwargs, call.result, call.site, call.contexts)


def gives_only_numbers(call: Call) -> bool:
    name = operators.name_of(call)
    return name in operators.SIZE_READS or name in operators.VALUE_READS or operators.is_arithmetic(call)


def info_of(value: object) -> TensorInfo | None:
    return value.tensor if type(value) is Value else None


def result_info(call: Call) -> TensorInfo:
    """The tensor that `call` is known to make."""
    info = info_of(call.result)
    assert info
    return info


def is_fixed(value: object) -> bool:
    """Whether `value` is a tensor with the same sizes and strides on every replay."""
    return type(value) is Value and value.tensor is not None and value.tensor.varies is Varies.NEVER
