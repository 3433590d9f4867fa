"""A spec as HTML, with no scripts and no colours of its own."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from html import escape
from itertools import islice
from typing import Any

from tracer.pytree.display import class_of
from tracer.pytree.keys import keys_from_context
from tracer.pytree.nodes import REFERENCE
from tracer.pytree.render import reference_marks
from tracer.pytree.shape import Shape

MAX_ROWS, MAX_CHILDREN, MAX_DEPTH, MAX_LABEL = 1000, 50, 24, 80
_UNFOLDED_DEPTH = 2

_FRAME = "font-family:monospace;color:inherit;line-height:1.5;text-align:left"
_BRANCH = "margin-left:.3em;padding-left:1.2em;border-left:1px solid color-mix(in srgb,currentColor 30%,transparent)"


def html_form(shape: Shape, contexts: Sequence[Any]) -> str:
    """A row for each node, in containers that fold."""
    children, marks = shape.children(), reference_marks(shape, contexts)
    rows_left = MAX_ROWS

    def row(node: int, label: str, depth: int) -> str:
        nonlocal rows_left
        rows_left -= 1
        if node < 0:
            return f"<div>{label}* {_faint(f'leaf {~node}')}</div>"
        if shape.kinds[node] is REFERENCE:
            return f"<div>{label}{marks[node]}</div>"
        arity, num_leaves = shape.arities[node], shape.extents[node][1]
        mark = f"{marks[node]}=" if node in marks else ""
        name = _text(class_of(node, shape, contexts).__name__)
        title = f"{label}{mark}<b>{name}</b> " + _faint(f"{num_leaves:,} {'leaf' if num_leaves == 1 else 'leaves'}")
        if not arity:
            return f"<div>{title}</div>"
        rows = []
        keys = keys_from_context(shape.kinds[node], contexts[node], arity)
        for child, key in islice(zip(children[node], keys, strict=False), MAX_CHILDREN):
            if rows_left <= 0 or depth >= MAX_DEPTH:
                break
            rows.append(row(child, f"{_key_text(key)} ", depth + 1))
        if len(rows) < arity:
            rows.append(f"<div>{_faint(f'... {arity - len(rows):,} more')}</div>")
        opening = "<details open>" if depth < _UNFOLDED_DEPTH else "<details>"
        return (
            f'{opening}<summary style="cursor:pointer;display:list-item">{title}</summary>'
            f'<div style="{_BRANCH}">{"".join(rows)}</div></details>'
        )

    return f'<div style="{_FRAME}">{row(shape.root, "", 0)}</div>'


def _key_text(key: Any) -> str:
    try:
        return _text(str(key))
    except Exception:  # noqa: BLE001 - the `repr` of a dict's key is the user's code.
        return _text(f"[{reprlib.repr(getattr(key, 'key', key))}]")


def _text(text: str) -> str:
    return escape(text if len(text) <= MAX_LABEL else f"{text[:MAX_LABEL]}...")


def _faint(text: str) -> str:
    return f'<span style="opacity:.65">{text}</span>'
