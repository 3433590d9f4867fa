"""Lets our kernel make the random draws of dropout, which torch makes one at a time."""

from __future__ import annotations

import dataclasses
import math

from tracer.backends.kernels import draws
from tracer.backends.kernels.training import tracer_kernels
from tracer.backends.passes.dataflow import info_of
from tracer.trace import Trace, operators
from tracer.trace.ir import Call, Context, Step

_WITH_DROPOUT = "dropout", "dropout_", "scaled_dot_product_attention"


def vectorise_draws(trace: Trace) -> Trace:
    return trace.rewritten("vectorise_draws", [_vectorised(step) for step in trace.steps])


def _vectorised(step: Step) -> Step:
    if type(step) is not Call or operators.name_of(step) not in _WITH_DROPOUT or not operators.draws_random(step):
        return step
    made = info_of(step.result)
    if step.eager or not made or made.device.type != "cpu" or math.prod(made.shape) < draws.FEWEST_DRAWS:
        return step
    return dataclasses.replace(step, contexts=(*step.contexts, Context(tracer_kernels)))
