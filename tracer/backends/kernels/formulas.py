"""Elementary functions and activations on vectors, each beside the torch function that it stands for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tracer.backends.native.language import FLOAT, Expr, Number, maximum, minimum, multiply_add, where
from tracer.torch_private import unpatched

GELU_CUBIC = 0.044715
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # The first has few bits, so its multiples are exact.
_TWICE_EXP_TERMS = [2 / math.factorial(power) for power in range(8)]
# A minimax fit: erfc(a / sqrt(2)) = exp(a * polynomial(a)) within 3e-8 for all a >= 0.
_TAIL_TERMS = (
    *(-0.7978859279, -0.3182913744, -0.03641764227, 0.004950572264),
    *(-1.45671365e-4, -1.041366065e-4, 2.119031631e-5, -1.38022365e-6),
)


def polynomial(x: Expr, terms: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = multiply_add(x, terms[-1], terms[-2])
    for term in terms[-3::-1]:
        total = multiply_add(total, x, term)
    return total


def exp(x: Expr) -> Expr:
    """For x <= 89, as 2**(n - 1) * 2 * exp(x - n * ln 2), since 2**n would overflow early. Under 2**-125.5 it is 0."""
    x = maximum(x, -87.4)
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    power_of_two = ((shifted.cast("bitcast", "i32") + 126) << 23).cast("bitcast", FLOAT)
    return polynomial(rest, _TWICE_EXP_TERMS) * power_of_two


def _times_sigmoid(factor: Number, x: Expr) -> Expr:
    """Torch's formula, so that the result turns 0 where torch's does: when the exponential overflows."""
    return factor / (1 + exp(minimum(-x, 89.0)))


def sigmoid(x: Expr) -> Expr:
    return _times_sigmoid(1, x)


def relu(x: Expr) -> Expr:
    return maximum(x, 0)


def relu6(x: Expr) -> Expr:
    return minimum(relu(x), 6)


def silu(x: Expr) -> Expr:
    return _times_sigmoid(x, x)


def gelu(x: Expr) -> Expr:
    tail = 0.5 * exp(abs(x) * polynomial(abs(x), _TAIL_TERMS))
    return x * where(x < 0, tail, 1 - tail)


def gelu_nan_at_infinity(x: Expr) -> Expr:
    return where(x.equals(math.inf), math.nan, gelu(x))


def gelu_tanh(x: Expr) -> Expr:
    scale = 2 * math.sqrt(2 / math.pi)
    return _times_sigmoid(x, x * multiply_add(x * x, scale * GELU_CUBIC, scale))


class Activation(NamedTuple):
    formula: Callable[[Expr], Expr]
    eager: Callable[[torch.Tensor], torch.Tensor]


ACTIVATIONS = {
    "gelu": Activation(gelu, unpatched.gelu),
    "gelu_nan_at_infinity": Activation(gelu_nan_at_infinity, unpatched.gelu),
    "gelu_tanh": Activation(gelu_tanh, functools.partial(unpatched.gelu, approximate="tanh")),
    "relu": Activation(relu, unpatched.relu),
    "relu6": Activation(relu6, unpatched.relu6),
    "sigmoid": Activation(sigmoid, unpatched.sigmoid),
    "silu": Activation(silu, unpatched.silu),
}


@functools.cache
def as_in_eager(activation: str | None, dtype: torch.dtype) -> str | None:
    """Eager's GELU of infinity is NaN on some processors and infinity on others. This names the one that agrees."""
    if activation == "gelu" and unpatched.gelu(torch.full((64,), math.inf, dtype=dtype, device="cpu")).isnan().any():
        return "gelu_nan_at_infinity"
    return activation


def activate(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    return ACTIVATIONS[activation].eager(x) if activation else x
