"""Objects read and rebuilt by their memory layout, without running any code of their class."""

from __future__ import annotations

import struct
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from tracer.python_versions import FrozenDict

MAPPINGS = (dict, OrderedDict, defaultdict, FrozenDict)
FROZEN = (tuple, frozenset, FrozenDict)
_BASES = (OrderedDict, defaultdict, dict, list, deque, set, *FROZEN, types.SimpleNamespace, object)
_POINTER = struct.calcsize("P")


class Slot(NamedTuple):
    name: str
    depth: int  # The place in the MRO of the class that declares it.
    key: str  # Its name among an object's attributes. That has the class's too, if a subclass hides the slot.


class Layout(NamedTuple):
    """Where the instances of a class keep their contents."""

    base: Any  # The built-in type that holds the items; `object` if there are none.
    slots: tuple[Slot, ...]
    has_dict: bool


_layouts: dict[int, Layout | None] = {}  # By id, since a metaclass can make two classes equal, or unhashable.


def layout_of(cls: type) -> Layout | None:
    """The layout of `cls`, or None if its instances hold state that only C code can see."""
    try:
        return _layouts[id(cls)]
    except KeyError:
        layout = _layouts[id(cls)] = _find_layout(cls)
        weakref.finalize(cls, _layouts.pop, id(cls), None).atexit = False
        return layout


def _find_layout(cls: type) -> Layout | None:
    base = next(base for base in _BASES if issubclass(cls, base))
    slots = tuple(
        Slot(name, depth, f"{owner.__name__}.{name}" if _is_hidden(name, cls.__mro__[:depth]) else name)
        for depth, owner in enumerate(cls.__mro__)
        if "__slots__" in vars(owner)
        for name, member in vars(owner).items()
        if type(member) is types.MemberDescriptorType
    )
    # An instance that is larger than its base and these pointers has fields that a C type added.
    pointers = len(slots)
    if cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__:
        pointers += 1
    if (cls.__dictoffset__ > 0 or base is tuple) and cls.__dictoffset__ != base.__dictoffset__:
        pointers += 1
    if cls.__basicsize__ > base.__basicsize__ + _POINTER * pointers or cls.__itemsize__ != base.__itemsize__:
        return None
    return Layout(base, slots, cls.__dictoffset__ != 0)


def _is_hidden(name: str, subclasses: tuple[type, ...]) -> bool:
    return any(name in vars(subclass) for subclass in subclasses)


def instance_dict(value: Any) -> dict[str, Any]:
    """The `__dict__` of `value`, past any `__getattribute__` of its class."""
    return object.__getattribute__(value, "__dict__")


def slot_members(cls: type, layout: Layout) -> dict[str, Any]:
    """The descriptor of each slot of `cls`, by its key."""
    return {key: vars(cls.__mro__[depth])[name] for name, depth, key in layout.slots}


def read_attributes(value: Any, layout: Layout) -> dict[str, Any]:
    """A copy of the attributes of `value`: its `__dict__`, then the slots that are set."""
    attributes = instance_dict(value).copy() if layout.has_dict else {}
    if layout.slots:
        for name, member in slot_members(type(value), layout).items():
            try:
                attributes[name] = member.__get__(value)
            except AttributeError:
                continue
    return attributes


def write_attributes(value: Any, /, attributes: dict[str, Any], deleted: Iterable[str] = ()) -> Any:
    """Set and delete attributes of `value`, past any `__setattr__` or property. Returns `value`."""
    layout = layout_of(type(value))
    if layout is None or not layout.slots:
        if attributes or deleted:
            namespace = instance_dict(value)
            namespace.update(attributes)
            for name in deleted:
                del namespace[name]
        return value
    members = slot_members(type(value), layout)
    for name, attribute in attributes.items():
        if name in members:
            members[name].__set__(value, attribute)
        else:
            instance_dict(value)[name] = attribute
    for name in deleted:
        if name in members:
            members[name].__delete__(value)
        else:
            del instance_dict(value)[name]
    return value


_ITERATORS: dict[type, Callable[[Any], Iterable[Any]]] = {
    base: getattr(base, "items" if base in MAPPINGS else "__iter__") for base in _BASES if hasattr(base, "__iter__")
}


def read_items(value: Any, layout: Layout, limit: int | None = None) -> list[Any]:
    """The items of `value` in order, or the first `limit`; for a mapping, its (key, value) pairs."""
    iterate = _ITERATORS.get(layout.base)
    return [] if iterate is None else list(islice(iterate(value), limit))


def count_items(value: Any, layout: Layout) -> int:
    """How many items `value` has, past any `__len__` of its class."""
    return layout.base.__len__(value) if layout.base in _ITERATORS else 0


def read_setting(value: Any, layout: Layout) -> Any:
    """What the base type stores beside its items: a deque's `maxlen`, a defaultdict's factory, else None."""
    if layout.base is deque:
        return deque.maxlen.__get__(value)  # type: ignore[attr-defined]
    if layout.base is defaultdict:
        return vars(defaultdict)["default_factory"].__get__(value)
    return None


def allocate(cls: Any, items: Iterable[Any] = (), setting: Any = None) -> Any:
    """An instance of `cls` with these items and no attributes, made without its `__new__` or `__init__`."""
    layout = layout_of(cls)
    assert layout is not None
    base = layout.base
    if base in FROZEN:
        return base.__new__(cls, items)
    value = base.__new__(cls)
    _write_setting(value, base, setting)
    if items:
        write_items(value, items)
    return value


def _write_setting(value: Any, base: type, setting: Any) -> None:
    if base is deque:
        deque.__init__(value, (), setting)
    elif base is defaultdict:
        defaultdict.__init__(value, setting)


def is_own_namespace(value: Any, layout: Layout) -> bool:
    """Whether `value` is a dict that has set `self.__dict__ = self`."""
    return layout.has_dict and instance_dict(value) is value


def become(blank: Any, model: Any) -> None:
    """Give a newly allocated mutable object the items and attributes of another of its class."""
    layout = layout_of(type(model))
    assert layout is not None
    _write_setting(blank, layout.base, read_setting(model, layout))
    if items := read_items(model, layout):
        write_items(blank, items)
    if is_own_namespace(model, layout):
        object.__setattr__(blank, "__dict__", blank)
    write_attributes(blank, read_attributes(model, layout))


def write_items(value: Any, items: Iterable[Any]) -> None:
    """Replace the items of a mutable container; for a mapping, `items` are (key, value) pairs."""
    layout = layout_of(type(value))
    assert layout is not None
    base = layout.base
    base.clear(value)
    if base in MAPPINGS:
        for key, item in items:
            base.__setitem__(value, key, item)
    elif base is set:
        set.update(value, items)
    else:
        base.extend(value, items)
