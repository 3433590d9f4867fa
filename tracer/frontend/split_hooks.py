"""What the code of a split call runs before each of its calls and loops."""

from __future__ import annotations

import operator
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracer.objects.kinds import find_member
from tracer.record import warn_past_tracer

_NEVER_PYTHON = frozenset(
    map(id, (types.BuiltinFunctionType, type, types.MethodWrapperType, types.MethodDescriptorType))
)


class _Thread(threading.local):
    offer: Callable[[Any], Any] | None = None  # Set while this thread is inside a split call.
    parts_replayed = 0


thread = _Thread()


def callee(function: Any) -> Any:
    if id(type(function)) in _NEVER_PYTHON:
        return _STAND_INS.get(id(function), function)
    offer = thread.offer
    return function if offer is None else offer(function)


def iterate(iterable: Any, *, is_measured: bool = False) -> Any:
    """Pipelines and data loaders do their work in `__next__`."""
    method = getattr(type(iterable), "__iter__", None)
    if type(method) is not types.FunctionType or issubclass(type(iterable), torch.Tensor | torch.nn.Module):
        return iterable
    return _Steps(iter(iterable), iterable if is_measured else None)


def _iterating(function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*(iterate(first, is_measured=function is list) for first in args[:1]), *args[1:], **kwargs)

    return call


def _next(*args: Any, **kwargs: Any) -> Any:
    return next(*map(_Steps, args[:1]), *args[1:], **kwargs)


_STAND_INS = {
    id(warnings.warn): warn_past_tracer,
    id(next): _next,
    id(list): _iterating(list),
    id(enumerate): _iterating(enumerate),
}


class _Steps:
    """Drives an iterator, and offers its `__next__` if that is written in Python."""

    def __init__(self, iterator: Any, iterable: Any = None) -> None:
        self._iterator, self._iterable = iterator, iterable

    def __length_hint__(self) -> int:
        return operator.length_hint(self._iterable)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        method = find_member(type(self._iterator), "__next__")
        is_python = type(method) is types.FunctionType
        return callee(types.MethodType(method, self._iterator))() if is_python else next(self._iterator)
