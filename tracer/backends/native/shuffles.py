"""Moving numbers across the lanes of vectors: sums and transposes."""

from __future__ import annotations

from collections.abc import Callable

from tracer.backends.native.language import Expr, emit, lanes, shuffle


def across_lanes(combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    """Reduce a vector to a scalar, in a fixed order."""
    half = lanes() // 2
    while half:
        vector = combine(vector, shuffle(vector, vector, [lane ^ half for lane in range(lanes())]))
        half //= 2
    return emit(vector.element, f"extractelement {vector}, i32 0")


def sum_of_lanes(vector: Expr) -> Expr:
    return across_lanes(Expr.__add__, vector)


def _exchange(first: Expr, second: Expr, size: int) -> tuple[Expr, Expr]:
    """Swap the odd runs of `size` lanes in `first` with the even ones in `second`."""
    count = lanes()
    low = [count + lane - size if lane & size else lane for lane in range(count)]
    high = [count + lane if lane & size else lane + size for lane in range(count)]
    return shuffle(first, second, low), shuffle(first, second, high)


def transpose(rows: list[Expr]) -> list[Expr]:
    """The columns of a square of vectors."""
    rows, size = list(rows), 1
    while size < lanes():
        for row in (row for row in range(lanes()) if not row & size):
            rows[row], rows[row + size] = _exchange(rows[row], rows[row + size], size)
        size *= 2
    return rows


def sums_of_lanes(rows: list[Expr]) -> Expr:
    """For a square of vectors, one vector with the sum of each."""
    size = 1
    while size < lanes():
        rows = [Expr.__add__(*_exchange(rows[row], rows[row + 1], size)) for row in range(0, len(rows), 2)]
        size *= 2
    return rows[0]
