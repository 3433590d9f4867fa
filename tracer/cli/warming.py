"""Bringing a wrapper to its steady state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tracer.cli.output import progress
from tracer.cli.samples import Inputs
from tracer.frontend.entry import PLAIN_CALLS

WARM_CALLS = PLAIN_CALLS + 2  # The last of them run what the backend makes of the trace.


def warm(name: str, call: Callable[..., Any], inputs: Inputs) -> None:
    with progress(f"warming up {name}") as advance:
        for done in range(WARM_CALLS):
            call(**inputs)
            advance((done + 1) / WARM_CALLS)
