"""From a recorded trace to the trace that runs. The passes are imported when a trace first needs them."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable
from typing import Any

import torch

from tracer.trace import Trace
from tracer.trace.ir import Call

Backend = str | Callable[..., Any]
Options = dict[str, Any]

_OWN = ("auto", "python")
_PRODUCTS = (torch.nn.functional.linear, torch.addmm)


def check_backend(backend: Backend, mode: str | None = None, options: Options | None = None) -> None:
    """Raise a ValueError unless `backend` names one that takes this `mode` or these `options`, and get it ready."""
    if backend in _OWN:
        if mode is not None or options is not None:
            raise ValueError(
                f"mode and options are for torch.compile's backends, and {backend!r} takes neither. "
                "Pass backend='inductor', or leave them out."
            )
        return
    names = [*_OWN, *torch.compiler.list_backends(exclude_tags=())]
    if not callable(backend) and backend not in names:
        nearest = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(str(backend), names, 1))
        raise ValueError(
            f"{backend!r} is not a backend.{nearest} Pass 'auto', 'python', a callable, "
            "or a name from torch.compiler.list_backends()."
        )
    if mode is not None and options is not None:
        raise ValueError("Pass mode or options, not both: a mode is a set of options.")
    if backend == "inductor":
        try:
            torch.compile(lambda: None, mode=mode, options=options)
        except RuntimeError as error:
            raise ValueError(f"Inductor does not take this mode or these options: {error}") from None
    _start_dynamo()


@functools.cache
def _start_dynamo() -> None:
    """Its first run patches `nn.Module`, which would fail the guards of a trace recorded before."""
    torch.compile(lambda: None, backend="eager")()


def while_recording(backend: Backend, call: Call) -> Call | None:
    """What `backend` runs in place of a call that is being recorded, if anything."""
    if backend != "auto" or call.target not in _PRODUCTS:
        return None
    from tracer.backends.passes import early

    return early.kernel_for(call)


def optimise(trace: Trace, backend: Backend, mode: str | None = None, options: Options | None = None) -> Trace:
    """`trace` as `backend` runs it. The inputs, checks and write-back keep their meaning."""
    if backend == "python":
        return trace
    if backend == "auto":
        from tracer.backends import default

        return default.optimise(trace)
    from tracer.backends import compilers

    return compilers.compile_stretches(trace, backend, mode, options)
