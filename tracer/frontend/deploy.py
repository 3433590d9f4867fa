"""`save` and `export`, which take what a wrapper has traced out of the process."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

from tracer.frontend.api import explain, stats
from tracer.frontend.wrappers import jit_of
from tracer.record import contexts_between, read_settings
from tracer.views import Trace
from tracer.views.deploy.export import Arguments, export_trace
from tracer.views.deploy.flat import copy_of
from tracer.views.deploy.model import save_model
from tracer.views.dry_run import fits

_MOST_CALLS = 3  # A first call may only set things up.


def save(fast: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write every path that `fast` has traced as a Python file, and its weights as a safetensors file beside it.

    The file's `load()` returns the model as a function, and needs only torch.
    """
    file = Path(path)
    if file.suffix != ".py":
        raise ValueError(f"tracer.save writes a Python file, so its name must end in .py, unlike {str(file)!r}.")
    save_model(_current_traces(fast), file, overwrite=overwrite)


def _whole_traces(fast: Any) -> list[Trace]:
    return [Trace.of(entry.trace) for entry in jit_of(fast).entries(with_parts=False)]


def _current_traces(fast: Any) -> list[Trace]:
    """Those that hold for the model as it is now, newest first."""
    found = _whole_traces(fast)
    if not found:
        why = f"Its calls are not replayed whole.\n{explain(fast)}" if stats(fast).calls else "Call it first."
        raise ValueError(f"there is no trace to save. {why}")
    current = [trace for trace in reversed(found) if _state_holds(trace)]
    if not current:
        raise ValueError("the model has changed since it was traced. Call it again, and then save it.")
    if len({trace.settings.get("autocast") for trace in current}) > 1:
        raise ValueError(
            "it was traced under different autocast settings, and a saved model keeps one. "
            "Call tracer.reset on it, and trace it under the one to keep."
        )
    return current


def _state_holds(trace: Trace) -> bool:
    """The guards on weights also see torch's modes, so they are asked under those of the trace."""
    with contextlib.ExitStack() as modes:
        for context in contexts_between(read_settings(), trace.settings):
            modes.enter_context(context.target(*context.args))
        return trace.guards is not None and trace.guards.state_holds()


def export(fast: Any, /, *args: Any, **kwargs: Any) -> torch.export.ExportedProgram:
    """The trace that this call hits, with the sizes that have varied dynamic and its checks asserted at run time.

    If no trace fits, `fast` is first called on a copy of the arguments.
    """
    arguments = copy_of((args, kwargs))  # A trace may hold only for the very tensor, if the model has it too.
    return export_trace(trace_for(fast, arguments), arguments)


def trace_for(fast: Any, arguments: Arguments) -> Trace:
    """Of the traces that hold for this call, the newest in which most sizes may vary."""
    for calls_left in range(_MOST_CALLS, -1, -1):
        for trace in sorted(_whole_traces(fast), key=_count_varying_sizes)[::-1]:
            if fits(trace, *arguments):
                return trace
        if calls_left:
            args, kwargs = copy_of(arguments)
            fast(*args, **kwargs)
    raise ValueError(f"this call is not replayed as one trace, so it cannot be exported.\n{explain(fast)}")


def _count_varying_sizes(trace: Trace) -> int:
    return sum(sum(map(bool, value.tensor.size_names)) if value.tensor else 1 for value in trace.inputs)
