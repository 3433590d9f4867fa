"""The inner loops that matrix products, attention and convolutions share.

One operand is packed into a panel: a few vectors of its rows, transposed, so that each step of the sum is one run of
memory. The other is read where it lies, one number at a time, broadcast to all lanes. A tile keeps the sums of a
panel with TILE rows of that operand in registers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from tracer.backends.native.language import (
    Expr,
    Index,
    Variable,
    as_expr,
    call,
    ceil_div,
    emit,
    lanes,
    loop,
    maximum,
    minimum,
    multiply_add,
    splat,
    target,
    vector_of,
    when,
    where,
)
from tracer.backends.native.memory import LINE, Array, Pointer, keep_in_memory, local
from tracer.backends.native.processor import Processor
from tracer.backends.native.shuffles import transpose
from tracer.backends.native.threads import share

TILE = 6
BLOCK = 48  # Rows of the weight whose sums are finished together: a whole number of tiles, and of vectors.
RUN = 128  # Steps that are summed before they are added to the total. Short runs keep the rounding error small.
_STRETCH = 1024  # Steps of a panel that the tiles of a block go over in turn. They fit the second-level cache.
_LONG_ROW = 2048
_STAGED_RUN = 64
_COPY_AHEAD = 4  # Steps that are brought into the first-level cache before they are copied.
_STEPS_PER_LINE = LINE // 4

type _Tile = list[list[Variable]]  # Sums, by row and by vector.
type _Multiply = Callable[[Expr, Expr, Expr], Expr]
type _Hook = Callable[[Expr], None]  # Runs every few steps, given the block's first row.
type _Blocks = Iterator[tuple[Expr, Expr, Panel]]


def panel_vectors(processor: Processor) -> int:
    return processor.registers // 8


def panel_width(processor: Processor) -> int:
    return panel_vectors(processor) * processor.lanes


def multiply_pairs_add(left: Expr, right: Expr, added: Expr) -> Expr:
    """Each lane of `left` and `right` holds two bfloat16 numbers."""
    kind = vector_of("bfloat", 2 * lanes())
    halves = [emit(kind, f"bitcast {words} to {kind}") for words in (left, right)]
    return call(added.kind, "llvm.x86.avx512bf16.dpbf16ps.512", added, *halves)


class Panel:
    """`vectors` vectors of lanes for each step of a sum, or for each of its results. Steps lie `pitch` floats apart."""

    def __init__(self, start: Pointer, vectors: Expr, pitch: Expr | None = None) -> None:
        self.start, self.vectors, self.pitch = start, vectors, pitch

    def at(self, step: Index, vector: Index = 0) -> Pointer:
        pitch = self.vectors * lanes() if self.pitch is None else self.pitch
        return self.start + (pitch * step + vector * lanes())

    def after(self, step: Index) -> Panel:
        return Panel(self.at(step), self.vectors, self.pitch)


def local_panel(steps: int, vectors: Expr) -> Panel:
    return Panel(local(steps * panel_width(target())).start, vectors)


def count_panels(rows: Expr) -> Expr:
    return ceil_div(rows, panel_width(target()))


def panel_extent(rows: Expr, number: Expr) -> tuple[Expr, Expr]:
    """The first vector of a panel and how many it has. Panels are of nearly equal width, as narrow ones are slow."""
    vectors, panels = ceil_div(rows, lanes()), count_panels(rows)
    first = vectors * number // panels
    return first, vectors * (number + 1) // panels - first


def shared_panels(groups: Index, rows: Expr, columns: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr, Expr]]:
    """This thread's even share of groups x rows x columns: a group, a first row, vectors, and a range of columns."""
    tiles = ceil_div(columns, TILE)
    per_group = ceil_div(rows, lanes()) * tiles
    start, stop = share(per_group * groups)
    for group in loop(start // per_group, ceil_div(stop, per_group)):
        for number in loop(0, count_panels(rows)):
            first, vectors = panel_extent(rows, number)
            before = group * per_group + first * tiles
            low, high = (
                minimum(ceil_div(maximum(edge - before, 0), vectors) * TILE, columns) for edge in (start, stop)
            )
            with when(low < high):
                yield group, first * lanes(), vectors, low, high


def load_transposed(matrix: Array, row: Expr, column: Expr) -> list[Expr]:
    """A square of `matrix`, one vector for each column. Rows past the end repeat the last, and columns are zero."""
    last, count = matrix.shape[0] - 1, matrix.shape[1] - column
    return transpose([(matrix.at(minimum(row + lane, last)) + column).load(count) for lane in range(lanes())])


def pack_rows(matrix: Array, first_row: Expr, panel: Panel) -> None:
    """The panel needs room for the matrix's width, rounded up to whole vectors."""
    for vector in loop(0, panel.vectors):
        for step in loop(0, matrix.shape[1], lanes()):
            for lane, column in enumerate(load_transposed(matrix, first_row + vector * lanes(), step)):
                panel.at(step + lane, vector).store(column)


def pack_columns(matrix: Array, first_row: Expr, panel: Panel) -> None:
    """As `pack_rows`, for a matrix that is stored transposed already."""
    for step in loop(0, matrix.shape[1]):
        for vector in loop(0, panel.vectors):
            row = first_row + vector * lanes()
            panel.at(step, vector).store((matrix.at(0, step) + row).load(matrix.shape[0] - row))


def unpack_rows(panel: Panel, rows: Expr, columns: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Transpose a panel back. Gives each row number, column number and the vector of that row from that column."""
    square = local(lanes(), lanes())
    for vector in loop(0, panel.vectors):
        for column in loop(0, columns, lanes()):
            for lane, row in enumerate(transpose([panel.at(column + lane, vector).load() for lane in range(lanes())])):
                square.at(lane).store(row)
            for place in loop(0, minimum(rows - vector * lanes(), lanes())):
                yield vector * lanes() + place, column, square.at(place).load()


def add_tile(
    sums: Panel,
    panel: Panel,
    rows: Sequence[Pointer],
    steps: Expr,
    adds: Expr,
    step_stride: Index | Callable[[Expr], Expr] = 1,
    multiply: _Multiply = multiply_add,
    prefetch: Callable[[Expr], None] | None = None,
) -> None:
    """The sum over s of panel[s] * rows[r][s * step_stride] goes to sums[r], on top of what is there if `adds`.

    Where the steps are uneven, `step_stride` is a function that gives the offset of each.
    """

    def add_step(tile: _Tile, source: Panel, step: Expr) -> None:
        packed = [source.at(step, vector).load() for vector in range(len(tile[0]))]
        offset = step_stride(step) if callable(step_stride) else step * step_stride
        for row, row_sums in zip(rows, tile, strict=True):
            number = (row + offset).broadcast()
            for part, total in zip(packed, row_sums, strict=True):
                total.set(multiply(part, number, total.get()))

    for vectors in range(1, panel_vectors(target()) + 1):
        with when(panel.vectors.equals(vectors)):
            source, totals = (Panel(part.start, as_expr(vectors), part.pitch) for part in (panel, sums))
            # A product of pairs takes six cycles, and so few sums would wait for it. Two sets of them take turns.
            turns = 2 if vectors == 1 and multiply is multiply_pairs_add else 1
            for start in loop(0, steps, RUN):
                sets = [[[Variable(splat(0.0)) for _ in range(vectors)] for _ in rows] for _ in range(turns)]
                for first in loop(start, minimum(start + RUN, steps), _STEPS_PER_LINE):
                    if prefetch:
                        prefetch(first)
                    stop = minimum(first + _STEPS_PER_LINE, steps)
                    for step in loop(first, stop - (turns - 1), turns):
                        for turn, tile in enumerate(sets):
                            add_step(tile, source, step + turn)
                    if turns > 1:
                        with when((stop & 1).equals(1)):
                            add_step(sets[0], source, stop - 1)
                _add_to(totals, sets, adds | (start > 0))


def _add_to(sums: Panel, sets: list[_Tile], adds: Expr) -> None:
    places = [
        (sums.at(row, vector), Variable(functools.reduce(Expr.__add__, (total.get() for total in totals))))
        for row, rows in enumerate(zip(*sets, strict=True))
        for vector, totals in enumerate(zip(*rows, strict=True))
    ]
    keep_in_memory()  # Or LLVM carries the sums of all runs in registers that it does not have.
    with when(adds):
        for place, total in places:
            total.set(place.load() + total.get())
    for place, total in places:
        place.store(total.get())


def multiply_blocks(
    panel: Panel, weight: Array, low: Expr, high: Expr, by_rows: bool, in_pairs: bool, meanwhile: _Hook
) -> _Blocks:
    """The sums of `panel` with a range of rows of `weight`. Gives each block's first row, its size and its sums."""
    if by_rows:
        return _blocks_by_rows(panel, weight, low, high, multiply_pairs_add if in_pairs else multiply_add, meanwhile)
    return _blocks_by_columns(panel, weight, low, high, meanwhile)


def _blocks_by_rows(
    panel: Panel, weight: Array, low: Expr, high: Expr, multiply: _Multiply, meanwhile: _Hook
) -> _Blocks:
    """Each tile prefetches the rows of the next."""
    sums, depth = local_panel(BLOCK, panel.vectors), weight.shape[1]

    def prefetch(ahead: Pointer, first: Expr, step: Expr) -> None:
        # Rows that lie whole pages apart share a set of the first-level cache. Before AVX-512 it has eight ways, too
        # few for two tiles, so the prefetch lags, and long rows are left to the processor.
        is_tight = not target().has_masks
        with when(depth < _LONG_ROW) if is_tight else contextlib.nullcontext():
            for row in range(TILE):
                (ahead + weight.stride[0] * row + (step - is_tight * 2 * _STEPS_PER_LINE)).prefetch()
        meanwhile(first)

    for first in loop(low, high, BLOCK):
        count = minimum(high - first, BLOCK)
        for start in loop(0, depth, _STRETCH):
            steps, upcoming = minimum(depth - start, _STRETCH), weight.at(*_after(first, start, _STRETCH, depth))
            for tile in loop(0, count, TILE):
                rows = [weight.at(first + minimum(tile + row, count - 1), start) for row in range(TILE)]
                following = weight.at(first + tile + TILE, start)
                ahead = Pointer(where(tile + TILE < count, following.address, upcoming.address), weight.dtype)
                rows, hook = _as_floats(rows, steps), functools.partial(prefetch, ahead, first)
                add_tile(sums.after(tile), panel.after(start), rows, steps, start > 0, 1, multiply, hook)
        yield first, count, sums


def _after(first: Expr, start: Expr, steps: int, depth: Expr) -> tuple[Expr, Expr]:
    """The block and the step that come after so many steps from `start`."""
    is_last = start + steps >= depth
    return where(is_last, first + BLOCK, first), where(is_last, 0, start + steps)


def _as_floats(rows: list[Pointer], steps: Expr) -> list[Pointer]:
    """Converting a vector costs as much as converting one number, so a tile's rows are converted first."""
    if rows[0].dtype is torch.float32:
        return rows
    staged = local(TILE, _STRETCH + lanes())
    for step in loop(0, steps, lanes()):
        for place, row in enumerate(rows):
            staged.at(place, step).store((row + step).load(steps - step))
    return [staged.at(place) for place in range(TILE)]


def _blocks_by_columns(panel: Panel, weight: Array, low: Expr, high: Expr, meanwhile: _Hook) -> _Blocks:
    """Steps that lie a whole row of the weight apart would evict each other from the cache, so they are copied.

    While the tiles multiply one run, they copy the next and prefetch the one after that.
    """
    sums, staged, depth = local_panel(BLOCK, panel.vectors), local(2, _STAGED_RUN, BLOCK), weight.shape[1]
    side, copied = Variable(0), Variable(0)

    def copy(first: Expr, start: Expr, step: Expr) -> None:
        for column in range(0, BLOCK, lanes()):
            part = (weight.at(first, start + step) + column).load(high - first - column)
            staged.at(side.get(), step, column).store(part)

    def copy_ahead(block: Expr, first: Expr, start: Expr, _: Expr) -> None:
        later = weight.at(*_after(first, start, _STAGED_RUN, depth))
        for _turn in range(_STEPS_PER_LINE * TILE // BLOCK):
            step = copied.get()
            with when(step < where(first < high, minimum(depth - start, _STAGED_RUN), 0)):
                for column in (*range(0, BLOCK, LINE // weight.dtype.itemsize), BLOCK - 1):
                    (later + weight.stride[1] * step + column).prefetch()
                    (weight.at(first, start + step + _COPY_AHEAD) + column).prefetch(level=1)
                copy(first, start, step)
                copied.set(step + 1)
        meanwhile(block)

    for first in loop(low, high, BLOCK):
        count = minimum(high - first, BLOCK)
        for start in loop(0, depth, _STAGED_RUN):
            steps, ready = minimum(depth - start, _STAGED_RUN), staged.part(side.get())
            for step in loop(copied.get(), steps):
                copy(first, start, step)
            side.set(1 - side.get())
            copied.set(0)
            hook = functools.partial(copy_ahead, first, *_after(first, start, _STAGED_RUN, depth))
            for tile in loop(0, count, TILE):
                rows = [ready.at(0, tile + row) for row in range(TILE)]
                add_tile(sums.after(tile), panel.after(start), rows, steps, start > 0, BLOCK, prefetch=hook)
        yield first, count, sums
