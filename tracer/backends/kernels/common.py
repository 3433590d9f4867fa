"""What the kernels of several operations share: activations, residual sums and a detour through float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tracer import torch_private
from tracer.backends.contest import Kernel, tuned
from tracer.backends.kernels import formulas

HALF_PRECISION = (torch.bfloat16, torch.float16)


class Activation(NamedTuple):
    apply: Callable[[torch.Tensor], torch.Tensor]  # It may overwrite its argument.
    onednn: tuple[str, list[Any], str] | None  # Its name, scalars and algorithm there.


def _gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    return formulas.gelu_tanh(x) if x.dtype is torch.float32 else F.gelu(x, approximate="tanh")


ACTIVATIONS = {
    "gelu": Activation(torch_private.gelu_in_place, ("gelu", [], "none")),
    "gelu_tanh": Activation(_gelu_tanh, ("gelu", [], "tanh")),
    "relu": Activation(torch.relu_, None),  # oneDNN's turns NaN into zero.
    "silu": Activation(functools.partial(F.silu, inplace=True), ("swish", [], "")),
}
NO_ONEDNN_ACTIVATION: tuple[str, list[Any], str] = ("none", [], "")


def named(name: str, kernel: Kernel) -> Kernel:
    kernel.__name__ = kernel.__qualname__ = name
    return kernel


def then_activate(kernel: Kernel, activation: str) -> Kernel:
    if not activation:
        return kernel
    apply = ACTIVATIONS[activation].apply
    return named(kernel.__name__, lambda *args: apply(kernel(*args)))


def then_add(kernel: Kernel) -> Kernel:
    """`kernel` with one more argument, which is added to its result."""
    return named(kernel.__name__, lambda *args: kernel(*args[:-1]).add_(args[-1]))


class HalfPrecisionCall(NamedTuple):
    function: Kernel
    keywords: tuple[str, ...]  # Of the last arguments.
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]  # Of the tensors whose sizes are fixed.


def fastest_precision(call: HalfPrecisionCall) -> Kernel:
    """Without instructions for half precision, converting on each call is much faster than emulating them."""
    return tuned(f"{call.function.__name__}_half_precision", call, 1, torch.get_num_threads(), _precisions)


def _precisions(call: HalfPrecisionCall, most_rows: int) -> list[Kernel]:
    def as_given(*args: Any) -> torch.Tensor:
        count = len(args) - len(call.keywords)
        return call.function(*args[:count], **dict(zip(call.keywords, args[count:], strict=True)))

    def in_float32(*args: Any) -> torch.Tensor:
        wide = [arg.float() if isinstance(arg, torch.Tensor) and arg.is_floating_point() else arg for arg in args]
        return as_given(*wide).to(call.dtype)

    return [as_given, in_float32]
