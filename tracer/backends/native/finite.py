"""Leaves NaN and infinity to torch. Where they end up depends on the order of a sum and on which terms it skips."""

from __future__ import annotations

import math

from tracer.backends.native.bridge import give_up
from tracer.backends.native.language import Expr, Index, emit, lanes, when
from tracer.backends.native.memory import first_lanes


def require_finite(value: Expr, count: Index | None = None) -> None:
    """In a stage: give up unless the first `count` lanes of `value` are finite."""
    spoilt = (abs(value) < math.inf).equals(False)
    if count is not None:
        spoilt &= first_lanes(count)
    with when(emit(f"i{lanes()}", f"bitcast {spoilt} to i{lanes()}").differs(0)):
        give_up()
