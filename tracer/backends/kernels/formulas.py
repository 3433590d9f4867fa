"""Elementwise formulas in float32, each in as few calls and passes over memory as torch's kernels allow."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from tracer.trace.operators import kernel

GELU_CUBIC = 0.044715
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@functools.lru_cache(maxsize=64)
def _scalar(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float32, device="cpu")


@kernel
def gelu_tanh(x: Tensor) -> Tensor:
    """Uses `1 + tanh(u) == 2 * sigmoid(2 * u)`, since torch's sigmoid is several times faster than its tanh."""
    return torch.addcmul(_scalar(_GELU_SLOPE), x, x, value=_GELU_SLOPE * GELU_CUBIC).mul_(x).sigmoid_().mul_(x)


@kernel
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, 2, -1, True)
    normalised = x * torch.addcmul(_scalar(eps), norm, norm, value=1 / (x.shape[-1] or 1)).rsqrt_()
    return normalised if weight is None else normalised.mul_(weight)


@kernel
def negate_first_half(table: Tensor) -> Tensor:
    signed = table.clone()
    signed[..., : table.shape[-1] // 2].neg_()
    return signed


@kernel
def rotary_embedding(x: Tensor, cos: Tensor, signed_sin: Tensor, half: int) -> Tensor:
    if cos.shape != signed_sin.shape or not x.shape[-1] == cos.shape[-1] == 2 * half:
        return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * negate_first_half(signed_sin)
    return (x * cos).addcmul_(x.roll(half, -1), signed_sin)
