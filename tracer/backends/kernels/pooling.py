"""Max pooling. Torch's kernel for images in the default layout is scalar, and also computes indices."""

from __future__ import annotations

import math

from torch import Tensor

from tracer.backends.kernels import images
from tracer.backends.kernels.images import Pair, Window
from tracer.backends.native.language import Variable, loop, maximum, spans, splat, where
from tracer.backends.native.memory import Array
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan, run
from tracer.backends.native.threads import shared_loop
from tracer.torch_private import unpatched
from tracer.trace import operators


@operators.kernel
def max_pool2d(
    x: Tensor, kernel_size: Pair, *, stride: Pair = (1, 1), padding: Pair = (0, 0), channels_last: bool = False
) -> Tensor:
    results = run(_plan, x, kernel_size, stride, padding, channels_last)
    return results[0] if results else unpatched.max_pool2d(images.as_in_eager(x), kernel_size, stride, padding)


def _plan(plan: Plan, x: Operand, size: Pair, stride: Pair, padding: Pair, channels_last: bool) -> None:
    x, windows = images.by_pixels(x), tuple(map(Window, size, stride, padding, (1, 1)))
    require(all(window.size > 0 and 2 * window.padding <= window.size for window in windows))
    out = images.result(plan, x, windows, x.shape[3], channels_last)
    for part in images.in_parts(plan, x, out):
        with images.for_writing(plan, out.narrow(*part)) as written:
            source = images.for_reading(plan, x.narrow(*part), x.dtype)
            plan.add(pool, source, written, windows, work=math.prod(source.shape))


def pool(x: Array, out: Array, windows: tuple[Window, Window]) -> None:
    down, across = windows
    for image, row in shared_loop(*out.shape[:2]):
        for column in loop(0, out.shape[2]):
            for channel, count in spans(x.shape[3]):
                largest = Variable(splat(-math.inf))
                for _, source_row in down.taps(row, x.shape[1]):
                    for _, source_column in across.taps(column, x.shape[2]):
                        value = (x.at(image, source_row, source_column) + channel).load(count)
                        largest.set(where(value.differs(value), value, maximum(largest.get(), value)))
                (out.at(image, row, column) + channel).store(largest.get(), count)
