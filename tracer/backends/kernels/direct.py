"""A convolution as the product of its patches with its filters. Tables say where in the image a patch lies."""

from __future__ import annotations

import functools
import math

import torch

from tracer.backends.kernels import images, tiles
from tracer.backends.kernels.filters import Finish, Task, block_size, lowest_tile, prefetcher, shared_tasks
from tracer.backends.kernels.images import Window
from tracer.backends.native.bridge import word, word_address
from tracer.backends.native.language import Expr, Index, lanes, loop, minimum, statement, when
from tracer.backends.native.memory import Array, Pointer
from tracer.backends.native.operand import Operand
from tracer.backends.native.plan import Plan
from tracer.backends.native.threads import shared_loop, thread

_RUN = 128  # Steps of a panel, which then fits the first cache.
_MOST_PIXELS = 800  # That go past a panel.


def add_convolution(
    plan: Plan, x: Operand, filters: Operand, out: Operand, windows: tuple[Window, ...], finish: Finish
) -> None:
    down, across = windows
    x = images.for_reading(plan, x, torch.float32, (down.padding, across.padding))
    pixels, (channels, depth) = math.prod(out.shape[:3]), filters.shape
    patches, steps = (plan.temporary(torch.float32, size, 2) for size in (pixels, depth))
    image, row, column, channel = x.stride
    by_pixel = image, row * down.stride, column * across.stride
    by_step = channel, row * down.dilation, column * across.dilation
    plan.add(tabulate, patches, out.shape[:3], by_pixel, work=0)
    plan.add(tabulate, steps, (x.shape[3], down.size, across.size), by_step, work=0, waits=False)
    block = block_size(plan, pixels, channels, _MOST_PIXELS)
    sums = plan.per_thread(block * tiles.panel_width(plan.processor))
    plan.add(convolve, x, filters, out, patches, steps, finish, sums, block, work=pixels * channels * depth // 4)


def tabulate(table: Array, sizes: tuple[Expr, ...], strides: tuple[Expr, ...]) -> None:
    """The offset of each element of an array of three dimensions, as 64-bit integers."""
    for outer, middle in shared_loop(*sizes[:2]):
        for inner in loop(0, sizes[2]):
            place = word_address(table.start.address, (outer * sizes[1] + middle) * sizes[2] + inner)
            statement(f"store {outer * strides[0] + middle * strides[1] + inner * strides[2]}, {place}")


def _entry(table: Array, index: Index) -> Expr:
    return word(table.start.address, index)


def convolve(
    x: Array, filters: Array, out: Array, patches: Array, steps: Array, finish: Finish, sums: Array, block: Expr
) -> None:
    (channels, depth), last = filters.shape, patches.shape[0] - 1

    def multiply_run(task: Task, start: Expr) -> None:
        panel, totals = tiles.local_panel(_RUN, task.vectors), tiles.Panel(sums.at(thread()), task.vectors)
        count, is_last = minimum(depth - start, _RUN), start + _RUN >= depth
        tiles.pack_rows(Array(filters.at(0, start), (channels, count), filters.stride), task.channel, panel)
        fetch_filters = prefetcher(filters, task, start, _RUN, lines=8)

        def patches_from(pixel: Expr) -> list[Pointer]:
            return [x.start + _entry(patches, minimum(pixel + row, last)) for row in range(tiles.TILE)]

        def offset_of(step: Expr) -> Expr:
            return _entry(steps, start + step)

        def prefetch(pixel: Expr, upcoming: list[Pointer], step: Expr) -> None:
            """It is called every 16 steps. In one burst, these would stall the products."""
            fetch_filters()
            for patch in upcoming:
                (patch + offset_of(step)).prefetch(level=1)
            with when(is_last & (step // 8 < tiles.TILE)):
                for row in range(2):
                    finish.prefetch(out, pixel + step // 8 + row, task.channel)

        for tile in loop(0, task.rows, tiles.TILE):
            pixel, pixels = task.first + tile, minimum(task.rows - tile, tiles.TILE)
            meanwhile = functools.partial(prefetch, pixel + tiles.TILE, patches_from(pixel + tiles.TILE))
            for rows in lowest_tile(patches_from(pixel), pixels):
                tiles.add_tile(totals.after(tile), panel, rows, count, start > 0, offset_of, prefetch=meanwhile)
            with when(is_last):
                for vector in loop(0, task.vectors):
                    with finish.writer(out, task.channel + vector * lanes()) as write:
                        for row in loop(0, pixels):
                            write(totals.at(tile + row, vector).load(), pixel + row)

    for task in shared_tasks(patches.shape[0], block, channels):
        for start in loop(0, depth, _RUN):
            multiply_run(task, start)
