"""What each kind of guard means, for the slow paths that evaluate guards one by one."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import readers
from tracer.objects.sources import Guard, Source, TensorSpec, Test

# What following a path raises when an object on the way is not as it was.
BROKEN_PATH = (LookupError, AttributeError, TypeError, ValueError)
_ON_THE_OBJECT = (Test.HAS_TYPE, Test.IS_TENSOR, Test.IS_NO_ALIAS)


def fits(found: Any, spec: TensorSpec) -> bool:
    tensor, info = found, spec.info
    if type(found) is not spec.cls:
        return False
    with torch_private.NoTorchFunction():
        if (tensor.dtype, tensor.device, tensor.requires_grad) != (info.dtype, info.device, info.requires_grad):
            return False
        if tensor.is_nested or tensor.ndim != len(info.shape) or (spec.free_dims and 0 in tensor.shape):
            return False
        if any(size != info.shape[dim] for dim, size in enumerate(tensor.shape) if dim not in spec.free_dims):
            return False
        return bool(info.varies) or tensor.layout is not torch.strided or tensor.stride() == info.stride


PASSES: dict[Test, Callable[[Any, Any], bool]] = {
    Test.IS: operator.is_,
    Test.MATCHES: readers.matches,
    Test.ALL_MATCH: readers.all_match,
    Test.EQUALS: operator.eq,
    Test.HAS_TYPE: lambda found, cls: type(found) is cls,
    Test.IS_ALIAS: operator.is_,
    Test.IS_NO_ALIAS: operator.is_not,
    Test.IS_TENSOR: fits,
}


def is_on_fixed_object(guard: Guard) -> bool:
    """Whether a guard tests an object that it holds, rather than what some path leads to."""
    return guard.source.is_fixed and guard.test in _ON_THE_OBJECT


def is_on_state(guard: Guard) -> bool:
    """Whether a guard reads only objects that are the same on each call."""
    if type(guard.expected) is Source or Source in map(type, guard.source.args):
        return False
    if guard.test in _ON_THE_OBJECT:
        return guard.source.is_fixed
    return guard.source.parent is not None and guard.source.parent.is_fixed


def subject(guard: Guard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return guard.source.value if is_on_fixed_object(guard) else guard.source.follow(args, kwargs)


def passes(guard: Guard, found: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    expected = guard.expected
    if type(expected) is Source:
        expected = expected.value if expected.is_fixed else expected.follow(args, kwargs)
    return PASSES[guard.test](found, expected)


def holds_on_state(guard: Guard) -> bool:
    try:
        return passes(guard, subject(guard, (), {}), (), {})
    except BROKEN_PATH:
        return False
