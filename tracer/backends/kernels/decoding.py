"""Attention for a few queries, where memory sets the pace.

Threads share chunks of the keys, and a last stage merges their results. Keys and values are copied to the new cache as
they are read, so each passes through memory once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tracer.backends.kernels import softmax, tiles
from tracer.backends.kernels.formulas import exp
from tracer.backends.kernels.softmax import Attention
from tracer.backends.native.finite import require_finite
from tracer.backends.native.language import (
    Expr,
    Variable,
    lanes,
    loop,
    maximum,
    minimum,
    multiply_add,
    spans,
    splat,
    when,
)
from tracer.backends.native.memory import LINE, Array, Pointer, finish_streams, local
from tracer.backends.native.operand import Operand
from tracer.backends.native.plan import Plan
from tracer.backends.native.shuffles import sums_of_lanes
from tracer.backends.native.threads import shared_loop

_CHUNK = 128  # Keys.
_KEYS_AT_ONCE = _VECTORS_AT_ONCE = 4
_AHEAD = 16  # Keys that are prefetched.


class Segment(NamedTuple):
    """Keys and values that lie together, and their place in the new cache if there is one."""

    key: Operand
    value: Operand
    copies: tuple[Operand, Operand] | None


class _Parts(NamedTuple):
    """For each [batch, head, query, chunk], the chunk's own largest score, and its sums relative to that."""

    largest: Any
    total: Any
    values: Any


def add_few_queries(plan: Plan, operands: Attention, segments: Sequence[Segment]) -> None:
    chunks, shape = [-(-segment.key.shape[2] // _CHUNK) for segment in segments], operands.query.shape
    sizes = 1, 1, shape[3]
    parts = _Parts(*(plan.temporary(torch.float32, *shape[:3], sum(chunks), size) for size in sizes))
    first_key = 0
    for number, (key, value, copies) in enumerate(segments):
        count = key.shape[2]
        own = operands._replace(key=key, value=value, mask=operands.mask and operands.mask.narrow(3, first_key, count))
        own_parts = _Parts(*(part.narrow(3, sum(chunks[:number]), chunks[number]) for part in parts))
        work = math.prod(shape) * (count + plan.processor.lanes)
        plan.add(few_queries, own, copies, own_parts, own.is_in_pairs(plan.processor), work=work, waits=number == 0)
        first_key += count
    plan.add(merge_chunks, parts, operands.out, work=0)


def few_queries(whole: Attention, copies: tuple[Array, Array] | None, parts: _Parts, in_pairs: bool) -> None:
    batches, shared_heads, keys, _ = whole.key.shape
    group, length, scores = whole.group_size(), whole.query.shape[2], local(_CHUNK).start
    for batch, shared, chunk in shared_loop(batches, shared_heads, parts.total.shape[3]):
        first = chunk * _CHUNK
        count = minimum(keys - first, _CHUNK)
        key_copy, value_copy = (copy.part(batch, shared) for copy in copies) if copies else (None, None)
        for reader in loop(0, group * length):
            head, query = shared * group + reader // length, reader % length
            one, place = whole.head(batch, head), (batch, head, query, chunk)
            _score(one.query.at(query), _Rows(one.key, key_copy, reader), first, count, scores, in_pairs)
            (row,) = softmax.exponentiate(one, [query], [scores], first, count)
            parts.largest.at(*place).store(row.largest)
            parts.total.at(*place).store(row.total)
            _mix_values(scores, _Rows(one.value, value_copy, reader), first, count, parts.values.at(*place))
    if copies:
        finish_streams()


class _Rows(NamedTuple):
    """A head's keys or values. The first query that reads them fetches them, and copies them if there is a `copy`."""

    source: Array
    copy: Array | None
    reader: Expr

    def fetch(self, start: Expr, stop: Expr) -> None:
        with when(self.reader.equals(0)):
            for row in loop(start, stop):
                for feature, count in spans(self.source.shape[1]):
                    (self.source.at(row + _AHEAD) + feature).prefetch(level=1)
                    if self.copy:
                        bits, target = (self.source.at(row) + feature).load_bits(count), self.copy.at(row) + feature
                        target.stream_bits(bits) if count is None else target.store_bits(bits, count)
        with when(self.reader.equals(1)):  # Memory would be idle, so the next chunk is fetched.
            for row in loop(start, stop):
                for feature in loop(0, self.source.shape[1], LINE // self.source.dtype.itemsize):
                    (self.source.at(row + _CHUNK) + feature).prefetch()


def _score(query: Pointer, keys: _Rows, first: Expr, count: Expr, scores: Pointer, in_pairs: bool) -> None:
    query, source = (query.as_words(), keys.source.as_words()) if in_pairs else (query, keys.source)
    multiply, products = tiles.multiply_pairs_add if in_pairs else multiply_add, local(lanes(), lanes())
    for start in loop(first, first + count, lanes()):
        keys.fetch(start, minimum(start + lanes(), first + count))
        for lane in loop(0, lanes(), _KEYS_AT_ONCE):
            rows = [source.at(minimum(start + lane + key, first + count - 1)) for key in range(_KEYS_AT_ONCE)]
            totals = [Variable(splat(0.0)) for _ in rows]
            for feature, valid in spans(source.shape[1]):
                part = (query + feature).load(valid)
                for row, total in zip(rows, totals, strict=True):
                    total.set(multiply(part, (row + feature).load(valid), total.get()))
            for key, total in enumerate(totals):
                products.at(lane + key).store(total.get())
        (scores + (start - first)).store(sums_of_lanes([products.at(lane).load() for lane in range(lanes())]))


def _mix_values(weights: Pointer, values: _Rows, first: Expr, count: Expr, out: Pointer) -> None:
    starts = range(0, _VECTORS_AT_ONCE * lanes(), lanes())
    for feature, valid in spans(values.source.shape[1], _VECTORS_AT_ONCE * lanes()):
        counts = [None if valid is None else valid - start for start in starts]
        totals = [Variable(splat(0.0)) for _ in starts]
        for run in loop(first, first + count, lanes()):
            stop, partials = minimum(run + lanes(), first + count), [Variable(splat(0.0)) for _ in starts]
            with when(feature.equals(0)):
                values.fetch(run, stop)
            for key in loop(run, stop):
                weight, row = (weights + (key - first)).broadcast(), values.source.at(key) + feature
                for start, width, partial in zip(starts, counts, partials, strict=True):
                    partial.set(multiply_add(weight, (row + start).load(width), partial.get()))
            for total, partial in zip(totals, partials, strict=True):
                total.set(total.get() + partial.get())
        for start, width, total in zip(starts, counts, totals, strict=True):
            (out + feature + start).store(total.get(), width)


def merge_chunks(parts: _Parts, out: Array) -> None:
    chunks = parts.total.shape[3]
    for place in shared_loop(*out.shape[:3]):
        largest = Variable(-math.inf)
        for chunk in loop(0, chunks):
            largest.set(maximum(largest.get(), parts.largest.at(*place, chunk).scalar()))
        shift = softmax.shift_for(largest.get())
        for feature in loop(0, out.shape[3], lanes()):
            count, total, mixed = out.shape[3] - feature, Variable(splat(0.0)), Variable(splat(0.0))
            for chunk in loop(0, chunks):
                weight = exp(parts.largest.at(*place, chunk).broadcast() - shift)
                total.set(multiply_add(weight, parts.total.at(*place, chunk).broadcast(), total.get()))
                mixed.set(multiply_add(weight, (parts.values.at(*place, chunk) + feature).load(count), mixed.get()))
            result = mixed.get() * softmax.reciprocal(total.get())
            require_finite(result)
            (out.at(*place) + feature).store(result, count)
