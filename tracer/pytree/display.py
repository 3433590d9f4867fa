"""The printed forms of a spec: as a constructor, as a literal and as HTML."""

from __future__ import annotations

import contextlib
import reprlib
from collections import namedtuple
from collections.abc import Sequence
from html import escape
from itertools import islice
from typing import Any

from tracer.pytree.contents import Contents, look_of_contents
from tracer.pytree.keys import keys_from_context
from tracer.pytree.nodes import REFERENCE, labels_of
from tracer.pytree.rebuild import rebuild
from tracer.pytree.render import Look, marked_looks, reference_marks, render, separated
from tracer.pytree.shape import Shape

MAX_INDENTED_DEPTH = 100  # Text indented further would grow with the square of the depth.
MAX_ABRIDGED_NODES = 40
MAX_HTML_ROWS, MAX_HTML_CHILDREN, MAX_HTML_DEPTH, MAX_HTML_LABEL = 1000, 50, 24, 80
_UNFOLDED_DEPTH = 2

_FRAME = "font-family:monospace;color:inherit;line-height:1.5;text-align:left"
_BRANCH = "margin-left:.3em;padding-left:1.2em;border-left:1px solid color-mix(in srgb,currentColor 30%,transparent)"


class _Star(str):
    """A stand-in for a leaf."""

    def __repr__(self) -> str:
        return "*"


def constructor_form(shape: Shape, contexts: Sequence[Any]) -> str:
    """`TreeSpec(list, None, [*, *])`, laid out as torch does."""

    def look_of(node: int, depth: int) -> Look:
        separator = ",\n" + "  " * min(depth + 1, MAX_INDENTED_DEPTH)
        opening = f"TreeSpec({shape.kinds[node].type.__name__}, {contexts[node]}, ["
        return Look(opening, separated([""] * shape.arities[node], separator), "])")

    return render(shape, ["*"] * shape.num_leaves, look_of)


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
    return f"a {_class_of(0, shape, contexts).__name__} of {shape.arities[0]:,} children"


def _outline(shape: Shape, contexts: Sequence[Any]) -> str:
    def look_of(node: int) -> Look:
        cls, arity = _class_of(node, shape, contexts), shape.arities[node]
        labels = labels_of(keys_from_context(shape.kinds[node], contexts[node], arity))
        return look_of_contents(Contents(cls, arity) if labels is None else Contents(cls, labels=labels))

    looks = marked_looks(shape, contexts, look_of)
    return render(shape, ["*"] * shape.num_leaves, lambda node, depth: looks[node])


def _class_of(node: int, shape: Shape, contexts: Sequence[Any]) -> type:
    node_type = shape.kinds[node].type
    return contexts[node] if node_type is namedtuple else node_type


def html_form(shape: Shape, contexts: Sequence[Any]) -> str:
    """A row for each node, in containers that fold. It takes its colours from the page."""
    children, marks = shape.children(), reference_marks(shape, contexts)
    rows_left = MAX_HTML_ROWS

    def row(node: int, label: str, depth: int) -> str:
        nonlocal rows_left
        rows_left -= 1
        if node < 0:
            return f"<div>{label}* {_faint(f'leaf {~node}')}</div>"
        if shape.kinds[node] is REFERENCE:
            return f"<div>{label}{marks[node]}</div>"
        arity, num_leaves = shape.arities[node], shape.extents[node][1]
        mark = f"{marks[node]}=" if node in marks else ""
        name = _text(_class_of(node, shape, contexts).__name__)
        title = f"{label}{mark}<b>{name}</b> " + _faint(f"{num_leaves:,} {'leaf' if num_leaves == 1 else 'leaves'}")
        if not arity:
            return f"<div>{title}</div>"
        rows = []
        keys = keys_from_context(shape.kinds[node], contexts[node], arity)
        for child, key in islice(zip(children[node], keys, strict=False), MAX_HTML_CHILDREN):
            if rows_left <= 0 or depth >= MAX_HTML_DEPTH:
                break
            rows.append(row(child, f"{_key_text(key)} ", depth + 1))
        if len(rows) < arity:
            rows.append(f"<div>{_faint(f'... {arity - len(rows):,} more')}</div>")
        return (
            f"<details{' open' * (depth < _UNFOLDED_DEPTH)}>"
            f'<summary style="cursor:pointer;display:list-item">{title}</summary>'
            f'<div style="{_BRANCH}">{"".join(rows)}</div></details>'
        )

    return f'<div style="{_FRAME}">{row(shape.root, "", 0)}</div>'


def _key_text(key: Any) -> str:
    try:
        return _text(str(key))
    except Exception:  # noqa: BLE001 - the `repr` of a dict's key is the user's code.
        return _text(f"[{reprlib.repr(getattr(key, 'key', key))}]")


def _text(text: str) -> str:
    return escape(text if len(text) <= MAX_HTML_LABEL else f"{text[:MAX_HTML_LABEL]}...")


def _faint(text: str) -> str:
    return f'<span style="opacity:.65">{text}</span>'
