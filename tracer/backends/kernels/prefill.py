"""Attention for many queries. A thread packs a head's keys and values once, and runs blocks of queries past them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tracer.backends.kernels import softmax, tiles
from tracer.backends.kernels.softmax import Attention
from tracer.backends.kernels.tiles import BLOCK, TILE, Panel
from tracer.backends.native.finite import require_finite
from tracer.backends.native.language import (
    BOOL,
    FLOAT,
    Expr,
    Variable,
    as_expr,
    call,
    ceil_div,
    constant,
    emit,
    lanes,
    loop,
    minimum,
    multiply_add,
    target,
    vector_of,
    when,
    where,
)
from tracer.backends.native.memory import LINE, Array, Pointer, local
from tracer.backends.native.operand import require
from tracer.backends.native.plan import Plan
from tracer.backends.native.threads import shared_loop, thread

_MOST_KEYS = 8192  # The scores of more would not stay in the cache, and torch's kernel is faster.


class _Room(NamedTuple):
    """Each thread's packed operands. With `in_pairs`, a word holds two features, or for values and scores two keys."""

    queries: Any  # [query, feature]
    keys: Any  # [panel, feature, key]
    values: Any  # [key, feature]
    scores: Any  # [query, key]


def add_many_queries(plan: Plan, operands: Attention) -> None:
    query, key, processor = operands.query, operands.key, plan.processor
    require(key.shape[2] <= _MOST_KEYS and not processor.has_matrix_unit(query.dtype))
    in_pairs = operands.is_in_pairs(processor)
    width, size = tiles.panel_width(processor), -(-query.shape[3] // processor.lanes) * processor.lanes
    panels = -(-key.shape[2] // width)
    # An odd number of lines to a row of scores keeps a tile's rows in different sets of the cache.
    shapes = (BLOCK, size), (panels, size, width), (key.shape[2], size), (BLOCK, (panels * width | 31) + 17)
    room = _Room(*(plan.temporary(torch.float32, plan.most_threads, *shape) for shape in shapes))
    plan.add(many_queries, operands, room, in_pairs, work=math.prod(query.shape) * (key.shape[2] + processor.lanes))


def many_queries(whole: Attention, rooms: _Room, in_pairs: bool) -> None:
    batches, heads, length, _ = whole.query.shape
    room, blocks, packed = _Room(*(array.part(thread()) for array in rooms)), ceil_div(length, BLOCK), Variable(-1)
    for batch, head, turn in shared_loop(batches, heads, blocks):
        one, shared = whole.head(batch, head), (batch * heads + head) // whole.group_size()
        with when(packed.get().differs(shared)):
            _pack_keys(one.key.as_words() if in_pairs else one.key, room.keys)
            _pack_values(one.value, room.values, in_pairs)
            packed.set(shared)
        # Early and late blocks take turns, so that threads get equal shares of a causal head.
        first = where((turn % 2).equals(0), turn // 2, blocks - 1 - turn // 2) * BLOCK
        block = _Block(one, whole.head(batch, head + 1), room, first, minimum(length - first, BLOCK), in_pairs)
        block.score()
        block.mix_values(block.exponentiate())


def _pack_keys(keys: Array, panels: Array) -> None:
    width = tiles.panel_width(target())
    for first in loop(0, keys.shape[0], width):
        vectors = ceil_div(minimum(keys.shape[0] - first, width), lanes())
        tiles.pack_rows(keys, first, Panel(panels.at(first // width), vectors, as_expr(width)))


def _pack_values(values: Array, packed: Array, in_pairs: bool) -> None:
    keys, size = values.shape
    for step in loop(0, ceil_div(keys, 1 + in_pairs)):
        for feature in loop(0, size, lanes()):
            vector = (values.at(step * (1 + in_pairs)) + feature).load(size - feature)
            if in_pairs:
                second = (values.at(2 * step + 1) + feature).load(where(2 * step + 1 < keys, size - feature, 0))
                vector = (vector.cast("bitcast", "i32") >> 16 | second.cast("bitcast", "i32")).cast("bitcast", FLOAT)
            (packed.at(step) + feature).store(vector)


def _store_in_pairs(row: Pointer, key: Expr, weight: Expr) -> None:
    """As bfloat16, to which eager rounds them too. They overwrite only scores that have been read."""
    halves = call(vector_of("bfloat"), "llvm.x86.avx512bf16.cvtneps2bf16.512", weight)
    (row + key // 2).store_bits(emit(vector_of("i16"), f"bitcast {halves} to {vector_of('i16')}"))


class _Block:
    """At most BLOCK queries of one head. Past the last, a tile's rows repeat it."""

    def __init__(
        self, one: Attention, upcoming: Attention, room: _Room, first: Expr, count: Expr, in_pairs: bool
    ) -> None:
        self.one, self.room, self.first, self.count, self.in_pairs = one, room, first, count, in_pairs
        self.multiply = tiles.multiply_pairs_add if in_pairs else multiply_add
        self.seen = one.keys_seen_by(first + count - 1)
        self.upcoming, self.fetched = upcoming, Variable(first)

    def prefetch(self, _: Expr) -> None:
        """One more of the same rows of the next head."""
        row, (query, key, value, _mask, out, *_options) = self.fetched.get(), self.upcoming
        with when(row < self.first + self.count):
            for feature in loop(0, out.shape[1], LINE // out.dtype.itemsize):
                for array in (query, key, value, out):
                    (array.at(row) + feature).prefetch()
            self.fetched.set(row + 1)

    def query(self, row: Expr) -> Expr:
        return self.first + minimum(row, self.count - 1)

    def each_tile(self) -> Iterator[tuple[Expr, Expr]]:
        """A tile's first row, and how many keys it sees."""
        for tile in loop(0, self.count, TILE):
            yield tile, self.one.keys_seen_by(self.query(tile + TILE - 1))

    def score(self) -> None:
        source = self.one.query.as_words() if self.in_pairs else self.one.query
        (queries, keys, _, scores), size, width = self.room, source.shape[1], tiles.panel_width(target())
        for row in loop(0, ceil_div(self.count, TILE) * TILE):
            for feature in loop(0, size, lanes()):
                (queries.at(row) + feature).store((source.at(self.query(row)) + feature).load(size - feature))
        for key in loop(0, self.seen, width):
            for tile, seen in self.each_tile():
                vectors = ceil_div(minimum(seen - key, width), lanes())
                panel = Panel(keys.at(key // width), vectors, as_expr(width))
                sums = Panel(scores.at(tile) + key, vectors, scores.stride[0])
                rows = [queries.at(tile + row) for row in range(TILE)]
                tiles.add_tile(sums, panel, rows, size, constant(0, BOOL), 1, self.multiply, self.prefetch)

    def exponentiate(self) -> Array:
        """Gives each row's factor."""
        factors, options = local(BLOCK), {"store": _store_in_pairs} if self.in_pairs else {}
        for tile, seen in self.each_tile():
            queries = [self.query(tile + row) for row in range(TILE)]
            scores = [self.room.scores.at(tile + row) for row in range(TILE)]
            for row, found in enumerate(softmax.exponentiate(self.one, queries, scores, 0, seen, **options)):
                factors.at(tile + row).store(softmax.reciprocal(found.total))
        return factors

    def mix_values(self, factors: Array) -> None:
        (_, _, values, weights), size, keys_per_step = self.room, self.one.out.shape[1], 1 + self.in_pairs
        for number in loop(0, tiles.count_panels(size)):
            first_vector, vectors = tiles.panel_extent(size, number)
            sums = tiles.local_panel(BLOCK, vectors)
            panel = Panel(values.start + first_vector * lanes(), vectors, values.stride[0])
            for start in loop(0, ceil_div(self.seen, keys_per_step), tiles.RUN):
                for tile, seen in self.each_tile():
                    steps = minimum(ceil_div(seen, keys_per_step) - start, tiles.RUN)
                    rows = [weights.at(tile + row) + start for row in range(TILE)]
                    tiles.add_tile(
                        sums.after(tile), panel.after(start), rows, steps, start > 0, 1, self.multiply, self.prefetch
                    )
            for vector in loop(0, vectors):
                feature = (first_vector + vector) * lanes()
                for row in loop(0, self.count):
                    result = sums.at(row, vector).load() * factors.at(row).broadcast()
                    require_finite(result)
                    (self.one.out.at(self.first + row) + feature).store(result, size - feature)
