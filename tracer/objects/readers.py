"""The functions that read one part of an object. The recorder and the guards call the same ones."""

from __future__ import annotations

import contextvars
import gc
import operator
import threading
import types
from collections.abc import Callable
from typing import Any

from tracer.objects.kinds import ABSENT, container_base, is_constant_nest, parts_of
from tracer.python_versions import FrozenDict
from tracer.pytree.constants import constant_token
from tracer.pytree.layout import instance_dict as instance_dict

Reader = Callable[..., Any]

item: Reader = dict.get  # Called with the key and ABSENT.
class_order: Reader = vars(type)["__mro__"].__get__


def frozen_item(mapping: Any, key: Any, default: Any) -> Any:
    return FrozenDict.get(mapping, key, default)


def item_reader(mapping: Any) -> Reader:
    return item if issubclass(type(mapping), dict) else frozen_item


def index(sequence: Any, position: int) -> Any:
    return container_base(type(sequence)).__getitem__(sequence, position)


def length(container: Any) -> int:
    return container_base(type(container)).__len__(container)


def is_filled(container: Any) -> bool:
    return length(container) > 0


def members(container: Any) -> tuple[Any, ...]:
    """The items of a sequence or set, or the keys of a mapping, in order."""
    return tuple(container_base(type(container)).__iter__(container))


def has_member(container: Any, key: Any) -> bool:
    return container_base(type(container)).__contains__(container, key)


def field(thing: Any, descriptor: Any) -> Any:
    """A slot, or an attribute that C code provides."""
    try:
        return descriptor.__get__(thing)
    except AttributeError:
        return ABSENT


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def cell_at(function: types.FunctionType, position: int) -> types.CellType:
    return (function.__closure__ or ())[position]


def has_attributes(thing: Any) -> bool:
    return bool(instance_dict(thing))


def is_set(variable: contextvars.ContextVar[Any]) -> bool:
    return variable.get(ABSENT) is not ABSENT


def context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def thread_dict(local: threading.local) -> dict[str, Any]:
    return threading.local.__getattribute__(local, "__dict__")


def viewed(view: Any) -> Any:
    """The mapping behind a `mappingproxy`, or behind a view of keys, values or items."""
    return gc.get_referents(view)[0]


def class_dict(cls: type) -> dict[str, Any]:
    return viewed(vars(type)["__dict__"].__get__(cls))


NAMESPACES = (instance_dict, class_dict, thread_dict)  # The items of what these give are attributes.


def matches(found: Any, expected: Any) -> bool:
    """Whether `found` is `expected`, or an equal constant of the same type."""
    if found is expected:
        return True
    if type(found) is not type(expected) or not is_constant_nest(expected):
        return False
    if isinstance(expected, tuple | frozenset | slice):
        return all_match(tuple(parts_of(found)), tuple(parts_of(expected)))
    return constant_token(found) == constant_token(expected)


def all_match(found: tuple[Any, ...], expected: tuple[Any, ...]) -> bool:
    if len(found) != len(expected):
        return False
    return all(map(operator.is_, found, expected)) or all(map(matches, found, expected))
