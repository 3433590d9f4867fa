"""The trace of a call that raised."""

from __future__ import annotations

import dataclasses
import traceback
from typing import Any

import torch

from tracer.pretty import pformat
from tracer.trace.graph import Failure
from tracer.trace.ir import Step, Value
from tracer.trace.source import describe
from tracer.trace.trace import Trace


def failed_trace(trace: Trace, error: BaseException, step: Step | None = None) -> Trace:
    """`trace` up to the step that raised `error`, which it shows along with that step's operands.

    If `trace.function` raised, the step and its operands are read from the traceback, so call this before trimming
    that. Otherwise pass the `step`, which is added if `trace` lacks it. With neither, the error follows the last step.
    """
    found: dict[Value, Any] = {}
    if step is None:
        step, found = _from_traceback(trace, error)
    steps = [*trace.steps, *trace.write_back]
    if step is not None:
        steps = [*steps[: steps.index(step) if step in steps else None], step]
    operands = {value: _describe(value, found) for value in (step.inputs() if step else ())}
    message = "".join(traceback.format_exception_only(error)).strip()
    failure = Failure(message, step, {value: text for value, text in operands.items() if text})
    return dataclasses.replace(trace, steps=steps, write_back=[], result=None, failure=failure)


def _from_traceback(trace: Trace, error: BaseException) -> tuple[Step | None, dict[Value, Any]]:
    """The step that `trace.function` was at, and the values that were alive."""
    function = vars(trace).get("function")  # One that was never compiled has not raised.
    for frame, line in traceback.walk_tb(error.__traceback__):
        if function and frame.f_code is function.__code__:
            variables = {**frame.f_globals, **frame.f_locals}
            alive = {value: variables[name] for value, name in trace.source.names.items() if name in variables}
            return trace.source.lines[line - 1].step, alive
    return None, {}


def _describe(value: Value, found: dict[Value, Any]) -> str:
    if isinstance(found.get(value), torch.Tensor | int | float):
        return pformat(found[value])
    if value.tensor:
        return describe(Value(value.hint, value.tensor._replace(size_names=())))
    return "" if value.number is None or found else repr(value.number)
