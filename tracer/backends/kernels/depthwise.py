"""A convolution with one filter for each channel."""

from __future__ import annotations

import math

import torch

from tracer.backends.kernels import images
from tracer.backends.kernels.filters import Finish
from tracer.backends.kernels.images import Window
from tracer.backends.native.language import Variable, lanes, loop, minimum, multiply_add, splat
from tracer.backends.native.memory import Array
from tracer.backends.native.operand import Operand
from tracer.backends.native.plan import Plan
from tracer.backends.native.threads import shared_loop

_COLUMNS = 7  # That share each load of a filter.


def add_convolution(
    plan: Plan, x: Operand, filters: Operand, out: Operand, windows: tuple[Window, ...], finish: Finish
) -> None:
    (down, across), (channels, size) = windows, filters.shape
    as_image = filters.with_layout((1, down.size, across.size, channels), (0, across.size, 1, size))
    taps = images.for_reading(plan, as_image, torch.float32)
    x = images.for_reading(plan, x, torch.float32, (down.padding, across.padding))
    plan.add(convolve_channels, x, taps, out, windows, finish, work=math.prod(out.shape) * size)


def convolve_channels(x: Array, taps: Array, out: Array, windows: tuple[Window, Window], finish: Finish) -> None:
    (down, across), (images, height, width, channels) = windows, out.shape
    for image, row in shared_loop(images, height):
        for first in loop(0, width, _COLUMNS):
            columns = [minimum(first + extra, width - 1) for extra in range(_COLUMNS)]
            corners = [x.at(image, row * down.stride, column * across.stride) for column in columns]
            for channel in loop(0, channels, lanes()):
                totals, count = [Variable(splat(0.0)) for _ in columns], channels - channel
                for below in loop(0, down.size):
                    for beside in loop(0, across.size):
                        tap = (taps.at(0, below, beside) + channel).load(count)
                        offset = below * down.dilation * x.stride[1] + beside * across.dilation * x.stride[2] + channel
                        for corner, total in zip(corners, totals, strict=True):
                            total.set(multiply_add((corner + offset).load(count), tap, total.get()))
                with finish.writer(out, channel) as write:
                    for column, total in zip(columns, totals, strict=True):
                        write(total.get(), (image * height + row) * width + column)
