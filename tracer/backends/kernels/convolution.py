"""Convolutions of images in torch's default layout, with the batch normalisation, sum and activation that follow.

A convolution is a product of the filters, where they lie, with panels of patches. Each lane has a pixel, so a result
comes out channel by channel as torch stores it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch.nn.functional as F
from torch import Tensor

from tracer.backends.kernels import formulas, tiles
from tracer.backends.native.language import (
    Expr,
    ceil_div,
    lane_numbers,
    lanes,
    loop,
    minimum,
    multiply_add,
    sqrt,
    thread,
)
from tracer.backends.native.memory import Array, rounded
from tracer.backends.native.operand import Operand, dense_strides, require
from tracer.backends.native.plan import Plan, run
from tracer.trace import operators

Pair: TypeAlias = tuple[int, int]
BatchNorm: TypeAlias = tuple[Tensor, Tensor, Tensor | None, Tensor | None, float]  # Mean, variance, weight, bias, eps.

_FEWEST_PIXELS = 24  # Of a result. With fewer, most lanes would be idle.
_MOST_PIXELS = 1 << 30  # Places in a channel are counted in 32 bits.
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


class Window(NamedTuple):
    """How a window slides along one axis of an image. A stage finds run-time integers in it."""

    size: Any
    stride: Any
    padding: Any
    dilation: Any

    def positions(self, extent: int) -> int:
        require(self.stride > 0 and self.dilation > 0 and self.padding >= 0)
        count = (extent + 2 * self.padding - self.dilation * (self.size - 1) - 1) // self.stride + 1
        require(count > 0)
        return count

    def source(self, position: Expr, tap: Expr) -> Expr:
        return position * self.stride + (tap * self.dilation - self.padding)


class Finish(NamedTuple):
    """What happens to a sum before it is stored. Any part may be None."""

    bias: Any
    mean: Any
    variance: Any
    scale: Any
    shift: Any
    eps: Any
    plus: Any
    activation: str | None


def require_default_layout(x: Operand) -> None:
    """Even the strides of dimensions of size 1 decide whether torch's result is channels-last."""
    require(len(x.shape) == 4 and x.stride == dense_strides(x.shape) and math.prod(x.shape[2:]) < _MOST_PIXELS)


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
    down, across = map(Window, weight.shape[2:], stride, padding, dilation)
    channels, depth = weight.shape[0], math.prod(weight.shape[1:])
    out = plan.result(x.dtype, (x.shape[0], channels, down.positions(x.shape[2]), across.positions(x.shape[3])))
    require(_FEWEST_PIXELS <= math.prod(out.shape[2:]) < _MOST_PIXELS and (vectors[1] is None or eps > 0))
    for vector in filter(None, vectors):
        vector.require_vector(channels, x.dtype)
    require(other is None or (other.shape, other.stride, other.dtype) == (out.shape, out.stride, out.dtype))
    finish = Finish._make((*vectors, float(eps), other, formulas.as_in_eager(activation, x.dtype)))
    is_shift = stride == (1, 1) and out.shape[3] == x.shape[3]
    filters, panels = weight.with_layout((channels, depth), (depth, 1)), depth * tiles.panel_width(plan.processor)
    work = math.prod(out.shape) * depth // 4
    plan.add(convolve, x, filters, out, (down, across), finish, plan.per_thread(panels), is_shift, work=work)


def convolve(
    x: Array, filters: Array, out: Array, windows: tuple[Window, Window], finish: Finish, panels: Array, is_shift: bool
) -> None:
    images, channels, height, width = out.shape
    pixels = height * width
    for image, first_pixel, vectors, blocks in tiles.shared_panels(images, pixels, ceil_div(channels, tiles.BLOCK)):
        panel = tiles.Panel(panels.at(thread()), vectors)
        _pack_patches(x.part(image), panel, first_pixel, pixels, width, windows, is_shift)
        for block in loop(*blocks):
            first = block * tiles.BLOCK
            sums = tiles.multiply_block(panel, filters, first, True, False)
            for channel in loop(first, minimum(first + tiles.BLOCK, channels)):
                _store_channel(sums.after(channel - first), out, finish, image, channel, first_pixel)


def _pack_patches(
    image: Array, panel: tiles.Panel, first: Expr, pixels: Expr, width: Expr, windows: Sequence[Window], is_shift: bool
) -> None:
    """With `is_shift`, neighbouring pixels of the result read neighbouring pixels of the image, even across rows."""
    down, across = windows
    taps = down.size * across.size
    for vector in loop(0, panel.vectors):
        start = first + vector * lanes()
        pixel = lane_numbers() + start
        pixel_row, pixel_column = pixel // width, pixel % width
        for tap in loop(0, taps):
            tap_row, tap_column = tap // across.size, tap % across.size
            row, column = down.source(pixel_row, tap_row), across.source(pixel_column, tap_column)
            inside = (row >= 0) & (row < image.shape[1]) & (column >= 0) & (column < image.shape[2]) & (pixel < pixels)
            shift = down.source(start // width, tap_row) * width + across.source(start % width, tap_column)
            for channel in loop(0, image.shape[0]):
                if is_shift:
                    values = (image.at(channel) + shift).load_where(inside)
                else:
                    values = image.at(channel).gather(row * image.stride[1] + column, inside)
                panel.at(channel * taps + tap, vector).store(values)


def _store_channel(sums: tiles.Panel, out: Array, finish: Finish, image: Expr, channel: Expr, first: Expr) -> None:
    bias, mean, variance, scale, shift = (vector and (vector.start + channel).scalar() for vector in finish[:5])
    if mean is not None:
        scale = (1 if scale is None else scale) * (1 / sqrt(variance + finish.eps))
        shift = (0 if shift is None else shift) - mean * scale
    for vector in loop(0, sums.vectors):
        pixel = first + vector * lanes()
        value, count = sums.at(0, vector).load(), out.shape[2] * out.shape[3] - pixel
        if bias is not None:
            value += bias
        if mean is not None:
            value = multiply_add(rounded(value, out.dtype), scale, shift)
        if finish.plus:
            value = rounded(value, out.dtype) + (finish.plus.at(image, channel) + pixel).load(count)
        if finish.activation:
            value = formulas.ACTIVATIONS[finish.activation].formula(rounded(value, out.dtype))
        (out.at(image, channel) + pixel).store(value, count)
