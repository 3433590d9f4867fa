"""What a node type is, and the node types that are built in."""

from __future__ import annotations

import functools
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any, NoReturn

from tracer.python_versions import HAS_FROZEN_DICT, FrozenDict
from tracer.pytree.limits import MAX_NODES
from tracer.torch_private import torch_pytree

# Torch's own key classes, so that a path is equal whichever library made it.
SequenceKey = torch_pytree.SequenceKey
MappingKey = torch_pytree.MappingKey
GetAttrKey = torch_pytree.GetAttrKey

Flatten = Callable[[Any], tuple[Sequence[Any], Any]]
IsLeaf = Callable[[Any], bool] | None


def _read_only(children: list[Any], context: Any) -> NoReturn:
    raise TypeError("this kind of node can be read but not rebuilt")


@dataclass(eq=False, slots=True)
class NodeDef:
    """How the instances of one type are taken apart and put together."""

    type: Any
    flatten: Flatten  # value -> (children, context)
    unflatten: Callable[[Any, Any], Any] = _read_only  # (children, context) -> value
    keys: Callable[[Any, int], Iterable[Any]] | None = None  # (context, arity) -> the key entry of each child
    flatten_with_keys: Callable[[Any], Any] | None = None  # For types whose keys cannot be read from the context.
    serialized_name: str | None = None
    to_dumpable: Callable[[Any], Any] | None = None
    from_dumpable: Callable[[Any], Any] | None = None

    def keys_of(self, value: Any, context: Any, arity: int) -> Iterable[Any] | None:
        """The key entry of each child of `value`, or None if the type was registered without keys."""
        if self.keys is not None:
            return self.keys(context, arity)
        if self.flatten_with_keys is not None:
            return (key for key, _ in self.flatten_with_keys(value)[0])
        return None


def children_as_list(flatten: Callable[[Any], tuple[Iterable[Any], Any]]) -> Flatten:
    """Adapt a user's flatten function, whose children may be any iterable, even an endless one."""

    def flatten_to_list(value: Any) -> tuple[Sequence[Any], Any]:
        children, context = flatten(value)
        return children if type(children) is list else [*islice(children, MAX_NODES)], context

    return flatten_to_list


def flatten_constant(value: Any) -> tuple[Sequence[Any], Any]:
    return [], torch_pytree.ConstantNode(value)


def mapping_keys(keys: Iterable[Any], arity: int) -> Iterable[Any]:
    return map(MappingKey, keys)


def positions(context: Any, arity: int) -> Iterable[Any]:
    return _few_positions(arity) if arity <= 128 else map(SequenceKey, range(arity))


@functools.cache
def _few_positions(arity: int) -> tuple[Any, ...]:
    return tuple(map(SequenceKey, range(arity)))


def labels_of(entries: Iterable[Any]) -> tuple[Any, ...] | None:
    """The keys and attribute names in these key entries, or None if one is of another sort."""
    labels = []
    for entry in entries:
        if type(entry) not in (GetAttrKey, MappingKey):
            return None
        labels.append(entry.name if type(entry) is GetAttrKey else entry.key)
    return tuple(labels)


def _flatten_ordered(mapping: OrderedDict[Any, Any]) -> tuple[Sequence[Any], Any]:
    keys = [*mapping]
    # An OrderedDict's `values()` looks each key up twice.
    return itemgetter(*keys)(mapping) if len(keys) > 1 else [*mapping.values()], keys


def _unflatten_ordered(children: list[Any], keys: list[Any]) -> OrderedDict[Any, Any]:
    if len(keys) != len(children):  # `strict=True` costs more than a small dict does.
        raise ValueError(f"An OrderedDict with {len(keys)} keys cannot have {len(children)} children.")
    mapping = OrderedDict()
    for key, child in zip(keys, children):  # noqa: B905 - faster than the constructor, which iterates over each pair.
        mapping[key] = child
    return mapping


class Reference:
    """The type of a node that stands for an earlier container. Its context is how many containers back that is."""


TUPLE = NodeDef(tuple, lambda items: (items, None), lambda children, _: tuple(children), positions)
LIST = NodeDef(list, lambda items: (items, None), lambda children, _: list(children), positions)
DEQUE = NodeDef(deque, lambda items: ([*items], items.maxlen), deque, positions)
DICT = NodeDef(
    dict,
    lambda mapping: ([*mapping.values()], [*mapping]),
    lambda children, keys: dict(zip(keys, children, strict=True)),
    mapping_keys,
)
ORDERED_DICT = NodeDef(OrderedDict, _flatten_ordered, _unflatten_ordered, mapping_keys)
FROZEN_DICT = NodeDef(
    FrozenDict, DICT.flatten, lambda children, keys: FrozenDict(zip(keys, children, strict=True)), mapping_keys
)
DEFAULT_DICT = NodeDef(
    defaultdict,
    lambda mapping: ([*mapping.values()], [mapping.default_factory, [*mapping]]),
    lambda children, context: defaultdict(context[0], zip(context[1], children, strict=True)),
    lambda context, arity: map(MappingKey, context[1]),
)
# As in torch, all namedtuples share one node type and have their class as context.
NAMEDTUPLE = NodeDef(
    namedtuple,
    lambda items: ([*items], type(items)),
    lambda children, cls: cls(*children),
    lambda cls, arity: map(GetAttrKey, cls._fields),
)
REFERENCE = NodeDef(Reference, lambda _: ((), None), keys=positions)

_DICTS = (DICT, ORDERED_DICT, DEFAULT_DICT, *[FROZEN_DICT] * HAS_FROZEN_DICT)
BUILTIN = {kind.type: kind for kind in (TUPLE, LIST, DEQUE, *_DICTS, NAMEDTUPLE)}
BUILTIN_TYPES = frozenset(BUILTIN)
STANDARD_DICT_TYPES = frozenset(kind.type for kind in _DICTS)


def dict_keys(kind: NodeDef, context: Any) -> list[Any]:
    """The keys of a node whose type is one of `STANDARD_DICT_TYPES`."""
    return context[1] if kind is DEFAULT_DICT else context
