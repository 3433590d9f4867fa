"""Leaving out the arguments of a call that only repeat their defaults."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

from tracer import torch_private
from tracer.trace import operators
from tracer.trace.runtime import same

Defaults = dict[int | str, Any]  # By position and by keyword.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def without_defaults(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, by_schema: bool) -> Arguments:
    """Python functions have exact signatures. An ATen schema may differ from its binding, so it is only for reading."""
    home, name = operators.home_of(target)
    if not home:
        return args, kwargs
    if type(target) is types.FunctionType:
        defaults = _of_signature(target)
    else:
        defaults = _of_schemas(name) if by_schema else {}
    if not defaults:
        return args, kwargs
    count = len(args)
    while count - 1 in defaults and _is_default(args[count - 1], defaults[count - 1]):
        count -= 1
    kept = {key: item for key, item in kwargs.items() if key not in defaults or not _is_default(item, defaults[key])}
    return args[:count], kept


def _is_default(argument: Any, default: Any) -> bool:
    return same(list(argument) if type(argument) is tuple and type(default) is list else argument, default)


@functools.cache
def _of_signature(function: types.FunctionType) -> Defaults:
    defaults: Defaults = {}
    for position, parameter in enumerate(inspect.signature(function, follow_wrapped=False).parameters.values()):
        if parameter.default is not parameter.empty:
            defaults[parameter.name] = parameter.default
            if parameter.kind is not parameter.KEYWORD_ONLY:
                defaults[position] = parameter.default
    return defaults


@functools.cache
def _of_schemas(name: str) -> Defaults:
    """The defaults on which all the overloads that have the parameter agree."""
    offered: dict[int | str, list[Any]] = {}
    for position, keyword, default in torch_private.schema_defaults(name, inspect.Parameter.empty):
        for key in (keyword,) if position is None else (keyword, position):
            offered.setdefault(key, []).append(default)
    return {
        key: first
        for key, (first, *others) in offered.items()
        if first is not inspect.Parameter.empty and all(same(other, first) for other in others)
    }
