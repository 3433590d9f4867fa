"""Convolutions of images in torch's default layout, with the batch normalisation, sum and activation that follow."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import torch.nn.functional as F
from torch import Tensor

from tracer.backends.kernels import formulas, patches, winograd
from tracer.backends.kernels.images import MOST_PIXELS, Finish, Window, require_default_layout
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan, run
from tracer.trace import operators

Pair: TypeAlias = tuple[int, int]
BatchNorm: TypeAlias = tuple[Tensor, Tensor, Tensor | None, Tensor | None, float]  # Mean, variance, weight, bias, eps.

_FEWEST_PIXELS = 24  # Of a result. With fewer, most lanes would be idle.
_BYTES_PER_THREAD = 2 << 20  # Of the images that are convolved at a time, so that temporaries stay in the cache.
_NO_NORM = None, None, None, None, 0.0


@operators.kernel
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    batch_norm: BatchNorm | None = None,
    add: Tensor | None = None,
    add_to: Tensor | None = None,
    add_in_place: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`activation(batch_norm(F.conv2d(x, weight, bias, ...)) + add)`. The sum may be `add_to + ...` or `+=`."""
    other = add if add is not None else add_to if add_to is not None else add_in_place
    if results := run(_plan, x, weight, bias, stride, padding, dilation, batch_norm, other, activation):
        return results[0]
    result = F.conv2d(x, weight, bias, stride, padding, dilation)
    if batch_norm:
        result = F.batch_norm(result, *batch_norm[:4], eps=batch_norm[4])
    if other is not None:
        result = result + other if other is add else other + result if other is add_to else result.add_(other)
    return formulas.activate(result, activation)


def _plan(
    plan: Plan,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    batch_norm: tuple[Any, ...] | None,
    other: Operand | None,
    activation: str | None,
) -> None:
    *vectors, eps = bias, *(batch_norm or _NO_NORM)
    require_default_layout(x)
    require_default_layout(weight)
    require(weight.dtype is x.dtype and weight.shape[1] == x.shape[1] and not plan.processor.has_matrix_unit(x.dtype))
    require(not plan.processor.multiplies_pairs(x.dtype))  # Torch's kernel does, and this one cannot.
    down, across = windows = tuple(map(Window, weight.shape[2:], stride, padding, dilation))
    channels = weight.shape[0]
    out = plan.result(x.dtype, (x.shape[0], channels, down.positions(x.shape[2]), across.positions(x.shape[3])))
    require(_FEWEST_PIXELS <= math.prod(out.shape[2:]) < MOST_PIXELS and (vectors[1] is None or eps > 0))
    for vector in filter(None, vectors):
        vector.require_vector(channels, x.dtype)
    require(other is None or (other.shape, other.stride, other.dtype) == (out.shape, out.stride, out.dtype))
    finish = Finish._make((*vectors, float(eps), other, formulas.as_in_eager(activation, x.dtype)))
    add = winograd.add_convolution if winograd.suits(x, weight, windows) else patches.add_convolution
    image_bytes = (x.stride[0] + out.stride[0]) * x.dtype.itemsize
    at_a_time = max(1, _BYTES_PER_THREAD * plan.most_threads // image_bytes)
    for start in range(0, x.shape[0], at_a_time):
        with plan.reusing_temporaries():
            images = 0, start, min(at_a_time, x.shape[0] - start)
            part = finish._replace(plus=other and other.narrow(*images))
            add(plan, x.narrow(*images), weight, out.narrow(*images), windows, part)
