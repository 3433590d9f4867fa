"""Which stage in the history of a trace suits a view."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection

from tracer.trace import Trace, operators, tidy, undo
from tracer.trace.ir import Call, Step, Value


def has_undo_log(trace: Trace) -> bool:
    return trace.made_by == undo.add_undo.__name__


def without_undo_log(trace: Trace) -> Trace:
    return trace.before if trace.before and has_undo_log(trace) else trace


def before_backend(trace: Trace) -> Trace:
    """The last stage that makes the user's own calls and no others."""
    recorded, *later = trace.history()
    return [recorded, *itertools.takewhile(lambda stage: hasattr(tidy, stage.made_by), later)][-1]


def only_edits_an_object(step: Step) -> bool:
    return isinstance(step, Call) and not (step.result or step.writes or step.eager or operators.name_of(step))


def without_edits_to(trace: Trace, objects: Collection[Value]) -> Trace:
    """For another process, where these objects do not exist."""

    def is_kept(step: Step) -> bool:
        return not (only_edits_an_object(step) and any(owner in objects for owner in step.inputs()[:1]))

    steps, write_back = list(filter(is_kept, trace.steps)), list(filter(is_kept, trace.write_back))
    if (steps, write_back) == (trace.steps, trace.write_back):
        return trace
    return dataclasses.replace(trace, steps=steps, write_back=write_back)
