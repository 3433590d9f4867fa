"""Keeps the choice of kernels under Inductor, which would call eager's for matrix products and convolutions.

They go into its graphs as operators of our own, and it fuses what lies between them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracer.backends.channels_last import use_channels_last
from tracer.backends.choose import as_linear
from tracer.backends.contest import Kernel
from tracer.backends.dataflow import Dataflow, needs_grad, redirected
from tracer.backends.kernels import convolution, linear
from tracer.trace import Trace
from tracer.trace.ir import Call, Step

_library = torch.library.Library("tracer", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias, bool rows_vary) -> Tensor")
_library.define(
    "conv2d(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups) -> Tensor"
)
OPERATORS = _LINEAR, _CONV2D = torch.ops.tracer.linear.default, torch.ops.tracer.conv2d.default


@functools.cache
def _fastest_linear(threads: int, *details: Any) -> Kernel:
    described = linear.Linear(*details)
    return linear.fastest_linear(described) if described.is_worth_tuning() else F.linear


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, rows_vary: bool) -> Tensor:
    kernel = _fastest_linear(torch.get_num_threads(), weight.dtype, weight.shape, weight.stride(), rows_vary)
    return kernel(x, weight, bias)


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, padding, dilation, groups = geometry
    described = convolution.Convolution(weight.shape, tuple(stride), tuple(padding), tuple(dilation), groups)
    result = convolution.fastest_convolution(described, torch.get_num_threads())(x, weight, bias, None, None)
    return convolution.channels_last(result)


_library.impl("linear", _linear, "CPU")
_library.impl("conv2d", _conv2d, "CPU")


@torch.library.register_fake(_LINEAR, lib=_library)
def _result_of_linear(x: Tensor, weight: Tensor, bias: Tensor | None, rows_vary: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


@torch.library.register_fake(_CONV2D, lib=_library)
def _result_of_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Sequence[int] | int) -> Tensor:
    shape = F.conv2d(x, weight, bias, *geometry).shape  # type: ignore[arg-type]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def _conv2d_call(described: convolution.Convolution, *tensors: Any) -> Call:
    return Call(_CONV2D, (*tensors, described.stride, described.padding, described.dilation, described.groups))


def keep_faster_kernels(trace: Trace) -> Trace:
    trace = use_channels_last(trace, _conv2d_call)
    flow = Dataflow(trace)
    steps: list[Step] = []
    for step in trace.steps:
        if type(step) is Call and step in flow.pure and not needs_grad(step) and (found := as_linear(step, flow)):
            steps += [*found.preparation, redirected(step, _LINEAR, *found.args, found.linear.rows_vary)]
        else:
            steps.append(step)
    return trace.rewritten("keep_faster_kernels", steps)
