"""A tree's structure as a flat pre-order sequence, without its leaves or contexts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracer.pytree.nodes import REFERENCE, NodeDef


class Shape:
    """Each container's definition, its number of children, and how many leaves come before it.

    Leaves are implied by the offsets: `(x, [y, z])` is `tuple/2 at 0, list/2 at 1` with 3 leaves. Containers are
    numbered from 0, and where a number can stand for any node, leaf `n` is `~n`. Contexts (dict keys and the like)
    travel beside the shape, one for each container, so that generated code depends on no user data.
    """

    __slots__ = ("arities", "build", "has_references", "kinds", "match", "num_leaves", "offsets", "rebuilds")

    def __init__(self, kinds: list[NodeDef], arities: list[int], offsets: list[int], num_leaves: int) -> None:
        self.kinds = kinds
        self.arities = arities
        self.offsets = offsets
        self.num_leaves = num_leaves
        self.has_references = REFERENCE in kinds
        self.rebuilds = 0
        # Generated code, once the shape has recurred.
        self.match: Callable[[Any], Flat | None] | None = None
        self.build: Callable[[Sequence[Any], Sequence[Any]], Any] | None = None

    @property
    def num_nodes(self) -> int:
        return len(self.kinds) + self.num_leaves

    def outline(self) -> Iterator[tuple[int, int, int, int]]:
        """Every node in pre-order, as (node, depth, parent, position among its siblings). The root's parent is -1."""
        arities, offsets = self.arities, [*self.offsets, -1]
        container = leaf = 0
        stack = [(-1, iter(range(1)))]
        while stack:
            depth = len(stack) - 1
            parent, positions = stack[-1]
            for position in positions:
                if offsets[container] == leaf:
                    yield container, depth, parent, position
                    stack.append((container, iter(range(arities[container]))))
                    container += 1
                    break
                yield ~leaf, depth, parent, position
                leaf += 1
            else:
                stack.pop()

    def children(self) -> list[list[int]]:
        """The children of each container."""
        children: list[list[int]] = [[] for _ in self.kinds]
        for node, _, parent, _ in self.outline():
            if parent >= 0:
                children[parent].append(node)
        return children

    def target(self, reference: int, contexts: Sequence[Any]) -> int:
        """The container that a reference stands for."""
        target = reference - contexts[reference]
        if not 0 <= target < reference or self.kinds[target] is REFERENCE:
            raise ValueError(
                "This spec refers to a container that is not in it, as a part of a cyclic or shared spec can. "
                "Use the spec of the whole tree."
            )
        return target


Flat = tuple[list[Any], Shape, Sequence[Any]]  # leaves, shape, contexts
