"""Lets an elementwise call overwrite an argument that nothing will read again."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tracer import torch_private
from tracer.backends.dataflow import Dataflow, is_fixed, redirected
from tracer.trace import Trace, operators
from tracer.trace.ir import Call, Step, Value

_UNARY = ("exp", "neg", "relu", "rsqrt", "sigmoid", "sqrt", "tanh")
_BINARY = ("add", "div", "mul", "sub")
_COMMUTATIVE = ("add", "mul")
_FEWEST_CHECKED = 1 << 14  # With fewer elements, comparing layouts on each call costs more than an allocation.


def reuse_buffers(trace: Trace) -> Trace:
    flow = Dataflow(trace)
    last_reader = {flow.group(value): step for step in trace.steps for value in step.inputs()}
    steps: list[Step] = []
    for step in trace.steps:
        if type(step) is Call and _is_candidate(step, flow):
            spares = (value for value in step.inputs() if last_reader[flow.group(value)] is step)
            rewrites = (_overwriting(step, spare) for spare in spares if _can_hold_result(spare, step, flow))
            step = next(filter(None, rewrites), step)
        steps.append(step)
    return trace.rewritten("reuse_buffers", steps)


def _is_candidate(call: Call, flow: Dataflow) -> bool:
    if call not in flow.pure or operators.name_of(call) not in (*_UNARY, *_BINARY, "gelu", "silu") or not call.args:
        return False
    return flow.is_plain(call) and flow.is_scratch(call.outputs()[0])


def _can_hold_result(spare: Value, call: Call, flow: Dataflow) -> bool:
    made = call.outputs()[0].tensor
    if not (spare.tensor and made and spare.tensor[:5] == made[:5] and flow.is_scratch(spare)):
        return False
    if any(other is not spare and flow.group(other) is flow.group(spare) for other in call.inputs()):
        return False
    return is_fixed(spare) or operators.is_fresh(flow.maker[spare])  # At other sizes a view may overlap itself.


def _overwriting(call: Call, spare: Value) -> Call | None:
    name, first = operators.name_of(call), call.args[0]
    tensors = [value.tensor for value in call.inputs() if value.tensor]
    if name in _BINARY:
        if call.kwargs or len(call.args) != 2:
            return None
        if len(tensors) == 2 and not all(map(is_fixed, call.args)):
            if tensors[0][:3] != tensors[1][:3] or math.prod(tensors[0].shape) < _FEWEST_CHECKED:
                return None
            new = redirected(call, reusing, spare, getattr(torch, name), *call.args)
            return dataclasses.replace(new, writes=(spare,))
        if spare is not first and name not in _COMMUTATIVE:
            return None
        new = redirected(call, getattr(Tensor, f"{name}_"), spare, call.args[spare is first])
    elif name == "gelu":
        new = redirected(call, torch_private.gelu_in_place, spare, **call.kwargs)
    elif name == "silu":
        new = redirected(call, F.silu, spare, inplace=True)
    else:
        new = redirected(call, getattr(Tensor, f"{name}_"), spare)
    return dataclasses.replace(new, writes=(spare,), returned=spare)


def reusing(spare: Tensor, function: Callable[..., Tensor], left: Tensor, right: Tensor) -> Tensor:
    """`function(left, right)`, in the memory of `spare`, which is one of the two, if they are laid out alike."""
    if left.shape == right.shape and left.stride() == right.stride():
        return function(left, right, out=spare)
    return function(left, right)
