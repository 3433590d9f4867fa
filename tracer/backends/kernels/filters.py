"""What the ways to convolve share: the order of the work, the fetching of filters, and the finish of a sum.

Each lane has a channel of the result. So filters are transposed into a panel as they are needed, and an image is read
where it lies, one number at a time.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tracer.backends.kernels import formulas, tiles
from tracer.backends.native.finite import require_finite
from tracer.backends.native.language import (
    Expr,
    Variable,
    ceil_div,
    lanes,
    minimum,
    multiply_add,
    splat,
    sqrt,
    target,
    when,
    where,
)
from tracer.backends.native.memory import LINE, Array, Pointer, rounded
from tracer.backends.native.operand import Operand
from tracer.backends.native.plan import Plan
from tracer.backends.native.threads import shared_loop

_HEIGHTS = tiles.TILE, 4, 2


def block_size(plan: Plan, rows: int, channels: int, most: int) -> int:
    """How many rows to take past each panel at a time. Each thread gets whole panels, unless that is uneven."""
    panels = -(-channels // tiles.panel_width(plan.processor))
    multiple = plan.most_threads // math.gcd(panels, plan.most_threads)
    blocks = -(-rows // (most * multiple)) * multiple
    return -(-rows // (blocks * tiles.TILE)) * tiles.TILE


class Task(NamedTuple):
    """A block of rows, and a panel's worth of channels."""

    first: Expr
    rows: Expr
    channel: Expr
    vectors: Expr
    next_channel: Expr  # The first of the next task.


def shared_tasks(rows: Expr, block: Expr, channels: Expr) -> Iterator[Task]:
    for number, panel in shared_loop(ceil_div(rows, block), tiles.count_panels(channels)):
        first, (vector, vectors) = number * block, tiles.panel_extent(channels, panel)
        stop = (vector + vectors) * lanes()
        yield Task(first, minimum(rows - first, block), vector * lanes(), vectors, where(stop < channels, stop, 0))


def lowest_tile(rows: list[Pointer], count: Expr) -> Iterator[list[Pointer]]:
    """Writes its body for each height of tile, to run for the lowest one that holds `count` of these rows."""
    for height, lower in zip(_HEIGHTS, (*_HEIGHTS[1:], 0), strict=True):
        with when((count > lower) & (count <= height)):
            yield rows[:height]


def prefetcher(filters: Array, task: Task, start: Expr, run: int, lines: int) -> Callable[..., None]:
    """A function that fetches the next few lines of the run of filters after this one, until it has them all."""
    is_last = start + run >= filters.shape[1]
    upcoming = filters.at(where(is_last, task.next_channel, task.channel), where(is_last, 0, start + run))
    per_line, done = LINE // filters.dtype.itemsize, Variable(0)
    pieces = -(-run // (per_line * lines))

    def prefetch(*_: Expr) -> None:
        with when(done.get() < pieces * tiles.panel_width(target())):
            piece = upcoming + (done.get() // pieces * filters.stride[0] + done.get() % pieces * (lines * per_line))
            for line in range(lines + 1):
                (piece + line * per_line).prefetch()
            done.set(done.get() + 1)

    return prefetch


class Finish(NamedTuple):
    """What happens to a sum before it is stored: `activation((sum + bias) * scale + shift + plus)`. Any may be None."""

    bias: Any
    scale: Any
    shift: Any
    plus: Any
    activation: str | None

    def narrow(self, first: int, channels: int) -> Finish:
        parts = (part and part.narrow(len(part.shape) - 1, first, channels) for part in self[:4])
        return Finish._make((*parts, self.activation))

    @contextlib.contextmanager
    def writer(self, out: Array, channel: Expr) -> Iterator[Callable[[Expr, Expr], None]]:
        """A function that finishes and stores a vector of sums from this channel on, given the number of its pixel."""
        count, total = out.shape[3] - channel, Variable(splat(0.0))
        bias, scale, shift = (vector and (vector.start + channel).load(count) for vector in self[:3])

        def write(value: Expr, pixel: Expr) -> None:
            place = pixel * out.stride[2] + channel
            if bias is not None:
                value += bias
            if scale is not None:
                value = multiply_add(rounded(value, out.dtype), scale, shift)
            if self.plus:
                value = rounded(value, out.dtype) + (self.plus.start + place).load(count)
            total.set(total.get() + value)
            if self.activation:
                value = formulas.ACTIVATIONS[self.activation].formula(rounded(value, out.dtype))
            (out.start + place).store(value, count)

        yield write
        require_finite(total.get())

    def prefetch(self, out: Array, pixel: Expr, channel: Expr) -> None:
        for array in filter(None, (out, self.plus)):
            for ahead in range(0, tiles.panel_width(target()), LINE // out.dtype.itemsize):
                (array.start + (pixel * out.stride[2] + channel + ahead)).prefetch()


def fold_batch_norm(plan: Plan, norm: tuple[Any, ...]) -> tuple[Operand, Operand]:
    """A scale and a shift."""
    folded = plan.temporary(torch.float32, *norm[0].shape), plan.temporary(torch.float32, *norm[0].shape)
    plan.add(fold, *norm, *folded, work=0)
    return folded


def fold(
    mean: Array, variance: Array, weight: Array | None, bias: Array | None, eps: Expr, scale: Array, shift: Array
) -> None:
    for (vector,) in shared_loop(ceil_div(mean.shape[0], lanes())):
        channel = vector * lanes()
        count = mean.shape[0] - channel
        factor = 1 / sqrt(variance.at(channel).load(count) + eps) * (weight.at(channel).load(count) if weight else 1)
        scale.at(channel).store(factor, count)
        offset = (bias.at(channel).load(count) if bias else 0) - mean.at(channel).load(count) * factor
        shift.at(channel).store(offset, count)
