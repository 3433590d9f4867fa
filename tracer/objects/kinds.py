"""Which objects count by value, which by identity, and which are containers."""

from __future__ import annotations

import contextvars
import enum
import functools
import re
import sys
import types
from collections import OrderedDict, deque
from typing import Any

import torch

from tracer import torch_private
from tracer.python_versions import FrozenDict
from tracer.pytree import constants, registry
from tracer.pytree.constants import CONSTANT_TYPES


class Absent:
    """What a read gives for an attribute, item or cell that is not there."""

    def __repr__(self) -> str:
        return "absent"


ABSENT = Absent()
NUMBERS = frozenset((int, float, bool))
CacheWrapper = type(functools.lru_cache(len))
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType, type(re.compile("").match))

_CONTAINERS = (OrderedDict, dict, list, tuple, set, frozenset, deque, FrozenDict)
_CONSTANT_NESTS = frozenset((tuple, frozenset, torch.Size, slice))
_IMMUTABLE_CLASS = 1 << 8
_DEFINITIONS = (
    *(type, types.ModuleType, types.CodeType, enum.Enum, types.UnionType, types.GenericAlias),
    *(*C_METHODS, types.GetSetDescriptorType, types.MemberDescriptorType, *torch_private.OPERATOR_TYPES),
)
_UNIQUE = (*_DEFINITIONS, *C_FUNCTIONS, contextvars.ContextVar, CacheWrapper, int, float, str, bytes)


def is_constant(thing: Any) -> bool:
    """Whether `thing` is immutable and holds no other object. A NumPy record is a view of its array, so it is not."""
    cls = type(thing)
    return cls in CONSTANT_TYPES or (cls.__flags__ & _IMMUTABLE_CLASS != 0 and _is_numpy_constant(thing))


def _is_numpy_constant(thing: Any) -> bool:
    return constants.is_constant(thing) and not isinstance(thing, sys.modules["numpy"].void)


def is_constant_nest(thing: Any, depth: int = 8) -> bool:
    """Whether `thing` is a constant, or an immutable container of constants. Python shares these as it pleases."""
    if type(thing) not in _CONSTANT_NESTS:
        return is_constant(thing)
    return depth > 0 and all(is_constant_nest(part, depth - 1) for part in parts_of(thing))


def parts_of(nest: Any) -> Any:
    """The items of a container, or the bounds of a slice."""
    return (nest.start, nest.stop, nest.step) if type(nest) is slice else nest


def counts_by_identity(cls: type) -> bool:
    """Whether an instance stands for itself even as an argument, rather than for what it holds."""
    return cls is object or issubclass(cls, _UNIQUE) or registry.is_opaque(cls) or is_c_enumeration(cls)


def is_c_enumeration(cls: type) -> bool:
    return "__entries" in vars(cls)  # As pybind11 makes them.


def is_definition(thing: Any) -> bool:
    """Whether `thing` is a class, module, C function or the like, which no recorded call can have made."""
    cls = type(thing)
    if cls in C_FUNCTIONS:
        return not is_bound(thing) or issubclass(type(thing.__self__), _DEFINITIONS)
    return issubclass(cls, _DEFINITIONS) or is_c_enumeration(cls)


def is_bound(function: Any) -> bool:
    """Whether a C function is a method of some object, rather than a function of a module."""
    owner = function.__self__
    if owner is None or issubclass(type(owner), types.ModuleType):
        return type(function) is types.MethodWrapperType
    return not type(owner).__name__.startswith(("pybind11_detail", "PyCapsule"))


def is_immutable_class(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_CLASS)


def find_member(cls: type, name: str) -> Any:
    """What the first class in the method resolution order that has `name` holds, unbound; else ABSENT."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)


def is_mapping(thing: Any) -> bool:
    """Whether `thing` is a dict or a frozendict, or of a subclass."""
    return issubclass(type(thing), (dict, FrozenDict))


def container_base(cls: type) -> Any:
    """The built-in container that holds the items of an instance of `cls`, or None."""
    return cls if cls in _CONTAINERS else next((base for base in _CONTAINERS if issubclass(cls, base)), None)
