"""Bringing a wrapper to its steady state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tracer.cli.output import progress
from tracer.cli.samples import Inputs
from tracer.frontend.entry import PLAIN_HITS

# Two may record, the next run the recorded calls, and one more lets the backend choose its kernels.
WARM_CALLS = 2 + PLAIN_HITS + 1


def warm(name: str, call: Callable[..., Any], inputs: Inputs) -> None:
    with progress(f"warming up {name}") as advance:
        for done in range(WARM_CALLS):
            call(**inputs)
            advance((done + 1) / WARM_CALLS)
