"""The key path of each node of a shape."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from tracer.pytree.nodes import NodeDef, positions
from tracer.pytree.shape import Shape


class KeyEntry(Hashable, Protocol):
    """One step of a path. Its `str` is the code that takes the step."""

    def get(self, parent: Any) -> Any: ...


KeyPath = tuple[KeyEntry, ...]
KeysOf = Callable[[int], Iterable[Any]]  # A container's number -> the key entry of each child.


def keystr(kp: KeyPath) -> str:
    """A path as code: `['layers'][0].weight`."""
    return "".join(map(str, kp))


def key_get(obj: Any, kp: KeyPath) -> Any:
    """What a path leads to in `obj`."""
    for entry in kp:
        obj = entry.get(obj)
    return obj


def keys_from_context(kind: NodeDef, context: Any, arity: int) -> Iterable[Any]:
    """The key entries of a container that is not at hand; positions if its type cannot tell."""
    if kind.keys is not None:
        return kind.keys(context, arity)
    if kind.flatten_with_keys is not None:
        with contextlib.suppress(Exception):  # A type may refuse stand-ins for children.
            stand_in = kind.unflatten([object() for _ in range(arity)], context)
            if len(keys := [*(kind.keys_of(stand_in, context, arity) or ())]) == arity:
                return keys
    return positions(context, arity)


def keys_in_spec(shape: Shape, contexts: Sequence[Any]) -> KeysOf:
    return lambda node: keys_from_context(shape.kinds[node], contexts[node], shape.arities[node])


def _nodes_with_paths(shape: Shape, keys_of: KeysOf) -> Iterator[tuple[int, list[Any]]]:
    """Each node with its path, in one list that changes from node to node."""
    path: list[Any] = []
    unused: list[Iterator[Any]] = []  # The remaining keys of each container on the path.
    for node, depth, parent, _ in shape.preorder():
        if depth:
            del unused[depth:]
            try:
                path[depth - 1 :] = (next(unused[-1]),)
            except StopIteration:
                raise ValueError(
                    f"{shape.kinds[parent].type} has fewer keys than children. "
                    "Make its flatten_with_keys_fn give the same children as its flatten_fn."
                ) from None
        yield node, path
        if node >= 0:
            unused.append(iter(keys_of(node)))


def leaf_paths(shape: Shape, keys_of: KeysOf) -> list[KeyPath]:
    return [tuple(path) for node, path in _nodes_with_paths(shape, keys_of) if node < 0]


def place_of(wanted: int, shape: Shape, contexts: Sequence[Any]) -> str:
    """Where a node is, for a message: `tree['layers'][0]`, with the middle of a long path left out."""
    path = next(path for node, path in _nodes_with_paths(shape, keys_in_spec(shape, contexts)) if node == wanted)
    if len(path) > 24:
        path[12:-12] = ["..."]
    return "tree" + keystr(tuple(path))
