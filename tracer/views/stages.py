"""Which stage in the history of a trace suits a view."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection

from tracer.trace import Trace, operators, runtime, tidy, undo
from tracer.trace.ir import Call, Step, Value, calls_in


def has_undo_log(trace: Trace) -> bool:
    return trace.made_by == undo.add_undo.__name__


def without_undo_log(trace: Trace) -> Trace:
    return trace.before if trace.before and has_undo_log(trace) else trace


def before_backend(trace: Trace) -> Trace:
    """The last stage that makes the user's own calls and no others."""
    recorded, *later = trace.history()
    stage = [recorded, *itertools.takewhile(lambda stage: hasattr(tidy, stage.made_by), later)][-1]
    # These guard a replay against other threads, and a view has no way to start the call afresh.
    rechecks = {
        call for call in calls_in([*stage.steps, *stage.write_back]) if call.target is runtime.require_unchanged
    }
    if not rechecks:
        return stage
    steps, write_back = (
        [s for s in stage.steps if s not in rechecks],
        [c for c in stage.write_back if c not in rechecks],
    )
    return dataclasses.replace(stage, steps=steps, write_back=write_back)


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
