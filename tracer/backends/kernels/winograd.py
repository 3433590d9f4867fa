"""3x3 convolutions with 16 multiplications for 2x2 pixels in place of 36, by Winograd's minimal filtering.

A 4x4 tile of the image and a filter are each transformed to 16 points, multiplied there, and transformed back. Filters
are transformed as they are used, so nothing that follows from a weight is kept.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from tracer.backends.kernels import images, tiles
from tracer.backends.kernels.filters import Finish, Task, block_size, lowest_tile, prefetcher, shared_tasks
from tracer.backends.kernels.images import Window
from tracer.backends.native.language import (
    Expr,
    Variable,
    as_expr,
    ceil_div,
    lanes,
    loop,
    minimum,
    splat,
    when,
    where,
)
from tracer.backends.native.memory import LINE, Array, Pointer, local
from tracer.backends.native.operand import Operand
from tracer.backends.native.plan import Plan
from tracer.backends.native.threads import thread

_POINTS = 16
_FEWEST_CHANNELS = 32  # With fewer, the transforms cost more than they save.
_SHORTEST_SIDE = 5  # On a smaller image the direct sum has so few terms that it rounds far less.
_RUN = 64  # Channels. Longer runs would round over 1.5 times as much as the direct sum.
_MOST_TILES = 100  # That go past a panel. Their points and sums then about fit the second cache.


def _of_image(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, b - d]


def _of_filter(a: Expr, b: Expr, c: Expr) -> list[Expr]:
    return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]


def _of_product(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a + b + c, b - c - d]


def _on_both_axes(transform: Callable[..., list[Expr]], square: Sequence[Expr]) -> list[Expr]:
    """A square, row by row, transformed down its columns and then along its rows."""
    side = math.isqrt(len(square))
    columns = [transform(*square[column::side]) for column in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


def suits(x: Operand, out: Operand, windows: tuple[Window, ...]) -> bool:
    is_plain = all(window == (3, 1, 1, 1) for window in windows) and min(x.shape[1:3]) >= _SHORTEST_SIDE
    return is_plain and x.dtype is torch.float32 and min(x.shape[3], out.shape[3]) >= _FEWEST_CHANNELS


def add_convolution(
    plan: Plan, x: Operand, filters: Operand, out: Operand, windows: tuple[Window, ...], finish: Finish
) -> None:
    x, (count, height, width, channels) = images.for_reading(plan, x, x.dtype), out.shape
    block = block_size(plan, count * -(-height // 2) * -(-width // 2), channels, _MOST_TILES)
    # Points lie an odd number of rows apart. A power of two would put them all in one set of the cache.
    panel = tiles.panel_width(plan.processor)
    room = [plan.per_thread(_POINTS * size) for size in ((_RUN + 1) * panel, (block + 1) * _RUN, (block + 1) * panel)]
    plan.add(multiply_tiles, x, filters, out, finish, *room, block, work=math.prod(out.shape) * x.shape[3])


def multiply_tiles(
    x: Array, filters: Array, out: Array, finish: Finish, panels: Array, points: Array, sums: Array, block: Expr
) -> None:
    count, height, width, depth = x.shape
    spacing, in_panel = block + 1, Variable(-1)
    for task in shared_tasks(count * ceil_div(height, 2) * ceil_div(width, 2), block, out.shape[3]):
        panel, totals = (tiles.Panel(room.at(thread()), task.vectors) for room in (panels, sums))
        image = Array(points.at(thread()), (_POINTS, block, _RUN), (spacing * _RUN, _RUN, 1))
        for start in loop(0, depth, _RUN):
            steps = minimum(depth - start, _RUN)
            with when(in_panel.get().differs(task.channel * depth + start)):
                _transform_filters(filters, task.channel, start, steps, panel)
                in_panel.set(task.channel * depth + start)
            _transform_image(x, task, start, steps, image)
            fetch_filters = prefetcher(filters, task, 9 * start, 9 * _RUN, lines=12)
            fetch_pixels = _pixel_prefetcher(x, out, finish, task, start)
            for point in loop(0, _POINTS):
                for tile in loop(0, task.rows, tiles.TILE):
                    fetch_pixels()
                    sources = [image.at(point, minimum(tile + row, task.rows - 1)) for row in range(tiles.TILE)]
                    into, part = totals.after(point * spacing + tile), panel.after(point * (_RUN + 1))
                    for rows in lowest_tile(sources, minimum(task.rows - tile, tiles.TILE)):
                        tiles.add_tile(into, part, rows, steps, start > 0, prefetch=fetch_filters)
        for tile in loop(0, task.rows):
            number, top, left = _corner(x, task.first + tile)
            for vector in loop(0, task.vectors):
                products = [totals.at(point * spacing + tile, vector).load() for point in range(_POINTS)]
                with finish.writer(out, task.channel + vector * lanes()) as write:
                    for place, value in enumerate(_on_both_axes(_of_product, products)):
                        row, column = top + place // 2, left + place % 2
                        with when((row < height) & (column < width)):
                            write(value, (number * height + row) * width + column)


def _corner(x: Array, tile: Expr) -> tuple[Expr, Expr, Expr]:
    """The image that a tile is in, and the first row and column of its result."""
    down, across = (ceil_div(size, 2) for size in x.shape[1:3])
    row = tile // across
    return row // down, row % down * 2, tile % across * 2


def _pixel_prefetcher(x: Array, out: Array, finish: Finish, task: Task, start: Expr) -> Callable[[], None]:
    """A function that fetches two more pixels of the next run of channels, and in the last run, of the result."""
    (_, height, width, depth), done = x.shape, Variable(0)
    is_last = start + _RUN >= depth
    image, top, _ = _corner(x, task.first)
    first = (image * height + top) * width
    upcoming = x.at(*_corner(x, task.first + where(is_last & task.next_channel.equals(0), task.rows, 0))[:2])
    upcoming += where(is_last, 0, start + _RUN)

    def prefetch() -> None:
        for _ in range(2):
            with when(is_last):
                finish.prefetch(out, first + done.get(), task.channel)
            for channel in range(0, _RUN, LINE // 4):
                (upcoming + (done.get() * x.stride[2] + channel)).prefetch()
            done.set(done.get() + 1)

    return prefetch


def _transform_filters(filters: Array, first: Expr, start: Expr, steps: Expr, panel: tiles.Panel) -> None:
    taps = tiles.Panel(local(9 * lanes(), lanes()).start, as_expr(1))
    for vector in loop(0, panel.vectors):
        for step in loop(0, steps, lanes()):
            count = minimum(steps - step, lanes())
            part = Array(filters.at(0, 9 * (start + step)), (filters.shape[0], 9 * count), filters.stride)
            tiles.pack_rows(part, first + vector * lanes(), taps)
            for place in loop(0, count):
                square = [taps.at(9 * place + tap).load() for tap in range(9)]
                for point, value in enumerate(_on_both_axes(_of_filter, square)):
                    panel.at(point * (_RUN + 1) + step + place, vector).store(value)


def _transform_image(x: Array, task: Task, start: Expr, steps: Expr, points: Array) -> None:
    zeros = local(_RUN)
    for step in loop(0, _RUN, lanes()):
        zeros.at(step).store(splat(0.0))
    for tile in loop(0, task.rows):
        (image, top, left), sources = _corner(x, task.first + tile), []
        for row, column in itertools.product(*([corner + step for step in range(-1, 3)] for corner in (top, left))):
            is_inside = (row >= 0) & (row < x.shape[1]) & (column >= 0) & (column < x.shape[2])
            address = where(is_inside, x.at(image, row, column, start).address, zeros.start.address)
            sources.append(Pointer(address, x.dtype))
        for step in loop(0, steps, lanes()):
            square = [(source + step).load(steps - step) for source in sources]
            for point, value in enumerate(_on_both_axes(_of_image, square)):
                points.at(point, tile, step).store(value)
