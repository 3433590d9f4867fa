"""Operators that take another path for some settings, numbers or sizes, and then give another layout or dtype."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from tracer import torch_private
from tracer.record.recorder import Recorder
from tracer.trace import operators, unstated
from tracer.trace.ir import Call, Value, map_values
from tracer.trace.schemas import Parameter, facts_of


def fix_path(recorder: Recorder, call: Call) -> None:
    """Call it before the operator runs."""
    if getter := _switches_of(operators.name_of(call)):
        recorder.getters.setdefault((getter, ()), getter())
    # At a rate of 0, dropout gives back its argument, and attention has another kernel.
    for rate in operators.run_time_rates(call):
        recorder.symbols.assume(operator.eq, rate, 0, answer=rate.number == 0)
        if rate.number == 0:
            _make_constant(call, rate)


def has_odd_switch(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an operator written in Python is given a number or a tensor for a flag, and so branches on a value."""
    switches = _switch_parameters(target) if type(target) is types.FunctionType else ()
    return any(type(switch.given(args, kwargs)) not in (bool, types.NoneType) for switch in switches)


@functools.cache
def _switch_parameters(function: types.FunctionType) -> list[Parameter]:
    facts = facts_of(function)
    signatures = facts.signatures if facts else ()
    parameters = (each for signature in signatures for each in signature.values())
    return [each for each in parameters if type(each.default) is bool or each.name in unstated.OPTIONAL_FLAGS]


def _make_constant(call: Call, number: Value) -> None:
    call.args, call.kwargs = map_values(lambda each: each.number if each is number else each, (call.args, call.kwargs))


@functools.cache
def _switches_of(name: str) -> Callable[[], Any] | None:
    if "attention" in name or "transformer" in name:
        return torch_private.attention_switches
    return torch_private.convolution_switches if any(part in name for part in ("conv", "gru", "lstm", "rnn")) else None


def fix_outline(recorder: Recorder, call: Call, result: Value) -> None:
    """Call it after an operator that may give another dtype or `requires_grad` at other sizes."""
    tape, info, name = recorder.tape, result.tensor, operators.name_of(call)
    if not (info and info.varies):
        return
    if name in unstated.CONSTANT_AT_SOME_SIZES:
        tape.check(tape.read(getattr, result, "requires_grad"), info.requires_grad)
    if name in unstated.PRODUCTS_BY_SIZE and torch.is_autocast_enabled(info.device.type):
        if name == "einsum":
            _fix_sizes_of_one(recorder, call)  # Unlike the dtype, they can be checked ahead of an earlier draw.
        else:
            tape.check(tape.read(getattr, result, "dtype"), info.dtype)


def _fix_sizes_of_one(recorder: Recorder, call: Call) -> None:
    for operand in call.inputs():
        for dim in range(len(operand.tensor.shape) if operand.tensor else 0):
            recorder.symbols.compute(operator.gt, recorder.tensors.size(operand, dim), 1)


def fix_requires_grad(recorder: Recorder, call: Call) -> None:
    """Before autograd meets a tensor that was made without it, and at other strides would be a view of a weight."""
    known = recorder.tensors
    if known.may_require_grad and torch.is_grad_enabled() and operators.name_of(call) != "detach":
        for value in call.inputs():
            if value.tensor and value in known.may_require_grad and value in known.views_or_copies:
                known.may_require_grad.remove(value)
                recorder.tape.check(recorder.tape.read(getattr, value, "requires_grad"), value.tensor.requires_grad)
