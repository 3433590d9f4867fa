"""Specs as JSON, in torch's protocol 1."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterator
from typing import Any

from tracer.pytree import deep_json
from tracer.pytree.keys import place_of
from tracer.pytree.limits import MAX_DEPTH, MAX_NODES, TreeLimitError
from tracer.pytree.nodes import REFERENCE
from tracer.pytree.render import Delimiters, render, separated
from tracer.pytree.shape import Shape
from tracer.pytree.spec import TreeSpec, as_spec, assemble
from tracer.pytree.stored import UnknownTypeError, dump_node, load_node, to_json

PROTOCOL = 1
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}


def treespec_dumps(treespec: TreeSpec, protocol: int | None = None) -> str:
    """The spec as JSON. Torch reads it too, unless it has a loop, a shared container or a dict's extra attributes."""
    spec = as_spec(treespec)
    _check_protocol(PROTOCOL if protocol is None else protocol)
    shape, contexts = spec._shape, spec._contexts

    def delimiters_of(node: int, depth: int) -> Delimiters:
        if shape.kinds[node] is REFERENCE:
            shape.target(node, contexts)
        try:
            name, stored = map(to_json, dump_node(shape.kinds[node], contexts[node]))
        except UnknownTypeError as error:
            raise UnknownTypeError(f"Cannot serialise {place_of(node, shape, contexts)}: {error}") from None
        except TypeError as error:
            raise TypeError(
                f"Cannot serialise the context of {place_of(node, shape, contexts)}: {error}. Make it JSON data, or "
                "register the type with to_dumpable_context and from_dumpable_context."
            ) from error
        opening = f'{{"type": {name}, "context": {stored}, "children_spec": ['
        return Delimiters(opening, separated([""] * shape.arities[node]), "]}")

    return f"[{PROTOCOL}, {render(shape, [to_json(_LEAF)] * shape.num_leaves, delimiters_of)}]"


def treespec_loads(serialized: str | bytes) -> TreeSpec:
    """The spec that this or torch's `treespec_dumps` wrote. Imports nothing; a ValueError says what is wrong."""
    try:
        document = deep_json.loads(serialized)
    except json.JSONDecodeError as error:
        raise ValueError(f"The treespec is not valid JSON: {error}.") from None
    if type(document) is not list or len(document) != 2:
        raise ValueError(f"A treespec is a list of a protocol and a node, but this is {reprlib.repr(document)}.")
    _check_protocol(document[0])
    shape = Shape([], [], [], 0)
    contexts: list[Any] = []
    enclosing: list[Iterator[tuple[int, Any]]] = [enumerate(document[1:])]
    path = [0]
    while enclosing:
        for position, node in enclosing[-1]:
            path[-1] = position
            if node == _LEAF:
                shape.num_leaves += 1
                continue
            try:
                children = _append(node, shape, contexts)
            except (ValueError, RecursionError) as error:
                kind = UnknownTypeError if isinstance(error, UnknownTypeError) else ValueError
                raise kind(f"Cannot load the treespec at {_place(path)}: {str(error).rstrip('.')}.") from error
            if (children and len(enclosing) > MAX_DEPTH) or shape.num_nodes > MAX_NODES:
                raise TreeLimitError(f"The treespec passes the limit of {MAX_DEPTH:,} levels or {MAX_NODES:,} nodes.")
            enclosing.append(enumerate(children))
            path.append(0)
            break
        else:
            enclosing.pop()
            path.pop()
    return assemble(shape, contexts)


def _append(node: Any, shape: Shape, contexts: list[Any]) -> list[Any]:
    """Add one stored container to the shape, and return its children."""
    if type(node) is not dict or node.keys() != _LEAF.keys():
        found = [*node] if type(node) is dict else node
        raise ValueError(f"a node has the fields {', '.join(_LEAF)}, but this has {reprlib.repr(found)}")
    children = node["children_spec"]
    if type(children) is not list:
        raise ValueError(f"children_spec is a list, but this is {reprlib.repr(children)}")
    if node["type"] is None:
        raise ValueError("a leaf, whose type is null, has no context and no children")
    kind, context = load_node(node["type"], node["context"], len(children))
    if kind is REFERENCE and (context > len(contexts) or shape.kinds[-context] is REFERENCE):
        raise ValueError(f"there is no container {context} back for this reference")
    shape.kinds.append(kind)
    shape.arities.append(len(children))
    shape.offsets.append(shape.num_leaves)
    contexts.append(context)
    return children


def _check_protocol(protocol: Any) -> None:
    if type(protocol) is not int or protocol != PROTOCOL:
        raise ValueError(f"Unknown protocol {reprlib.repr(protocol)}. The only one is {PROTOCOL}.")


def _place(path: list[int]) -> str:
    steps = [f".children_spec[{position}]" for position in path[1:]]
    return "root" + "".join(steps if len(steps) <= 8 else [*steps[:4], f".({len(steps) - 8:,} more)", *steps[-4:]])
