"""A shape written out as text, without recursion. Every printed form of a tree goes through here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracer.pytree.nodes import REFERENCE
from tracer.pytree.shape import Shape


class Delimiters(NamedTuple):
    """The text around and between the children of one container."""

    opening: str
    prefixes: Sequence[str] = ()  # What comes before each child, its separator included.
    closing: str = ""


def separated(labels: Sequence[str], separator: str = ", ") -> list[str]:
    """The prefixes that put `separator` between children with these labels."""
    return [*labels[:1], *(separator + label for label in labels[1:])]


def render(shape: Shape, leaves: Sequence[str], delimiters_of: Callable[[int, int], Delimiters]) -> str:
    """The text of a tree. `delimiters_of` is given a container's number and depth."""
    parts: list[str] = []
    enclosing: list[Delimiters] = []
    for node, depth, _, position in shape.preorder():
        while len(enclosing) > depth:
            parts.append(enclosing.pop().closing)
        if enclosing:
            parts.append(enclosing[-1].prefixes[position])
        if node < 0:
            parts.append(leaves[~node])
        else:
            enclosing.append(delimiters_of(node, depth))
            parts.append(enclosing[-1].opening)
    parts += [delimiters.closing for delimiters in reversed(enclosing)]
    return "".join(parts)


def reference_marks(shape: Shape, contexts: Sequence[Any]) -> dict[int, str]:
    """`#1`, `#2` and so on for each container that is referred to, and the same for the references to it."""
    targets = {node: node - contexts[node] for node, kind in enumerate(shape.kinds) if kind is REFERENCE}
    marks = {target: f"#{number}" for number, target in enumerate(sorted({*targets.values()}), 1)}
    return marks | {node: marks[target] for node, target in targets.items()}


def mark_references(
    shape: Shape, contexts: Sequence[Any], delimiters_of: Callable[[int], Delimiters]
) -> list[Delimiters]:
    """The delimiters of each container, with `#1=` before one that is referred to and `#1` for each reference to it."""
    marks = reference_marks(shape, contexts)

    def marked(node: int) -> Delimiters:
        if shape.kinds[node] is REFERENCE:
            return Delimiters(marks[node])
        delimiters = delimiters_of(node)
        return delimiters._replace(opening=f"{marks[node]}={delimiters.opening}") if node in marks else delimiters

    return [marked(node) for node in range(len(contexts))]
