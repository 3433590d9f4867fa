"""3x3 convolutions with 16 multiplications for 2x2 pixels in place of 36, by Winograd's minimal filtering.

A 4x4 tile of the image and a filter are each transformed to 16 points, multiplied there, and transformed back. Each
lane has a tile. Filters are transformed as they are used, so nothing that follows from a weight is kept.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from tracer.backends.kernels import patches, tiles
from tracer.backends.kernels.images import Finish, Window, split_by_parity
from tracer.backends.native.language import (
    Expr,
    Variable,
    as_expr,
    lane_numbers,
    lanes,
    loop,
    minimum,
    shuffle,
    spans,
    splat,
    when,
    where,
)
from tracer.backends.native.memory import LINE, Array, Pointer, local
from tracer.backends.native.operand import Operand
from tracer.backends.native.plan import Plan
from tracer.backends.native.shuffles import sum_of_lanes
from tracer.backends.native.threads import shared_loop, thread

_POINTS = 16
_FEWEST_CHANNELS = 32  # With fewer, the transforms cost more than they save.
_SHORTEST_SIDE = 5  # On a smaller image the direct sum has so few terms that it rounds far less.
_RUN = 64  # Longer runs would round over 1.5 times as much as the direct sum.
_CHANNELS = 24  # Of the result, whose sums are finished together.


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


def suits(x: Operand, weight: Operand, windows: tuple[Window, ...]) -> bool:
    is_plain = all(window == (3, 1, 1, 1) for window in windows) and min(x.shape[2:]) >= _SHORTEST_SIDE
    return is_plain and weight.dtype is torch.float32 and min(weight.shape[:2]) >= _FEWEST_CHANNELS


def add_convolution(
    plan: Plan, x: Operand, weight: Operand, out: Operand, windows: tuple[Window, ...], finish: Finish
) -> None:
    """An infinity or a NaN would spread over its whole tile, so if one appears, the direct sums run after all."""
    planes, is_spoilt = split_by_parity(plan, x), plan.temporary(torch.float32, 1)
    results = plan.temporary(torch.float32, *out.shape[:2], *planes.shape[2:])
    panels = plan.per_thread(_POINTS * (x.shape[1] + 1) * tiles.panel_width(plan.processor))
    filters = weight.with_layout((*weight.shape[:2], 9), (weight.stride[0], 9, 1))
    plan.add(multiply_tiles, planes, filters, results, panels, is_spoilt, work=math.prod(out.shape) * x.shape[1])
    plan.add(interleave, results, out, finish, is_spoilt, work=math.prod(out.shape))
    patches.add_convolution(plan, x, weight, out, windows, finish, only_if=is_spoilt)


def multiply_tiles(planes: Array, filters: Array, results: Array, panels: Array, is_spoilt: Array) -> None:
    with when(thread().equals(0)):
        is_spoilt.start.store(as_expr(0.0))
    (images, depth), count = planes.shape[:2], planes.shape[4] * planes.shape[5]
    spacing = depth + 1  # Steps between points. A power of two would put them all in one set of the cache.
    for image, first_tile, vectors, start, stop in tiles.shared_panels(images, count, filters.shape[0]):
        panel, sums = tiles.Panel(panels.at(thread()), vectors), tiles.local_panel(_POINTS * (_CHANNELS + 1), vectors)
        _pack(planes.part(image), panel, spacing, first_tile)
        for first in loop(start, stop, _CHANNELS):
            channels = minimum(stop - first, _CHANNELS)
            for step in loop(0, depth, _RUN):
                for tile in loop(0, channels, tiles.TILE):
                    staged = _transformed_filters(filters, first + tile, step)
                    for point in loop(0, _POINTS):
                        rows = [staged.at(row, point) for row in range(tiles.TILE)]
                        totals, source = sums.after(point * (_CHANNELS + 1) + tile), panel.after(point * spacing + step)
                        prefetch = _prefetcher(filters, first + tile, step, point, tile + tiles.TILE < channels, first)
                        tiles.add_tile(totals, source, rows, minimum(depth - step, _RUN), step > 0, prefetch=prefetch)
            for channel in loop(0, channels):
                for vector in loop(0, vectors):
                    products = [sums.at(point * (_CHANNELS + 1) + channel, vector).load() for point in range(_POINTS)]
                    place = first_tile + vector * lanes()
                    for number, pixel in enumerate(_on_both_axes(_of_product, products)):
                        (results.at(image, first + channel, *divmod(number, 2)) + place).store(pixel, count - place)


def _prefetcher(
    filters: Array, channel: Expr, step: Expr, point: Expr, has_next: Expr, first: Expr
) -> Callable[[Expr], None]:
    """Spreads the fetching of the next filters to be transformed over the products with these."""
    is_last_run = step + _RUN >= filters.shape[1]
    next_block = filters.at(first + _CHANNELS).address, filters.at(first, step + _RUN).address
    address = where(has_next, filters.at(channel + tiles.TILE, step).address, where(is_last_run, *next_block))
    upcoming = Pointer(address, filters.dtype) + point * (9 * _RUN // _POINTS)

    def prefetch(progress: Expr) -> None:
        with when(progress < 9 * _RUN // _POINTS + LINE // 4):
            for row in range(tiles.TILE):
                (upcoming + filters.stride[0] * row + progress).prefetch()

    return prefetch


def _transformed_filters(filters: Array, first: Expr, step: Expr) -> Array:
    staged = local(tiles.TILE, _POINTS, _RUN + lanes())
    for row in loop(0, tiles.TILE):
        start = filters.at(minimum(first + row, filters.shape[0] - 1), step)
        for place, count in spans(minimum(filters.shape[1] - step, _RUN)):
            taps = Array(start + 9 * place, (lanes() if count is None else count, 9), (9, 1))
            squares = (tiles.load_transposed(taps, as_expr(0), as_expr(tap)) for tap in range(0, 9, lanes()))
            for point, value in enumerate(_on_both_axes(_of_filter, [*itertools.chain(*squares)][:9])):
                staged.at(row, point, place).store(value)
    return staged


def _pack(planes: Array, panel: tiles.Panel, spacing: Expr, first: Expr) -> None:
    depth, _, _, height, width = planes.shape
    for vector in loop(0, panel.vectors):
        start = first + vector * lanes()
        row, column = (lane_numbers() + start) // width, (lane_numbers() + start) % width
        sources = []
        for down, across in itertools.product(range(-1, 3), repeat=2):
            below, beside = down // 2, across // 2
            inside = (
                (row + below >= 0) & (row + max(below, 0) < height) & (column + beside >= 0) & (column + beside < width)
            )
            sources.append((planes.at(0, down % 2, across % 2, below, beside) + start, inside))
        for channel in loop(0, depth):
            square = [(source + channel * planes.stride[0]).load_where(inside) for source, inside in sources]
            for point, value in enumerate(_on_both_axes(_of_image, square)):
                panel.at(point * spacing + channel, vector).store(value)


def interleave(results: Array, out: Array, finish: Finish, is_spoilt: Array) -> None:
    height, width = out.shape[2:]
    zero_if_finite = Variable(splat(0.0))
    for image, channel in shared_loop(*out.shape[:2]):
        write = finish.writer(out, image, channel)
        for row in loop(0, height):
            for column in loop(0, width, lanes()):
                sources = (results.at(image, channel, row & 1, parity, row >> 1, column >> 1) for parity in range(2))
                even, odd = (source.load((width - column + 1) >> 1) for source in sources)
                value = shuffle(even, odd, [lane // 2 + lane % 2 * lanes() for lane in range(lanes())])
                zero_if_finite.set(zero_if_finite.get() + (value - value))
                write(value, row * width + column, width - column)
    with when(sum_of_lanes(zero_if_finite.get()).differs(0)):
        is_spoilt.start.store(as_expr(1.0))
