"""Operators that take another path for some settings, numbers or sizes, and then give another layout or dtype."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from tracer import torch_private
from tracer.record.recorder import Recorder
from tracer.trace import operators, unstated
from tracer.trace.ir import Call, Value, map_values


def fix_path(recorder: Recorder, call: Call) -> None:
    """Call it before the operator runs."""
    if getter := _switches_of(operators.name_of(call)):
        recorder.getters.setdefault((getter, ()), getter())
    # At a rate of 0, dropout gives back its argument, and attention has another kernel.
    for rate in operators.run_time_rates(call):
        recorder.symbols.assume(operator.eq, rate, 0, answer=rate.number == 0)
        if rate.number == 0:
            _make_constant(call, rate)


def _make_constant(call: Call, number: Value) -> None:
    call.args, call.kwargs = map_values(lambda each: each.number if each is number else each, (call.args, call.kwargs))


@functools.cache
def _switches_of(name: str) -> Callable[[], Any] | None:
    if "attention" in name or "transformer" in name:
        return torch_private.attention_switches
    return torch_private.convolution_switches if any(part in name for part in ("conv", "gru", "lstm", "rnn")) else None


def fix_dtype(recorder: Recorder, call: Call, result: Value) -> None:
    """Autocast lowers the precision of matrix products, which some operators use only at some sizes."""
    info, name = result.tensor, operators.name_of(call)
    if not (info and info.varies and name in unstated.PRODUCTS_BY_SIZE and torch.is_autocast_enabled(info.device.type)):
        return
    if name != "einsum":
        return recorder.tape.check(recorder.tape.read(getattr, result, "dtype"), info.dtype)
    for operand in call.inputs():  # Unlike the result's dtype, sizes can be checked ahead of an earlier draw.
        for dim in range(len(operand.tensor.shape) if operand.tensor else 0):
            recorder.symbols.compute(operator.gt, recorder.tensors.size(operand, dim), 1)
    return None


def fix_requires_grad(recorder: Recorder, call: Call) -> None:
    """Before autograd meets a tensor that was made without it, and at other strides would be a view of a weight."""
    known = recorder.tensors
    if known.may_require_grad and torch.is_grad_enabled() and operators.name_of(call) != "detach":
        for value in call.inputs():
            if value.tensor and value in known.may_require_grad and value in known.views_or_copies:
                known.may_require_grad.remove(value)
                recorder.tape.check(recorder.tape.read(getattr, value, "requires_grad"), value.tensor.requires_grad)
