"""From a tree to its leaves and back."""

from __future__ import annotations

import dataclasses
import enum
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tracer.pytree import recurring, registry
from tracer.pytree.constants import is_array, is_constant
from tracer.pytree.keys import place_of
from tracer.pytree.model_output import MAPPING_BASES
from tracer.pytree.nodes import IsLeaf
from tracer.pytree.registry import TORCH_NODES
from tracer.pytree.shape import Shape
from tracer.pytree.spec import TreeSpec, as_spec, assemble
from tracer.pytree.walk import walk, walk_lazily
from tracer.torch_private import dict_version, torch_pytree

_KNOWN_LEAVES = (
    *(torch.Tensor, torch.nn.Module, torch.Size, torch.Generator, torch.SymInt, torch.SymFloat, torch.SymBool),
    *(enum.Enum, slice, type, types.FunctionType, types.BuiltinFunctionType),
)


def tree_flatten(
    tree: Any, is_leaf: IsLeaf = None, *, strict: bool = False, keep_shared: bool = False
) -> tuple[list[Any], TreeSpec]:
    """The leaves of `tree` from left to right, and the spec that puts them back.

    `is_leaf` keeps whole the subtrees that it accepts. `strict` refuses a leaf of an unknown type. With `keep_shared`
    a container that appears twice is read once, and is one object again when rebuilt.
    """
    if strict or keep_shared:
        return _flatten_with_options(tree, is_leaf, strict, keep_shared)
    cache = recurring.cache
    match = cache.latest.get(type(tree))
    if match is not None and is_leaf is None and cache.torch_version == dict_version(TORCH_NODES):
        return match(tree) or recurring.flatten(tree, None, match)
    return recurring.flatten(tree, is_leaf)


def _flatten_with_options(tree: Any, is_leaf: IsLeaf, strict: bool, keep_shared: bool) -> tuple[list[Any], TreeSpec]:
    if keep_shared:
        leaves, shape, contexts = walk(tree, registry.current(), is_leaf, _can_be_shared)
        spec = assemble(shape, contexts)
    else:
        leaves, spec = tree_flatten(tree, is_leaf)
    if strict:
        for number, leaf in enumerate(leaves):
            if not (_is_known_leaf(leaf) or (is_leaf is not None and is_leaf(leaf))):
                raise _unknown_leaf(leaf, place_of(~number, spec._shape, spec._contexts))
    return leaves, spec


def _can_be_shared(container: Any) -> bool:
    return type(container) is not tuple or len(container) > 0  # There is only one empty tuple.


def _is_known_leaf(leaf: Any) -> bool:
    return (
        issubclass(type(leaf), _KNOWN_LEAVES) or is_constant(leaf) or is_array(leaf) or registry.is_opaque(type(leaf))
    )


def _unknown_leaf(leaf: Any, place: str) -> TypeError:
    cls = type(leaf)
    register = "register_pytree_node"
    if issubclass(cls, MAPPING_BASES):
        register = "register_model_output"
    elif dataclasses.is_dataclass(cls):
        register = "register_dataclass"
    return TypeError(
        f"{place} is a {cls.__name__}, which is neither a registered node nor a known leaf. "
        f"Register it with pytree.{register}, or with pytree.register_opaque to keep it whole."
    )


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    """The tree with these leaves and this structure. As in torch, the arguments may come in either order."""
    if type(treespec) is TreeSpec:
        shape = treespec._shape
        build = shape.build
        if build is not None and type(leaves) is list and len(leaves) == shape.num_leaves:
            return build(leaves, treespec._contexts)
        return treespec.unflatten(leaves)
    if isinstance(leaves, TreeSpec | torch_pytree.TreeSpec):
        return leaves.unflatten(treespec)  # type: ignore[arg-type]
    return as_spec(treespec).unflatten(leaves)


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of `tree` from left to right."""
    return tree_flatten(tree, is_leaf)[0]


def arg_tree_leaves(*args: Any, **kwargs: Any) -> list[Any]:
    """The leaves of all the arguments."""
    return tree_flatten((*args, *kwargs.values()))[0]


def tree_iter(tree: Any, is_leaf: IsLeaf = None) -> Iterator[Any]:
    """The leaves of `tree`, opening each container only when it is reached."""
    return walk_lazily(tree, registry.current(), is_leaf)


def tree_structure(tree: Any, is_leaf: IsLeaf = None, *, keep_shared: bool = False) -> TreeSpec:
    """The spec of `tree`."""
    return tree_flatten(tree, is_leaf, keep_shared=keep_shared)[1]


def tree_is_leaf(tree: Any, is_leaf: IsLeaf = None) -> bool:
    """Whether `tree` is a single leaf."""
    return (is_leaf is not None and bool(is_leaf(tree))) or registry.lookup(type(tree)) is None


def tree_flatten_one_level(tree: Any) -> tuple[list[Any], TreeSpec]:
    """The children of a container, and the spec that has them as its leaves."""
    kind = registry.lookup(type(tree))
    if kind is None:
        raise ValueError(f"A {type(tree).__name__} is a leaf and has no children. Test with pytree.tree_is_leaf first.")
    children, context = kind.flatten(tree)
    return [*children], assemble(Shape([kind], [len(children)], [0], len(children)), [context])
