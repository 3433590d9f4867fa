"""A tree read against a spec that is a prefix of it, and the report of where they part."""

from __future__ import annotations

import reprlib
from collections import deque, namedtuple
from collections.abc import Sequence
from typing import Any

from tracer.pytree import registry
from tracer.pytree.keys import place_of
from tracer.pytree.nodes import BUILTIN_TYPES, LIST, REFERENCE, STANDARD_DICT_TYPES, TUPLE, NodeDef, dict_keys
from tracer.pytree.shape import Shape


class _Mismatch(Exception):
    """What differs, and how. The place is added by the caller."""


def subtrees_at_leaves(shape: Shape, contexts: Sequence[Any], tree: Any) -> list[Any]:
    """What `tree` has wherever the shape has a leaf."""
    subtrees: list[Any] = []
    containers: list[Any] = []
    pending = [tree]  # In reverse, so that the next node is last.
    for kind, arity, offset, context in zip(shape.kinds, shape.arities, shape.offsets, contexts, strict=True):
        if num_leaves := offset - len(subtrees):  # The leaves that come before this container.
            subtrees += reversed(pending[-num_leaves:])
            del pending[-num_leaves:]
        value = pending.pop()
        try:
            if kind is not REFERENCE:
                pending += reversed(_children(value, kind, arity, context))
            elif value is not containers[target := shape.target(len(containers), contexts)]:
                raise _Mismatch("Node reference", f"expected the very object at {place_of(target, shape, contexts)}")
        except _Mismatch as mismatch:
            what, how = mismatch.args
            raise ValueError(
                f"{what} mismatch; {how}. It is at {place_of(len(containers), shape, contexts)}."
            ) from None
        containers.append(value)
    return subtrees + pending[::-1]


def _children(value: Any, kind: NodeDef, arity: int, context: Any) -> Sequence[Any]:
    """As in torch, the standard dicts stand for one another in any key order, and a deque's `maxlen` is ignored."""
    cls = type(value)
    if cls in STANDARD_DICT_TYPES and kind.type in STANDARD_DICT_TYPES:
        return _values(value, dict_keys(kind, context))
    if cls is not kind.type and not (kind.type is namedtuple and registry.is_namedtuple_node(cls)):
        what = "Node type" if kind.type in BUILTIN_TYPES else "Type"
        raise _Mismatch(what, f"expected {context if kind.type is namedtuple else kind.type!r}, but got {cls!r}")
    children, found = (value, context) if kind is TUPLE or kind is LIST else kind.flatten(value)
    if len(children) != arity:
        raise _Mismatch("Node arity", f"expected {arity}, but got {len(children)}")
    if found is not context and cls is not deque and found != context:
        raise _Mismatch("Node context", f"expected {reprlib.repr(context)}, but got {reprlib.repr(found)}")
    return children


def _values(mapping: dict[Any, Any], keys: list[Any]) -> list[Any]:
    if len(mapping) == len(keys) and all(map(mapping.__contains__, keys)):
        return [*map(mapping.__getitem__, keys)]
    expected = set(keys)
    unmatched = {
        "missing": [key for key in keys if key not in mapping],
        "extra": [key for key in mapping if key not in expected],
    }
    how = "; ".join(f"{label} key(s): {reprlib.repr(found)}" for label, found in unmatched.items() if found)
    if len(mapping) != len(keys):
        raise _Mismatch("Node arity", f"expected {len(keys)}, but got {len(mapping)}; {how}")
    raise _Mismatch("Node keys", how)
