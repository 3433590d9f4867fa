"""The one answer to "is this a container?": registrations made here, then the built-in nodes, then torch's."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from tracer.pytree.model_output import skipping_post_init
from tracer.pytree.nodes import BUILTIN, NAMEDTUPLE, REFERENCE, NodeDef, Reference, children_as_list, flatten_constant
from tracer.torch_private import dict_version, torch_pytree

MAX_CACHED_TYPES = 4096

OWN: dict[type, NodeDef | None] = {}  # None marks an opaque type.
TORCH_NODES = torch_pytree.SUPPORTED_NODES
on_change: list[Callable[[], object]] = []  # What to call after any registration.
_lock = threading.RLock()


class Table:
    """A cache of how `find` classifies each type: a node definition, or None for a leaf."""

    __slots__ = ("find", "kinds", "leaf_types", "torch_version")

    def __init__(self, find: Callable[[type], NodeDef | None]) -> None:
        self.find = find
        self.torch_version = dict_version(TORCH_NODES)
        self.kinds: dict[type, NodeDef | None] = {}
        self.leaf_types: set[type] = set()

    def kind_of(self, cls: type) -> NodeDef | None:
        try:
            return self.kinds[cls]
        except KeyError:
            pass
        if len(self.kinds) >= MAX_CACHED_TYPES:  # Classes made at run time must not pile up here.
            self.kinds.clear()
            self.leaf_types.clear()
        kind = self.kinds[cls] = self.find(cls)
        if kind is None:
            self.leaf_types.add(cls)
        return kind


def _find(cls: type) -> NodeDef | None:
    try:
        return OWN[cls]
    except KeyError:
        return _inherited(cls)


def _inherited(cls: Any) -> NodeDef | None:
    if cls in BUILTIN:
        return BUILTIN[cls]
    if torch_pytree.is_namedtuple_class(cls):
        return NAMEDTUPLE
    node = TORCH_NODES.get(cls)
    if node is None:
        return None
    unflatten = skipping_post_init(cls, node.unflatten_fn)
    return NodeDef(cls, children_as_list(node.flatten_fn), unflatten, flatten_with_keys=node.flatten_with_keys_fn)


table = Table(_find)


def _new_table() -> Table:
    global table
    with _lock:
        table = fresh = Table(_find)
        for callback in on_change:
            callback()
    return fresh


def current() -> Table:
    """The table for the registrations as they stand. Torch announces none, so its registry's version is polled."""
    known = table
    return known if known.torch_version == dict_version(TORCH_NODES) else _new_table()


def lookup(cls: type) -> NodeDef | None:
    """The node definition of exactly this type, or None if its instances are leaves."""
    return current().kind_of(cls)


def is_namedtuple_node(cls: type) -> bool:
    """Whether `cls` is a namedtuple that no registration has made something else."""
    kind = lookup(cls)
    return kind is not None and kind.type is NAMEDTUPLE.type


def is_opaque(cls: type) -> bool:
    """Whether `register_opaque` was called on exactly this type."""
    return OWN.get(cls, False) is None


def is_constant_class(cls: type) -> bool:
    """Whether `register_constant` was called on `cls`, here or in torch."""
    if not isinstance(cls, type) or cls not in OWN:
        return torch_pytree.is_constant_class(cls)
    kind = OWN[cls]
    return kind is not None and kind.flatten is flatten_constant


def definition_of(node_type: Any) -> NodeDef:
    """The definition behind the `type` of a spec's node, for specs that are assembled, unpickled or loaded."""
    kind = REFERENCE if node_type is Reference else lookup(node_type) or _inherited(node_type)
    if kind is None:
        raise ValueError(f"{node_type!r} is not a pytree node type. Register it with pytree.register_pytree_node.")
    return kind


def add(cls: type, kind: NodeDef | None) -> None:
    """Register `cls` as a node, or as opaque if `kind` is None. Only the latter may replace a registration."""
    if not isinstance(cls, type):
        raise TypeError(f"Only a class can be registered, but got an instance of {type(cls).__name__}.")
    with _lock:
        if kind is not None and cls in BUILTIN:
            raise ValueError(f"{cls} is already registered: it is a built-in node. Register a subclass instead.")
        if is_opaque(cls) or (kind is not None and cls in OWN):
            role = "opaque" if is_opaque(cls) else "a pytree node"
            raise ValueError(f"{cls} is already registered as {role}. Call pytree.unregister on it first.")
        OWN[cls] = kind
        _new_table()


def unregister(cls: type) -> None:
    """Undo a registration made here. If torch has one for `cls`, that applies again."""
    with _lock:
        if cls not in OWN:
            raise ValueError(
                f"{cls} was not registered with tracer.pytree, so there is nothing to undo. "
                "To make a built-in node or one of torch's a leaf, use pytree.register_opaque."
            )
        del OWN[cls]
        _new_table()
