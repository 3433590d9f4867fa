"""Run-time numbers: ints and floats that write their arithmetic into the trace, and turn each look into a check.

They subclass torch's symbolic types only so that its argument parser lets them through to the mode.
"""

from __future__ import annotations

import functools
import math
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from tracer.trace.ir import Value

if TYPE_CHECKING:
    from tracer.record.tape import Tape

UNSAID = "\N{HORIZONTAL ELLIPSIS}"
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY: dict[str, Any] = {"neg": operator.neg, "abs": abs, "ceil": math.ceil, "floor": math.floor, "trunc": math.trunc}
_NEUTRAL: dict[Any, int] = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}
_PINNING = """
    index int float complex hash reduce_ex invert pos and rand or ror xor rxor lshift rlshift rshift rrshift
    """.split()


class Symbol:
    number: Any
    value: Value
    tape: Tape
    is_pinned: bool
    node = types.SimpleNamespace(is_nested_int=bool)  # `torch.broadcast_shapes` asks. It answers False.

    def pin(self) -> Any:
        """The plain number. From here on the trace holds for this number alone."""
        if not self.is_pinned and self.tape.is_listening:
            self.is_pinned = True
            self.tape.pin(self.value)
        return self.number

    def in_trace(self) -> Any:
        return self.number if self.is_pinned else self.value

    def __bool__(self) -> bool:
        return self != 0

    def __getattr__(self, name: str) -> Any:
        getattr(self.number, name)  # Asking for what no number has is no look at this one.
        return getattr(self.pin(), name)


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    symbols = [operand for operand in operands if is_symbol(operand)]
    tape = symbols[0].tape
    if not all(type(operand) in _OPERANDS for operand in operands):
        if any(isinstance(operand, torch.Tensor) for operand in operands):
            return NotImplemented
        if function in (operator.eq, operator.ne) and any(type(operand) in _UNEQUAL for operand in operands):
            return function is operator.ne
        return function(*(operand.pin() if is_symbol(operand) else operand for operand in operands))
    if function is operator.pow and is_symbol(operands[1]) and not (type(operands[0]) is float and operands[0] > 0):
        operands[1].pin()  # Its sign decides the type of the result.
    result = function(*map(plain, operands))
    if not tape.is_listening or all(symbol.is_pinned for symbol in symbols):
        return result
    if type(result) not in (int, float, bool):
        return function(*(operand.pin() if is_symbol(operand) else operand for operand in operands))
    in_trace = tuple(operand.in_trace() if is_symbol(operand) else operand for operand in operands)
    if type(result) is int and len(operands) == 2:
        first, second = in_trace
        if function is operator.sub and first is second:
            return 0
        if type(second) is int and second == _NEUTRAL.get(function):
            return operands[0]
    if type(result) is not bool:
        return tape.compute(function, in_trace, result)
    tape.compare(function, in_trace, result)
    if result == (function is operator.eq) and function in (operator.eq, operator.ne):
        for symbol in symbols:  # An int that equals a constant is that constant.
            symbol.is_pinned |= type(symbol) is SymbolicInt and sum(type(part) is Value for part in in_trace) == 1
    return result


def _methods() -> dict[str, Any]:
    def forward(function: Callable[..., Any]) -> Any:
        return lambda *operands: _apply(function, *operands)

    def reflected(function: Callable[..., Any]) -> Any:
        return lambda self, other: _apply(function, other, self)

    def pinning(name: str) -> Any:
        return lambda self, *others: getattr(self.pin(), name)(*(o.pin() if is_symbol(o) else o for o in others))

    def wording(pinned: Any) -> Any:
        def word(self: Symbol, *spec: str) -> str:
            is_free = self.tape.is_listening and not self.is_pinned
            return UNSAID if is_free and self.tape.leaves_out_text() else pinned(self, *spec)

        return word

    return {
        **{f"__{name}__": forward(getattr(operator, name)) for name in _ARITHMETIC + _COMPARISONS},
        **{f"__r{name}__": reflected(getattr(operator, name)) for name in _ARITHMETIC},
        **{f"__{name}__": forward(function) for name, function in _UNARY.items()},
        **{f"__{name}__": pinning(f"__{name}__") for name in _PINNING},
        **{f"__{name}__": wording(pinning(f"__{name}__")) for name in ("repr", "str", "format")},
        "__divmod__": lambda self, other: (self // other, self % other),
        "__rdivmod__": lambda self, other: (other // self, other % self),
        "__round__": lambda self, digits=None: _apply(round, self, *([] if digits is None else [digits])),
        "__complex__": lambda self: complex(self.pin()),
    }


def _pinned_attribute(name: str, symbol: Symbol) -> Any:
    return getattr(symbol.pin(), name)


def _symbol_class(plain_type: type, torch_type: type) -> Any:
    members = {name: method for name, method in _methods().items() if hasattr(plain_type, name)}
    # What torch's class adds would go looking for a symbolic node.
    for name in vars(torch_type).keys() - members.keys():
        if hasattr(plain_type, name) and not name.startswith("__"):
            members[name] = property(functools.partial(_pinned_attribute, name))
    members["__class__"] = property(lambda self: plain_type)  # For `isinstance`.
    return type(f"Symbolic{plain_type.__name__.title()}", (Symbol, torch_type), members)


SymbolicInt = _symbol_class(int, torch.SymInt)
SymbolicFloat = _symbol_class(float, torch.SymFloat)
_OPERANDS = (int, float, bool, SymbolicInt, SymbolicFloat)
_UNEQUAL = (type(None), str, tuple, list, type(...), slice)


def make_symbol(tape: Tape, value: Value) -> Any:
    symbol = object.__new__(SymbolicInt if type(value.number) is int else SymbolicFloat)
    vars(symbol).update(number=value.number, value=value, tape=tape, is_pinned=False)
    return symbol


def is_symbol(thing: Any) -> bool:
    return type(thing) is SymbolicInt or type(thing) is SymbolicFloat


def unwrapped(thing: Any) -> Any:
    """A symbol's number, without pinning it; anything else as it is."""
    return thing.number if is_symbol(thing) else thing


def plain(nest: Any) -> Any:
    """An argument with each symbol in it replaced by its number, without pinning any."""
    cls = type(nest)
    if cls is SymbolicInt or cls is SymbolicFloat:
        return nest.number
    if cls is tuple or cls is list or cls is torch.Size:
        return cls([plain(item) for item in nest])
    if cls is dict:
        return {key: plain(item) for key, item in nest.items()}
    return slice(plain(nest.start), plain(nest.stop), plain(nest.step)) if cls is slice else nest
