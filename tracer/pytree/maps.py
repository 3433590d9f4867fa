"""Functions applied over the leaves of trees."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from tracer.pytree.flatten import tree_flatten, tree_iter, tree_leaves
from tracer.pytree.nodes import IsLeaf
from tracer.pytree.spec import TreeSpec

Types = type[Any] | tuple[type[Any], ...] | types.UnionType
Predicate = Callable[[Any], bool]
Unary = Callable[[Any], Any]

_ABSENT: Any = object()


def tree_map(
    func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: IsLeaf = None, keep_shared: bool = False
) -> Any:
    """A tree like `tree` with `func(leaf, *others)` for each leaf. `tree` must be a prefix of each of `rests`."""
    leaves, spec = tree_flatten(tree, is_leaf, keep_shared=keep_shared)
    if rests:
        return spec.unflatten(apply(func, spec, [leaves], rests))
    results = []
    for leaf in leaves:  # `map` would call Python from C, and before 3.12 a comprehension costs a call of its own.
        results.append(func(leaf))
    return spec.unflatten(results)


def apply(func: Callable[..., Any], spec: TreeSpec, columns: list[list[Any]], rests: tuple[Any, ...]) -> list[Any]:
    """`func` on each row of `columns`, followed by what each of `rests` has in that place."""
    for number, rest in enumerate(rests, 2):
        try:
            columns.append(spec.flatten_up_to(rest))
        except ValueError as error:
            error.add_note(f"Tree {number} must have the containers of tree 1.")
            raise
    return [*map(func, *columns)]


def tree_map_(
    func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: IsLeaf = None, keep_shared: bool = False
) -> Any:
    """Call `func` as `tree_map` does, for its effects. Returns `tree` itself."""
    leaves, spec = tree_flatten(tree, is_leaf, keep_shared=keep_shared)

    def discarding(*arguments: Any) -> None:  # So that the results are not all alive at once.
        func(*arguments)

    apply(discarding, spec, [leaves], rests)
    return tree


def _restricted(selector: Types | Predicate, func: Unary) -> Unary:
    if isinstance(selector, type | tuple | types.UnionType):
        return lambda leaf: func(leaf) if isinstance(leaf, selector) else leaf
    if callable(selector):
        return lambda leaf: func(leaf) if selector(leaf) else leaf
    raise TypeError(f"Select leaves by a type, a tuple of types, or a callable, not by a {type(selector).__name__}.")


def map_only(type_or_types_or_pred: Types | Predicate, /) -> Callable[[Unary], Unary]:
    """A decorator: the function is applied to the values that are selected, and the others pass through."""
    _restricted(type_or_types_or_pred, id)  # A bad selector is refused here, where it was written.
    return lambda func: functools.wraps(func)(_restricted(type_or_types_or_pred, func))


def tree_map_only(type_or_types_or_pred: Types | Predicate, /, func: Unary, tree: Any, is_leaf: IsLeaf = None) -> Any:
    """`tree_map` on the selected leaves; the others are kept."""
    return tree_map(_restricted(type_or_types_or_pred, func), tree, is_leaf=is_leaf)


def tree_map_only_(type_or_types_or_pred: Types | Predicate, /, func: Unary, tree: Any, is_leaf: IsLeaf = None) -> Any:
    """`tree_map_` on the selected leaves."""
    return tree_map_(_restricted(type_or_types_or_pred, func), tree, is_leaf=is_leaf)


def tree_all(pred: Predicate, tree: Any, is_leaf: IsLeaf = None) -> bool:
    """Whether `pred` holds for every leaf."""
    return all(map(pred, tree_iter(tree, is_leaf)))


def tree_any(pred: Predicate, tree: Any, is_leaf: IsLeaf = None) -> bool:
    """Whether `pred` holds for some leaf."""
    return any(map(pred, tree_iter(tree, is_leaf)))


def tree_all_only(type_or_types: Types, /, pred: Predicate, tree: Any, is_leaf: IsLeaf = None) -> bool:
    """Whether `pred` holds for every leaf of these types."""
    return all(pred(leaf) for leaf in tree_iter(tree, is_leaf) if isinstance(leaf, type_or_types))


def tree_any_only(type_or_types: Types, /, pred: Predicate, tree: Any, is_leaf: IsLeaf = None) -> bool:
    """Whether `pred` holds for some leaf of these types."""
    return any(pred(leaf) for leaf in tree_iter(tree, is_leaf) if isinstance(leaf, type_or_types))


def tree_reduce(func: Callable[[Any, Any], Any], tree: Any, initial: Any = _ABSENT, *, is_leaf: IsLeaf = None) -> Any:
    """`functools.reduce` over the leaves."""
    leaves = tree_leaves(tree, is_leaf)
    if initial is not _ABSENT:
        return functools.reduce(func, leaves, initial)
    if not leaves:
        raise TypeError("Cannot reduce a tree without leaves. Pass an initial value.")
    return functools.reduce(func, leaves)
