"""The printed forms of a spec: as a constructor and as a literal."""

from __future__ import annotations

import contextlib
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

from tracer.pytree.contents import Contents, look_of_contents
from tracer.pytree.keys import keys_from_context
from tracer.pytree.nodes import labels_of
from tracer.pytree.rebuild import rebuild
from tracer.pytree.render import Delimiters, mark_references, render, separated
from tracer.pytree.shape import Shape

MAX_INDENTED_DEPTH = 100  # Text indented further would grow with the square of the depth.
MAX_ABRIDGED_NODES = 40


class _Star(str):
    """A stand-in for a leaf."""

    def __repr__(self) -> str:
        return "*"


def constructor_form(shape: Shape, contexts: Sequence[Any]) -> str:
    """`TreeSpec(list, None, [*, *])`, laid out as torch does."""

    def delimiters_of(node: int, depth: int) -> Delimiters:
        separator = ",\n" + "  " * min(depth + 1, MAX_INDENTED_DEPTH)
        opening = f"TreeSpec({shape.kinds[node].type.__name__}, {contexts[node]}, ["
        return Delimiters(opening, separated([""] * shape.arities[node], separator), "])")

    return render(shape, ["*"] * shape.num_leaves, delimiters_of)


def literal_form(shape: Shape, contexts: Sequence[Any]) -> str:
    """The `repr` of the tree with stars for leaves, as in torch, or an outline where that cannot be had."""
    if not shape.has_references and shape.depth <= MAX_INDENTED_DEPTH:
        with contextlib.suppress(Exception):  # A type may refuse stars for children.
            return repr(rebuild(shape, [_Star("*")] * shape.num_leaves, contexts))
    return _outline(shape, contexts)


def abridged(shape: Shape, contexts: Sequence[Any]) -> str:
    """A form short enough for a message."""
    if shape.num_nodes <= MAX_ABRIDGED_NODES:
        return _outline(shape, contexts)
    return f"a {class_of(0, shape, contexts).__name__} of {shape.arities[0]:,} children"


def _outline(shape: Shape, contexts: Sequence[Any]) -> str:
    def delimiters_of(node: int) -> Delimiters:
        cls, arity = class_of(node, shape, contexts), shape.arities[node]
        labels = labels_of(keys_from_context(shape.kinds[node], contexts[node], arity))
        return look_of_contents(Contents(cls, arity) if labels is None else Contents(cls, labels=labels))

    all_delimiters = mark_references(shape, contexts, delimiters_of)
    return render(shape, ["*"] * shape.num_leaves, lambda node, depth: all_delimiters[node])


def class_of(node: int, shape: Shape, contexts: Sequence[Any]) -> type:
    node_type = shape.kinds[node].type
    return contexts[node] if node_type is namedtuple else node_type
