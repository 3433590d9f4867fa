"""A trace as a Python file that needs torch and the weights, but neither tracer nor the model."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from tracer import torch_private
from tracer.pretty import format_name, pformat
from tracer.trace import Trace, runtime
from tracer.trace.expressions import RESERVED, Expressions, is_identifier
from tracer.trace.names import Names
from tracer.trace.source import comment, describe
from tracer.views.deploy import standalone
from tracer.views.modes import modes_of
from tracer.views.stages import before_backend

_INDENT = "    "
_HELPERS = {  # Those of the runtime that need the rest of tracer have a stand-in.
    name: helper
    for module in (runtime, standalone)
    for name, helper in vars(module).items()
    if getattr(helper, "__module__", None) == module.__name__
}
_PREAMBLE = '''"""A trace saved by tracer. `load(weights)` returns the traced function.

`weights` maps each name in `NEEDS` to a tensor or other object, as `trace.weights()` does. The function checks the
dtypes and shapes of its inputs, and raises `Miss` if they take another path. Its other guards are only listed.
"""

from __future__ import annotations

import functools
import linecache
import math
import sys
import types
from typing import Any

import torch
import torch.nn.attention
import torch.nn.functional as F
'''


class Script:
    """Each global of the source is written as a constant, imported, copied in, or else expected among the weights."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace = before_backend(trace)
        self.source = source = trace.source
        self.weights: dict[str, Any] = {}
        self._helpers = ["check_weights", "check_input", "Miss"]
        self._names = names = Names([*RESERVED, source.name, *source.namespace, *source.names.values()])
        self._weights_name = names.fresh("weights")
        self._aliases: list[str] = []
        paths = {source.names[value]: value.hint for value in trace.state if value in source.names}
        self._bindings = [
            line
            for name, thing in source.namespace.items()
            if name != "__builtins__" and name not in RESERVED
            for line in self._bind(name, thing, paths.get(name, name))
        ]

    def text(self) -> str:
        check_weights, check_input = (self._alias(helper) for helper in self._helpers[:2])
        needs = self._names.fresh("NEEDS")
        definition, *body = (line.text for line in self.source.lines)
        write = Expressions()
        function = [
            *(f"@{write.callee(mode)}({write.listed(args)})" for mode, args in modes_of(self.trace)),
            definition,
            *(_INDENT + line for line in self._input_checks(check_input)),
            *body,
        ]
        load = [
            f"{check_weights}({self._weights_name}, {needs})",
            *self._bindings,
            "",
            *function,
            "",
            f"return {self.source.name}",
        ]
        parts = [
            _PREAMBLE + "\n" + "\n".join([f"{needs} = [", *map(_listed_weight, self.weights.items()), "]"]),
            *_sources_of(self._helpers),
            *self._aliases,
            "\n".join([f"def load({self._weights_name}):", *(line and _INDENT + line for line in load)]),
        ]
        return "\n\n\n".join(part.rstrip() for part in parts) + "\n"

    def _input_checks(self, check: str) -> Iterator[str]:
        for value in self.trace.inputs:
            name = self.source.names[value]
            if value.tensor:
                shown = value.tensor.shown_shape
                # Only an input of the whole trace has names for all the sizes that may vary.
                is_known = not value.tensor.varies or self.trace.guards is not None
                shape = [size if is_known and type(size) is int else None for size in shown]
                yield f"{check}({value.hint!r}, {name}, {value.tensor.dtype}, {shape})"
            elif name != value.hint:
                yield comment(f"{name} is {value.hint} {describe(value)}".rstrip())

    def _bind(self, name: str, thing: Any, path: str) -> list[str]:
        """The lines inside `load` that give `name` its meaning."""
        if helper := _helper_for(thing):
            self._helpers.append(helper)
            self._aliases += [f"{name} = {helper}"] * (name != helper)
            return []
        if text := _expression_for(thing):
            return [f"{name} = {text}"]
        member = f"[{thing.name!r}]" if _is_enum_member(thing) else ""
        if home := _import_path(type(thing) if member else thing):
            module, first, *rest = home
            line = f"from {module} import {first}" + f" as {name}" * (first != name)
            inner = "".join(f".{part}" for part in rest) + (member and f".__members__{member}")
            return [line, f"{name} = {name}{inner}"] if inner else [line]
        key = path
        while key in self.weights:
            key += "_"
        self.weights[key] = thing
        return [f"{name} = {self._weights_name}[{key!r}]"]

    def _alias(self, helper: str) -> str:
        """A name for `helper` that none of the trace's hides."""
        name = self._names.fresh(helper)
        self._aliases += [f"{name} = {helper}"] * (name != helper)
        return name


def _listed_weight(item: tuple[str, Any]) -> str:
    key, thing = item
    return f"{_INDENT}{key!r},  {comment(pformat(thing) if isinstance(thing, torch.Tensor) else format_name(thing))}"


def _helper_for(thing: Any) -> str | None:
    is_ours = isinstance(thing, type | types.FunctionType | types.MethodType) and thing.__module__.startswith("tracer.")
    return thing.__name__ if is_ours and thing.__name__ in _HELPERS else None


def _sources_of(helpers: list[str]) -> list[str]:
    """The source of these helpers, and of those that they call."""
    needed = dict.fromkeys(helpers, "")
    while waiting := [name for name, text in needed.items() if not text]:
        text = needed[waiting[0]] = inspect.getsource(_HELPERS[waiting[0]])
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Name) and node.id in _HELPERS:
                needed.setdefault(node.id, "")
    return list(needed.values())


def _expression_for(thing: Any) -> str | None:
    if type(thing) is torch.device:
        return f"torch.device({str(thing)!r})"
    if type(thing) is torch.Size:
        return repr(thing)
    if type(thing) is complex:
        return f"complex({str(thing)!r})"
    if isinstance(thing, torch_private.OPERATOR_TYPES):
        return f"torch.ops.{thing}" if all(map(is_identifier, str(thing).split("."))) else None
    if type(thing) in (types.NoneType, bool, int, float, str, bytes):
        write = Expressions()
        text = write.of(thing)
        return None if write.names.bound else text
    return None


def _is_enum_member(thing: Any) -> bool:
    """Of Python's enums, and of those that torch defines in C++."""
    members = getattr(type(thing), "__members__", None)
    return not isinstance(thing, type) and members is not None and thing.name in members


def _import_path(thing: Any) -> list[str] | None:
    """The module that holds a class or function, and the names that lead to it. A script's own cannot be imported."""
    if not isinstance(thing, type) and not inspect.isroutine(thing):
        return None
    owner = thing.__objclass__ if inspect.ismethoddescriptor(thing) and hasattr(thing, "__objclass__") else thing
    module, names = getattr(owner, "__module__", None), getattr(thing, "__qualname__", "").split(".")
    if module in (None, "__main__") or not all(map(is_identifier, [*str(module).split("."), *names])):
        return None
    found = functools.reduce(lambda holder, name: getattr(holder, name, None), names, sys.modules.get(str(module)))
    if found is not thing:  # It may be exported under another name than its own.
        members = getattr(sys.modules.get(str(module)), "__dict__", {})
        names = [name for name, member in members.items() if member is thing and is_identifier(name)][:1]
    return [str(module), *names] if names else None
