"""What the stages of attention share: their operands, and the softmax of rows of scores. Each lane has a key."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tracer.backends.kernels.formulas import exp
from tracer.backends.native.finite import require_finite
from tracer.backends.native.language import Expr, Variable, lanes, loop, maximum, minimum, splat, where
from tracer.backends.native.memory import Pointer, first_lanes
from tracer.backends.native.processor import Processor
from tracer.backends.native.shuffles import across_lanes, sum_of_lanes

_RUN = 16  # Vectors that are summed before they are added to the total, to keep the rounding error small.


class Attention(NamedTuple):
    """The operands of `softmax(query @ key.T * scale + mask) @ value`, each of [batch, head, position, feature].

    A planner fills it with operands, and a stage finds arrays in their place.
    """

    query: Any
    key: Any
    value: Any
    mask: Any
    out: Any
    scale: Any
    is_causal: bool

    def is_in_pairs(self, processor: Processor) -> bool:
        """For a planner: whether one instruction can multiply two features of a query and a key."""
        is_even = not any(number % 2 for number in (self.query.shape[3], self.query.stride[2], self.key.stride[2]))
        return is_even and processor.multiplies_pairs(self.query.dtype)

    def group_size(self) -> Expr:
        """How many heads of queries share a head of keys and values."""
        return self.query.shape[1] // self.key.shape[1]

    def head(self, batch: Expr, head: Expr) -> Attention:
        """The matrices of one head."""
        shared = head // self.group_size()
        query, mask, out = (array and array.part(batch, head) for array in (self.query, self.mask, self.out))
        return Attention(query, self.key.part(batch, shared), self.value.part(batch, shared), mask, out, *self[-2:])

    def keys_seen_by(self, query: Expr) -> Expr:
        return minimum(self.key.shape[0], query + 1) if self.is_causal else self.key.shape[0]

    def masked(self, score: Expr, query: Expr, first_key: Expr) -> Expr:
        count = self.keys_seen_by(query) - first_key
        if self.mask:
            mask = (self.mask.at(query) + first_key).load(count)
            score = where(mask.equals(0), -math.inf, score) if self.mask.dtype is torch.bool else score + mask
        return where(first_lanes(count), score, -math.inf)


class Row(NamedTuple):
    """What turns the exponentials of a query's scores into its softmax."""

    largest: Expr
    total: Expr


def exponentiate(
    one: Attention,
    queries: Sequence[Expr],
    scores: Sequence[Pointer],
    first_key: Expr | int,
    count: Expr,
    store: Callable[[Pointer, Expr, Expr], None] = lambda row, key, weight: (row + key).store(weight),
) -> list[Row]:
    """Replace each query's products with `count` keys by `exp(score - largest score)`, up to a whole vector."""
    largest, checksum = [Variable(splat(-math.inf)) for _ in queries], Variable(splat(0.0))
    for key in loop(0, count, lanes()):
        scaled = [(row + key).load() * one.scale for row in scores]
        checksum.set(checksum.get() + sum(scaled[1:], scaled[0]))
        for query, row, score, most in zip(queries, scores, scaled, largest, strict=True):
            score = one.masked(score, query, key + first_key)
            (row + key).store(score)
            most.set(maximum(most.get(), score))
    require_finite(checksum.get())
    tops = [across_lanes(maximum, most.get()) for most in largest]
    shifts, totals = [splat(shift_for(top)) for top in tops], [Variable(splat(0.0)) for _ in queries]
    for start in loop(0, count, _RUN * lanes()):
        partials = [Variable(splat(0.0)) for _ in queries]
        for key in loop(start, minimum(start + _RUN * lanes(), count), lanes()):
            for row, shift, partial in zip(scores, shifts, partials, strict=True):
                weight = exp((row + key).load() - shift)
                store(row, key, weight)
                partial.set(partial.get() + weight)
        for total, partial in zip(totals, partials, strict=True):
            total.set(total.get() + partial.get())
    return [Row(top, sum_of_lanes(total.get())) for top, total in zip(tops, totals, strict=True)]


def shift_for(largest: Expr) -> Expr:
    return where(largest.equals(-math.inf), 0.0, largest)


def reciprocal(total: Expr) -> Expr:
    """A query whose keys are all masked gives zeros."""
    return where(total.equals(0), 1.0, 1 / total)
