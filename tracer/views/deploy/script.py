"""A trace as a Python file that needs torch and the weights, but neither tracer nor the model."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tracer import torch_private
from tracer.pretty import format_name, pformat
from tracer.trace import Trace, runtime
from tracer.trace.expressions import RESERVED, Expressions, is_identifier
from tracer.trace.names import Names
from tracer.trace.source import INDENT, comment, describe
from tracer.views.deploy import standalone
from tracer.views.modes import modes_of
from tracer.views.stages import before_backend, for_another_process

_HELPERS = {  # Those of the runtime that need the rest of tracer have a stand-in.
    name: helper
    for module in (runtime, standalone)
    for name, helper in vars(module).items()
    if getattr(helper, "__module__", None) == module.__name__
}
_DOCSTRING = '''"""A trace saved by tracer. `load(weights)` returns the traced function.

`weights` maps each name in `NEEDS` to a tensor or other object, as `trace.weights()` does. The function checks the
dtypes and shapes of its inputs, and raises `Miss` if they take another path. Its other guards are only listed.
"""'''
_STANDARD_MODULES = ("collections", "functools", "importlib", "json", "linecache", "math", "pathlib", "sys", "types")
_IMPORTS = """from __future__ import annotations

{standard}from typing import Any

import torch
import torch.nn.attention
import torch.nn.functional as F"""


class Script:
    """What the traces in one file share: the weights that they need, and the helpers that are copied in."""

    def __init__(self, helpers: list[str]) -> None:
        self.weights: dict[str, Any] = {}
        self.helpers = {helper: helper for helper in helpers}  # By the name that the file calls it by.
        self._keys: dict[int, str] = {}

    def key_for(self, thing: Any, path: str) -> str:
        if id(thing) not in self._keys:
            while path in self.weights or path == "__metadata__":
                path += "_"
            self.weights[path], self._keys[id(thing)] = thing, path
        return self._keys[id(thing)]

    def text(self, docstring: str, definitions: list[str]) -> str:
        aliases = [f"{name} = {helper}" for name, helper in self.helpers.items() if name != helper]
        body = "\n\n\n".join(part.rstrip() for part in (*definitions, *_sources_of([*self.helpers.values()]), *aliases))
        standard = "".join(f"import {module}\n" for module in _STANDARD_MODULES if f"{module}." in body)
        return f"{docstring}\n\n{_IMPORTS.format(standard=standard)}\n\n\n{body}\n"


class Loader:
    """The lines that define one trace's function.

    Each global of its source is written as a constant, imported, copied in, or else expected among the weights.
    """

    def __init__(self, trace: Trace, script: Script) -> None:
        self.trace, self.source, self.script = trace, trace.source, script
        source = trace.source
        self.names = Names([*RESERVED, source.name, *source.namespace, *source.names.values()])
        self.weights_name = self.names.fresh("weights")
        paths = {source.names[value]: value.hint for value in trace.state if value in source.names}
        self.bindings = [
            line
            for name, thing in source.namespace.items()
            if name != "__builtins__" and name not in RESERVED
            for line in self._bind(name, thing, paths.get(name, name))
        ]

    def function(self, preamble: Iterable[str] = ()) -> list[str]:
        definition, *body = (line.text for line in self.source.lines)
        write = Expressions()
        modes = [f"@{write.callee(mode)}({write.listed(args)})" for mode, args in modes_of(self.trace)]
        return [*modes, definition, *(INDENT + line for line in preamble), *body]

    def helper(self, helper: str) -> str:
        """A name for `helper` that none of the trace's hides."""
        name = self.names.fresh(helper)
        self.script.helpers[name] = helper
        return name

    def bind_class(self, name: str, cls: type) -> list[str] | None:
        """Lines that give `name` a class in another way than by importing it."""
        return None

    def add_weight(self, thing: Any, path: str) -> str:
        return self.script.key_for(thing, path)

    def _bind(self, name: str, thing: Any, path: str) -> list[str]:
        """The lines that give `name` its meaning."""
        if helper := _helper_for(thing):
            self.script.helpers[name] = helper
            return []
        if text := _expression_for(thing):
            return [f"{name} = {text}"]
        if isinstance(thing, type) and (lines := self.bind_class(name, thing)):
            return lines
        owner, member = thing, ""
        if _is_enum_member(thing):
            owner, member = type(thing), f".__members__[{thing.name!r}]"
        elif isinstance(thing, types.MethodType) and isinstance(thing.__self__, type) and is_identifier(thing.__name__):
            owner, member = thing.__self__, f".{thing.__name__}"
        if home := _import_path(owner):
            module, first, *rest = home
            line = f"from {module} import {first}" + f" as {name}" * (first != name)
            inner = "".join(f".{part}" for part in rest) + member
            return [line, f"{name} = {name}{inner}"] if inner else [line]
        return [f"{name} = {self.weights_name}[{self.add_weight(thing, path)!r}]"]


def weights_of(trace: Trace) -> dict[str, Any]:
    return Loader(for_another_process(before_backend(trace), ())[0], Script([])).script.weights


def script_of(trace: Trace) -> str:
    """The file for one trace, whose function takes the trace's inputs by position."""
    if trace.failure:
        raise ValueError(f"this trace ends in an error, so it cannot be saved: {trace.failure.error}")
    loader = Loader(for_another_process(before_backend(trace), ())[0], script := Script(["Miss"]))
    weights, needs = loader.weights_name, loader.names.fresh("NEEDS")
    body = [
        f"{loader.helper('check_weights')}({weights}, {needs})",
        *loader.bindings,
        "",
        *loader.function(_input_checks(loader.trace, loader.helper("check_input"))),
        "",
        f"return {loader.source.name}",
    ]
    listed = "\n".join([f"{needs} = [", *map(_listed_weight, script.weights.items()), "]"])
    return script.text(
        _DOCSTRING, [listed, "\n".join([f"def load({weights}):", *(line and INDENT + line for line in body)])]
    )


def _input_checks(trace: Trace, check: str) -> Iterator[str]:
    for value in trace.inputs:
        name = trace.source.names[value]
        if value.tensor:
            # Only an input of the whole trace has names for all the sizes that may vary.
            is_known = not value.tensor.varies or trace.guards is not None
            shape = [size if is_known and type(size) is int else None for size in value.tensor.shown_shape]
            yield f"{check}({value.hint!r}, {name}, {value.tensor.dtype}, {shape})"
        elif name != value.hint:
            yield comment(f"{name} is {value.hint} {describe(value)}".rstrip())


def _listed_weight(item: tuple[str, Any]) -> str:
    key, thing = item
    return f"{INDENT}{key!r},  {comment(pformat(thing) if isinstance(thing, torch.Tensor) else format_name(thing))}"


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
    if type(thing) in (types.NoneType, bool, int, float, str, bytes, tuple):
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
    if str(module).partition(".")[0] in ("None", "__main__", "tracer") or not all(
        map(is_identifier, [*str(module).split("."), *names])
    ):
        return None
    found = functools.reduce(lambda holder, name: getattr(holder, name, None), names, sys.modules.get(str(module)))
    if found is not thing:  # It may be exported under another name than its own.
        members = getattr(sys.modules.get(str(module)), "__dict__", {})
        names = [name for name, member in members.items() if member is thing and is_identifier(name)][:1]
    return [str(module), *names] if names else None
