"""Notices the shapes that keep coming back, and keeps a bounded amount of generated code for them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from tracer.pytree import registry
from tracer.pytree.generate import MAX_GENERATED_NODES, generate_match
from tracer.pytree.nodes import IsLeaf
from tracer.pytree.shape import Shape
from tracer.pytree.spec import REPEATS_BEFORE_CODE, TreeSpec, assemble
from tracer.pytree.walk import walk

MAX_SHAPES = 512
MAX_KEPT_NODES = 1_000_000  # Of all those shapes together.
MAX_COUNTED = 4096
MAX_CANDIDATES = 8  # For each root key.

_SAMPLE = 256
_SIZED = frozenset({tuple, list, dict, OrderedDict})
Match = Callable[[Any], tuple[list[Any], TreeSpec] | None]


class CodeCache:
    """The shapes that have recurred under one state of the registry, with their generated code.

    It takes no lock: generated code checks every tree itself, so a lost update costs only time.
    """

    def __init__(self, table: registry.Table, threshold: int) -> None:
        self.table = table
        self.torch_version = table.torch_version
        self.threshold = threshold  # How often a shape is walked before it gets code.
        self.latest: dict[type, Match] = {}  # What last matched a root of each type.
        self.candidates: dict[Hashable, tuple[Match, ...]] = {}
        self.counts: dict[int, int] = {}
        self.shapes: dict[int, Shape] = {}
        self.kept_nodes = 0

    def recurring(self, shape: Shape) -> Shape | None:
        """Count a sighting of `shape`. Once it has recurred, returns the one object that stands for it."""
        if len(shape.kinds) + shape.num_leaves > MAX_GENERATED_NODES:
            return None
        if shape.records:  # Hashing every record would slow the walk down, and a collision costs only time.
            signature = hash((len(shape.kinds), shape.num_leaves, *shape.kinds[:_SAMPLE], *shape.offsets[:_SAMPLE]))
        else:
            signature = hash((*shape.kinds, *shape.arities, *shape.offsets))
        if signature in self.shapes:
            known = self.shapes[signature]
            return known if known.same_structure(shape) else None
        counts = self.counts
        count = counts[signature] = counts.get(signature, 0) + 1
        if count < self.threshold:
            if len(counts) > MAX_COUNTED:
                counts.clear()
            return None
        self.kept_nodes += shape.num_nodes
        if len(self.shapes) >= MAX_SHAPES or self.kept_nodes > MAX_KEPT_NODES:
            clear(2 * self.threshold)  # More shapes are in use than fit, so that code is made ever more rarely.
            return None
        self.shapes[signature] = shape
        return shape

    def add_candidate(self, root: Hashable, shape: Shape) -> None:
        """Try the generated code of `shape` on later trees that have this root key."""
        if shape.match is None:
            shape.match = generate_match(shape, self.table, TreeSpec) or _never
        others = self.candidates.get(root, ())
        if shape.match is not _never and shape.match not in others:
            if len(self.candidates) > MAX_COUNTED:  # A leaf's shape fits roots of any number of types.
                clear(self.threshold)
            self.candidates[root] = (shape.match, *others[: MAX_CANDIDATES - 1])


def clear(threshold: int | None = None) -> CodeCache:
    """Drop every count and all generated code."""
    global cache
    cache = fresh = CodeCache(registry.table, threshold or REPEATS_BEFORE_CODE)
    return fresh


cache = CodeCache(registry.table, REPEATS_BEFORE_CODE)
registry.on_change.append(clear)


def flatten(tree: Any, is_leaf: IsLeaf, failed: Match | None = None) -> tuple[list[Any], TreeSpec]:
    """The leaves and spec of `tree`, from generated code other than `failed` if some fits, else by the walk."""
    table, known, cls = registry.current(), cache, type(tree)
    if known.table is not table:  # Another thread is in the middle of a registration.
        known = clear()
    root = _root_key(tree)
    candidates = known.candidates.get(root, ())
    if is_leaf is None:
        for candidate in candidates:
            if candidate is not failed and (flat := candidate(tree)):
                known.latest[cls] = candidate
                return flat
    leaves, shape, contexts = walk(tree, known.table, is_leaf)
    if kept := known.recurring(shape):
        shape = kept
        if is_leaf is None:
            known.add_candidate(root, kept)
    return leaves, assemble(shape, contexts)


def _root_key(tree: Any) -> Hashable:
    """What can be told of a tree's shape at a glance."""
    cls: Any = type(tree)
    if cls is tuple and len(tree) == 2 and type(tree[0]) is tuple and type(tree[1]) is dict:
        return len(tree[0]), len(tree[1])  # Every call is an `(args, kwargs)`, so these need telling apart.
    return (cls, len(tree)) if cls in _SIZED else cls


def _never(tree: Any, as_prefix: bool = False) -> None:
    """The match of a shape that does not suit generated code."""
