"""From a recorded trace to the trace that runs. The passes are imported when a trace first needs them."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable
from typing import Any

import torch

from tracer.trace import Trace

Backend = str | Callable[..., Any]

_OWN = ("auto", "python")


def check_backend(backend: Backend) -> None:
    """Raise a ValueError unless `backend` names one, and get it ready."""
    if backend in _OWN:
        return
    names = [*_OWN, *torch.compiler.list_backends(exclude_tags=())]
    if not callable(backend) and backend not in names:
        nearest = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(str(backend), names, 1))
        raise ValueError(
            f"{backend!r} is not a backend.{nearest} Pass 'auto', 'python', a callable, "
            "or a name from torch.compiler.list_backends()."
        )
    _start_dynamo()


@functools.cache
def _start_dynamo() -> None:
    """Its first run patches `nn.Module`, which would fail the guards of a trace recorded before."""
    torch.compile(lambda: None, backend="eager")()


def optimise(trace: Trace, backend: Backend) -> Trace:
    """`trace` as `backend` runs it. The inputs, checks and write-back keep their meaning."""
    if backend == "python":
        return trace
    if backend == "auto":
        from tracer.backends import default

        return default.optimise(trace)
    from tracer.backends import compilers

    return compilers.compile_stretches(trace, backend)
