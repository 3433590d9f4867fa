"""Sums, products, broadcasts and slices of sizes that may be known only at run time."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tracer.trace.ir import Value

# An int is the same on every replay, a value is a run-time int of the trace, and None is unknown.
Size = int | Value | None
Shape = tuple[Size, ...]


def as_size(given: object) -> Size:
    """An argument as an int or a run-time int; None if it is anything else."""
    if type(given) is int or (type(given) is Value and type(given.number) is int):
        return given
    return None


def recorded(size: int | Value) -> int:
    return int(size.number or 0) if isinstance(size, Value) else size


def best_known(sizes: Iterable[Size]) -> Size:
    """One of several sizes that are equal, or else the call raises."""
    return min(sizes, key=lambda size: 2 if size is None else isinstance(size, Value))


@dataclass(slots=True)
class SizeArithmetic:
    """Computes with sizes, and has the recorder add the steps and the checks that this takes."""

    assume_equal: Callable[[Value, Value], object]
    compute: Callable[[Any, Any, Any], Any]
    assume_at_most: Callable[[Any, Any], object] | None

    def add(self, a: Size, b: Size) -> Size:
        return self._apply(operator.add, 0, a, b)

    def subtract(self, a: Size, b: Size) -> Size:
        return 0 if a is b and a is not None else self.add(a, self.multiply(b, -1))

    def multiply(self, a: Size, b: Size) -> Size:
        return self._apply(operator.mul, 1, a, b)

    def product(self, sizes: Sequence[Size]) -> Size:
        if None in sizes:
            return None
        fixed = math.prod(size for size in sizes if type(size) is int)
        factors: list[Size] = [*(size for size in sizes if type(size) is Value), fixed]
        one: Size = 1
        return functools.reduce(self.multiply, factors, one)

    def _apply(self, function: Callable[[int, int], int], neutral: int, a: Size, b: Size) -> Size:
        if a is None or b is None:
            return None
        if type(a) is int and type(b) is int:
            return function(a, b)
        if a == neutral or b == neutral:
            return b if a == neutral else a
        return self.compute(function, a, b)

    def is_at_most(self, a: Size, b: Size) -> bool:
        """Whether `a <= b` on every replay, by a check if it holds now and needs one."""
        if a is None or b is None or recorded(a) > recorded(b):
            return False
        if a is b or (type(a) is int and type(b) is int):
            return True
        if self.assume_at_most:
            self.assume_at_most(a, b)
        return self.assume_at_most is not None

    def non_negative(self, size: Size, known: Shape) -> Size:
        """`size`, unless it may be negative, as one given to `view` may. Those in `known` are sizes of tensors."""
        return size if size in known or self.is_at_most(0, size) else None

    def broadcast(self, *shapes: Shape) -> Shape:
        rank = max(map(len, shapes))
        padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
        return tuple(map(self._broadcast_one, zip(*padded, strict=True)))

    def _broadcast_one(self, column: Shape) -> Size:
        sizes = list(dict.fromkeys(size for size in column if size != 1))
        if len(sizes) < 2:
            return sizes[0] if sizes else 1
        if type(best := best_known(sizes)) is int:
            return best
        values = [size for size in sizes if type(size) is Value and size.number != 1]
        if len(values) < len(sizes) or len({value.number for value in values}) > 1:
            return None
        for other in values[1:]:
            self.assume_equal(values[0], other)
        return values[0]

    def reshape(self, source: Shape, wanted: Shape) -> Shape:
        if -1 not in wanted:
            return tuple(self.non_negative(size, source) for size in wanted)
        # Any other negative size beside the -1 raises, and so does a 0, so factors may be cancelled.
        missing = self._quotient(source, [size for size in wanted if size != -1])
        return tuple(missing if size == -1 else size for size in wanted)

    def _quotient(self, source: Shape, divisors: list[Size]) -> Size:
        if None in source or None in divisors:
            return None
        above, below = (math.prod(size for size in sizes if type(size) is int) for sizes in (source, divisors))
        if not below or above % below:
            return None
        left, unmatched = [size for size in source if type(size) is Value], []
        for size in divisors:
            if type(size) is Value and size in left:
                left.remove(size)
            elif type(size) is Value:
                unmatched.append(size)
        if unmatched:
            # They are taken to stand for the first run of other sizes that has the same product now.
            wanted = math.prod(map(recorded, unmatched))
            runs = (slice(start, stop) for start, stop in itertools.combinations(range(len(left) + 1), 2))
            run = next((run for run in runs if math.prod(map(recorded, left[run])) == wanted), None)
            if run is None:
                return None
            a, b = self.product(left[run]), self.product(unmatched)
            assert type(a) is Value and type(b) is Value
            if a is not b:
                self.assume_equal(a, b)
            del left[run]
        return self.product([*left, above // below])

    def sliced(self, size: Size, part: slice) -> Size:
        """How many of `size` items a slice keeps."""
        bounds = part.start, part.stop, part.step
        if type(size) is int and all(bound is None or type(bound) is int for bound in bounds):
            return len(range(size)[part])
        if part.step not in (None, 1):
            return None
        if part.start in (None, 0) and part.stop is None:
            return size
        if size is None:
            return None
        if part.stop is None and type(part.start) is int and part.start < 0:
            return self._least(-part.start, size)
        start = 0 if part.start is None else self._position(as_size(part.start), size)
        stop = size if part.stop is None else self._position(as_size(part.stop), size)
        return self.subtract(stop, start) if start == 0 or self.is_at_most(start, stop) else None

    def _position(self, bound: Size, size: int | Value) -> Size:
        """A bound of a slice, counted from the front and clamped."""
        if type(bound) is int and bound < 0:
            return self.add(size, bound) if self.is_at_most(-bound, size) else None
        return 0 if bound == 0 else self._least(self.non_negative(bound, (size,)), size)

    def _least(self, a: Size, b: Size) -> Size:
        if self.is_at_most(a, b):
            return a
        return b if self.is_at_most(b, a) else None
