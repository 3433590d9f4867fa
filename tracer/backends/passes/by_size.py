"""Computes what depends on sizes alone, such as masks and position ids, once for each size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tracer.backends.passes.dataflow import Dataflow, gives_only_numbers
from tracer.trace import Trace, operators, runtime
from tracer.trace.ir import Call, Step, Value, calls_in, makes_a_node

MOST_SIZES = 16
MOST_CALLS = 48  # That go into one tensor. The limit keeps the pass linear.
MOST_BYTES = 1 << 20  # Of one result. A larger one is computed afresh on each call.


def cache_by_size(trace: Trace) -> Trace:
    """Replace the calls that make a tensor out of integers and constants with one call that remembers its results."""
    if not any(operators.name_of(call) in operators.FACTORIES for call in calls_in(trace.steps)):
        return trace
    flow = Dataflow(trace)
    # Autograd's nodes hand out what they have saved, to be written to.
    saved = {flow.group(value) for call in calls_in(trace.steps) if makes_a_node(call) for value in call.inputs()}
    recipes: dict[Value, frozenset[Call]] = {}  # All the calls that go into each such tensor.
    for call in calls_in(trace.steps):
        tensors = [value for value in call.inputs() if not _is_integer(value)]
        # A recipe runs in the place of its last call, and an error of an earlier one must not pass an effect.
        are_ready = all(value in recipes and flow.epoch[flow.maker[value]] == flow.epoch[call] for value in tensors)
        if are_ready and _is_cacheable(call, flow) and flow.group(call.outputs()[0]) not in saved:
            recipe = frozenset((call,)).union(*(recipes[value] for value in tensors))
            if len(recipe) <= MOST_CALLS:
                recipes[call.outputs()[0]] = recipe
    absorbed = {flow.maker[value] for value in recipes}
    place = {step: index for index, step in enumerate(trace.steps)}
    steps: list[Step] = []
    for step in trace.steps:
        if step not in absorbed:
            steps.append(step)
            continue
        (value,) = step.outputs()
        if not flow.readers[value] or not absorbed.issuperset(flow.readers[value]):
            calls: list[Step] = sorted(recipes[value], key=place.__getitem__)
            sizes = list(dict.fromkeys(read for call in calls for read in call.inputs() if _is_integer(read)))
            recipe_trace = Trace(value.hint, sizes, {}, calls, [], value)
            # Each call of a recipe enters its own blocks, and must not run under those of the last.
            contexts = tuple(context for context in step.contexts if context.target is runtime.sharing_casts)
            steps.append(Call(_remembering(recipe_trace), tuple(sizes), {}, value, step.site, contexts))
    return trace.rewritten("cache_by_size", steps)


def _is_integer(value: Value) -> bool:
    return type(value.number) is int and not value.doubt


def _is_cacheable(call: Call, flow: Dataflow) -> bool:
    made = call.result
    if call not in flow.pure or gives_only_numbers(call) or type(made) is not Value or not made.tensor:
        return False
    if made.tensor.device.type != "cpu" or made.tensor.requires_grad or not flow.is_read_only(made):
        return False
    # With no tensor among its inputs, anything but a factory reads an object that the trace holds as a constant.
    is_factory = operators.name_of(call) in operators.FACTORIES
    return is_factory or any(value.tensor for value in call.inputs())


def _remembering(recipe: Trace) -> Callable[..., torch.Tensor]:
    results: dict[tuple[int, ...], torch.Tensor] = {}

    def remembered(*sizes: Any) -> torch.Tensor:
        result = results.get(sizes)
        if result is None:
            result = recipe.function(*sizes)
            if result.layout is torch.strided and result.untyped_storage().nbytes() <= MOST_BYTES:
                if len(results) >= MOST_SIZES:
                    results.clear()
                results[sizes] = result
        return result

    remembered.__name__ = f"cached_{recipe.name}"
    return remembered
