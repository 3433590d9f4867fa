"""What the stages for images share: windows, the split of an image by parity, and the finish of a channel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tracer.backends.kernels import formulas
from tracer.backends.native.language import Expr, lanes, loop, multiply_add, shuffle, sqrt, where
from tracer.backends.native.memory import Array, rounded
from tracer.backends.native.operand import Operand, dense_strides, require
from tracer.backends.native.plan import Plan
from tracer.backends.native.threads import shared_loop

MOST_PIXELS = 1 << 30  # Places in a channel are counted in 32 bits.


def require_default_layout(x: Operand) -> None:
    """Even the strides of dimensions of size 1 decide whether torch's result is channels-last."""
    require(len(x.shape) == 4 and x.stride == dense_strides(x.shape) and math.prod(x.shape[2:]) < MOST_PIXELS)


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

    def offset(self, tap: Expr) -> Expr:
        return tap * self.dilation - self.padding


def split_by_parity(plan: Plan, x: Operand) -> Operand:
    """[image, channel, row parity, column parity, row, column], where a step of two pixels is a step of one."""
    planes = plan.temporary(x.dtype, *x.shape[:2], 2, 2, (x.shape[2] + 1) // 2, (x.shape[3] + 1) // 2)
    plan.add(deinterleave, x, planes, work=math.prod(x.shape))
    return planes


def deinterleave(x: Array, planes: Array) -> None:
    height, width = planes.shape[4:]
    for image, channel in shared_loop(*x.shape[:2]):
        for row in loop(0, 2 * height):
            for column in loop(0, width, lanes()):
                source, count = (
                    x.at(image, channel, row) + 2 * column,
                    where(row < x.shape[2], x.shape[3], 0) - 2 * column,
                )
                pair = source.load_bits(count), (source + lanes()).load_bits(count - lanes())
                for parity in range(2):
                    values = shuffle(*pair, range(parity, 2 * lanes(), 2))
                    planes.at(image, channel, row & 1, parity, row >> 1, column).store_bits(values, width - column)


class Finish(NamedTuple):
    """What happens to a sum before it is stored: a bias, batch normalisation, a sum, an activation. Any may be None."""

    bias: Any
    mean: Any
    variance: Any
    scale: Any
    shift: Any
    eps: Any
    plus: Any
    activation: str | None

    def writer(self, out: Array, image: Expr, channel: Expr) -> Callable[[Expr, Expr, Expr], None]:
        """A function that finishes and stores a vector of sums, given its first pixel and how many lanes count."""
        bias, mean, variance, scale, shift = (vector and (vector.start + channel).scalar() for vector in self[:5])
        if mean is not None:
            scale = (1 if scale is None else scale) * (1 / sqrt(variance + self.eps))
            shift = (0 if shift is None else shift) - mean * scale

        def write(value: Expr, pixel: Expr, count: Expr) -> None:
            if bias is not None:
                value += bias
            if mean is not None:
                value = multiply_add(rounded(value, out.dtype), scale, shift)
            if self.plus:
                value = rounded(value, out.dtype) + (self.plus.at(image, channel) + pixel).load(count)
            if self.activation:
                value = formulas.ACTIVATIONS[self.activation].formula(rounded(value, out.dtype))
            (out.at(image, channel) + pixel).store(value, count)

        return write
