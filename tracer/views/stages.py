"""Which stage in the history of a trace suits a view."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection

from tracer.objects import readers
from tracer.trace import Trace, operators, runtime, tidy, undo
from tracer.trace.ir import Call, Step, Value, calls_in, values_in

_ONLY_FOR_A_WRAPPER = (runtime.commit, runtime.require_unchanged, runtime.warn)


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


def for_another_process(trace: Trace, outside: Collection[Value]) -> tuple[Trace, bool]:
    """`trace` less what concerns only this process, and whether that includes edits to the objects in `outside`."""
    owners = {value for value in outside if not value.tensor}
    dropped: set[Step] = set()
    edits_outside = False
    for call in calls_in([*trace.steps, *trace.write_back]):
        if call.target in _ONLY_FOR_A_WRAPPER:
            dropped.add(call)
        elif call.args and type(call.args[0]) is Value and call.args[0] in owners:
            if only_edits_an_object(call):
                dropped.add(call)
                edits_outside = True
            elif call.target is readers.instance_dict:
                owners.update(call.outputs())
    needed, write_back = set(values_in(trace.result)), []
    for call in reversed(trace.write_back):  # What was built only to be stored outside goes too.
        if call not in dropped and (call.result is None or not needed.isdisjoint(call.outputs())):
            needed.update(call.inputs())
            write_back.append(call)
    steps = [_without_caller(step) for step in trace.steps if step not in dropped]
    return dataclasses.replace(trace, steps=steps, write_back=write_back[::-1]), edits_outside


def _without_caller(step: Step) -> Step:
    return dataclasses.replace(step, caller=None) if isinstance(step, Call) and step.caller else step
