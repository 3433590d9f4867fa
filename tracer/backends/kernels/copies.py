"""A stage that copies an array of four dimensions whose rows are dense."""

from __future__ import annotations

import math

from tracer.backends.native.language import ceil_div, minimum, spans
from tracer.backends.native.memory import Array
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan
from tracer.backends.native.threads import shared_loop

_AT_ONCE = 4096  # Elements of a row. Threads share a longer one.


def add_copy(plan: Plan, source: Operand, out: Operand, waits: bool = False) -> None:
    """Unless it `waits`, `source` must not be a result of an earlier stage."""
    require(source.stride[3] == 1)
    plan.add(copy, source, out, work=math.prod(source.shape), waits=waits)


def copy(source: Array, out: Array) -> None:
    width = source.shape[3]
    for *place, chunk in shared_loop(*source.shape[:3], ceil_div(width, _AT_ONCE)):
        start = chunk * _AT_ONCE
        for column, count in spans(minimum(width - start, _AT_ONCE)):
            (out.at(*place) + start + column).store_bits((source.at(*place) + start + column).load_bits(count), count)
