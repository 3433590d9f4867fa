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
from tracer.trace.ir import Call, Doubt, Value, map_values
from tracer.trace.schemas import Parameter, facts_of
from tracer.trace.sizes import Size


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
    info, facts = result.tensor, facts_of(call.target)
    if not (info and info.varies and facts):
        return
    name = facts.name
    if name in unstated.CONSTANT_AT_SOME_SIZES:
        _fix_attribute(recorder, result, "requires_grad")
    if name in unstated.DTYPE_FOLLOWS_SIZES and operators.argument(call.args, call.kwargs, 1, "weights") is not None:
        _fix_attribute(recorder, result, "dtype")
    if name in unstated.PRODUCTS_BY_SIZE and torch.is_autocast_enabled(info.device.type):
        sizes = _summed_sizes(recorder, call) if name == "einsum" else [None]
        if None in sizes:
            _fix_attribute(recorder, result, "dtype")
        for size in sizes:
            if type(size) is Value and size.number is not None:
                recorder.symbols.assume(operator.ne, size, 1, answer=size.number != 1)


def _fix_attribute(recorder: Recorder, result: Value, name: str) -> None:
    """After an effect a check would split the call, so there it waits until Python asks."""
    if recorder.tape.effects:
        result.doubt = Doubt.ALL
    else:
        recorder.tape.check(recorder.tape.read(getattr, result, name), getattr(result.tensor, name))


def _summed_sizes(recorder: Recorder, call: Call) -> list[Size]:
    """The sizes of the dimensions that an einsum multiplies and adds up. None stands for one that is not known."""
    if not call.args or type(call.args[0]) is not str:
        return [None]
    terms, arrow, kept = call.args[0].replace(" ", "").partition("->")
    if arrow and terms.count("...") > 1 and "..." not in kept:
        return [None]
    summed = {label for label in terms if terms.count(label) > 1 and label not in f"{kept},."}
    found: list[Size] = []
    for term, operand in zip(terms.split(","), call.inputs(), strict=True):
        sizes, (head, _, tail) = recorder.tensors.sizes_of(operand), term.partition("...")
        pairs = (*zip(head, sizes, strict=False), *zip(tail[::-1], sizes[::-1], strict=False))
        found += [size for label, size in pairs if label in summed]
    return found


def fix_requires_grad(recorder: Recorder, call: Call) -> None:
    """Before autograd meets a tensor that was made without it, and at other strides would be a view of a weight."""
    known = recorder.tensors
    if known.may_require_grad and torch.is_grad_enabled() and operators.name_of(call) != "detach":
        for value in call.inputs():
            if value.tensor and value in known.may_require_grad and value in known.views_or_copies:
                known.may_require_grad.remove(value)
                recorder.tape.check(recorder.tape.read(getattr, value, "requires_grad"), value.tensor.requires_grad)
