"""The pure functions of Python numbers that a trace may call."""

from __future__ import annotations

import math
import operator
import types
from typing import Any

from tracer.trace.ir import Call, Value

# Arithmetic with its spelling. Operators are parenthesised by the printer.
ARITHMETIC: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}",
    operator.mod: "{} % {}",
    operator.pow: "{} ** {}",
    operator.neg: "-{}",
    operator.pos: "+{}",
    operator.invert: "~{}",
    operator.not_: "not {}",
    operator.and_: "{} & {}",
    operator.or_: "{} | {}",
    operator.xor: "{} ^ {}",
    operator.lshift: "{} << {}",
    operator.rshift: "{} >> {}",
    operator.eq: "{} == {}",
    operator.ne: "{} != {}",
    operator.lt: "{} < {}",
    operator.le: "{} <= {}",
    operator.gt: "{} > {}",
    operator.ge: "{} >= {}",
    operator.is_: "{} is {}",
    operator.is_not: "{} is not {}",
}
_MATH = [
    function
    for function in vars(math).values()
    if type(function) is types.BuiltinFunctionType and function not in (math.frexp, math.modf)  # These give pairs.
]
NUMBER_FUNCTIONS = frozenset(
    (*ARITHMETIC, *_MATH, abs, round, pow, min, max, int, float, bool, operator.abs, operator.index, operator.truth)
)

_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_SAFE_ON_REALS = frozenset(
    (*_COMPARISONS, operator.neg, operator.pos, operator.not_, operator.truth, abs, min, max, bool)
)
# Mixing the two kinds converts the int, which may overflow.
_SAFE_ON_ONE_KIND = frozenset((operator.add, operator.sub, operator.mul))
_SAFE_ON_INTS = frozenset((operator.and_, operator.or_, operator.xor, operator.index, int))


def is_arithmetic(call: Call) -> bool:
    """Whether `call` is one of NUMBER_FUNCTIONS."""
    cls = type(call.target)
    return (cls is types.BuiltinFunctionType or cls is type) and call.target in NUMBER_FUNCTIONS


def cannot_raise(call: Call) -> bool:
    """Whether `call` is arithmetic that succeeds for all numbers of the types that it was recorded with."""
    if not is_arithmetic(call) or call.kwargs:
        return False
    target = call.target
    if target is operator.is_ or target is operator.is_not:
        return True
    kinds = {type(operand.number if type(operand) is Value else operand) for operand in call.args}
    if not kinds <= {bool, int, float}:
        return False
    if target in _SAFE_ON_REALS:
        return True
    if target in _SAFE_ON_ONE_KIND:
        return float not in kinds or not any(type(each) is Value and type(each.number) is int for each in call.args)
    if target is operator.floordiv or target is operator.mod:
        return type(call.args[1]) is int and call.args[1] != 0
    return target in _SAFE_ON_INTS and float not in kinds
