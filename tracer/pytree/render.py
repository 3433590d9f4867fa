"""A shape written out as text, without recursion. Every printed form of a tree goes through here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracer.pytree.nodes import REFERENCE
from tracer.pytree.shape import Shape


class Look(NamedTuple):
    """The text around and between the children of one container."""

    opening: str
    prefixes: Sequence[str] = ()  # What comes before each child, its separator included.
    closing: str = ""


def separated(labels: Sequence[str], separator: str = ", ") -> list[str]:
    """The prefixes that put `separator` between children with these labels."""
    return [*labels[:1], *(separator + label for label in labels[1:])]


def render(shape: Shape, leaves: Sequence[str], look_of: Callable[[int, int], Look]) -> str:
    """`look_of` is given a container's number and depth."""
    parts: list[str] = []
    around: list[Look] = []
    for node, depth, _, position in shape.outline():
        while len(around) > depth:
            parts.append(around.pop().closing)
        if around:
            parts.append(around[-1].prefixes[position])
        if node < 0:
            parts.append(leaves[~node])
        else:
            around.append(look_of(node, depth))
            parts.append(around[-1].opening)
    parts += [look.closing for look in reversed(around)]
    return "".join(parts)


def reference_marks(shape: Shape, contexts: Sequence[Any]) -> dict[int, str]:
    """`#1`, `#2` and so on for each container that is referred to, and the same for the references to it."""
    targets = {node: node - contexts[node] for node, kind in enumerate(shape.kinds) if kind is REFERENCE}
    marks = {target: f"#{number}" for number, target in enumerate(sorted({*targets.values()}), 1)}
    return marks | {node: marks[target] for node, target in targets.items()}


def marked_looks(shape: Shape, contexts: Sequence[Any], look_of: Callable[[int], Look]) -> list[Look]:
    """The look of each container, with `#1=` before one that is referred to and `#1` for each reference to it."""
    marks = reference_marks(shape, contexts)

    def marked(node: int) -> Look:
        if shape.kinds[node] is REFERENCE:
            return Look(marks[node])
        look = look_of(node)
        return look._replace(opening=f"{marks[node]}={look.opening}") if node in marks else look

    return [marked(node) for node in range(len(contexts))]
