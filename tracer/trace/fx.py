"""A trace as a `torch.fx.GraphModule`."""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tracer import torch_private
from tracer.trace import operators, runtime
from tracer.trace.graph import Graph
from tracer.trace.ir import Call, Check, Context, Step, Value
from tracer.trace.names import Names, shorten_paths

_LITERALS = frozenset(
    (types.NoneType, types.EllipsisType, bool, int, float, str, torch.dtype, torch.device, torch.memory_format)
)
_OPERATORS: dict[str, Callable[..., Any]] = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


def to_fx(trace: Graph) -> fx.GraphModule:
    """A module that takes `trace.inputs` by position and shares the trace's weights.

    It checks none of the guards, and raises `Miss` where a check of the trace fails.
    """
    if trace.made_by == "add_undo" and trace.before:  # The log is the front end's affair.
        trace = trace.before
    return _Builder(trace).module()


@fx.has_side_effect
def check(found: Any, expected: Any, where: str) -> None:
    if not runtime.same(found, expected):
        raise runtime.Miss(f"the trace holds only if {where} finds {expected!r}", found)


@fx.has_side_effect
def call_within(contexts: tuple[Context, ...], target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Each call enters its own contexts, so that an exception leaves none of them open."""
    with contextlib.ExitStack() as stack:
        for manager, arguments in contexts:
            stack.enter_context(manager(*arguments))
        return target(*args, **kwargs)


@fx.has_side_effect
def call(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For what FX could not name in its source, or would take for dead code."""
    return target(*args, **kwargs)


class _Builder:
    def __init__(self, trace: Graph) -> None:
        self.trace, self.graph, self.root = trace, fx.Graph(), torch.nn.Module()
        self.names = Names((*dir(fx.GraphModule), *vars(self.root), "self", "meta", "torch"))
        self.nodes: dict[Value, fx.Node] = {}
        self.constants: dict[int, fx.Node] = {}
        self.short = shorten_paths(value.hint for value in (*trace.inputs, *trace.state))

    def module(self) -> fx.GraphModule:
        for value in self.trace.inputs:
            node = self.nodes[value] = self.graph.placeholder(self.names.fresh(self.short[value.hint]))
            node.target = node.name  # FX steps around the names of builtins only in the latter.
        for step in (*self.trace.steps, *self.trace.write_back):
            self._add(step)
        self.graph.output(self._argument(self.trace.result))
        return fx.GraphModule(self.root, self.graph, class_name=Names().fresh(self.trace.name))

    def _add(self, step: Step) -> None:
        if isinstance(step, Check):
            self.graph.call_function(check, self._argument((step.value, step.expected, str(step.site))))
            return
        node = self._call(step)
        if type(step.result) is Value:
            self.nodes[step.result] = node
        elif type(step.result) is tuple:
            for index, value in enumerate(step.result):
                if value:
                    self.nodes[value] = self.graph.call_function(operator.getitem, (node, index))

    def _call(self, step: Call) -> fx.Node:
        target: Any = step.target
        args, kwargs = self._argument(step.args), self._argument(step.kwargs)
        home, name = operators.home_of(target)
        if step.contexts:
            head = self._constant(step.contexts, "contexts"), self._argument(target)
            return self.graph.call_function(call_within, (*head, *args), kwargs)
        if home == "Tensor" and args and type(args[0]) is fx.Node:
            if name in _OPERATORS:
                return self.graph.call_function(_OPERATORS[name], args, kwargs)
            return self.graph.call_method(name, args, kwargs)
        is_named = home in operators.MODULES or torch_private.operator_name(target) or operators.is_arithmetic(step)
        if is_named or step.target is len or (step.target is getattr and args[1].isidentifier()):
            return self.graph.call_function(target, args, kwargs)
        return self.graph.call_function(call, (self._argument(target), *args), kwargs)

    def _argument(self, nest: Any) -> Any:
        cls = type(nest)
        if cls is Value:
            if nest not in self.nodes:
                self.nodes[nest] = self._constant(self.trace.state[nest], self.short[nest.hint])
            return self.nodes[nest]
        if cls is tuple or cls is list:
            return cls(map(self._argument, nest))
        if cls is dict:
            return {self._argument(key): self._argument(item) for key, item in nest.items()}
        if cls is slice:
            return slice(*self._argument((nest.start, nest.stop, nest.step)))
        return nest if cls in _LITERALS else self._constant(nest)

    def _constant(self, thing: Any, hint: str = "") -> fx.Node:
        if id(thing) not in self.constants:
            shown = getattr(thing, "__name__", None)
            name = self.names.fresh((hint or (shown if type(shown) is str else "constant")).strip("_"))
            if isinstance(thing, torch.Tensor) and not isinstance(thing, torch.nn.Parameter):
                self.root.register_buffer(name, thing)
            else:
                setattr(self.root, name, thing)
            self.constants[id(thing)] = self.graph.create_node("get_attr", name)
        return self.constants[id(thing)]
