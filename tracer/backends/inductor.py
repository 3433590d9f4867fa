"""Keeps the choice of kernels under Inductor, which would call eager's for matrix products and convolutions.

They go into its graphs as operators of our own, and it fuses what lies between them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracer.backends.channels_last import use_channels_last
from tracer.backends.choose import activation_of, as_linear, fusible_reader
from tracer.backends.contest import Kernel
from tracer.backends.dataflow import Dataflow, needs_grad, redirected
from tracer.backends.kernels import common, convolution, linear, training
from tracer.trace import Trace
from tracer.trace.ir import Call, Step, calls_in

_library = torch.library.Library("tracer", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias, bool rows_vary, str activation) -> Tensor")
# An operator with gradients costs more on every call, even where none is needed.
_library.define("linear_with_gradients(Tensor x, Tensor weight, Tensor? bias, bool rows_vary) -> Tensor")
_library.define("outer_products(Tensor left, Tensor right) -> Tensor")
_library.define(
    "conv2d(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups) -> Tensor"
)
_LINEAR, _LINEAR_WITH_GRADIENTS = torch.ops.tracer.linear.default, torch.ops.tracer.linear_with_gradients.default
_OUTER_PRODUCTS, _CONV2D = torch.ops.tracer.outer_products.default, torch.ops.tracer.conv2d.default
OPERATORS = _LINEAR, _LINEAR_WITH_GRADIENTS, _CONV2D
_COSTLY_ACTIVATIONS = ("gelu", "gelu_tanh")  # Inductor fuses the others with what follows them.


@functools.cache
def _fastest_linear(threads: int, *details: Any) -> Kernel:
    described = linear.Linear(*details)
    return (
        linear.fastest_linear(described)
        if described.is_worth_tuning()
        else common.then_activate(F.linear, described.activation)
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    kernel = _fastest_linear(torch.get_num_threads(), weight.dtype, weight.shape, weight.stride(), *options)
    return kernel(x, weight, bias)


def _outer_products(left: Tensor, right: Tensor) -> Tensor:
    return training.fastest_outer_products(left.dtype, (left.shape[1], right.shape[1]))(left, right)


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, padding, dilation, groups = geometry
    described = convolution.Convolution(weight.shape, tuple(stride), tuple(padding), tuple(dilation), groups)
    result = convolution.fastest_convolution(described, torch.get_num_threads())(x, weight, bias, None, None)
    return convolution.channels_last(result)


_library.impl("linear", _linear, "CPU")
_library.impl("linear_with_gradients", _linear, "CPU")
_library.impl("outer_products", _outer_products, "CPU")
_library.impl("conv2d", _conv2d, "CPU")


@torch.library.register_fake(_LINEAR_WITH_GRADIENTS, lib=_library)
@torch.library.register_fake(_LINEAR, lib=_library)
def _result_of_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


@torch.library.register_fake(_OUTER_PRODUCTS, lib=_library)
def _result_of_outer_products(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[1], right.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.rows_vary = inputs
    ctx.save_for_backward(x, weight)


def _gradients_of_linear(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_x, for_weight, for_bias, _ = ctx.needs_input_grad
    rows, inputs = gradient.flatten(0, -2), x.flatten(0, -2)
    of_x = _LINEAR(gradient, weight.t(), None, ctx.rows_vary, "") if for_x else None
    of_weight = None
    if for_weight:
        of_weight = _OUTER_PRODUCTS(rows, inputs) if weight.stride(1) == 1 else _OUTER_PRODUCTS(inputs, rows).t()
    return of_x, of_weight, rows.sum(0) if for_bias else None, None


torch.library.register_autograd(
    _LINEAR_WITH_GRADIENTS, _gradients_of_linear, setup_context=_save_operands, lib=_library
)


@torch.library.register_fake(_CONV2D, lib=_library)
def _result_of_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Sequence[int] | int) -> Tensor:
    shape = F.conv2d(x, weight, bias, *geometry).shape  # type: ignore[arg-type]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def _conv2d_call(described: convolution.Convolution, *tensors: Any) -> Call:
    return Call(_CONV2D, (*tensors, described.stride, described.padding, described.dilation, described.groups))


def keep_faster_kernels(trace: Trace) -> Trace:
    trace = use_channels_last(trace, _conv2d_call)
    flow = Dataflow(trace)
    replaced: dict[Step, list[Call]] = {}
    for call in calls_in(trace.steps):
        if call in flow.pure and (found := as_linear(call, flow)):
            reader, last, activation = fusible_reader(call, flow), call, ""
            if reader and activation_of(reader) in _COSTLY_ACTIVATIONS:
                last, activation = reader, activation_of(reader)
            if needs_grad(call):
                new = redirected(call, _LINEAR_WITH_GRADIENTS, *found.args, found.linear.rows_vary)
            else:
                new = redirected(call, _LINEAR, *found.args, found.linear.rows_vary, activation)
            replaced.update({call: [], last: [*found.preparation, dataclasses.replace(new, result=last.result)]})
    return trace.rewritten("keep_faster_kernels", [new for step in trace.steps for new in replaced.get(step, (step,))])
