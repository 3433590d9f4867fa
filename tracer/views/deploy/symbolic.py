"""Running a trace under `torch.export`, where tensors have no values and sizes are symbols."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from tracer import torch_private
from tracer.trace import Trace, operators, runtime
from tracer.trace.checks import is_expected
from tracer.trace.interpreter import Interpreter
from tracer.trace.ir import Call, Check, Value, calls_in
from tracer.trace.source import origin_of

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def _truth(symbol: Any) -> Any:
    return symbol if isinstance(symbol, torch.SymBool) else symbol != 0


# Python's functions would fix a symbol at the value that it has in the example.
_ON_SYMBOLS: list[tuple[Any, Callable[..., Any]]] = [
    (int, torch.sym_int),
    (float, torch.sym_float),
    (min, torch.sym_min),
    (max, torch.sym_max),
    (operator.not_, lambda symbol: torch.sym_not(_truth(symbol))),
    (operator.truth, _truth),
    (bool, _truth),
    (type, lambda symbol: {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(symbol)]),
]
# Calls that give Python a tensor's values, each with a call that leaves the answer in a tensor.
_IN_A_TENSOR: dict[str, Callable[..., torch.Tensor]] = {
    "__bool__": torch.Tensor.bool,
    "is_nonzero": torch.Tensor.bool,
    "__int__": torch.Tensor.long,
    "__index__": torch.Tensor.long,
    "__float__": torch.Tensor.detach,
    "item": torch.Tensor.detach,
    "tolist": torch.Tensor.detach,
    "equal": lambda left, right: (left == right).all() if left.shape == right.shape else torch.tensor(False),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
_CONVERSIONS = ((bool, "__bool__"), (int, "__int__"), (float, "__float__"), (operator.index, "__index__"))


class Texts(Interpreter):
    """Notes, in a real run, each text that is made of numbers or tensors, as in `experts[f"expert_{index}"]`."""

    def __init__(self) -> None:
        super().__init__({})
        self.examples: dict[Value, Any] = {}  # The texts, and their operands as numbers and lists.

    def call(self, call: Call) -> None:
        super().call(call)
        if makes_text(call):
            for value in call.inputs() + call.outputs():
                found = self.variables[value]
                self.examples[value] = found.tolist() if isinstance(found, torch.Tensor) else found


def makes_text(call: Call) -> bool:
    has_template = call.target is operator.mod and type(call.args[0]) is str
    return has_template or any(call.target is function for function in (str, repr, ascii, format, str.format))


class SymbolicRun(Interpreter):
    """Turns each check into a boolean tensor, which it passes to `require` with a message.

    Checks on sizes become tensors too. Torch assumes that a dynamic size is at least 2, and would drop `seq > 1`.
    """

    def __init__(
        self, trace: Trace, variables: dict[Value, Any], texts: Texts, require: Callable[[torch.Tensor, str], None]
    ) -> None:
        super().__init__(variables)
        self._examples, self._require = texts.examples, require
        self._checks = {step.value: step for step in reversed(trace.steps) if isinstance(step, Check)}
        self._makers = {call.result: call for call in calls_in(trace.steps) if call.result in self._checks}
        self._operands: dict[Value, tuple[Any, ...]] = {}

    def call(self, call: Call) -> None:
        if call.result in self._examples and makes_text(call):
            return self._fix_text(call)
        if type(call.result) is Value and call.result in self._checks:
            self._operands[call.result] = self.read(call.args)
            if in_a_tensor := _IN_A_TENSOR.get(_value_read(call)):
                check = self._checks[call.result]
                self._require_tensor(in_a_tensor(*self.read(call.args), **self.read(call.kwargs)), check)
                self.variables[call.result] = check.expected
                return
        if operators.name_of(call) == "unbind":
            self._fix_count(call)
        try:
            super().call(call)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            remedy = "tracer.save keeps such a call as it is."
            raise ValueError(f"torch.export cannot follow the call at {origin_of(call)}: {cause} {remedy}") from error

    def _fix_text(self, call: Call) -> None:
        """A program has no texts, so it holds only while their operands are the example's."""
        for value in call.inputs():
            check = Check(value, self._examples[value], call.site)
            if value.tensor:
                self._require_tensor(self.variables[value], check)
            else:
                self._require_equal(self.variables[value], check.expected, check)
        self.variables.update((value, self._examples[value]) for value in call.outputs())

    def _fix_count(self, call: Call) -> None:
        """A loop over a tensor holds for as many rounds as it was traced with. Torch must know that beforehand."""
        tensor, dim = call.inputs()[0], operators.argument(call.args, call.kwargs, 1, "dim", 0)
        size = self.variables[tensor].size(dim) if type(dim) is int else None
        if tensor.tensor and isinstance(size, torch.SymInt) and torch_private.depends_on_values(size):
            self._require_equal(size, tensor.tensor.shape[dim], Check(tensor, None, call.site))

    def invoke(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is runtime.are_apart:  # Torch takes a program's inputs to share no memory.
            return True
        if args and isinstance(args[0], torch.Tensor):
            if target is runtime.has_form:  # Strides say nothing about values.
                return functools.reduce(operator.and_, map(operator.eq, args[0].shape, args[1]), True)
            if target is len or operators.home_of(target)[1] == "__len__":
                return args[0].size(0)
            if operators.home_of(target)[1].lstrip("_") == "grouped_mm" and _needs_products_by_group(args, kwargs):
                return _products_by_group(args[0], args[1], kwargs["offs"])
            if operators.home_of(target)[1] == "tolist":
                return _to_list(args[0])
            for builtin, name in _CONVERSIONS:
                if target is builtin or operators.home_of(target)[1] == name:
                    return _IN_A_TENSOR[name](args[0]).item()
        elif any(isinstance(item, _SYMBOLS) for item in args):
            target = next((symbolic for plain, symbolic in _ON_SYMBOLS if target is plain), target)
        return target(*args, **kwargs)

    def check(self, check: Check) -> None:
        maker, operands = self._makers.get(check.value), self._operands.get(check.value, ())
        found = self.variables[check.value]
        if maker and maker.target in _COMPARISONS and any(isinstance(item, _SYMBOLS) for item in operands):
            self._require_tensor(maker.target(*map(_as_tensor, operands)), check)
            if isinstance(found, torch.SymBool) and torch_private.depends_on_values(found):
                torch_private.assume(found if check.expected else torch.sym_not(found))
        elif isinstance(found, torch.Tensor):
            self._require_tensor(found.bool(), check)
            return
        elif not (maker and maker.target is operator.is_):  # Whether a call copied says nothing about values.
            self._require_equal(found, check.expected, check)
        self.variables[check.value] = check.expected

    def _require_equal(self, found: Any, expected: Any, check: Check) -> None:
        if isinstance(found, _SYMBOLS):
            found = _truth(found) if type(expected) is bool else found
            self._require(_as_tensor(found) == expected, _message(check))
            if torch_private.depends_on_values(found):
                torch_private.assume(found == expected)
        elif isinstance(found, tuple | list) and isinstance(expected, tuple | list) and len(found) == len(expected):
            for item, wanted in zip(found, expected, strict=True):
                self._require_equal(item, wanted, check)
        elif not is_expected(found, expected):
            raise ValueError(
                f"under torch.export, Python finds {found!r} instead of {expected!r} at {origin_of(check)}"
            )

    def _require_tensor(self, found: torch.Tensor, check: Check) -> None:
        expected = check.expected
        if type(expected) is list:
            expected = torch.tensor(expected, dtype=found.dtype, device=found.device)
            for size, wanted in zip(found.shape, expected.shape, strict=False):
                torch_private.assume(size == wanted)
        if type(expected) is bool:
            holds = found.bool() if expected else found.logical_not()
        else:
            holds = found == expected
        self._require(holds.all() if holds.dim() else holds, _message(check))


def _to_list(tensor: torch.Tensor) -> Any:
    return [_to_list(row) for row in tensor.unbind()] if tensor.dim() else tensor.item()


def _needs_products_by_group(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Torch computes a grouped product in any dtype, but can infer its shape only in bfloat16."""
    given = [name for name, item in kwargs.items() if item is not None]
    return [item.dim() for item in args] == [2, 3] and given == ["offs"] and args[0].dtype != torch.bfloat16


def _products_by_group(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    groups = (torch.arange(rows.size(0), device=rows.device)[:, None] >= ends).sum(1)
    products = rows.new_zeros(rows.size(0), weights.size(2))
    for group, weight in enumerate(weights.unbind()):
        places = (groups == group).nonzero()[:, 0]
        products.index_copy_(0, places, rows.index_select(0, places) @ weight)
    return products


def _value_read(call: Call) -> str:
    """The name of the method of a tensor that `call` uses, directly or through a builtin."""
    if not (call.args and type(call.args[0]) is Value and call.args[0].tensor):
        return ""
    return next((name for builtin, name in _CONVERSIONS if call.target is builtin), operators.name_of(call))


def _as_tensor(number: Any) -> Any:
    if not isinstance(number, _SYMBOLS):
        return number
    dtypes = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
    return torch.scalar_tensor(number, dtype=dtypes[type(number)])  # type: ignore[arg-type]


def _message(check: Check) -> str:
    return f"these inputs take another path than the exported one, at {origin_of(check)}"
