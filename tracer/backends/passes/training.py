"""Turns our kernels on beneath the calls of training that torch is slow at, in the forward and the backward pass."""

from __future__ import annotations

import dataclasses
import math

from tracer.backends.kernels import draws, training
from tracer.backends.native import pages
from tracer.backends.passes import patterns
from tracer.backends.passes.dataflow import info_of, result_info
from tracer.trace import Trace, operators
from tracer.trace.ir import Call, Context, Step, makes_a_node


def use_training_kernels(trace: Trace) -> Trace:
    serves_backward = not trace.settings.get("saved_tensor_hooks")  # They may run any code inside a node.
    steps: list[Step] = []
    for step in trace.steps:
        made = info_of(step.result) if type(step) is Call and not step.eager else None
        if type(step) is not Call or not made or made.device.type != "cpu":
            steps.append(step)
            continue
        contexts, multiplies = step.contexts, _multiplies_batches(step)
        if multiplies or _drops_out(step):
            step = dataclasses.replace(step, contexts=(*contexts, Context(training.tracer_kernels)))
        steps.append(step)
        if serves_backward and makes_a_node(step) and (multiplies or _embeds(step)):
            tensors = [value for value in step.inputs() if value.tensor]
            steps.append(Call(training.serve_backward, (step.result, *tensors), site=step.site, contexts=contexts))
    return trace.rewritten("use_training_kernels", steps)


def _elements(value: object) -> int:
    info = info_of(value)
    return math.prod(info.shape) if info else 0


def _drops_out(call: Call) -> bool:
    is_dropout = operators.name_of(call) in ("dropout", "dropout_") and operators.draws_random(call)
    return is_dropout and _elements(call.result) >= draws.FEWEST_DRAWS


def _multiplies_batches(call: Call) -> bool:
    name = patterns.name_of(call)
    if name == "scaled_dot_product_attention":  # Without dropout, torch has a fused kernel.
        return operators.draws_random(call) and _elements(call.result) >= draws.FEWEST_DRAWS
    if (
        name not in ("bmm", "matmul")
        or len(call.args) != 2
        or not makes_a_node(call)
        or not (right := info_of(call.args[1]))
    ):
        return False
    return len(right.shape) > 2 and _elements(call.result) * right.shape[-2] >= training.FEWEST_MULTIPLICATIONS


def _embeds(call: Call) -> bool:
    """The gradient of a large table starts as zeros in new memory."""
    if patterns.name_of(call) != "embedding":
        return False
    # In half precision torch rounds after each row, which shows where an id is repeated often.
    return result_info(call).dtype.itemsize >= 4 and 4 * max(map(_elements, call.inputs())) >= pages.LARGE
