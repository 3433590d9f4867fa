"""One module's part of a trace, as a trace of its own."""

from __future__ import annotations

import dataclasses
import difflib

from tracer.trace import Trace
from tracer.trace.ir import Step, Value
from tracer.views.stages import without_undo_log

_MOST_SUGGESTED = 8


def pick(trace: Trace, path: str) -> Trace:
    if not isinstance(path, str):
        raise TypeError(f"submodule takes a path such as 'encoder.layer.0', not a {type(path).__name__}.")
    part = None
    for stage in without_undo_log(trace).history():
        steps = [step for step in stage.steps if f"{step.site.module}.".startswith(f"{path}.") or not path]
        if steps:  # A compiler's stage has no modules left.
            part = _cut(stage, path, steps, part)
    if part is None:
        raise LookupError(f"the trace of {trace.name} has no calls in {path!r}. {_suggestion(trace, path)}")
    return part


def _cut(trace: Trace, path: str, steps: list[Step], before: Trace | None) -> Trace:
    inside = set(steps)
    made = dict.fromkeys(value for step in steps for value in step.outputs())
    read = dict.fromkeys(value for step in steps for value in step.inputs() if value not in made)
    needed: set[Value] = {value for step in trace.steps if step not in inside for value in step.inputs()}
    needed.update(trace.outputs())
    results = tuple(value for value in made if value in needed)
    return dataclasses.replace(
        trace,
        name=path or trace.name,
        inputs=[value for value in read if value not in trace.state],
        state={value: trace.state[value] for value in read if value in trace.state},
        steps=steps,
        write_back=[],
        result=results[0] if len(results) == 1 else results,
        guards=None,
        before=before,
    )


def _suggestion(trace: Trace, wanted: str) -> str:
    modules = dict.fromkeys(step.site.module for step in trace.history()[0].steps if step.site.module)
    split = [module.split(".") for module in modules]
    paths = list(dict.fromkeys(".".join(parts[: end + 1]) for parts in split for end in range(len(parts))))
    if not paths:
        return "It calls no submodules."
    near = [path for path in paths if path.endswith(f".{wanted}")][:3] or difflib.get_close_matches(wanted, paths)
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    outermost = sorted(paths, key=lambda path: path.count("."))[:_MOST_SUGGESTED]
    return f"Its outermost modules are {', '.join(map(repr, outermost))}."
