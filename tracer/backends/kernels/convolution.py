"""Convolutions, with the batch normalisation, sum and activation that follow."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch.nn.functional as F
from torch import Tensor

from tracer.backends.kernels import direct, formulas, images, winograd
from tracer.backends.kernels.filters import Finish, fold_batch_norm
from tracer.backends.kernels.images import Pair, Window
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan, run
from tracer.trace import operators

BatchNorm: TypeAlias = tuple[Tensor, Tensor, Tensor | None, Tensor | None, float]  # Mean, variance, weight, bias, eps.

_FEWEST_PIXELS = 24  # Of a result. With fewer, torch takes dot products, which round far less.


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
    channels_last: bool = False,
) -> Tensor:
    """`activation(batch_norm(F.conv2d(x, weight, bias, ...)) + add)`. The sum may be `add_to + ...` or `+=`.

    With `channels_last`, the result is only for other kernels, and may be in their layout: see `images`.
    """
    other = add if add is not None else add_to if add_to is not None else add_in_place
    if results := run(_plan, x, weight, bias, stride, padding, dilation, batch_norm, other, activation, channels_last):
        return results[0]
    result = F.conv2d(images.as_in_eager(x), weight, bias, stride, padding, dilation)
    if batch_norm:
        result = F.batch_norm(result, *batch_norm[:4], eps=batch_norm[4])
    if other is not None:
        other = images.as_in_eager(other)
        result = result + other if add is not None else other + result if add_to is not None else result.add_(other)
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
    channels_last: bool,
) -> None:
    x, other = images.by_pixels(x), other and images.by_pixels(other)
    images.require_default_layout(weight)
    require(weight.dtype is x.dtype and weight.shape[1] == x.shape[3] and not plan.processor.has_matrix_unit(x.dtype))
    require(not plan.processor.multiplies_pairs(x.dtype))  # Torch's kernel does, and this one cannot.
    windows, channels = tuple(map(Window, weight.shape[2:], stride, padding, dilation)), weight.shape[0]
    out = images.result(plan, x, windows, channels, channels_last)
    require(out.shape[1] * out.shape[2] >= _FEWEST_PIXELS)
    require(other is None or (other.shape, other.dtype) == (out.shape, out.dtype))
    for vector in filter(None, (bias, *(batch_norm or ())[:4])):
        vector.require_vector(channels, x.dtype)
    require(not batch_norm or batch_norm[4] > 0)
    scale, shift = fold_batch_norm(plan, batch_norm) if batch_norm else (None, None)
    filters = weight.with_layout((channels, weight.stride[0]), (weight.stride[0], 1))
    method = winograd if winograd.suits(x, filters, windows) else direct
    for part in images.in_parts(plan, x, out):
        plus = other and images.for_reading(plan, other.narrow(*part), x.dtype)
        finish = Finish(bias, scale, shift, plus, formulas.as_in_eager(activation, x.dtype))
        with images.for_writing(plan, out.narrow(*part)) as written:
            method.add_convolution(plan, x.narrow(*part), filters, written, windows, finish)
