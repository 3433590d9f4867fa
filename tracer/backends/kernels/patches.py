"""A convolution as a product of the filters, where they lie, with panels of patches.

Each lane has a pixel, so a result comes out channel by channel, as torch stores it.
"""

from __future__ import annotations

import math

from tracer.backends.kernels import tiles
from tracer.backends.kernels.images import Finish, Window, split_by_parity
from tracer.backends.native.language import Expr, lane_numbers, lanes, loop, minimum, target, when
from tracer.backends.native.memory import LINE, Array
from tracer.backends.native.operand import Operand
from tracer.backends.native.plan import Plan
from tracer.backends.native.threads import thread


def add_convolution(
    plan: Plan,
    x: Operand,
    weight: Operand,
    out: Operand,
    windows: tuple[Window, ...],
    finish: Finish,
    only_if: Operand | None = None,
) -> None:
    """With `only_if`, the stage does nothing unless the first number of that is not zero."""
    channels, depth = weight.shape[0], math.prod(weight.shape[1:])
    strides = {window.stride for window in windows}
    if strides == {2} and out.shape[3] == (x.shape[3] + 1) // 2:
        x, reading = split_by_parity(plan, x), "halves"
    else:
        reading = "runs" if strides == {1} and out.shape[3] == x.shape[3] else "pixels"
    filters = weight.with_layout((channels, depth), (depth, 1))
    panels = plan.per_thread(depth * tiles.panel_width(plan.processor))
    plan.add(
        convolve, x, filters, out, windows, finish, panels, reading, only_if, work=math.prod(out.shape) * depth // 4
    )


def convolve(
    x: Array,
    filters: Array,
    out: Array,
    windows: tuple[Window, Window],
    finish: Finish,
    panels: Array,
    reading: str,
    only_if: Array | None,
) -> None:
    if only_if:
        with when(only_if.start.scalar().differs(0)):
            convolve(x, filters, out, windows, finish, panels, reading, None)
        return
    images, channels, height, width = out.shape
    pixels = height * width
    for image, first_pixel, vectors, start, stop in tiles.shared_panels(images, pixels, channels):
        panel = tiles.Panel(panels.at(thread()), vectors)
        _pack(x.part(image), panel, first_pixel, out, windows, reading)
        for first in loop(start, stop, tiles.BLOCK):
            count = minimum(stop - first, tiles.BLOCK)

            def prefetch(tile: Expr, first: Expr = first, image: Expr = image, pixel: Expr = first_pixel) -> None:
                for channel in loop(first + tile, first + tile + tiles.TILE):
                    for array in filter(None, (out, finish.plus)):
                        for ahead in range(0, tiles.panel_width(target()) + 1, LINE // out.dtype.itemsize):
                            (array.at(image, channel) + pixel + ahead).prefetch()

            sums = tiles.multiply_block(panel, filters, first, count, False, prefetch)
            for channel in loop(0, count):
                write = finish.writer(out, image, first + channel)
                for vector in loop(0, vectors):
                    pixel = first_pixel + vector * lanes()
                    write(sums.at(channel, vector).load(), pixel, pixels - pixel)


def _pack(
    image: Array, panel: tiles.Panel, first: Expr, out: Array, windows: tuple[Window, Window], reading: str
) -> None:
    """Unless `reading` is "pixels", neighbours in the result read neighbours in `image`, even from row to row."""
    (down, across), (height, width) = windows, out.shape[2:]
    taps = down.size * across.size
    for vector in loop(0, panel.vectors):
        start = first + vector * lanes()
        pixel = lane_numbers() + start
        row, column = pixel // width, pixel % width
        for tap in loop(0, taps):
            below, beside, planes = down.offset(tap // across.size), across.offset(tap % across.size), image.start
            if reading == "halves":
                planes = image.at(0, below & 1, beside & 1)
                below, beside = (below - (below & 1)) // 2, (beside - (beside & 1)) // 2
            source_row = (row * down.stride if reading == "pixels" else row) + below
            source_column = (column * across.stride if reading == "pixels" else column) + beside
            inside = (source_row >= 0) & (source_row < image.shape[-2]) & (row < height)
            inside &= (source_column >= 0) & (source_column < image.shape[-1])
            for channel in loop(0, image.shape[0]):
                plane = planes + channel * image.stride[0]
                if reading == "pixels":
                    values = plane.gather(source_row * image.shape[-1] + source_column, inside)
                else:
                    source = plane + (start + below * width + beside)
                    (source + panel.vectors * lanes()).prefetch()
                    values = source.load_where(inside)
                panel.at(channel * taps + tap, vector).store(values)
