"""Convolutions, with the batch normalisation, sum and activation that follow."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tracer.backends.kernels import depthwise, direct, formulas, images, winograd
from tracer.backends.kernels.filters import Finish, fold_batch_norm
from tracer.backends.kernels.images import Pair, Window
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan, run
from tracer.torch_private import unpatched
from tracer.trace import operators

type BatchNorm = tuple[Tensor, Tensor, Tensor | None, Tensor | None, float]  # Mean, variance, weight, bias, eps.

_FEWEST_CHANNELS = 16  # Of a group's result. With fewer, lanes would be idle.
_FEWEST_PIXELS = 24  # Of a result. With fewer, torch takes dot products, which round far less.
# Terms of a sum, and sums of a patch. With fewer, changing the layout there and back takes most of the time.
_LEAST_WORK_ALONE = 32


@operators.kernel
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    groups: int = 1,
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
    if results := run(
        _plan, x, weight, bias, stride, padding, dilation, groups, batch_norm, other, activation, channels_last
    ):
        return results[0]
    result = unpatched.conv2d(images.as_in_eager(x), weight, bias, stride, padding, dilation, groups)
    if batch_norm:
        result = unpatched.batch_norm(result, *batch_norm[2:4], *batch_norm[:2], False, 0.0, batch_norm[4], False)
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
    groups: int,
    batch_norm: tuple[Any, ...] | None,
    other: Operand | None,
    activation: str | None,
    channels_last: bool,
) -> None:
    images.require_default_layout(weight)
    require(groups > 0)
    if not (channels_last or len(x.shape) == 5 or batch_norm or other):
        require(min(weight.stride[0], weight.shape[0] // groups) >= _LEAST_WORK_ALONE)
    x, other = images.by_pixels(x), other and images.by_pixels(other)
    require(weight.dtype is x.dtype and weight.shape[1] * groups == x.shape[3] and not weight.shape[0] % groups)
    # Torch's kernel uses such instructions, and this one cannot.
    require(not plan.processor.has_matrix_unit(x.dtype) and not plan.processor.multiplies_pairs(x.dtype))
    windows, channels = tuple(map(Window, weight.shape[2:], stride, padding, dilation)), weight.shape[0]
    out = images.result(plan, x, windows, channels, channels_last)
    require(out.shape[1] * out.shape[2] >= _FEWEST_PIXELS)
    require(other is None or (other.shape, other.dtype) == (out.shape, out.dtype))
    for vector in filter(None, (bias, *(batch_norm or ())[:4])):
        vector.require_vector(channels, x.dtype)
    require(not batch_norm or batch_norm[4] > 0)
    scale, shift = fold_batch_norm(plan, batch_norm) if batch_norm else (None, None)
    filters = weight.with_layout((channels, weight.stride[0]), (weight.stride[0], 1))
    for part in images.in_parts(plan, x, out):
        plus = other and images.for_reading(plan, other.narrow(*part), x.dtype)
        finish = Finish(bias, scale, shift, plus, formulas.as_in_eager(activation, x.dtype))
        with images.for_writing(plan, out.narrow(*part)) as written:
            _add_groups(plan, x.narrow(*part), filters, written, windows, finish, groups)


def _add_groups(
    plan: Plan, x: Operand, filters: Operand, out: Operand, windows: tuple[Window, ...], finish: Finish, groups: int
) -> None:
    inputs, outputs = x.shape[3] // groups, out.shape[3] // groups
    require((out.shape[3] if inputs == outputs == 1 else outputs) >= _FEWEST_CHANNELS)
    if inputs == outputs == 1:
        depthwise.add_convolution(plan, x, filters, out, windows, finish)
        return
    for group in range(groups):
        source, first = x.narrow(3, group * inputs, inputs), group * outputs
        written = out.narrow(3, first, outputs)
        method = winograd if winograd.suits(source, written, windows) else direct
        with plan.reusing_temporaries():
            method.add_convolution(
                plan, source, filters.narrow(0, first, outputs), written, windows, finish.narrow(first, outputs)
            )
