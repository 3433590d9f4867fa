"""From a recorded trace to the trace that runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tracer.trace import Trace

Backend = str | Callable[..., Any]


def check_backend(backend: Backend) -> None:
    """Raise a ValueError unless `backend` names one."""


def optimise(trace: Trace, backend: Backend) -> Trace:
    """`trace` as `backend` runs it. The inputs, checks and write-back keep their meaning."""
    return trace
