"""Any object read as a node, by its items and attributes: the wider table that keys and printing give the walk."""

from __future__ import annotations

import enum
import types
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tracer.pytree import registry
from tracer.pytree.constants import CONSTANT_TYPES
from tracer.pytree.layout import FROZEN, MAPPINGS, count_items, layout_of, read_attributes, read_items, read_setting
from tracer.pytree.render import Delimiters, separated

_KEPT_WHOLE = (torch.Tensor, torch.nn.Module, enum.Enum, type, types.ModuleType)
_IMMUTABLE = frozenset({*FROZEN, slice, torch.Size, types.MethodType})
_SETTINGS = {deque: "maxlen", defaultdict: "default_factory"}
_BRACKETS: dict[type, tuple[str, str]] = {tuple: ("(", ")"), list: ("[", "]"), dict: ("{", "}"), set: ("{", "}")}


class Contents(NamedTuple):
    """What the children of an object are: first `num_items` items, then the values of `labels`."""

    cls: type
    num_items: int = 0
    paired: bool = False  # The items are a mapping's keys and values in turn.
    labels: tuple[str, ...] = ()
    num_keys: int = 0  # This many labels name items, as keys or fields; the rest are attributes.
    implied: tuple[tuple[str, bool], ...] = ()  # A mapping's attributes that repeat an item (True) or are None.
    num_omitted: int = 0


def is_readable(cls: type) -> bool:
    """Whether an instance of `cls` is nothing more than its items and attributes."""
    if cls is object or cls in CONSTANT_TYPES or issubclass(cls, _KEPT_WHOLE) or registry.is_opaque(cls):
        return False
    return layout_of(cls) is not None


def has_items(cls: type) -> bool:
    """Whether `cls` is a built-in container or a readable subclass of one."""
    layout = layout_of(cls)
    return layout is not None and layout.base is not object and is_readable(cls)


def has_identity(value: Any) -> bool:
    """Whether meeting `value` twice means something. Python shares equal immutable values as it pleases."""
    return type(value) not in _IMMUTABLE


def read_contents(value: Any, limit: int | None = None) -> tuple[list[Any], Contents]:
    """The children of a readable object, at most `limit` items and as many attributes. Runs none of its code."""
    cls = type(value)
    layout = layout_of(cls)
    assert layout is not None
    items = read_items(value, layout, limit)
    num_omitted = count_items(value, layout) - len(items)
    attributes = read_attributes(value, layout)
    keyed: dict[str, Any] = {}
    implied: tuple[tuple[str, bool], ...] = ()
    paired = layout.base in MAPPINGS
    if paired and all(type(key) is str for key, _ in items):
        keyed, items, paired = dict(items), [], False
        implied = tuple((name, name in keyed) for name, held in attributes.items() if held is keyed.get(name))
        for name, _ in implied:
            del attributes[name]
    elif paired:
        items = [part for pair in items for part in pair]
    elif layout.base is tuple and len(fields := _field_names(cls)) == len(items) + num_omitted:
        keyed, items = dict(zip(fields, items, strict=False)), []
    if (setting := read_setting(value, layout)) is not None:
        attributes[_SETTINGS[layout.base]] = setting
    names = [*attributes][:limit]
    num_omitted += len(attributes) - len(names)
    contents = Contents(cls, len(items), paired, (*keyed, *names), len(keyed), implied, num_omitted)
    return [*items, *keyed.values(), *map(attributes.__getitem__, names)], contents


def _field_names(cls: Any) -> dict[str, None]:
    """The distinct field names of a namedtuple or structseq, in order."""
    names = getattr(cls, "_fields", None) or getattr(cls, "__match_args__", ())
    return dict.fromkeys(names) if type(names) is tuple else {}


def look_of_contents(contents: Contents, quote: Callable[[str], str] = repr) -> Delimiters:
    """`[a, b]` and `{'k': v}` for the literal types, and `Name(a, b, k=v)` for every other."""
    cls, num_items, paired, labels, num_keys, _, num_omitted = contents
    is_literal = cls in _BRACKETS and (cls is not set or num_items > 0)
    opening, closing = _BRACKETS[cls] if is_literal else (f"{cls.__name__}(", ")")
    texts = [""] * num_items
    for position, label in enumerate(labels):
        is_name = type(label) is str and label.isidentifier() and len(quote(label)) == len(label) + 2
        if is_literal or not is_name:
            texts.append(f"{quote(label)}: ")
        else:
            # The dot tells attributes from named items.
            texts.append(f".{label}=" if 0 < num_keys <= position else f"{label}=")
    prefixes = separated(texts)
    if paired:
        prefixes[1:num_items:2] = [": "] * (num_items // 2)
    if num_omitted:
        closing = f"{', ' if texts else ''}...{num_omitted:,} more{closing}"
    elif cls is tuple and num_items == 1:
        closing = ",)"
    return Delimiters(opening, prefixes, closing)
