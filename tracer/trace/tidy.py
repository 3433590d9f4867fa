"""The passes that every trace goes through. They leave the calls that compute tensors as they are."""

from __future__ import annotations

from collections.abc import Callable

from tracer.trace import numbers, operators
from tracer.trace.ir import Call, Check, Step, Value, makes_a_node
from tracer.trace.trace import Trace

_MOST_HOISTED = 24  # Calls on tensors that may move with one check.


def drop_unused_numbers(trace: Trace) -> Trace:
    """Drop the size reads and the arithmetic that nothing uses and that cannot raise."""
    return trace.rewritten("drop_unused_numbers", needed_steps(trace, _is_silent))


def needed_steps(trace: Trace, is_silent: Callable[[Call], bool]) -> list[Step]:
    """The steps, less the silent calls whose results nothing reads."""
    needed = set(trace.outputs())
    kept: list[Step] = []
    for step in reversed(trace.steps):
        if isinstance(step, Check) or not needed.isdisjoint(step.outputs()) or not is_silent(step):
            needed.update(step.inputs())
            kept.append(step)
    return kept[::-1]


def _is_silent(call: Call) -> bool:
    if call.target is getattr:
        return call.args[1] == "shape"
    return numbers.cannot_raise(call)


def hoist_checks(trace: Trace) -> Trace:
    """Move to the front each check that follows from the arguments in a few calls, so that a miss wastes little."""
    needs: dict[Value, frozenset[Step]] = dict.fromkeys(trace.inputs, frozenset())
    early: set[Step] = set()
    for step in trace.steps:
        if type(step) is Call and not operators.is_pure(step):
            break
        inputs = step.inputs()
        if all(value in needs for value in inputs):
            chain = frozenset((step,)).union(*(needs[value] for value in inputs))
            if type(step) is Check:
                early |= chain
            elif len(chain) <= _MOST_HOISTED and not makes_a_node(step):  # Autograd's nodes keep their order.
                needs.update(dict.fromkeys(step.outputs(), chain))
    late = [step for step in trace.steps if step not in early]
    return trace.rewritten("hoist_checks", [step for step in trace.steps if step in early] + late)
