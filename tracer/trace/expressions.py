"""Values, constants and calls as Python expressions. Users' text only ever appears through `repr`."""

from __future__ import annotations

import builtins
import functools
import inspect
import keyword
import math
import operator
import types
from typing import Any

import torch

from tracer import torch_private
from tracer.trace import operators, runtime
from tracer.trace.ir import Call, Value
from tracer.trace.names import Names

_BUILTINS = (abs, delattr, float, getattr, len, round, setattr, slice, type)
RESERVED = ("torch", "F", "math", *(builtin.__name__ for builtin in _BUILTINS))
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


def is_identifier(text: Any) -> bool:
    return type(text) is str and text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


class Expressions:
    """Writes expressions, and collects the globals that they need."""

    def __init__(self) -> None:
        self.names = Names(RESERVED)
        self.text_of: dict[Value, str] = {}
        self.compound: set[Value] = set()  # Values whose text is an expression that needs parentheses as an operand.
        self._modules: dict[str, Any] = {}
        self._callees: dict[int, str] = {}

    def namespace(self) -> dict[str, Any]:
        """The globals of the source. Its `torch` and `F` hold only what it uses, so later patches cannot reach it."""
        return {"__builtins__": {f.__name__: f for f in (*_BUILTINS, __import__)}, **self._modules, **self.names.bound}

    def of(self, nest: Any) -> str:
        cls = type(nest)
        if cls is Value:
            return self.text_of[nest]
        if cls in _PLAIN or (cls is int and nest.bit_length() < 1000):
            return repr(nest)
        if cls is float:
            return repr(nest) if math.isfinite(nest) else f"float('{nest}')"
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

    def operand(self, nest: Any) -> str:
        text = self.of(nest)
        return f"({text})" if text[0] == "-" or (type(nest) is Value and nest in self.compound) else text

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
            elif any(target is builtin for builtin in _BUILTINS):
                text = target.__name__
            else:
                hint = getattr(target, "__name__", None)
                hint = hint if type(hint) is str else type(target).__name__
                shadows = getattr(builtins, hint, target) is not target
                text = self.names.bind(target, torch_private.operator_name(target) or hint + "_" * shadows)
            self._callees[id(target)] = text
        return text

    def call(self, call: Call) -> tuple[str, bool]:
        """The text of a call, and whether it is an operator. Without a result, the text may be a statement."""
        target, args, kwargs = call.target, call.args, call.kwargs
        if type(target) is types.BuiltinFunctionType:
            if target in operators.ARITHMETIC:
                return operators.ARITHMETIC[target].format(*map(self.operand, args)), True
            if target is getattr and is_identifier(args[1]):
                return f"{self.of(args[0])}.{args[1]}", False
            if target is setattr and is_identifier(args[1]):
                return f"{self.of(args[0])}.{args[1]} = {self.of(args[2])}", False
            if target is operator.setitem:
                return self._item(*args), False
        elif target is runtime.literal:
            return self.of(args[0]), False
        home, name = operators.home_of(target)
        if kwargs and home and type(target) is types.FunctionType:
            defaults = _defaults_of(target)  # Torch's Python functions hand the mode every parameter.
            kwargs = {key: item for key, item in kwargs.items() if not runtime.same(item, defaults.get(key, ...))}
        if home != "Tensor" or not args or type(args[0]) is not Value or getattr(torch.Tensor, name) is not target:
            return f"{self.callee(target)}({self.arguments(args, kwargs)})", False
        if name in ("__getitem__", "__setitem__"):
            return self._item(*args), False
        if name in _TENSOR_OPERATORS and not kwargs:
            template, special = _TENSOR_OPERATORS[name]
            reflected = template.startswith("{1}") and type(args[1]) not in (int, float)
            unpatched = torch_private.is_torch_function(getattr(torch.Tensor, special))
            if len(args) == template.count("{") and unpatched and not reflected:
                return template.format(*map(self.operand, args)), True
        return f"{self.of(args[0])}.{name}({self.arguments(args[1:], kwargs)})", False

    def _item(self, owner: Any, index: Any, *assigned: Any) -> str:
        if type(index) is tuple and index:
            inside = ", ".join(map(self._index, index)) + "," * (len(index) == 1)
        else:
            inside = self._index(index)
        return " = ".join((f"{self.of(owner)}[{inside}]", *map(self.of, assigned)))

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


@functools.cache
def _defaults_of(function: types.FunctionType) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


_DEVICES: dict[torch.device, torch.device] = {}
