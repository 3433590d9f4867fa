"""Hands the stretches of a trace to a `torch.compile` backend. The steps between them run as they were recorded.

A stretch holds only calls that are known to change nothing outside it and to draw no random numbers, so writes can
still be taken back and the random stream stays eager's.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tracer.backends import default
from tracer.backends.passes.dataflow import Dataflow, gives_only_numbers
from tracer.backends.passes.simplify import drop_no_ops, structure_of
from tracer.trace import Trace, operators, runtime
from tracer.trace.fx import to_fx
from tracer.trace.ir import Call, Check, Step, Value, Varies, calls_in

_FEWEST_CALLS = 4  # That compute. A shorter stretch of a longer trace costs more to enter than a compiler saves.


def compile_stretches(
    trace: Trace, backend: str | Callable[..., Any], mode: str | None, options: dict[str, Any] | None
) -> Trace:
    """Inductor would call eager's products, so it gets what our kernels leave, unless it is told how to work."""
    keeps_kernels = backend == "inductor" and mode in (None, "default") and not options
    trace = default.use_kernels(trace) if keeps_kernels else drop_no_ops(trace)
    splitter = _Splitter()
    for step in trace.steps:
        splitter.add(step)
    splitter.close()
    fewest = _FEWEST_CALLS
    if not any(map(operators.is_kernel, calls_in(trace.steps))):
        fewest = min(fewest, max((_work(part) for part in splitter.parts if type(part) is list), default=1)) or 1
    compiler, steps = _Compiler(trace, backend, mode, options), []
    for part in splitter.parts:
        if not isinstance(part, list):
            steps.append(part)
        elif _work(part) < fewest:
            steps += part
        else:
            steps.append(compiler.call_for(part))
    return trace.rewritten("compile_stretches", steps)


def _work(stretch: list[Call]) -> int:
    return sum(not gives_only_numbers(call) and operators.name_of(call) not in operators.VIEWS for call in stretch)


class _Splitter:
    """Checks on sizes wait for the end of the open stretch, and calls that need nothing of it go ahead of it."""

    def __init__(self) -> None:
        self.parts: list[Step | list[Call]] = []
        self._stretch: list[Call] = []
        self._checks: list[Check] = []
        self._made: set[Value] = set()
        self._private: set[Value] = set()  # Of those, the ones that share no memory with anything from before.

    def add(self, step: Step) -> None:
        is_independent = self._made.isdisjoint(step.inputs())
        if isinstance(step, Check):
            (self.parts if is_independent and not self._checks else self._checks).append(step)
            return
        if self._stretch and step.contexts != self._stretch[0].contexts:
            self.close()
            is_independent = True
        if self._can_compile(step) and not (is_independent and _makes_no_tensor(step)):
            self._stretch.append(step)
            self._made.update(step.outputs())
            if self._private.issuperset(operators.may_alias(step)):
                self._private.update(step.outputs())
            return
        if not (is_independent and operators.is_pure(step)):
            self.close()
        self.parts.append(step)

    def close(self) -> None:
        self.parts += [self._stretch] * bool(self._stretch) + self._checks
        self._stretch, self._checks, self._made, self._private = [], [], set(), set()

    def _can_compile(self, call: Call) -> bool:
        if call.eager or any(value.tensor and value.tensor.varies is Varies.WITH_VALUES for value in call.outputs()):
            return False
        if call.target is len or call.target is runtime.literal:  # They take apart what `split` and the like gave.
            return type(call.args[0]) is Value and call.args[0] in self._made
        name = operators.name_of(call)
        if name == "cat" and any(value.tensor and value.tensor.shape == (0,) for value in call.inputs()):
            return False  # A cache's first append. Inductor would keep the strides of the new keys, unlike eager.
        if call.writes:
            is_elementwise = name.strip("_") in operators.ELEMENTWISE and not operators.may_reshape(call)
            return is_elementwise and self._private.issuperset(call.writes) and not _may_abort(call)
        is_known = operators.is_pure(call) and not operators.is_kernel(call)
        return is_known and name not in operators.VALUE_READS and not _may_abort(call)


def _makes_no_tensor(call: Call) -> bool:
    return gives_only_numbers(call) or call.result is None


def _may_abort(call: Call) -> bool:
    """Given an index out of range or a zero divisor, Inductor's threads abort the process where eager raises."""
    picks_items = operators.name_of(call) == "__getitem__" and any(type(part) is not int for part in _indices(call))
    return picks_items or operators.may_reject_values(call)


def _indices(call: Call) -> list[Any]:
    """The parts of an index that pick items, as opposed to those that slice."""
    index = call.args[1]
    parts = index if type(index) is tuple else (index,)
    return [part for part in parts if part is not None and part is not ... and type(part) is not slice]


class _Compiler:
    """Compiles the stretches of one trace. Those of like layers share their code, so weights are arguments."""

    def __init__(
        self, trace: Trace, backend: str | Callable[..., Any], mode: str | None, options: dict[str, Any] | None
    ) -> None:
        self._flow, self._backend = Dataflow(trace), backend
        self._compile = functools.partial(torch.compile, backend=backend, mode=mode, options=options)
        self._functions: dict[Hashable, Callable[..., Any]] = {}

    def call_for(self, stretch: list[Call]) -> Call:
        flow, inside = self._flow, set(stretch)
        inputs = list(dict.fromkeys(v for call in stretch for v in call.inputs() if flow.maker.get(v) not in inside))
        made = [value for call in stretch for value in call.outputs()]
        results = tuple(value for value in made if value in flow.outputs or not inside.issuperset(flow.readers[value]))
        key = structure_of(stretch, inputs, results)
        function = self._functions.get(key) or self._function(stretch, inputs, results)
        if key is not None:
            self._functions[key] = function
        return Call(function, tuple(inputs), {}, results, stretch[0].site, stretch[0].contexts)

    def _function(self, stretch: list[Call], inputs: list[Value], results: tuple[Value, ...]) -> Callable[..., Any]:
        steps: list[Step] = [dataclasses.replace(call, contexts=()) for call in stretch]  # Entered around the whole.
        module = to_fx(Trace(self._flow.trace.name, inputs, {}, steps, [], results))
        varies = any(value.number is not None or (value.tensor and value.tensor.varies) for value in inputs)
        function = self._compile(module.forward, dynamic=varies)

        def run(*args: Any) -> Any:
            return function(*args)

        run.__name__ = f"{getattr(self._backend, '__name__', self._backend)}_of_{len(stretch)}_calls"
        vars(run)["graph_module"] = module
        return run
