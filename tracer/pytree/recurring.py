"""Notices the shapes that keep coming back, and keeps a bounded amount of generated code for them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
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
MAX_GUESSES = 8  # For roots that look alike.

_SIZED = frozenset({tuple, list, dict, OrderedDict})
Match = Callable[[Any], tuple[list[Any], TreeSpec] | None]


class Memory:
    """What has recurred under one state of the registry.

    It takes no lock: generated code checks every tree itself, so a lost update costs only time.
    """

    def __init__(self, table: registry.Table, patience: int) -> None:
        self.table = table
        self.torch_version = table.torch_version
        self.patience = patience  # How often a shape is walked before it gets code.
        self.latest: dict[type, Match] = {}  # What last matched a root of each type.
        self.guesses: dict[Any, tuple[Match, ...]] = {}
        self.counts: dict[int, int] = {}
        self.shapes: dict[int, Shape] = {}
        self.kept_nodes = 0

    def recurring(self, shape: Shape) -> Shape | None:
        """Count a sighting of `shape`. Once it has recurred, returns the one object that stands for it."""
        if len(shape.kinds) + shape.num_leaves > MAX_GENERATED_NODES:
            return None
        signature = hash((*shape.kinds, *shape.arities, *shape.offsets))
        if signature in self.shapes:
            known = self.shapes[signature]
            return known if known.is_like(shape) else None
        counts = self.counts
        count = counts[signature] = counts.get(signature, 0) + 1
        if count < self.patience:
            if len(counts) > MAX_COUNTED:
                counts.clear()
            return None
        self.kept_nodes += shape.num_nodes
        if len(self.shapes) >= MAX_SHAPES or self.kept_nodes > MAX_KEPT_NODES:
            forget(2 * self.patience)  # More shapes are in use than fit, so that code is made ever more rarely.
            return None
        self.shapes[signature] = shape
        return shape


def forget(patience: int | None = None) -> Memory:
    """Drop every count and all generated code."""
    global memory
    memory = fresh = Memory(registry.table, patience or REPEATS_BEFORE_CODE)
    return fresh


memory = Memory(registry.table, REPEATS_BEFORE_CODE)
registry.on_change.append(forget)


def flatten(tree: Any, is_leaf: IsLeaf, failed: Match | None = None) -> tuple[list[Any], TreeSpec]:
    """The leaves and spec of `tree`, from generated code other than `failed` if some fits, else by the walk."""
    table, known, cls = registry.current(), memory, type(tree)
    if known.table is not table:  # Another thread is in the middle of a registration.
        known = forget()
    root: Any = cls
    if cls is tuple and len(tree) == 2 and type(tree[0]) is tuple and type(tree[1]) is dict:
        root = len(tree[0]), len(tree[1])  # Every call is an `(args, kwargs)`, so these need telling apart.
    elif cls in _SIZED:
        root = cls, len(tree)
    guesses = known.guesses.get(root, ())
    if is_leaf is None:
        for guess in guesses:
            if guess is not failed and (flat := guess(tree)):
                known.latest[cls] = guess
                return flat
    leaves, shape, contexts = walk(tree, known.table, is_leaf)
    if kept := known.recurring(shape):
        shape = kept
        if is_leaf is None:
            match = kept.match = kept.match or generate_match(kept, known.table, TreeSpec) or _never
            if match is not _never and match not in guesses:
                if len(known.guesses) > MAX_COUNTED:  # A leaf's shape fits roots of any number of types.
                    forget(known.patience)
                known.guesses[root] = (match, *guesses[: MAX_GUESSES - 1])
    return leaves, assemble(shape, contexts)


def _never(tree: Any, as_prefix: bool = False) -> None:
    """The match of a shape that does not suit generated code."""
