"""Products of many small pairs of matrices, as attention with gradients makes them."""

from __future__ import annotations

import torch

from tracer.backends.kernels import tiles
from tracer.backends.native.finite import require_finite
from tracer.backends.native.language import BOOL, constant, lanes, loop, minimum
from tracer.backends.native.memory import Array
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan
from tracer.backends.native.threads import thread

_FEWEST = 16  # Rows and columns of a result. With fewer, packing a panel does not pay.


def plan_products(plan: Plan, left: Operand, right: Operand) -> None:
    """For `torch.bmm`."""
    require(len(left.shape) == len(right.shape) == 3 and left.dtype is right.dtype is torch.float32)
    (count, rows, depth), columns = left.shape, right.shape[2]
    require(right.shape[:2] == (count, depth) and 1 in right.stride[1:] and min(rows, columns) >= _FEWEST)
    out = plan.result(left.dtype, (count, rows, columns))
    panels = plan.per_thread((depth + plan.processor.lanes) * tiles.panel_width(plan.processor))
    work = count * rows * columns * depth // 4
    plan.add(multiply_pairs, left, right.permute(0, 2, 1), out, panels, right.stride[1] == 1, work=work)


def multiply_pairs(left: Array, columns: Array, out: Array, panels: Array, by_rows: bool) -> None:
    count, height, width = out.shape
    for pair, first, vectors, start, stop in tiles.shared_panels(count, width, height):
        panel, sums = tiles.Panel(panels.at(thread()), vectors), tiles.local_panel(tiles.TILE, vectors)
        (tiles.pack_rows if by_rows else tiles.pack_columns)(columns.part(pair), first, panel)
        for tile in loop(start, stop, tiles.TILE):
            rows = [left.at(pair, minimum(tile + row, stop - 1)) for row in range(tiles.TILE)]
            tiles.add_tile(sums, panel, rows, left.shape[2], constant(False, BOOL), left.stride[2])
            for row in loop(0, minimum(stop - tile, tiles.TILE)):
                for vector in loop(0, vectors):
                    value, column = sums.at(row, vector).load(), first + vector * lanes()
                    require_finite(value, width - column)
                    (out.at(pair, tile + row) + column).store(value, width - column)
