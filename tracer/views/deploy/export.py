"""A trace as a `torch.export.ExportedProgram`."""

from __future__ import annotations

import functools
import inspect
import itertools
from typing import Any

import torch

from tracer import pytree, torch_private
from tracer.trace import Trace
from tracer.trace.interpreter import entered
from tracer.trace.ir import Value, calls_in
from tracer.trace.names import Names
from tracer.views.deploy.flat import Number, flatten, is_variable, map_leaves, variables_in
from tracer.views.deploy.symbolic import SymbolicRun, Texts, makes_text
from tracer.views.dry_run import DryRun
from tracer.views.modes import modes_of
from tracer.views.stages import before_backend, for_another_process

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def export_trace(trace: Trace, arguments: Arguments, *, checks_as_output: bool = False) -> torch.export.ExportedProgram:
    """`arguments` must fit `trace`. With `checks_as_output` nothing is asserted: it returns `(result, checks_hold)`."""
    with entered(modes_of(trace)):
        program = _Program(before_backend(trace), arguments, checks_as_output)
    args, kwargs = pytree.tree_map(lambda leaf: leaf.number if type(leaf) is Number else leaf, program.flat)
    shapes = pytree.tree_map(program.dynamic_sizes, program.flat)
    has_size_one = any(
        size < 2 and dynamic
        for leaf in variables_in(program.flat)
        for size, dynamic in zip(getattr(leaf, "shape", ()), program.varying.get(id(leaf), ()), strict=False)
    )
    module = program.module()
    with torch.inference_mode(False), torch.set_grad_enabled(trace.settings.get("grad", False)):
        with torch_private.sizes_of_one_stay_dynamic(has_size_one):
            return torch.export.export(
                module, args, kwargs, dynamic_shapes=(*shapes[0], *shapes[1].values()), strict=False
            )


class _Program:
    """Joins the flat arguments of the exported function to the inputs of the trace, and runs it."""

    def __init__(self, trace: Trace, arguments: Arguments, checks_as_output: bool) -> None:
        assert trace.guards is not None
        self.checks_as_output = checks_as_output
        inputs = dict(zip(trace.inputs, trace.guards.inputs_for(*arguments), strict=True))
        numbers = _find_numbers(trace, arguments, inputs)
        copies: dict[int, Any] = {}
        places = itertools.count()
        boxes = {place: Number(inputs[value]) for value, place in numbers.items()}
        self.arguments = map_leaves(lambda leaf: boxes.get(next(places), leaf), arguments, copies)
        self.flat: Arguments = flatten(self.arguments[0], "args"), flatten(self.arguments[1], "kwargs")
        leaves = [leaf for leaf in pytree.tree_leaves(self.flat) if is_variable(leaf)]
        if len(set(map(id, leaves))) < len(leaves):
            raise ValueError("the same tensor is passed twice, so the program would read only one. Pass a clone of it.")
        self.given: dict[Value, Any] = {value: boxes[place] for value, place in numbers.items()}
        parts = {**copies, **{id(leaf): leaf for leaf in leaves}}
        self.given.update((value, parts[id(thing)]) for value, thing in inputs.items() if id(thing) in parts)
        self.state = {**trace.state, **{value: thing for value, thing in inputs.items() if value not in self.given}}
        self.trace, edits_state = for_another_process(trace, self.state)
        if edits_state:
            self._refuse_rebound_state()
        self.texts = Texts()
        if any(map(makes_text, calls_in(trace.steps))):
            DryRun(trace, *arguments, "values").run(self.texts)
        self.varying = {id(leaf): value.tensor.size_names for value, leaf in self.given.items() if value.tensor}

    def _refuse_rebound_state(self) -> None:
        for value in self.trace.inputs:
            if value in self.state and (value.tensor or value.number is not None):
                raise ValueError(
                    f"it reads {value.hint}, which changes from call to call, and a program cannot keep such state. "
                    "Pass it in and return it, or update a buffer in place."
                )

    def dynamic_sizes(self, leaf: Any) -> Any:
        if type(leaf) is Number:
            return torch.export.Dim.AUTO if type(leaf.number) is int else None
        return {dim: torch.export.Dim.AUTO for dim, name in enumerate(self.varying.get(id(leaf), ())) if name} or None

    def module(self) -> torch.nn.Module:
        root = torch.nn.Module()
        tensors = {value: thing for value, thing in self.state.items() if isinstance(thing, torch.Tensor)}
        homes = {value: _register(root, value.hint, tensor) for value, tensor in tensors.items()}

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._run((args, kwargs), {value: getattr(*home) for value, home in homes.items()})

        root.forward = _with_signature(forward, self._argument_names(), list(self.flat[1]))
        return root

    def _argument_names(self) -> list[str]:
        hints = {id(thing): value.hint for value, thing in self.given.items()}
        names = Names(self.flat[1])
        firsts = [[thing, *variables_in(thing)] for thing in self.arguments[0]]
        found = (next((hints[id(part)] for part in parts if id(part) in hints), "argument") for parts in firsts)
        return [names.fresh(hint.partition(".")[0]) for hint in found]

    def _run(self, flat: Arguments, weights: dict[Value, torch.Tensor]) -> Any:
        flat = flat[0], {name: flat[1][name] for name in self.flat[1]}
        pairs = zip(pytree.tree_leaves(self.flat), pytree.tree_leaves(flat), strict=True)
        now = {id(example): symbol for example, symbol in pairs if is_variable(example)}
        copies: dict[int, Any] = {}
        arguments = map_leaves(lambda leaf: now.get(id(leaf), leaf), self.arguments, copies)
        now.update(copies)
        variables = {**self.state, **weights, **{value: now[id(thing)] for value, thing in self.given.items()}}
        conditions: list[torch.Tensor] = []

        def require(condition: torch.Tensor, message: str) -> None:
            if self.checks_as_output:
                conditions.append(condition)
            else:
                torch_private.assert_at_run_time(condition, message)

        run = SymbolicRun(self.trace, variables, self.texts, require)
        with entered(mode for mode in modes_of(self.trace) if mode.target is torch.autocast):
            run.run([*self.trace.steps, *self.trace.write_back], keep=self.trace.outputs())
        result = flatten(run.read(self.trace.result), "the result")
        known = set(map(id, pytree.tree_leaves((result, flat))))
        if any(id(leaf) not in known for leaf in variables_in(arguments)):
            raise ValueError(
                "it stores new values in an argument, where a program's caller cannot see them. Return it."
            )
        if self.checks_as_output:
            return result, functools.reduce(torch.logical_and, conditions) if conditions else torch.tensor(True)
        return result


def _find_numbers(trace: Trace, arguments: Arguments, inputs: dict[Value, Any]) -> dict[Value, int]:
    """The place among the leaves of each number that the trace takes, found by changing one leaf at a time."""
    assert trace.guards is not None
    numbers = {value: number for value, number in inputs.items() if type(number) in (int, float)}
    leaves: list[Any] = []
    map_leaves(lambda leaf: leaves.append(leaf) or leaf, arguments, {})  # type: ignore[func-returns-value]
    found: dict[Value, int] = {}
    for place, number in enumerate(leaves):
        if type(number) not in (int, float) or number not in numbers.values():
            continue
        changed = iter([*leaves[:place], number + 1 + abs(number), *leaves[place + 1 :]])
        try:
            again = trace.guards.inputs_for(*map_leaves(lambda _: next(changed), arguments, {}))  # noqa: B023
        except ValueError:  # It is a constant.
            continue
        found.update(
            (value, place)
            for value, now in zip(inputs, again, strict=True)
            if value in numbers and now != numbers[value]
        )
    return found


def _register(root: torch.nn.Module, path: str, tensor: torch.Tensor) -> tuple[torch.nn.Module, str]:
    """Put a weight where its path says, so that the program's `state_dict` has the model's own names."""
    *folders, name = (
        part if part.isascii() and part.replace("_", "a").isalnum() else "item" for part in path.split(".")
    )
    holder = root
    for folder in folders:
        while hasattr(holder, folder) and not isinstance(getattr(holder, folder), torch.nn.Module):
            folder += "_"
        if not hasattr(holder, folder):
            holder.add_module(folder, torch.nn.Module())
        holder = getattr(holder, folder)
    while hasattr(holder, name):
        name += "_"
    if isinstance(tensor, torch.nn.Parameter):
        holder.register_parameter(name, tensor)
    else:
        holder.register_buffer(name, tensor)
    return holder, name


def _with_signature(function: Any, positional: list[str], keywords: list[str]) -> Any:
    """Torch names the program's inputs after the parameters."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    function.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in (*positional, *keywords)])
    return function
