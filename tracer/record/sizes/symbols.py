"""Run-time numbers and texts.

A symbol is an ordinary int, float or str that the recorder knows by its identity. No code can tell it from any other,
so the user's Python runs once, on real values. Arithmetic on symbols becomes steps, and any other look becomes a check.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import struct
from collections.abc import Callable
from typing import Any

from tracer.record.tape import Tape
from tracer.trace.ir import Call, Doubt, Value, doubt_of

SYMBOL_TYPES = frozenset((int, float, str))
# Python keeps one object for each of these.
SHARED_INTS = range(-5, next(number for number in itertools.count(257) if number + 0 is not number))
_NEUTRAL: dict[Any, int] = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}


def distinct_copy(plain: Any) -> Any:
    """An equal object that nothing else refers to. The empty text has none."""
    if type(plain) is float:
        return struct.unpack("d", struct.pack("d", plain))[0]
    if type(plain) is str:
        return "".join((plain, ""))
    if plain not in SHARED_INTS:
        return operator.neg(-plain)
    # Every way to make a small int gives the shared one, so a new int of one digit is overwritten.
    copy = operator.neg(1 << 20)
    sign_and_size = 1 if not plain else 8 if plain > 0 else 10  # As `lv_tag` in CPython's longintrepr.h.
    ctypes.c_size_t.from_address(id(copy) + object.__basicsize__).value = sign_and_size
    ctypes.c_uint32.from_address(id(copy) + int.__basicsize__).value = abs(plain)
    return copy


def shared_copy(thing: Any) -> Any:
    """`thing`, or for a small int the object that Python shares."""
    return thing + 0 if type(thing) is int and thing in SHARED_INTS else thing


class Symbols:
    """The symbols of one recording, each with its value in the trace."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.by_id: dict[int, Value] = {}  # Only those that are not pinned.
        self.on_pin: dict[Value, Callable[[], None]] = {}  # For inputs, which a guard can pin sooner than a check.
        self.sizes: set[Value] = set()  # Those among them that are sizes of tensors.
        self.addresses: dict[int, int] = {}  # What `id` gave, by the id of that int. No check could hold for one.
        self._objects: dict[Value, Any] = {}  # Kept alive, so that no id is reused.
        self._computed: dict[Any, Any] = {}
        self._early: set[Value] = set()  # Computed from inputs alone, so their checks can go ahead of any effect.

    def make(self, value: Value, plain: Any) -> Any:
        """The symbol for `value`, which is `plain` today."""
        if value not in self._objects:
            value.number = None if type(plain) is str else plain
            symbol = self._objects[value] = distinct_copy(plain)
            self.by_id[id(symbol)] = value
            if plain == "":
                self.pin(symbol)
        return self._objects[value]

    def in_trace(self, thing: Any) -> Any:
        return self.by_id.get(id(thing)) or shared_copy(thing)

    def is_free(self, value: Value) -> bool:
        return value not in self._objects or id(self._objects[value]) in self.by_id

    def pin(self, thing: Any, *, is_compared: bool = False) -> Any:
        """From here on, the trace holds only where a symbol has today's value."""
        if id(thing) in self.addresses:
            self.tape.refuse("it looks at the result of id(), which differs on each call", "Compare with `is`.")
        value = self.by_id.pop(id(thing), None)
        # Inside a module, the front end may want to split the call where a size is needed, so it has to be told.
        if value in self.on_pin and (is_compared or value not in self.sizes or len(self.tape.scopes) == 1):
            self.on_pin[value]()
        elif value is not None:
            self.tape.check(value, shared_copy(thing))
        return thing

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A pure function of numbers, any of which may be symbols."""
        if self.addresses and not self.addresses.keys().isdisjoint(map(id, operands)):
            self._pin_all(operands)
        if self.by_id.keys().isdisjoint(map(id, operands)):
            return function(*operands)
        try:
            result = function(*operands)
        except Exception:
            self._pin_all(operands)  # The exception is an answer like any other, and Python may handle it.
            raise
        in_trace = tuple(map(self.in_trace, operands))
        if type(result) is bool:
            self._compare(function, operands, in_trace, result)
            return result
        if type(result) not in (int, float):
            self._pin_all(operands)
            return result
        if type(result) is int and len(operands) == 2 and type(in_trace[1]) is int:
            if type(operands[0]) is int and in_trace[1] == _NEUTRAL.get(function):
                return operands[0]
        if type(result) is int and function is operator.sub and in_trace[0] is in_trace[1]:
            return 0
        return self.make(self.step(function, in_trace, result), result)

    def product(self, factors: Any) -> int:
        return functools.reduce(lambda total, factor: self.compute(operator.mul, factor, total), factors, 1)

    def step(self, function: Callable[..., Any], operands: tuple[Any, ...], result: Any) -> Value:
        """The value of a function of values and constants, which is `result` today."""
        key = function, *(operand if type(operand) in (Value, int) else repr(operand) for operand in operands)
        if key not in self._computed:
            value = Value("size" if type(result) is int else "number", number=result, doubt=doubt_of(operands))
            self.tape.add(Call(function, operands, result=value))
            self._computed[key] = value
            if all(each in self.on_pin or each in self._early for each in operands if type(each) is Value):
                self._early.add(value)
            if function in (operator.pow, pow):
                self._settle_type_of_power(value, *operands[:2])
        return self._computed[key]

    def assume(self, function: Callable[..., Any], *operands: Any, answer: bool = True) -> None:
        """Add a check that a comparison of values and constants has this answer."""
        key = function, *((type(operand), operand) for operand in operands)
        if key not in self._computed:
            self._computed[key] = answer
            self.tape.check(self.tape.read(function, *operands), answer)

    def settle_type(self, thing: Any) -> None:
        """Call it before Python looks at the type of what may be a symbol."""
        if (value := self.by_id.get(id(thing))) and Doubt.TYPE in value.doubt:
            self.tape.check(self.tape.read(type, value), type(thing))

    def _settle_type_of_power(self, value: Value, base: Any, exponent: Any) -> None:
        """A negative exponent makes a float of an int, and a negative base makes a complex number of a float."""
        if type(value.number) is int or all(type(getattr(n, "number", n)) in (int, bool) for n in (base, exponent)):
            if type(exponent) is Value:
                self.assume(operator.ge, exponent, 0, answer=type(value.number) is int)
        elif type(getattr(exponent, "number", exponent)) is float and (type(base) is Value or base < 0):
            if self.tape.effects and value not in self._early:  # A check would split the call, so it waits.
                value.doubt |= Doubt.TYPE
            else:
                self.tape.check(self.tape.read(type, value), float)

    def _compare(self, function: Any, operands: tuple[Any, ...], in_trace: tuple[Any, ...], answer: bool) -> None:
        are_ints = all(type(operand) is int for operand in operands)
        if are_ints and len(operands) == 2 and in_trace[0] is in_trace[1]:
            return
        is_equal = function in (operator.eq, operator.ne) and answer == (function is operator.eq)
        if are_ints and is_equal and not all(type(operand) is Value for operand in in_trace):
            for operand in operands:
                self.pin(operand, is_compared=True)
        else:
            self.assume(function, *in_trace, answer=answer)

    def _pin_all(self, operands: tuple[Any, ...]) -> None:
        for operand in operands:
            self.pin(operand)
