"""Gives large products to our kernel while they are recorded. A short job may spend half its time in recordings."""

from __future__ import annotations

import math

import torch

from tracer.backends.passes.linears import as_linear
from tracer.backends.passes.rewriter import KERNEL_DTYPES
from tracer.trace.ir import Call

_SMALLEST_PRODUCT = 1 << 23  # Multiplications. A smaller one would not repay the planning.


def kernel_for(call: Call) -> Call | None:
    """A faster call with the same result as `call`, which is about to be made under the present settings."""
    product = as_linear(call)
    if not product or torch.is_autocast_enabled("cpu") or torch.are_deterministic_algorithms_enabled():
        return None
    rows, weight, *_ = operands = [value.tensor for value in product.args]
    if math.prod(rows.shape[:-1]) * math.prod(weight.shape) < _SMALLEST_PRODUCT or rows.dtype not in KERNEL_DTYPES:
        return None
    if call.target is torch.addmm and (len(rows.shape), len(operands)) != (2, 3):
        return None  # Torch raises, where the kernel would not.
    if rows.device.type != "cpu":
        return None
    needs_grad = torch.is_grad_enabled() and any(info.requires_grad for info in operands)
    return None if needs_grad or any(info.dtype != rows.dtype for info in operands) else product
