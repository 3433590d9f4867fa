"""How images are laid out for the stages, and how a window slides over them.

Stages take images as [image, row, column, channel], with dense channels. Between two kernels an image stays like that.
It then has a fifth dimension of size 1, which tells it from one that is channels-last in eager too.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracer.backends.kernels import tiles
from tracer.backends.native.language import Expr, as_expr, ceil_div, lanes, loop, minimum, spans, splat, when, where
from tracer.backends.native.memory import LINE, Array
from tracer.backends.native.operand import Operand, dense_strides, require
from tracer.backends.native.plan import Plan
from tracer.backends.native.threads import shared_loop

type Pair = tuple[int, int]

_LINE_OF_FLOATS = LINE // 4
_BYTES_PER_THREAD = 2 << 20  # Of the images that are taken at a time, so that temporaries stay in the cache.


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

    def taps(self, position: Expr, extent: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the taps that miss the padding. Gives the number of each, and where it reads."""
        for tap in loop(0, self.size):
            source = position * self.stride - self.padding + tap * self.dilation
            with when((source >= 0) & (source < extent)):
                yield tap, source


def as_in_eager(x: Tensor) -> Tensor:
    return x.squeeze(4).clone(memory_format=torch.contiguous_format) if x.dim() == 5 else x


def require_default_layout(x: Operand) -> None:
    """Even the strides of dimensions of size 1 decide whether torch's result is channels-last."""
    require(len(x.shape) == 4 and x.stride == dense_strides(x.shape))


def by_pixels(x: Operand) -> Operand:
    """A view of a kernel's operand or result as [image, row, column, channel]."""
    if len(x.shape) != 5:
        require_default_layout(x)
    return x.permute(0, 2, 3, 1)


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Wide pixels lie an odd number of cache lines apart. At a power of two, they would all share one set."""
    _, height, width, channels = shape
    pitch = channels + _LINE_OF_FLOATS * (channels % (8 * _LINE_OF_FLOATS) == 0)
    return height * width * pitch, width * pitch, pitch, 1


def _temporary(plan: Plan, dtype: torch.dtype, *shape: int) -> Operand:
    return plan.temporary(dtype, shape[0], _strides(shape)[0]).with_layout(shape, _strides(shape))


def result(plan: Plan, x: Operand, windows: tuple[Window, ...], channels: int, channels_last: bool) -> Operand:
    images, (height, width) = x.shape[0], map(Window.positions, windows, x.shape[1:3])
    shape = images, channels, height, width
    if channels_last:
        image, row, column, channel = _strides((images, height, width, channels))
        return by_pixels(plan.result(x.dtype, (*shape, 1), (image, channel, row, column, 1)))
    return by_pixels(plan.result(x.dtype, shape))


def in_parts(plan: Plan, x: Operand, out: Operand) -> Iterator[tuple[int, int, int]]:
    """The arguments of `narrow` for each part of the batch. The parts share their temporaries."""
    images, image_bytes = x.shape[0], 4 * (math.prod(x.shape[1:]) + math.prod(out.shape[1:]))
    parts = min(images, -(-images * image_bytes // (_BYTES_PER_THREAD * plan.most_threads)))
    for part in range(parts):
        with plan.reusing_temporaries():
            start = images * part // parts
            yield 0, start, images * (part + 1) // parts - start


def for_reading(plan: Plan, x: Operand, dtype: torch.dtype, padding: Pair = (0, 0)) -> Operand:
    """`x` with dense channels, in this dtype, and with this many zeros on each side. It is copied if need be."""
    if x.stride == _strides(x.shape) and x.dtype is dtype and not any(padding):
        return x
    (images, height, width, channels), (above, beside) = x.shape, padding
    copy = _temporary(plan, dtype, images, height + 2 * above, width + 2 * beside, channels)
    _add_copy(plan, x, copy.narrow(1, above, height).narrow(2, beside, width))
    if any(padding):
        plan.add(clear_border, copy, padding, work=0, waits=False)
    return copy


@contextlib.contextmanager
def for_writing(plan: Plan, out: Operand) -> Iterator[Operand]:
    """An image with dense channels. What the stages inside write to it ends up in `out`."""
    if out.stride == _strides(out.shape):
        yield out
    else:
        copy = _temporary(plan, out.dtype, *out.shape)
        yield copy
        _add_copy(plan, copy, out)


def _add_copy(plan: Plan, source: Operand, out: Operand) -> None:
    images, height, width, channels = source.shape
    if all(x.stride[1] == width * x.stride[2] for x in (source, out)):
        source, out = (x.with_layout((images, 1, height * width, channels), x.stride) for x in (source, out))
    plan.add(rearrange, source, out, source.stride[3] != 1, out.stride[3] != 1, work=math.prod(source.shape))


def rearrange(source: Array, out: Array, from_planes: bool, to_planes: bool) -> None:
    """Copy images a square of pixels and channels at a time. In planes it is the pixels that are dense."""
    images, height, width, channels = source.shape
    for image, row, run in shared_loop(images, height, ceil_div(width, lanes())):
        column = run * lanes()
        for channel in loop(0, channels, lanes()):
            sizes = [minimum(width - column, lanes()), minimum(channels - channel, lanes())]
            read, written = (
                Array(x.at(image, row, column, channel), sizes[::order], x.stride[2:][::order])
                for x, order in ((source, -1 if from_planes else 1), (out, -1 if to_planes else 1))
            )
            if from_planes == to_planes:
                for line in loop(0, written.shape[0]):
                    written.at(line).store(read.at(line).load(written.shape[1]), written.shape[1])
                continue
            for number, values in enumerate(tiles.load_transposed(read, as_expr(0), as_expr(0))):
                ((read if from_planes else written).at(number) + 2 * lanes()).prefetch()
                with when(written.shape[0] > number):
                    written.at(number).store(values, written.shape[1])


def clear_border(x: Array, padding: tuple[Expr, Expr]) -> None:
    (images, height, width, _), (above, beside) = x.shape, padding
    for image, row in shared_loop(images, height):
        count = where((row < above) | (row >= height - above), width - beside, beside)
        for start, pixels in ((0, count), (width - beside, beside)):
            for place, length in spans(pixels * x.stride[2]):
                (x.at(image, row, start) + place).store(splat(0.0), length)
