"""Passes that remove calls. The results stay bit for bit the same."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch

from tracer.backends.passes.dataflow import Dataflow, gives_only_numbers, is_fixed
from tracer.trace import Trace, operators
from tracer.trace.ir import Call, Check, Step, Value, makes_a_node, map_values, substitute
from tracer.trace.tidy import needed_steps

_SHAPE_ONLY_VIEWS = frozenset(("expand", "flatten", "reshape", "view"))
_NAMED_CONSTANTS = (type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def drop_no_ops(trace: Trace) -> Trace:
    """Drop the calls that give back their argument, such as dropout in `eval()`, and views that change nothing."""
    flow = Dataflow(trace)
    kept: list[Step] = []
    replacements: dict[Value, Value] = {}
    for step in trace.steps:
        if type(step) is Call and step in flow.pure and type(step.result) is Value and (same := _unchanged(step, flow)):
            replacements[step.result] = same
        else:
            kept.append(step)
    return trace.rewritten("drop_no_ops", kept, replacements)


def _unchanged(call: Call, flow: Dataflow) -> Value | None:
    name, result = operators.name_of(call), call.outputs()[0]
    if call.returned:
        may_raise = any(value.number is not None for value in call.inputs())  # As dropout does for a rate over 1.
        return call.returned if operators.always_returns_its_argument(call) and not may_raise else None
    source = call.args[0] if name in _SHAPE_ONLY_VIEWS and call.args else None
    if not (source and is_fixed(result) and source.tensor == result.tensor):
        return None
    # A view made without gradients stops them. And a view has sizes of its own, which `t_` and its like change.
    return source if not makes_a_node(call) and flow.is_private(result) and not flow.is_relaid(result) else None


def merge_repeats(trace: Trace) -> Trace:
    """Compute each repeated subexpression once, and make each check once."""
    flow = Dataflow(trace)
    earlier: dict[Hashable, Step] = {}
    kept: list[Step] = []
    replacements: dict[Value, Value] = {}
    for recorded in trace.steps:
        step = substitute(recorded, replacements)
        key = _identity(step, flow.epoch[recorded]) if _can_merge(recorded, flow) else None
        first = step if key is None else earlier.setdefault(key, step)
        if first is step:
            kept.append(recorded)
        else:
            replacements.update(zip(step.outputs(), first.outputs(), strict=True))
    return trace.rewritten("merge_repeats", kept, replacements)


def _can_merge(step: Step, flow: Dataflow) -> bool:
    if isinstance(step, Check):
        return type(step.expected) in (bool, int)
    if step not in flow.pure or makes_a_node(step):  # Two uses of one node would sum their gradients in another order.
        return False
    numbers = gives_only_numbers(step) and operators.name_of(step) != "tolist"
    return numbers or all(map(flow.is_read_only, step.outputs()))


def _identity(step: Step, epoch: int) -> Hashable:
    """A key that is equal for two steps only if they do the same; None if there is no telling."""
    if isinstance(step, Check):
        return step.value, repr(step.expected)
    if operators.is_arithmetic(step) or operators.name_of(step) in operators.FACTORIES:
        epoch = epoch if any(value.number is None for value in step.inputs()) else -1
    unpacked = tuple(value is None for value in step.result) if type(step.result) is tuple else step.result is None
    try:
        contexts = tuple((target, _token(args)) for target, args in step.contexts)
        return step.target, _token(step.args), _token(step.kwargs), contexts, unpacked, epoch
    except TypeError:
        return None


def structure_of(calls: list[Call], inputs: list[Value], results: tuple[Value, ...]) -> Hashable:
    """A key that is equal for two lists of calls only if they do the same to their inputs; None if unknown."""
    values = [*inputs, *(value for call in calls for value in call.outputs())]
    numbers = {value: f"%{number}" for number, value in enumerate(values)}
    parts = [(call.args, call.kwargs, call.result) for call in calls], results
    try:
        spelling = _token(map_values(lambda value: slice(..., numbers[value]), parts))
    except TypeError:
        return None
    return (
        spelling,
        tuple(call.target for call in calls),
        tuple((v.tensor, v.number is None, type(v.number) is float) for v in inputs),
    )


def _token(nest: Any) -> Any:
    cls = type(nest)
    if cls is Value:
        return nest
    if cls is tuple or cls is list:
        return cls, *map(_token, nest)
    if cls is dict:
        return cls, *map(_token, nest.items())
    if cls is slice:
        return cls, *map(_token, (nest.start, nest.stop, nest.step))
    if cls is float:
        return cls, nest.hex()
    if cls in _NAMED_CONSTANTS:
        return cls, nest
    raise TypeError(cls)


def drop_unused(trace: Trace) -> Trace:
    """Drop the calls whose results nothing reads, if they cannot raise: they did not when recorded at these sizes."""
    return trace.rewritten("drop_unused", needed_steps(trace, _is_silent))


def _is_silent(call: Call) -> bool:
    name = operators.name_of(call)
    if name == "shape" or call.target is operator.is_:
        return True
    if not (name in operators.ELEMENTWISE or name in operators.VIEWS) or not operators.is_pure(call):
        return False
    # Integers can be out of range as indices and zero as divisors; a tensor in place of a number can be anything.
    tensors = [value.tensor for value in call.inputs() if is_fixed(value) and value.tensor]
    all_floats = len(tensors) == len(call.inputs()) and all(info.dtype.is_floating_point for info in tensors)
    return all_floats and all(info.shape for info in tensors)
