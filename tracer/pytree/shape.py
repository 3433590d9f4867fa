"""A tree's structure as a flat pre-order sequence, without its leaves or contexts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tracer.pytree.nodes import REFERENCE, NodeDef


class Field(NamedTuple):
    """A container in a record. A leaf among its children is None; a row, which has any number of leaves, has None."""

    kind: NodeDef
    children: list[Field | None] | None


class Records(NamedTuple):
    """The children of a container, where all have one structure."""

    record: Field
    length: int
    size: int  # Containers in each record.
    num_leaves: int  # In all of them.
    has_rows: bool


class Shape:
    """Each container's definition, its number of children, and how many leaves come before it.

    Leaves are implied by the offsets: `(x, [y, z])` is `tuple/2 at 0, list/2 at 1` with 3 leaves. Containers are
    numbered from 0, and where a number can stand for any node, leaf `n` is `~n`. Contexts (dict keys and the like)
    travel beside the shape, one for each container, so that generated code depends on no user data.
    """

    # What only some shapes come to need has a class-level default, so that a new shape costs little.
    rebuilds = 0
    records: dict[int, Records] = {}  # By container, where the walk noticed them. This default is never filled.
    match: Callable[..., Any] | None = None  # Generated code, once the shape has recurred.
    build: Callable[[list[Any], Sequence[Any]], Any] | None = None

    def __init__(self, kinds: list[NodeDef], arities: list[int], offsets: list[int], num_leaves: int) -> None:
        self.kinds = kinds
        self.arities = arities
        self.offsets = offsets
        self.num_leaves = num_leaves

    @classmethod
    def joining(cls, kind: NodeDef, parts: Sequence[Shape]) -> Shape:
        """A container whose children have these shapes."""
        shape = cls([kind], [len(parts)], [0], 0)
        for part in parts:
            shape.kinds += part.kinds
            shape.arities += part.arities
            shape.offsets += [shape.num_leaves + offset for offset in part.offsets]
            shape.num_leaves += part.num_leaves
        return shape

    @property
    def root(self) -> int:
        return 0 if self.kinds else ~0

    @property
    def has_references(self) -> bool:
        return REFERENCE in self.kinds

    @property
    def depth(self) -> int:
        return max(depth for _, depth, _, _ in self.preorder())

    @property
    def types(self) -> list[Any]:
        return [kind.type for kind in self.kinds]

    @property
    def num_nodes(self) -> int:
        return len(self.kinds) + self.num_leaves

    def preorder(self) -> Iterator[tuple[int, int, int, int]]:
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

    def postorder(self) -> Iterator[int]:
        """The containers in post-order."""
        enclosing: list[int] = []
        for node, depth, _, _ in self.preorder():
            while len(enclosing) > depth:
                yield enclosing.pop()
            if node >= 0:
                enclosing.append(node)
        yield from reversed(enclosing)

    def children(self) -> list[list[int]]:
        """The children of each container."""
        children: list[list[int]] = [[] for _ in self.kinds]
        for node, _, parent, _ in self.preorder():
            if parent >= 0:
                children[parent].append(node)
        return children

    @cached_property
    def extents(self) -> list[tuple[int, int]]:
        """How many containers, itself included, and how many leaves each container spans."""
        extents = [(0, 0)] * len(self.kinds)
        for node, children in reversed([*enumerate(self.children())]):
            inner = [extents[child] for child in children if child >= 0]
            num_leaves = len(children) - len(inner) + sum(count for _, count in inner)
            extents[node] = 1 + sum(size for size, _ in inner), num_leaves
        return extents

    @cached_property
    def root_children(self) -> list[int]:
        """The children of the root, found without visiting what lies below them."""
        root_children = []
        container, leaf = 1, 0
        for _ in range(self.arities[0] if self.kinds else 0):
            if container < len(self.kinds) and self.offsets[container] == leaf:
                root_children.append(container)
                size, num_leaves = self.extents[container]
                container, leaf = container + size, leaf + num_leaves
            else:
                root_children.append(~leaf)
                leaf += 1
        return root_children

    def part(self, node: int) -> Shape:
        """The shape of one container and all that it holds."""
        size, num_leaves = self.extents[node]
        span, start = slice(node, node + size), self.offsets[node]
        part = Shape(self.kinds[span], self.arities[span], [at - start for at in self.offsets[span]], num_leaves)
        part.extents = self.extents[span]
        return part

    def same_structure(self, other: Shape) -> bool:
        """Whether both have the same types of container in the same places."""
        return self is other or (
            self.num_leaves == other.num_leaves
            and self.offsets == other.offsets
            and self.arities == other.arities
            and (self.kinds == other.kinds or self.types == other.types)
        )

    def target(self, reference: int, contexts: Sequence[Any]) -> int:
        """The container that a reference stands for."""
        target = reference - contexts[reference]
        if not 0 <= target < reference or self.kinds[target] is REFERENCE:
            raise ValueError(
                "This spec refers to a container that is not in it, as a part of a cyclic or shared spec can. "
                "Use the spec of the whole tree."
            )
        return target


Flat = tuple[list[Any], Shape, list[Any]]  # leaves, shape, contexts
