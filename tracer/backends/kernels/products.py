"""Stages for `out = finish(x @ weight.T)`, and the rule that picks one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tracer.backends.kernels import formulas, tiles
from tracer.backends.native.finite import require_finite
from tracer.backends.native.language import (
    Expr,
    Variable,
    as_expr,
    ceil_div,
    lanes,
    loop,
    minimum,
    multiply_add,
    spans,
    splat,
    target,
    when,
)
from tracer.backends.native.memory import LINE, Array, Pointer, local, rounded
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Fixed, Plan
from tracer.backends.native.shuffles import sum_of_lanes
from tracer.backends.native.threads import share, shared_loop, thread

FEW_ROWS = 8
_STREAMS = 2  # A core reads memory fastest in a few long runs at once.
_STREAMS_BY_COLUMNS = 4  # More, since each pass over the sums costs a load and a store.
_CHUNK = 1024  # Columns of the result that a thread sums before it finishes them.
_AHEAD = 8192  # Bytes that are prefetched, over all streams.
_WIDE_CHUNK = 8192  # The same, for a weight that is stored by columns.
_ROWS_TO_PACK_WEIGHT = 48
_PACKED_COLUMNS = 128  # Of a weight at once, so that it is read in long runs.
_DEEPEST_PACKED = 8192  # Which bounds a thread's copy.
_STEPS_AHEAD = 4


class Finish(NamedTuple):
    """What happens to a sum before it is stored: `activation(sum * scale + bias) * times + plus`. Any part may be None.

    A planner fills it with operands, and a stage finds arrays in their place.
    """

    bias: Any = None
    activation: str | None = None
    times: Any = None
    plus: Any = None
    scale: Any = None

    def store(self, value: Expr, out: Array, row: Expr, column: Expr, count: Expr) -> None:
        """Each step starts from a rounded value, as in eager, so that float16 overflows at the same place."""
        if self.scale:
            value = rounded(value, out.dtype) * (self.scale.start + column).load(count)
        if self.bias:
            value += (self.bias.start + column).load(count)
        require_finite(rounded(value, out.dtype) if out.dtype is torch.float16 else value, count)
        if self.activation:
            value = formulas.ACTIVATIONS[self.activation].formula(rounded(value, out.dtype))
        if self.times:
            value = rounded(value, out.dtype) * (self.times.at(row) + column).load(count)
        if self.plus:
            value = rounded(value, out.dtype) + (self.plus.at(row) + column).load(count)
        (out.at(row) + column).store(value, count)


def add_product(
    plan: Plan, x: Operand, weight: Operand, out: Operand, finish: Finish, follows_sibling: bool = False
) -> None:
    """Add the stage that suits these matrices. Each of `x` and `weight` may be stored by rows or by columns."""
    (rows, depth), columns = x.shape, weight.shape[0]
    require(
        weight.shape == (columns, depth)
        and weight.dtype in (x.dtype, torch.int8)
        and 1 in weight.stride
        and 1 in x.stride
    )
    for vector in filter(None, (finish.bias, finish.scale)):
        vector.require_vector(columns, x.dtype)
    x_by_rows, by_rows = x.stride[1] == 1, weight.stride[1] == 1
    is_even = not (depth % 2 or x.stride[0] % 2 or weight.stride[0] % 2)
    in_pairs = x_by_rows and by_rows and is_even and plan.processor.multiplies_pairs(weight.dtype)
    waits, work = not follows_sibling, (rows + FEW_ROWS) * columns * depth // 4
    # A weight that is stored by columns is copied for each panel of rows. Narrow panels do not repay that.
    packs_weight = x_by_rows and not by_rows and not plan.processor.has_masks and depth <= _DEEPEST_PACKED
    if packs_weight and rows >= _ROWS_TO_PACK_WEIGHT:
        panels = plan.per_thread((depth + 1) * _PACKED_COLUMNS)
        plan.add(many_rows_by_columns, x, weight, out, finish, panels, work=work, waits=waits)
    elif rows > FEW_ROWS or not x_by_rows:
        require(not plan.processor.has_matrix_unit(x.dtype))  # Torch's kernels use it, and are far faster.
        panels = plan.per_thread((depth + plan.processor.lanes) * tiles.panel_width(plan.processor))
        plan.add(many_rows, x, weight, out, finish, panels, x_by_rows, by_rows, in_pairs, work=work, waits=waits)
    elif by_rows:
        together = Fixed(min(rows, plan.processor.registers // 8))
        plan.add(few_rows, x, weight, out, finish, together, in_pairs, work=work, waits=waits)
    else:
        # The parts do not depend on the threads, so neither do the bits. Longer ones would round worse.
        steps, width = min(max(-(-depth // 12), 64), 256), plan.processor.lanes
        partial_sums = plan.temporary(torch.float32, -(-depth // steps), -(-columns // width), rows, width)
        plan.add(few_rows_by_columns, x, weight, partial_sums, steps, Fixed(rows), work=work, waits=waits)
        plan.add(add_parts, partial_sums, out, finish, work=0)


def many_rows(
    x: Array, weight: Array, out: Array, finish: Finish, panels: Array, x_by_rows: bool, by_rows: bool, in_pairs: bool
) -> None:
    """Each thread packs a panel of rows of `x`, and runs its share of the weight past it."""
    if in_pairs:
        x, weight = x.as_words(), weight.as_words()
    rows, columns = out.shape
    for _, first_row, vectors, start, stop in tiles.shared_panels(1, rows, columns):
        panel = tiles.Panel(panels.at(thread()), vectors)
        (tiles.pack_rows if x_by_rows else tiles.pack_columns)(x, first_row, panel)
        fetched = Variable(0)

        def prefetch(
            first: Expr, first_row: Expr = first_row, panel: tiles.Panel = panel, row: Variable = fetched
        ) -> None:
            """One more row of what this block will finish with. In a burst, the processor would drop most."""
            with when(row.get() < panel.vectors * lanes()):
                for array in filter(None, (out, finish.plus)):
                    for column in (*range(0, tiles.BLOCK, LINE // out.dtype.itemsize), tiles.BLOCK - 1):
                        (array.at(first_row + row.get()) + first + column).prefetch()
                row.set(row.get() + 1)

        for first, count, sums in tiles.multiply_blocks(panel, weight, start, stop, by_rows, in_pairs, prefetch):
            for row, column, value in tiles.unpack_rows(sums, rows - first_row, count):
                finish.store(value, out, first_row + row, first + column, count - column)
            fetched.set(0)


def many_rows_by_columns(x: Array, weight: Array, out: Array, finish: Finish, panels: Array) -> None:
    """Each thread packs its share of the weight into panels, and runs `x` past them.

    A step lies between two panels, or they would be written to the same sets of the cache.
    """
    (rows, depth), width = x.shape, tiles.panel_width(target())
    vectors, (start, stop) = as_expr(tiles.panel_vectors(target())), _shared_columns(out)
    for left in loop(start, stop, _PACKED_COLUMNS):
        count, packed = minimum(stop - left, _PACKED_COLUMNS), panels.at(thread())
        for step in loop(0, depth):
            for column in loop(0, count, width):
                (weight.at(left, step + _STEPS_AHEAD) + column + (width - 1)).prefetch(level=1)
                for lane in range(0, width, lanes()):
                    part = (weight.at(left, step) + column + lane).load(count - column - lane)
                    (packed + column * (depth + 1) + step * width + lane).store(part)
        for column in loop(0, count, width):
            panel = tiles.Panel(packed + column * (depth + 1), vectors)
            for first, height, sums in tiles.multiply_blocks(panel, x, as_expr(0), rows, True, False, lambda _: None):
                for row in loop(0, height):
                    for place in loop(column, minimum(count, column + width), lanes()):
                        value = (sums.at(row) + (place - column)).load()
                        finish.store(value, out, first + row, left + place, count - place)


def _shared_columns(out: Array) -> tuple[Expr, Expr]:
    start, stop = share(ceil_div(out.shape[1], lanes()))
    return start * lanes(), minimum(stop * lanes(), out.shape[1])


def _store_chunk(sums: Array, out: Array, finish: Finish, first: Expr, count: Expr) -> None:
    for row in loop(0, out.shape[0]):
        for column in loop(0, count, lanes()):
            finish.store(sums.at(row, column).load(count - column), out, row, first + column, count - column)


def _stream(source: Pointer, count: Expr | None, streams: int) -> Expr:
    """A vector from one of so many runs of memory that are read side by side."""
    (source + _AHEAD // streams // source.dtype.itemsize).prefetch(level=1)
    return source.load(count)


def few_rows(x: Array, weight: Array, out: Array, finish: Finish, together: Fixed, in_pairs: bool) -> None:
    """Dot products along the rows of the weight, for `together` rows of `x` at a time. Memory sets the pace."""
    if in_pairs:
        x, weight = x.as_words(), weight.as_words()
    multiply = tiles.multiply_pairs_add if in_pairs else multiply_add
    (rows, depth), sums = x.shape, local(FEW_ROWS, _CHUNK)
    start, stop = _shared_columns(out)
    for first in loop(start, stop, _CHUNK):
        count = minimum(stop - first, _CHUNK)
        run = ceil_div(count, _STREAMS)
        for place in loop(0, run):
            columns = [minimum(place + run * stream, count - 1) for stream in range(_STREAMS)]
            for first_row in loop(0, rows, together.value):
                numbers = [minimum(first_row + row, rows - 1) for row in range(together.value)]
                totals = [[Variable(splat(0.0)) for _ in numbers] for _ in columns]
                for step, width in spans(depth):
                    parts = [(x.at(row) + step).load(width) for row in numbers]
                    for column, column_totals in zip(columns, totals, strict=True):
                        weights = _stream(weight.at(first + column) + step, width, _STREAMS)
                        for part, total in zip(parts, column_totals, strict=True):
                            total.set(multiply(part, weights, total.get()))
                for column, column_totals in zip(columns, totals, strict=True):
                    for row, total in zip(numbers, column_totals, strict=True):
                        sums.at(row, column).store(sum_of_lanes(total.get()))
        _store_chunk(sums, out, finish, first, count)


def few_rows_by_columns(x: Array, weight: Array, partial_sums: Array, steps: Expr, rows: Fixed) -> None:
    """Adds up the stored rows of the weight, each scaled by one number of `x`, in parts of `steps` rows.

    Threads share the parts rather than the columns, so that each reads long runs of memory. `partial_sums` is
    [part, vector of columns, row, lane].
    """
    parts, columns = partial_sums.shape[0], weight.shape[0]
    for chunk, part in shared_loop(ceil_div(columns, _WIDE_CHUNK), parts):
        first, start = chunk * _WIDE_CHUNK, part * steps
        count, length = minimum(columns - first, _WIDE_CHUNK), minimum(x.shape[1] - start, steps)
        sums, run = partial_sums.at(part, first // lanes()), length // _STREAMS_BY_COLUMNS
        for place in loop(0, ceil_div(count, lanes()) * rows.value):
            (sums + place * lanes()).store(splat(0.0))
        for low, high, streams in ((0, run, _STREAMS_BY_COLUMNS), (run * _STREAMS_BY_COLUMNS, length, 1)):
            for place in loop(start + low, start + high):
                places = [place + run * stream for stream in range(streams)]
                numbers = [[x.at(row, step).broadcast() for step in places] for row in range(rows.value)]
                for column, width in spans(count):
                    weights = [_stream(weight.at(first, step) + column, width, streams) for step in places]
                    for row, factors in enumerate(numbers):
                        total = weights[0] * factors[0]
                        for vector, factor in zip(weights[1:], factors[1:], strict=True):
                            total = multiply_add(vector, factor, total)
                        row_sums = sums + column * rows.value + row * lanes()
                        row_sums.store(row_sums.load() + total)


def add_parts(partial_sums: Array, out: Array, finish: Finish) -> None:
    start, stop = _shared_columns(out)
    for row in loop(0, out.shape[0]):
        for column in loop(start, stop, lanes()):
            total = Variable(splat(0.0))
            for part in loop(0, partial_sums.shape[0]):
                total.set(total.get() + partial_sums.at(part, column // lanes(), row).load())
            finish.store(total.get(), out, row, column, stop - column)
