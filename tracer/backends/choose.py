"""Hands matrix products to the fastest kernel for their shapes, with the activation or sum that follows."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F

from tracer.backends.dataflow import Dataflow, is_fixed, needs_grad, redirected
from tracer.backends.kernels import common, formulas, training
from tracer.backends.kernels.linear import Linear, fastest_linear, fastest_linear_with_any_sum
from tracer.trace import Trace, operators
from tracer.trace.ir import Call, Step, Value, calls_in

_HEAVY = ("baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "matmul", "scaled_dot_product_attention")
_FEWEST_ELEMENTS = 1 << 12  # Of a result, for another kernel to make up for the calls that it adds.


def may_change_kernels(trace: Trace) -> bool:
    """Deterministic algorithms get eager's bits on every call, and a subclass of weights passes on its type."""
    classes = {type(thing) for thing in trace.state.values() if isinstance(thing, torch.Tensor)}
    return not trace.settings.get("deterministic") and classes <= {torch.Tensor, torch.nn.Parameter}


def choose_kernels(trace: Trace) -> Trace:
    flow = Dataflow(trace)
    # A custom function would hand the hooks other tensors than eager does.
    may_differentiate = not trace.settings.get("saved_tensor_hooks")
    replaced: dict[Step, list[Call]] = {}
    for call in calls_in(trace.steps):
        if call in replaced or call not in flow.pure:
            continue
        if found := as_linear(call, flow):
            if not needs_grad(call):
                replaced.update(_fused(call, found, flow, replaced))
            elif may_differentiate:
                kernel = training.differentiable_linear(found.linear, torch.get_num_threads())
                replaced[call] = [*found.preparation, redirected(call, kernel, *found.args)]
        elif other := _other_kernel(call, flow):
            replaced[call] = [other]
    return trace.rewritten("choose_kernels", [new for step in trace.steps for new in replaced.get(step, (step,))])


@dataclasses.dataclass
class LinearCall:
    linear: Linear
    args: tuple[Any, ...]  # As `F.linear` takes them.
    preparation: list[Call]  # Of those arguments.


def as_linear(call: Call, flow: Dataflow) -> LinearCall | None:
    """`call` as an `F.linear`, if it is a product with a matrix of fixed sizes that is worth tuning."""
    name, args = operators.name_of(call), call.args
    if name == "linear" and len(args) >= 2:
        x, weight, bias = args[0], args[1], operators.argument(args, call.kwargs, 2, "bias")
    elif name == "addmm" and len(args) == 3 and not call.kwargs:
        bias, x, weight = args
    elif name in ("matmul", "mm") and len(args) == 2 and not call.kwargs:
        (x, weight), bias = args, None
    else:
        return None
    if not (flow.is_plain(call) and is_fixed(weight) and len(x.tensor.shape) >= 2):
        return None
    preparation, info = [], weight.tensor
    if name != "linear":
        info = info._replace(shape=info.shape[::-1], stride=info.stride[::-1])
        transposed = Value(f"{weight.hint.rpartition('.')[2]}_t", info)
        preparation.append(dataclasses.replace(redirected(call, torch.Tensor.t, weight), result=transposed))
        weight = transposed
    linear = Linear(info.dtype, info.shape, info.stride, rows_vary=not is_fixed(x))
    is_vector = bias is None or (is_fixed(bias) and bias.tensor[1:3] == (info.shape[:1], (1,)))
    return LinearCall(linear, (x, weight, bias), preparation) if is_vector and linear.is_worth_tuning() else None


def _fused(call: Call, found: LinearCall, flow: Dataflow, taken: dict[Step, list[Call]]) -> dict[Step, list[Call]]:
    """The replacements for a linear call and, if it can be fused, for the call that reads its result."""
    (result,), linear, args, last = call.outputs(), found.linear, found.args, call
    reader, kernel = fusible_reader(call, flow), None
    if reader and reader not in taken:
        if activation := activation_of(reader):
            linear, last = linear._replace(activation=activation), reader
        elif residual := _residual(reader, result):
            linear, last, args = linear._replace(adds_residual=True), reader, (*args, residual)
            if not (is_fixed(residual) and is_fixed(result)):
                kernel = fastest_linear_with_any_sum(found.linear, torch.get_num_threads(), reader.args[0] is residual)
    fused = dataclasses.replace(redirected(call, kernel or fastest_linear(linear), *args), result=last.result)
    return {call: [], last: [*found.preparation, fused]}


def fusible_reader(call: Call, flow: Dataflow) -> Call | None:
    """The one call that reads the result of `call`, if a kernel may do its work too."""
    reader = flow.only_reader(call.outputs()[0])
    is_fusible = reader and reader in flow.pure and flow.is_plain(reader) and not needs_grad(reader)
    return reader if is_fusible and not needs_grad(call) else None


def activation_of(call: Call) -> str:
    """The key of `common.ACTIVATIONS` for what `call` applies, if there is one."""
    name = operators.name_of(call)
    if name == "gelu" and call.kwargs.get("approximate") == "tanh":
        return "gelu_tanh"
    return name if name in common.ACTIVATIONS else ""


def _residual(call: Call, result: Value) -> Value | None:
    if operators.name_of(call) != "add" or call.kwargs or len(call.args) != 2:
        return None
    other = call.args[call.args[0] is result]
    if type(other) is not Value or other is result or not (other.tensor and result.tensor):
        return None
    return other if other.tensor[:5] == result.tensor[:5] else None


def _other_kernel(call: Call, flow: Dataflow) -> Call | None:
    name = operators.name_of(call)
    if (name not in _HEAVY and call.target is not F.gelu) or needs_grad(call) or not call.args:
        return None
    made = call.outputs()[0].tensor
    if not (made and flow.is_plain(call) and math.prod(made.shape) >= _FEWEST_ELEMENTS):
        return None
    if activation_of(call) == "gelu_tanh" and made.dtype is torch.float32:
        return redirected(call, formulas.gelu_tanh, call.args[0])
    if name not in _HEAVY or made.dtype not in common.HALF_PRECISION:
        return None
    shapes = tuple(value.tensor.shape for value in call.inputs() if value.tensor and is_fixed(value))
    kernel = common.fastest_precision(common.HalfPrecisionCall(call.target, tuple(call.kwargs), made.dtype, shapes))
    return redirected(call, kernel, *call.args, *call.kwargs.values())
