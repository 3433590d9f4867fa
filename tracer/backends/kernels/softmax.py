"""Stages for `softmax(query @ key.T * scale + mask) @ value`, on arrays of [batch, head, position, feature]."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from tracer.backends.kernels import tiles
from tracer.backends.kernels.formulas import exp
from tracer.backends.native.finite import require_finite
from tracer.backends.native.language import (
    Expr,
    Variable,
    as_expr,
    lane_numbers,
    lanes,
    loop,
    maximum,
    minimum,
    multiply_add,
    spans,
    splat,
    where,
)
from tracer.backends.native.memory import Array, Pointer, rounded
from tracer.backends.native.shuffles import across_lanes, sum_of_lanes, sums_of_lanes
from tracer.backends.native.threads import shared_loop, thread

_VECTORS_AT_ONCE = 4
_RUN = 64  # Terms that are summed before they are added to the total, to keep the rounding error small.


class Attention(NamedTuple):
    """The operands of attention. A planner fills it with operands, and a stage finds arrays in their place."""

    query: Any
    key: Any
    value: Any
    mask: Any
    out: Any
    scale: Any
    is_causal: bool

    def head(self, batch: Expr, head: Expr) -> Attention:
        """The matrices of one head. Groups of query heads share a head of keys and values."""
        shared = head // (self.query.shape[1] // self.key.shape[1])
        query, mask, out = (array and array.part(batch, head) for array in (self.query, self.mask, self.out))
        return Attention(query, self.key.part(batch, shared), self.value.part(batch, shared), mask, out, *self[-2:])

    def keys_seen_by(self, queries: Expr) -> Expr:
        return minimum(self.key.shape[0], queries) if self.is_causal else self.key.shape[0]

    def bias(self, mask: Expr) -> Expr:
        return where(mask.equals(0), -math.inf, 0.0) if self.mask.dtype is torch.bool else mask


def _exponentiate(scores: Pointer, stride: Expr | int, count: Expr, largest: Expr, dtype: torch.dtype) -> Expr:
    """Replace `count` vectors of scores with their weights, rounded as eager's are, and give their sum."""
    shift, total = where(largest.equals(-math.inf), 0.0, largest), Variable(splat(0.0))
    for first in loop(0, count, _RUN // 4):
        partial = Variable(splat(0.0))
        for place in loop(first, minimum(first + _RUN // 4, count)):
            weight = exp((scores + place * stride).load() - shift)
            (scores + place * stride).store(rounded(weight, dtype))
            partial.set(partial.get() + weight)
        total.set(total.get() + partial.get())
    return total.get()


def _reciprocal(total: Expr) -> Expr:
    """A query whose keys are all masked gives zeros."""
    return where(total.equals(0), 1.0, 1 / total)


def many_queries(whole: Attention, queries: Array, strips: Array, in_pairs: bool) -> None:
    """Each lane has a query, so a softmax runs down a panel and never across lanes."""
    batches, heads, length, _ = whole.query.shape
    for batch, head, number in shared_loop(batches, heads, tiles.count_panels(length)):
        one = whole.head(batch, head)
        first_vector, vectors = tiles.panel_extent(length, number)
        first_row = first_vector * lanes()
        packed, scores = (tiles.Panel(room.at(thread()), vectors) for room in (queries, strips))
        seen = one.keys_seen_by(first_row + vectors * lanes())
        query, key = one.query, Array(one.key.start, (seen, one.key.shape[1]), one.key.stride)
        if in_pairs:
            query, key = query.as_words(), key.as_words()
        tiles.pack_rows(query, first_row, packed)
        for first in loop(0, seen, tiles.BLOCK):
            count = minimum(seen - first, tiles.BLOCK)
            products = tiles.multiply_block(packed, key, first, count, in_pairs)
            for place in loop(0, count * vectors):
                score = products.at(0, place).load() * one.scale
                require_finite(score)
                scores.at(first, place).store(score)
        factors = tiles.local_panel(1, vectors)
        for vector in loop(0, vectors):
            _mask_panel(one, scores, vector, first_row + vector * lanes(), seen)
            largest = Variable(splat(-math.inf))
            for place in loop(0, seen):
                largest.set(maximum(largest.get(), scores.at(place, vector).load()))
            total = _exponentiate(scores.at(0, vector), vectors * lanes(), seen, largest.get(), one.out.dtype)
            factors.at(0, vector).store(_reciprocal(total))
        size = one.value.shape[1]
        values = Array(one.value.start, (size, seen), (1, one.value.stride[0]))
        for first, count, sums in tiles.multiply_blocks(scores, values, as_expr(0), size, False, False):
            for row, column, part in tiles.unpack_rows(sums, length - first_row, count):
                target = one.out.at(first_row + row) + first + column
                require_finite(part, count - column)
                target.store(part * (factors.start + row).broadcast(), count - column)


def _mask_panel(one: Attention, scores: tiles.Panel, vector: Expr, first_row: Expr, seen: Expr) -> None:
    if one.mask:
        for first in loop(0, seen, lanes()):
            for place, mask in enumerate(tiles.load_transposed(one.mask, first_row, first)):
                score = scores.at(first + place, vector)
                score.store(score.load() + one.bias(mask))
    if one.is_causal:
        for key in loop(first_row, seen):
            score = scores.at(key, vector)
            score.store(where(lane_numbers() < key - first_row, -math.inf, score.load()))


def few_queries(whole: Attention, strips: Array) -> None:
    """One query at a time, as in decoding. Each lane has a key."""
    batches, heads, length, size = whole.query.shape
    scores = strips.at(thread())
    for batch, head, row in shared_loop(batches, heads, length):
        one = whole.head(batch, head)
        seen, largest = one.keys_seen_by(row + 1), Variable(splat(-math.inf))
        for first in loop(0, seen, lanes()):
            totals = [Variable(splat(0.0)) for _ in range(lanes())]
            for feature, count in spans(size):
                query = (one.query.at(row) + feature).load(count)
                for lane, total in enumerate(totals):
                    key = (one.key.at(minimum(first + lane, seen - 1)) + feature).load(count)
                    total.set(multiply_add(query, key, total.get()))
            score = sums_of_lanes([total.get() for total in totals]) * one.scale
            require_finite(score)
            if one.mask:
                score += one.bias((one.mask.at(row) + first).load(seen - first))
            score = where(lane_numbers() < seen - first, score, -math.inf)
            (scores + first).store(score)
            largest.set(maximum(largest.get(), score))
        shift = splat(across_lanes(maximum, largest.get()))
        weights = _exponentiate(scores, lanes(), (seen + lanes() - 1) // lanes(), shift, one.out.dtype)
        _mix_values(one, row, scores, seen, _reciprocal(sum_of_lanes(weights)))


def _mix_values(one: Attention, row: Expr, weights: Pointer, seen: Expr, factor: Expr) -> None:
    size = one.value.shape[1]
    for feature, count in spans(size, _VECTORS_AT_ONCE * lanes()):
        starts = range(0, _VECTORS_AT_ONCE * lanes(), lanes())
        counts = [None if count is None else count - start for start in starts]
        totals = [Variable(splat(0.0)) for _ in starts]
        for first in loop(0, seen, _RUN):
            partials = [Variable(splat(0.0)) for _ in starts]
            for key in loop(first, minimum(first + _RUN, seen)):
                weight = (weights + key).broadcast()
                for start, valid, partial in zip(starts, counts, partials, strict=True):
                    partial.set(multiply_add(weight, (one.value.at(key) + feature + start).load(valid), partial.get()))
            for total, partial in zip(totals, partials, strict=True):
                total.set(total.get() + partial.get())
        for start, valid, total in zip(starts, counts, totals, strict=True):
            require_finite(total.get(), valid)
            (one.out.at(row) + feature + start).store(total.get() * factor, valid)
