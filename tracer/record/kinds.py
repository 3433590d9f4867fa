"""How to read each kind of object that a function can reach, without running its code."""

from __future__ import annotations

import contextvars
import dataclasses
import datetime
import enum
import functools
import gc
import inspect
import itertools
import logging
import operator
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tracer import torch_private
from tracer.pytree import layout
from tracer.pytree.constants import is_constant


class Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = Absent()
CacheWrapper = type(functools.lru_cache(len))
_IMMUTABLE_TYPE = 1 << 8


class Wrapper:
    """Base of tracer's own callables. A recording that meets one follows only its `__wrapped__`."""

    __slots__ = ()
    __wrapped__: Any


class Kind(NamedTuple):
    """An object is a list of contents, all of which count, and a dict of attributes, which count once named."""

    contents: Callable[[Any], list[Any]] | None = None
    attributes: Callable[[Any], dict[str, Any]] | None = None  # The live dict if `has_live_dict`, else a new one.
    has_live_dict: bool = False
    fields: tuple[str, ...] = ()  # The names of the contents, where they are not items.
    base: Any = None  # The built-in container that holds its items.
    frozen: bool = False  # Its contents cannot change.
    by_identity: bool = False  # Even as an argument, it stands for itself rather than for its contents.

    def read(self, thing: Any) -> tuple[list[Any], dict[str, Any]]:
        """The contents and the attributes of `thing`, either of which may be empty."""
        return self.contents(thing) if self.contents else [], self.attributes(thing) if self.attributes else {}


def _mapping_reader(base: Any) -> Callable[[Any], list[Any]]:
    """Reads keys and values by turns, so that no key is hashed or compared."""
    return lambda mapping: list(itertools.chain.from_iterable(base.items(mapping)))


def _sequence_reader(base: Any) -> Callable[[Any], list[Any]]:
    return lambda sequence: list(base.__iter__(sequence))


def _with_setting(read: Callable[[Any], list[Any]], base: Any) -> Callable[[Any], list[Any]]:
    return lambda value: [*read(value), layout.read_setting(value, layout.Layout(base, (), False))]


_ITEM_READERS: dict[Any, Callable[[Any], list[Any]]] = {
    **{base: _mapping_reader(base) for base in (dict, OrderedDict)},
    **{base: _sequence_reader(base) for base in (list, tuple, set, frozenset)},
    defaultdict: _with_setting(_mapping_reader(dict), defaultdict),
    deque: _with_setting(_sequence_reader(deque), deque),
}


def split_contents(kind: Kind, contents: list[Any]) -> tuple[list[Any], Any]:
    """A container's contents as `layout` takes them: its items (pairs, for a mapping), and its setting."""
    items, setting = (contents[:-1], contents[-1]) if kind.base in (defaultdict, deque) else (contents, None)
    return list(zip(items[::2], items[1::2], strict=True)) if kind.base in layout.MAPPINGS else items, setting


def _fields(*names: str, **options: Any) -> Kind:
    return Kind(lambda value: [getattr(value, name, ABSENT) for name in names], fields=names, **options)


def class_dict(cls: type) -> dict[str, Any]:
    return gc.get_referents(vars(type)["__dict__"].__get__(cls))[0]


def _local_dict(local: Any) -> dict[str, Any]:
    return dict(threading.local.__getattribute__(local, "__dict__"))


def _bound_object(function: Any) -> list[Any]:
    owner = function.__self__
    is_static = isinstance(owner, types.ModuleType) or type(owner).__name__.startswith("pybind11_detail")
    return [None if is_static or torch_private.is_torch_function(function) else owner]


_LIVE = {"attributes": layout.instance_dict, "has_live_dict": True}
FUNCTION = _fields("__code__", "__defaults__", "__kwdefaults__", "__closure__", **_LIVE)
CELL = Kind(lambda cell: gc.get_referents(cell) or [ABSENT], fields=("cell_contents",))
TENSOR = Kind(**_LIVE)  # type: ignore[arg-type]
CLASS = Kind(attributes=class_dict, has_live_dict=True, by_identity=True)
MODULE = Kind(**_LIVE, by_identity=True)  # type: ignore[arg-type]
GLOBALS = Kind(attributes=lambda namespace: namespace, has_live_dict=True, by_identity=True)
CONTEXT_VARIABLE = Kind(lambda variable: [_context_value(variable)], fields=("get()",), by_identity=True)
WEAK_REFERENCE = Kind(lambda ref: [weakref.ref.__call__(ref)], fields=("__call__()",), by_identity=True)
CACHE = _fields("__wrapped__", frozen=True, by_identity=True)
ARRAY = Kind(fields=("array",))
GENERATOR = _fields("device", frozen=True)
SET = Kind(_ITEM_READERS[set], base=set)
INERT = Kind(by_identity=True)
_VIEW = Kind(gc.get_referents, frozen=True, by_identity=True)


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


_BY_BASE: dict[Any, Kind] = {
    types.FunctionType: FUNCTION,
    types.CellType: CELL,
    types.MethodType: _fields("__func__", "__self__", frozen=True),
    functools.partial: _fields("func", "args", "keywords", frozen=True, **_LIVE),
    slice: _fields("start", "stop", "step", frozen=True),
    property: _fields("fget", "fset", "fdel", frozen=True, by_identity=True),
    staticmethod: _fields("__func__", frozen=True, by_identity=True),
    classmethod: _fields("__func__", frozen=True, by_identity=True),
    Wrapper: _fields("__wrapped__", frozen=True, by_identity=True),
    torch.Size: Kind(_ITEM_READERS[tuple], base=tuple, frozen=True),
    torch.Tensor: TENSOR,
    torch.Generator: GENERATOR,
    type: CLASS,
    types.ModuleType: MODULE,
    CacheWrapper: CACHE,
    contextvars.ContextVar: CONTEXT_VARIABLE,
    threading.local: Kind(attributes=_local_dict, by_identity=True),
    weakref.ref: WEAK_REFERENCE,
    random.Random: Kind(**_LIVE, by_identity=True),  # type: ignore[arg-type]  # A draw is a C call, which is seen.
    **dict.fromkeys(
        (types.BuiltinFunctionType, types.MethodWrapperType),
        Kind(_bound_object, fields=("__self__",), frozen=True, by_identity=True),
    ),
    **dict.fromkeys(
        (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
        _VIEW,
    ),
    **dict.fromkeys((operator.attrgetter, operator.itemgetter, operator.methodcaller), _VIEW),
    **dict.fromkeys(
        (
            types.CodeType,
            types.GenericAlias,
            types.UnionType,
            types.GetSetDescriptorType,
            types.MemberDescriptorType,
            types.MethodDescriptorType,
            types.WrapperDescriptorType,
            types.ClassMethodDescriptorType,
            type(threading.Lock()),
            type(threading.RLock()),
            contextvars.Token,
            datetime.date,
            datetime.timedelta,
            logging.Handler,  # A call that emits a record is noticed before any handler runs.
            *torch_private.OPERATOR_TYPES,
        ),
        INERT,
    ),
}
# C types that are no state either, by name because they have no public one or their module may not be loaded.
_INERT_NAMES = frozenset(
    """
    _tuplegetter _abc_data ufunc _ArrayFunctionDispatcher instancemethod Struct TypeVar ParamSpec TypeAliasType
    PyCapsule
    """.split()
)
_kinds: weakref.WeakKeyDictionary[type, Kind | None] = weakref.WeakKeyDictionary()


def kind_of(cls: type) -> Kind | None:
    """How to read instances of `cls`; None if they hold state that only C code can see."""
    try:
        return _kinds[cls]
    except KeyError:
        kind = _kinds[cls] = _find_kind(cls)
        return kind


def _find_kind(cls: type) -> Kind | None:
    for base in cls.__mro__:
        if base in _BY_BASE:
            return _BY_BASE[base]
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return ARRAY
    found = layout.layout_of(cls)
    if found is None:
        if issubclass(cls, int | float | str | bytes) and cls.__dictoffset__:
            return Kind(**_LIVE, by_identity=True)  # type: ignore[arg-type]
        is_enumeration = "__members__" in vars(cls)
        return INERT if is_enumeration or cls.__name__ in _INERT_NAMES or issubclass(cls, int | float | str) else None
    attributes: Any = layout.instance_dict if found.has_dict else None
    if found.slots:
        attributes = functools.partial(layout.read_attributes, layout=found)
    return Kind(
        _ITEM_READERS.get(found.base),
        attributes,
        has_live_dict=found.has_dict and not found.slots,
        base=found.base,
        frozen=found.base in layout.FROZEN,
        by_identity=issubclass(cls, torch.nn.Module | enum.Enum) or cls is object,
    )


def is_sealed(value: Any) -> bool:
    """Whether the standard library treats the attributes of `value` as read-only, so that they need no guard."""
    return type(value) in (dataclasses.Field, inspect.Parameter, inspect.Signature)


def is_immutable_class(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def is_built_in_tuple(cls: type) -> bool:
    """Whether a tuple subclass is written in C, as `torch.Size` is, so that only its own constructor can make one."""
    constructor = next(vars(base)["__new__"] for base in cls.__mro__ if "__new__" in vars(base))
    return type(constructor) is types.BuiltinFunctionType and constructor is not tuple.__new__


def is_shared_constant(value: Any) -> bool:
    """Whether a trace may refer to `value` itself even though no path to it is known."""
    if is_constant(value) or value is ABSENT:
        return True
    cls = type(value)
    if cls is types.BuiltinFunctionType:
        return _bound_object(value) == [None]
    return issubclass(cls, enum.Enum) or any(kind_of(cls) is kind for kind in (CLASS, MODULE, INERT))


def has_plain_attributes(cls: type) -> bool:
    """Whether reading an attribute that an instance has runs no Python."""
    return type(cls.__getattribute__) is types.WrapperDescriptorType
