"""Values, constants and calls as Python expressions. Users' text only ever appears through `repr`."""

from __future__ import annotations

import builtins
import keyword
import math
import operator
import types
from typing import Any, NamedTuple

import torch

from tracer import torch_private
from tracer.trace import operators, runtime
from tracer.trace.defaults import without_defaults
from tracer.trace.ir import Call, Value
from tracer.trace.names import Names

RESERVED = ("torch", "F", "math", *dir(builtins))
_BUILTIN_NAMES = {
    id(thing): name
    for name, thing in vars(builtins).items()
    if isinstance(thing, type | types.BuiltinFunctionType) and (thing.__module__, thing.__name__) == ("builtins", name)
}
_PLAIN = frozenset((types.NoneType, bool, str, bytes))
_TORCH_NAMED = frozenset((torch.dtype, torch.layout, torch.memory_format))
# Tensor methods that read better as operators, each with the special method that the operator runs.
_TENSOR_OPERATORS = {
    "add": ("{} + {}", "__add__"),
    "sub": ("{} - {}", "__sub__"),
    "mul": ("{} * {}", "__mul__"),
    "div": ("{} / {}", "__truediv__"),
    "matmul": ("{} @ {}", "__matmul__"),
    "neg": ("-{}", "__neg__"),
    "lt": ("{} < {}", "__lt__"),
    "le": ("{} <= {}", "__le__"),
    "gt": ("{} > {}", "__gt__"),
    "ge": ("{} >= {}", "__ge__"),
    "ne": ("{} != {}", "__ne__"),
    "__eq__": ("{} == {}", "__eq__"),
    "__and__": ("{} & {}", "__and__"),
    "__or__": ("{} | {}", "__or__"),
    "__invert__": ("~{}", "__invert__"),
    "__pow__": ("{} ** {}", "__pow__"),
    "__floordiv__": ("{} // {}", "__floordiv__"),
    "__rsub__": ("{1} - {0}", "__rsub__"),
    "__rdiv__": ("{1} / {0}", "__rtruediv__"),
    "__rpow__": ("{1} ** {0}", "__rpow__"),
}
# How loosely each operator binds. Bitwise ones get parentheses more often than Python needs, as people write them.
_NEGATION, _LOOSEST = 2, 7
_LOOSENESS = {
    "**": 1,
    **dict.fromkeys(("*", "/", "//", "%", "@"), 3),
    **dict.fromkeys(("+", "-"), 4),
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "is", "is not"), 6),
}
_OPPOSITES = ((operator.eq, "{} != {}"), (operator.ne, "{} == {}"), (operator.is_, "{} is not {}"))
_OPPOSITES_WITHOUT_NAN = (
    (operator.lt, "{} >= {}"),
    (operator.le, "{} > {}"),
    (operator.gt, "{} <= {}"),
    (operator.ge, "{} < {}"),
)


class Expression(NamedTuple):
    text: str
    looseness: int = 0  # Of its outermost operator; 0 if it has none.


def is_identifier(text: Any) -> bool:
    is_name = type(text) is str and text.isascii() and text.isidentifier()
    return is_name and not keyword.iskeyword(text) and text != "__debug__"


class Expressions:
    """Writes expressions, and collects the globals that they need."""

    def __init__(self, *, is_for_reading: bool = False) -> None:
        self.names = Names(RESERVED)
        self.text_of: dict[Value, str] = {}
        self.looseness: dict[Value, int] = {}  # Of the values whose text is an expression.
        self._is_for_reading = is_for_reading
        self._builtins: dict[str, Any] = {"__import__": __import__, "float": float, "slice": slice}
        self._modules: dict[str, Any] = {}
        self._callees: dict[int, str] = {}

    def namespace(self) -> dict[str, Any]:
        """The globals of the source. Its `torch` and `F` hold only what it uses, so later patches cannot reach it."""
        return {"__builtins__": self._builtins, **self._modules, **self.names.bound}

    def of(self, nest: Any) -> str:
        cls = type(nest)
        if cls is Value:
            return self.text_of[nest]
        if cls in _PLAIN or (cls is int and nest.bit_length() < 1000):
            return repr(nest)
        if cls is float:
            return repr(nest) if math.isfinite(nest) else f"float('{'-' * (math.copysign(1, nest) < 0)}{abs(nest)}')"
        if cls is tuple:
            return f"({self.listed(nest)}{',' * (len(nest) == 1)})"
        if cls is list:
            return f"[{self.listed(nest)}]"
        if cls is dict:
            return "{" + ", ".join(f"{self.of(key)}: {self.of(item)}" for key, item in nest.items()) + "}"
        if cls is slice:
            return f"slice({self.listed((nest.start, nest.stop, nest.step))})"
        if nest is ...:
            return "..."
        if cls in _TORCH_NAMED:
            return self._member("torch", str(nest).removeprefix("torch."), nest)
        if cls is torch.device:
            return self.names.bind(_DEVICES.setdefault(nest, nest), str(nest))
        if isinstance(nest, type | types.FunctionType | types.BuiltinFunctionType):
            return self.callee(nest)
        return self.names.bind(nest, f"{cls.__name__.lower()}_constant")

    def listed(self, items: Any) -> str:
        return ", ".join([self.of(item) for item in items])

    def operand(self, nest: Any, loosest: int = 0) -> str:
        """The text of `nest`, in parentheses if its own operator binds more loosely than `loosest`."""
        text = self.of(nest)
        looseness = self.looseness.get(nest, 0) if type(nest) is Value else _NEGATION * (text[0] == "-")
        return f"({text})" if looseness > loosest else text

    def inline(self, value: Value, expression: Expression) -> None:
        """Write `expression` wherever `value` is read."""
        self.text_of[value], self.looseness[value] = expression

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> str:
        parts = [self.of(item) for item in args]
        if all(map(is_identifier, kwargs)):
            parts += [f"{name}={self.of(item)}" for name, item in kwargs.items()]
        else:
            parts.append(f"**{self.of(kwargs)}")
        return ", ".join(parts)

    def callee(self, target: Any) -> str:
        if type(target) is Value:
            return self.text_of[target]
        text = self._callees.get(id(target))
        if text is None:
            home, name = operators.home_of(target)
            if home in operators.MODULES:
                text = self._member(home, name, target)
            elif id(target) in _BUILTIN_NAMES:
                text = _BUILTIN_NAMES[id(target)]
                self._builtins[text] = target
            else:
                hint = getattr(target, "__name__", None)
                hint = hint if type(hint) is str else type(target).__name__
                text = self.names.bind(target, torch_private.operator_name(target) or hint)
            self._callees[id(target)] = text
        return text

    def call(self, call: Call) -> Expression:
        """Without a result, the text may be a statement."""
        target, args, kwargs = call.target, call.args, call.kwargs
        if type(target) is types.BuiltinFunctionType:
            if target in operators.ARITHMETIC:
                return self._operator(operators.ARITHMETIC[target], args)
            if target is getattr and is_identifier(args[1]) and len(args) == 2:
                return Expression(f"{self.operand(args[0])}.{args[1]}")
            if target is setattr and is_identifier(args[1]):
                return Expression(f"{self.operand(args[0])}.{args[1]} = {self.of(args[2])}")
            if target is operator.setitem or target is operator.getitem:
                return Expression(self._item(*args))
        elif target is runtime.literal:
            return Expression(self.operand(args[0]))
        home, name = operators.home_of(target)
        args, kwargs = without_defaults(target, args, kwargs, by_schema=self._is_for_reading)
        if home != "Tensor" or not args or type(args[0]) is not Value or getattr(torch.Tensor, name) is not target:
            return Expression(f"{self.callee(target)}({self.arguments(args, kwargs)})")
        if any(type(operand) is Value and operand.has_own_methods for operand in args[:2]):
            return Expression(f"{self._member('torch', 'Tensor', torch.Tensor)}.{name}({self.arguments(args, kwargs)})")
        if name in ("__getitem__", "__setitem__"):
            return Expression(self._item(*args))
        if name in _TENSOR_OPERATORS and not kwargs:
            template, special = _TENSOR_OPERATORS[name]
            reflected = template.startswith("{1}") and type(args[1]) not in (int, float)
            unpatched = torch_private.is_torch_function(getattr(torch.Tensor, special))
            if len(args) == template.count("{") and unpatched and not reflected:
                return self._operator(template, args)
        return Expression(f"{self.operand(args[0])}.{name}({self.arguments(args[1:], kwargs)})")

    def condition(self, call: Call, expected: bool) -> Expression:
        """What is true if `call` gives `expected`."""
        if (operators.name_of(call) == "__bool__" and not call.args[0].has_own_methods) or call.target is bool:
            return self.truth_of(call.args[0], expected)
        if expected:
            return self.call(call)
        has_no_nan = all(type(item.number if type(item) is Value else item) is int for item in call.args)
        for target, template in (*_OPPOSITES, *_OPPOSITES_WITHOUT_NAN * has_no_nan):
            if call.target is target:
                return self._operator(template, call.args)
        text, looseness = self.call(call)
        return Expression(f"not ({text})" if looseness else f"not {text}", _LOOSEST)

    def truth_of(self, nest: Any, expected: bool) -> Expression:
        return Expression(self.of(nest) if expected else f"not {self.operand(nest)}", _LOOSEST)

    def _operator(self, template: str, args: tuple[Any, ...]) -> Expression:
        symbol = template.strip("{}01 ")
        if len(args) == 1:
            return Expression(template.format(self.operand(args[0])), _NEGATION if symbol in "-+~" else _LOOSEST)
        looseness = _LOOSENESS.get(symbol, _LOOSEST)
        tighter = looseness - 1 if symbol in _LOOSENESS else 0
        limits = [
            looseness if _NEGATION < looseness < _LOOSENESS["=="] else tighter,
            tighter,
        ]  # `a - b - c` needs none.
        if template.startswith("{1}"):
            limits.reverse()
        return Expression(template.format(*map(self.operand, args, limits)), looseness)

    def _item(self, owner: Any, index: Any, *assigned: Any) -> str:
        if type(index) is tuple and index:
            inside = ", ".join(map(self._index, index)) + "," * (len(index) == 1)
        else:
            inside = self._index(index)
        return " = ".join((f"{self.operand(owner)}[{inside}]", *map(self.of, assigned)))

    def _index(self, index: Any) -> str:
        if type(index) is not slice:
            return self.of(index)
        bounds = (index.start, index.stop) if index.step is None else (index.start, index.stop, index.step)
        return ":".join("" if bound is None else self.of(bound) for bound in bounds)

    def _member(self, home: str, name: str, thing: Any) -> str:
        holder = self._modules
        for part in home.split("."):
            if part not in holder:
                holder[part] = types.ModuleType(part)
            holder = vars(holder[part])
        holder[name] = thing
        return f"{home}.{name}"


_DEVICES: dict[torch.device, torch.device] = {}
