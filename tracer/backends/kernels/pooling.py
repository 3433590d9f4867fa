"""Max pooling. Torch's kernel for images in the default layout is scalar, and also computes indices."""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import Tensor

from tracer.backends.kernels.convolution import Pair
from tracer.backends.kernels.images import Window, require_default_layout
from tracer.backends.native.language import Expr, Variable, lanes, loop, maximum, minimum, shuffle, splat, where
from tracer.backends.native.memory import Array
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan, run
from tracer.backends.native.threads import shared_loop, thread
from tracer.trace import operators


@operators.kernel
def max_pool2d(x: Tensor, kernel_size: Pair, *, stride: Pair = (1, 1), padding: Pair = (0, 0)) -> Tensor:
    results = run(_plan, x, kernel_size, stride, padding)
    return results[0] if results else F.max_pool2d(x, kernel_size, stride, padding)


def _plan(plan: Plan, x: Operand, size: Pair, stride: Pair, padding: Pair) -> None:
    require_default_layout(x)
    down, across = windows = tuple(map(Window, size, stride, padding, (1, 1)))
    require(
        across.stride in (1, 2) and all(window.size > 0 and 2 * window.padding <= window.size for window in windows)
    )
    out = plan.result(x.dtype, (*x.shape[:2], down.positions(x.shape[2]), across.positions(x.shape[3])))
    rows = plan.per_thread(x.shape[3] + 2 * across.size + 3 * plan.processor.lanes)
    plan.add(pool, x, out, windows, rows, across.stride == 2, work=math.prod(x.shape))


def _larger(first: Expr, second: Expr) -> Expr:
    return where(second.differs(second), second, maximum(first, second))


def pool(x: Array, out: Array, windows: tuple[Window, Window], rows: Array, skips: bool) -> None:
    """First down the window into a padded row, and then along that."""
    (down, across), (height, width), padded = windows, x.shape[2:], rows.at(thread())
    for image, channel, row in shared_loop(*out.shape[:3]):
        top = row * down.stride - down.padding
        for column in loop(0, across.padding, lanes()):
            (padded + column).store(splat(-math.inf))
        for column in loop(0, width, lanes()):
            largest = Variable(splat(-math.inf))
            for source in loop(maximum(top, 0), minimum(top + down.size, height)):
                largest.set(_larger(largest.get(), (x.at(image, channel, source) + column).load(width - column)))
            (padded + across.padding + column).store(largest.get())
        for column in loop(0, across.padding, lanes()):
            (padded + across.padding + width + column).store(splat(-math.inf))
        for column in loop(0, out.shape[3], lanes()):
            largest = Variable(splat(-math.inf))
            for tap in loop(0, across.size):
                start = padded + column * across.stride + tap
                values = start.load()
                if skips:
                    values = shuffle(values, (start + lanes()).load(), range(0, 2 * lanes(), 2))
                largest.set(_larger(largest.get(), values))
            (out.at(image, channel, row) + column).store(largest.get(), out.shape[3] - column)
