"""Bringing a wrapper to its steady state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tracer.cli.output import progress
from tracer.cli.samples import Inputs

WARM_CALLS = 4  # The first may set things up, and the first hit runs the backend's passes.


def warm(name: str, call: Callable[..., Any], inputs: Inputs) -> None:
    with progress(f"warming up {name}") as advance:
        for done in range(WARM_CALLS):
            call(**inputs)
            advance((done + 1) / WARM_CALLS)
