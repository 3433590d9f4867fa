"""When two leaves have the same value."""

from __future__ import annotations

import numbers
import operator
import sys
from typing import Any

import torch

from tracer.pytree.constants import is_array_type

_tensor_kind = operator.attrgetter("dtype", "layout", "is_nested", "is_meta")


def same_value(left: Any, right: Any) -> bool:
    """`==`, except that tensors and arrays are compared whole, with shape and dtype, and that NaN equals NaN."""
    if left is right:
        return True
    if isinstance(left, torch.Tensor) or isinstance(right, torch.Tensor):
        return isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor) and _same_tensor(left, right)
    if is_array_type(type(left)) or is_array_type(type(right)):
        return is_array_type(type(left)) and is_array_type(type(right)) and _same_array(left, right)
    return bool(left == right or (_is_nan(left) and _is_nan(right)))


def _is_nan(value: Any) -> bool:
    return isinstance(value, numbers.Number) and value != value  # noqa: PLR0124


def _same_array(left: Any, right: Any) -> bool:
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    if left.dtype.hasobject:
        return all(map(same_value, left.flat, right.flat))
    return sys.modules["numpy"].array_equal(left, right, equal_nan=left.dtype.kind in "fcmM")


def _same_tensor(left: torch.Tensor, right: torch.Tensor) -> bool:
    if _tensor_kind(left) != _tensor_kind(right):
        return False
    if left.is_nested:
        return left.size(0) == right.size(0) and all(map(_same_tensor, left.unbind(), right.unbind()))
    if left.shape != right.shape or left.is_meta:
        return left.shape == right.shape
    left, right = left.to_dense(), right.to_dense().to(left.device)
    return torch.equal(left, right) or bool(((left == right) | (left.isnan() & right.isnan())).all())
