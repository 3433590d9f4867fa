"""Layer normalisation and RMS normalisation over the last dimension."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tracer.backends.native.bridge import give_up
from tracer.backends.native.language import (
    FLOAT,
    Expr,
    Number,
    Variable,
    lane_numbers,
    multiply_add,
    spans,
    splat,
    sqrt,
    when,
    where,
)
from tracer.backends.native.memory import Array, Pointer, rounded
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan, run
from tracer.backends.native.shuffles import sum_of_lanes
from tracer.backends.native.threads import shared_loop
from tracer.torch_private import unpatched
from tracer.trace import operators

WIDEST = 1 << 14  # Longer rows need torch's cascaded sums to stay accurate.
_LARGEST_SQUARE = 1e32  # Beyond this mean of squares, the order of a sum decides whether it overflows.


@operators.kernel
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    results = run(_plan, x, weight, bias, True, eps)
    return results[0] if results else eager_layer_norm(x, weight, bias, eps)


@operators.kernel
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    results = run(_plan, x, weight, None, False, eps)
    return results[0] if results else eager_rms_norm(x, weight, eps)


def eager_layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return unpatched.layer_norm(x, weight.shape, weight, bias, eps)


def eager_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    wide = x.to(torch.float32)
    normalised = (wide * unpatched.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    return normalised if weight is None else weight * normalised


def _plan(plan: Plan, x: Operand, weight: Operand | None, bias: Operand | None, is_centred: bool, eps: float) -> None:
    result = plan.result(x.dtype, x.shape, None if is_centred else x.strides_in_order())
    add_norm(plan, x.as_rows(), weight, bias, result.as_rows(), is_centred, eps)


def add_norm(
    plan: Plan, x: Operand, weight: Operand | None, bias: Operand | None, out: Operand, is_centred: bool, eps: float
) -> None:
    require(x.shape[1] <= WIDEST)
    for vector in filter(None, (weight, bias)):
        vector.require_vector(x.shape[1], x.dtype)
    plan.add(normalise, x, weight, bias, out, is_centred, float(eps), work=4 * x.shape[0] * x.shape[1])


def _mean(row: Pointer, width: Expr, term: Callable[[Expr], Expr]) -> Expr:
    """Four running sums hide the latency of an addition, and round less than one."""
    totals = [Variable(splat(0.0)) for _ in range(4)]
    for column, count in spans(width):
        value = term((row + column).load(count))
        updated = totals[0].get() + (value if count is None else where(lane_numbers() < count, value, 0))
        for total, following in zip(totals, [*(total.get() for total in totals[1:]), updated], strict=True):
            total.set(following)
    first, second, third, fourth = (total.get() for total in totals)
    return sum_of_lanes((first + second) + (third + fourth)) / width.cast("sitofp", FLOAT)


def _exact_mean(row: Pointer, width: Expr) -> Expr:
    """A second pass takes out the rounding of the first, which a row with little variance would magnify."""
    rough = _mean(row, width, lambda value: value)
    return rough + _mean(row, width, lambda value: value - rough)


def _squared_distance(mean: Number, value: Expr) -> Expr:
    return (value - mean) * (value - mean)


def normalise(x: Array, weight: Array | None, bias: Array | None, out: Array, is_centred: bool, eps: Expr) -> None:
    rows, width = x.shape
    for (row,) in shared_loop(rows):
        mean = _exact_mean(x.at(row), width) if is_centred else 0.0
        variance = _mean(x.at(row), width, functools.partial(_squared_distance, mean))
        with when((variance + mean * mean < _LARGEST_SQUARE).equals(False)):
            give_up()
        scale = 1 / sqrt(variance + eps)
        for column, count in spans(width):
            value = ((x.at(row) + column).load(count) - mean) * scale
            if weight:
                value = value if is_centred else rounded(value, x.dtype)
                shift = (bias.start + column).load(count) if bias else -0.0
                value = multiply_add(value, (weight.start + column).load(count), shift)
            (out.at(row) + column).store(value, count)
