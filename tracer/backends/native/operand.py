"""What a plan knows of a tensor: everything but its address."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tracer.backends.native.compiler import Unsupported


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class Operand(NamedTuple):
    """A strided view of the memory whose address each call puts in a numbered slot."""

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0  # In bytes.

    def with_layout(self, shape: Sequence[int], stride: Sequence[int]) -> Operand:
        return Operand(self.slot, self.dtype, tuple(shape), tuple(stride), self.offset)

    def narrow(self, dim: int, start: int, length: int) -> Operand:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        offset = self.offset + start * self.stride[dim] * self.dtype.itemsize
        return Operand(self.slot, self.dtype, shape, self.stride, offset)

    def permute(self, *dims: int) -> Operand:
        return self.with_layout([self.shape[dim] for dim in dims], [self.stride[dim] for dim in dims])

    def expand(self, shape: Sequence[int]) -> Operand:
        missing = len(shape) - len(self.shape)
        require(missing >= 0)
        own = list(zip((1,) * missing + self.shape, (0,) * missing + self.stride, shape, strict=True))
        require(all(size in (1, wanted) for size, _, wanted in own))
        return self.with_layout(shape, [stride if size == wanted else 0 for size, stride, wanted in own])

    def is_dense(self) -> bool:
        steps = zip(self.shape, self.stride, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in steps)

    def strides_in_order(self) -> tuple[int, ...]:
        """Those of an elementwise result. Dimensions of size 1 keep their places, which tell torch a memory format."""
        order = sorted(range(len(self.shape)), key=lambda dim: (-(self.stride[dim] or math.inf), -self.shape[dim]))
        strides = dict(zip(order, dense_strides([self.shape[dim] for dim in order]), strict=True))
        return tuple(strides[dim] for dim in range(len(order)))

    def as_rows(self) -> Operand:
        """A matrix with the last dimension as its rows, which must be dense, in order and evenly spaced."""
        require(self.shape and (self.stride[-1] == 1 or self.shape[-1] == 1))
        leading = [(size, stride) for size, stride in zip(self.shape[:-1], self.stride, strict=False) if size > 1]
        require(all(outer[1] == inner[0] * inner[1] for outer, inner in zip(leading, leading[1:], strict=False)))
        step = leading[-1][1] if leading else self.shape[-1]
        require(step >= self.shape[-1])
        return self.with_layout((math.prod(self.shape[:-1]), self.shape[-1]), (step, 1))

    def require_vector(self, length: int, dtype: torch.dtype) -> None:
        require(self.shape == (length,) and self.dtype is dtype and self.is_dense())
