"""Leaves moved from one structure into another."""

from __future__ import annotations

from typing import Any

from tracer.pytree.flatten import tree_flatten, tree_structure, tree_unflatten
from tracer.pytree.keys import place_of
from tracer.pytree.nodes import STANDARD_DICT_TYPES, IsLeaf, dict_keys
from tracer.pytree.spec import TreeSpec, as_spec


def tree_transpose(outer_treespec: TreeSpec, inner_treespec: TreeSpec | None, tree: Any) -> Any:
    """Turn an outer structure of inner ones inside out: a list of dicts becomes a dict of lists.

    Without `inner_treespec`, the first inner tree gives it.
    """
    outer = as_spec(outer_treespec)
    parts = outer.flatten_up_to(tree)
    if inner_treespec is None and not parts:
        raise ValueError("The outer structure has no leaves to take the inner one from. Pass inner_treespec.")
    inner = tree_structure(parts[0]) if inner_treespec is None else as_spec(inner_treespec)
    try:
        rows = [inner.flatten_up_to(part) for part in parts]
    except ValueError:
        # The same mismatch, with its path from the root.
        tree_structure(outer.unflatten([inner.unflatten([0] * inner.num_leaves)] * len(parts))).flatten_up_to(tree)
        raise
    return inner.unflatten([outer.unflatten([row[column] for row in rows]) for column in range(inner.num_leaves)])


def broadcast_prefix(prefix_tree: Any, full_tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """For each leaf of `full_tree`, the leaf of `prefix_tree` that stands over it."""
    return _broadcast(prefix_tree, full_tree, is_leaf)[0]


def tree_broadcast_prefix(prefix_tree: Any, full_tree: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree like `full_tree` in which each leaf of `prefix_tree` is repeated over the subtree in its place."""
    return tree_unflatten(*_broadcast(prefix_tree, full_tree, is_leaf))


def _broadcast(prefix_tree: Any, full_tree: Any, is_leaf: IsLeaf) -> tuple[list[Any], TreeSpec]:
    """Pairs the nodes of the two specs: a subtree flattened alone would follow its loops back over the rest."""
    values, prefix = tree_flatten(prefix_tree, is_leaf)
    prefix.flatten_up_to(full_tree)
    leaves, full = tree_flatten(full_tree, is_leaf)
    upper, lower = prefix._shape, full._shape
    upper_children, lower_children = upper.children(), lower.children()
    pairs = [(upper.root, lower.root)]
    while pairs:
        above, below = pairs.pop()
        if above < 0:
            start, count = (~below, 1) if below < 0 else (lower.offsets[below], lower.extents[below][1])
            leaves[start : start + count] = [values[~above]] * count
        elif below < 0 or lower.arities[below] != upper.arities[above]:
            place = place_of(above, upper, prefix._contexts)
            raise ValueError(f"At {place} the prefix has a container, where the full tree has a leaf or loops back.")
        elif upper.kinds[above].type in STANDARD_DICT_TYPES:
            by_key = dict(zip(dict_keys(lower.kinds[below], full._contexts[below]), lower_children[below], strict=True))
            keys = dict_keys(upper.kinds[above], prefix._contexts[above])
            pairs += zip(upper_children[above], map(by_key.__getitem__, keys), strict=True)
        else:
            pairs += zip(upper_children[above], lower_children[below], strict=True)
    return leaves, full
