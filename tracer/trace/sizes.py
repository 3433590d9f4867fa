"""The sizes of a call's results in terms of its arguments' sizes, so that they need not be read at run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tracer.trace import operators, unstated
from tracer.trace.ir import Call, Value
from tracer.trace.schemas import facts_of
from tracer.trace.size_arguments import Arguments, Rule, Unknown
from tracer.trace.size_arithmetic import Shape, SizeArithmetic, recorded
from tracer.trace.size_arithmetic import Size as Size
from tracer.trace.size_rules import RULES, fixed, pointwise, same


def infer_sizes(
    call: Call,
    sizes_of: Callable[[Value], Shape],
    assume_equal: Callable[[Value, Value], object],
    compute: Callable[[Any, Any, Any], Any],
    assume_at_most: Callable[[Any, Any], object] | None = None,
) -> list[Shape] | None:
    """The sizes of each tensor that `call` gives, or None if there is no rule for it.

    `assume_equal(a, b)` and `assume_at_most(a, b)` add a check of `a == b` or `a <= b`, which holds now.
    `compute(operator.add or operator.mul, a, b)` adds a step and returns its value. In the last two, one of `a` and `b`
    may be an int. Without `assume_at_most`, a slice by a run-time number is unknown, since it may be clamped, and so
    is a run-time number given to `view` or `expand` that is no size of the tensor itself, since it may be -1.
    """
    shapes = [value.tensor.shape for value in call.outputs() if value.tensor]
    rule = _rule_for(call)
    if not shapes or rule is None:
        return None
    kwargs = {unstated.USUAL_KEYWORDS.get(key, key): given for key, given in call.kwargs.items()}
    arithmetic = SizeArithmetic(assume_equal, compute, assume_at_most)
    try:
        found = rule(Arguments(call, kwargs, shapes, sizes_of, arithmetic))
    except Unknown:
        return None
    results = found if isinstance(found, list) else [found] * len(shapes)
    # A form of the call that its rule does not expect shows here.
    return results if len(results) == len(shapes) and all(map(_agrees, results, shapes)) else None


def _agrees(sizes: Shape, shape: tuple[int, ...]) -> bool:
    pairs = zip(sizes, shape, strict=False)
    return len(sizes) == len(shape) and all(size is None or recorded(size) == number for size, number in pairs)


def _rule_for(call: Call) -> Rule | None:
    if call.eager or operators.may_reshape(call):
        return None
    if call.target is getattr:
        return RULES.get(call.args[1]) if call.args[1] in unstated.VIEW_ATTRIBUTES else None
    facts = facts_of(call.target)
    if facts is None or not operators.sizes_ignore_values(call):
        return None
    if operators.is_in_place(facts.name):
        return same
    return pointwise if facts.is_pointwise else RULES.get(facts.name, fixed)
