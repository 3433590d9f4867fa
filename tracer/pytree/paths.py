"""Leaves together with where they are: as key paths, or as dotted names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tracer.pytree import registry
from tracer.pytree.keys import KeyPath, keystr, leaf_paths, place_of
from tracer.pytree.maps import apply
from tracer.pytree.nodes import GetAttrKey, IsLeaf, MappingKey, SequenceKey, positions
from tracer.pytree.spec import TreeSpec, as_spec, assemble
from tracer.pytree.walk import walk

_KEY_FIELDS = {MappingKey: "key", GetAttrKey: "name", SequenceKey: "idx"}


def _flatten_with_paths(
    tree: Any, is_leaf: IsLeaf, need_keys: bool = True
) -> tuple[list[KeyPath], list[Any], TreeSpec]:
    containers: list[Any] = []
    leaves, shape, contexts = walk(tree, registry.current(), is_leaf, None, containers)

    def keys_of(node: int) -> Iterable[Any]:
        keys = shape.kinds[node].keys_of(containers[node], contexts[node], shape.arities[node])
        if keys is None and need_keys:
            raise ValueError(
                f"Did not find a flatten_with_keys_fn for {shape.kinds[node].type}, at "
                f"{place_of(node, shape, contexts)}. Pass one to register_pytree_node."
            )
        return positions(None, shape.arities[node]) if keys is None else keys

    return leaf_paths(shape, keys_of), leaves, assemble(shape, contexts)


def tree_flatten_with_path(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    """`tree_flatten`, with each leaf as a pair of its path and itself."""
    paths, leaves, spec = _flatten_with_paths(tree, is_leaf)
    return [*zip(paths, leaves, strict=True)], spec


def tree_leaves_with_path(tree: Any, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    """Each leaf as a pair of its path and itself."""
    return tree_flatten_with_path(tree, is_leaf)[0]


def tree_map_with_path(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: IsLeaf = None) -> Any:
    """`tree_map`, with the leaf's path as the first argument of `func`."""
    paths, leaves, spec = _flatten_with_paths(tree, is_leaf)
    return spec.unflatten(apply(func, spec, [paths, leaves], rests))


def flatten_keys(tree: Any, sep: str = ".", is_leaf: IsLeaf = None) -> dict[str, Any]:
    """The leaves by dotted name, as in a state dict: `{'layers.0.weight': w}`."""
    paths, leaves, _ = _flatten_with_paths(tree, is_leaf, need_keys=False)
    return dict(zip(_dotted(paths, sep), leaves, strict=True))


def unflatten_keys(flat: Mapping[str, Any], sep: str = ".", *, treespec: TreeSpec | None = None) -> Any:
    """Nested dicts from dotted names. With `treespec`, a tree of that structure, whose names must be those given."""
    if treespec is None:
        return _nested(flat, sep)
    spec = as_spec(treespec)
    names = _dotted(spec.paths(), sep)
    if unmatched := [name for name in (*names, *flat) if name not in flat or name not in names]:
        finding = "is not in the spec" if unmatched[0] in flat else "is missing"
        raise ValueError(
            f"The names do not fit the spec: {unmatched[0]!r} {finding} ({len(unmatched):,} in all differ)."
        )
    return spec.unflatten([flat[name] for name in names])


def _dotted(paths: list[KeyPath], sep: str) -> dict[str, KeyPath]:
    _check_separator(sep)
    names: dict[str, KeyPath] = {}
    for path in paths:
        name = sep.join(map(_part, path))
        if name in names:
            raise ValueError(
                f"tree{keystr(names[name])} and tree{keystr(path)} collide: both would be named {name!r}. "
                "Rename a key, or pass another sep."
            )
        names[name] = path
    return names


def _part(entry: Any) -> str:
    field = _KEY_FIELDS.get(type(entry))
    return str(entry if field is None else getattr(entry, field))


def _nested(flat: Mapping[str, Any], sep: str) -> dict[str, Any]:
    _check_separator(sep)
    root: dict[str, Any] = {}
    made_for: dict[int, str] = {}  # The name that made each dict. A value that is a dict is not in here.
    for name, value in flat.items():
        if not isinstance(name, str):
            raise TypeError(f"Dotted names are strings, but {name!r} is a {type(name).__name__}.")
        *parents, last = name.split(sep)
        level = root
        for depth, part in enumerate(parents, 1):
            if part not in level:
                level[part] = {}
                made_for[id(level[part])] = name
            level = level[part]
            if id(level) not in made_for:
                raise _collision(sep.join(parents[:depth]), name)
        if last in level:
            raise _collision(name, made_for[id(level[last])])
        level[last] = value
    return root


def _check_separator(sep: str) -> None:
    if not isinstance(sep, str) or not sep:
        raise ValueError(f"sep must be a string of at least one character, but is {sep!r}.")


def _collision(short: str, long: str) -> ValueError:
    return ValueError(
        f"{short!r} and {long!r} collide: {short!r} cannot be both a value and a dict. Rename one, or pass another sep."
    )
