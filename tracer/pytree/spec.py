"""`TreeSpec`: the structure of a tree, without its leaves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tracer.pytree import display, registry
from tracer.pytree.generate import generate_build
from tracer.pytree.keys import KeyPath, keys_in_spec, leaf_paths
from tracer.pytree.nodes import DEFAULT_DICT
from tracer.pytree.prefix import subtrees_at_leaves
from tracer.pytree.rebuild import rebuild
from tracer.pytree.shape import Shape
from tracer.torch_private import torch_pytree

REPEATS_BEFORE_CODE = 16  # Generating code costs as much as some dozens of walks.


class TreeSpec:
    """The containers of a tree, with their keys and other contexts. Specs compare, hash and pickle by value."""

    __slots__ = ("__weakref__", "_contexts", "_shape")

    _shape: Shape
    _contexts: list[Any]

    def __init__(self, type: Any, context: Any, children_specs: Iterable[TreeSpec]) -> None:
        """A container of this type around these children; with a type of None, a leaf."""
        children = [as_spec(child, ValueError) for child in children_specs]
        if type is None:
            if children or context is not None:
                raise ValueError("A leaf has neither context nor children. Give the type of the container.")
            self._shape, self._contexts = Shape([], [], [], 1), []
        else:
            self._shape = Shape.joining(registry.definition_of(type), [child._shape for child in children])
            self._contexts = [context, *(inner for child in children for inner in child._contexts)]

    @property
    def type(self) -> Any:
        """The type of the root: None for a leaf, and `collections.namedtuple` for any namedtuple."""
        return None if self.is_leaf() else self._shape.kinds[0].type

    @property
    def context(self) -> Any:
        """What the root needs beside its children, such as a dict's keys."""
        return None if self.is_leaf() else self._contexts[0]

    @property
    def num_leaves(self) -> int:
        return self._shape.num_leaves

    @property
    def num_nodes(self) -> int:
        return self._shape.num_nodes

    @property
    def num_children(self) -> int:
        return 0 if self.is_leaf() else self._shape.arities[0]

    def is_leaf(self) -> bool:
        return not self._contexts

    def child(self, index: int) -> TreeSpec:
        """The spec of one child of the root."""
        if not -self.num_children <= index < self.num_children:
            raise IndexError(f"Child index {index} is out of range: this spec has {self.num_children} children.")
        node = self._shape.root_children[index]
        if node < 0:
            return _LEAF
        part = self._shape.part(node)
        return assemble(part, self._contexts[node : node + len(part.kinds)])

    def children(self) -> list[TreeSpec]:
        return [self.child(index) for index in range(self.num_children)]

    def paths(self) -> list[KeyPath]:
        """The path of each leaf. Children of a type registered without keys go by position."""
        return leaf_paths(self._shape, keys_in_spec(self._shape, self._contexts))

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The tree of this structure with these leaves."""
        shape = self._shape
        if type(leaves) is not list:
            leaves = [*leaves]
        if len(leaves) != shape.num_leaves:
            raise ValueError(
                f"`leaves` has length {len(leaves)}, but the spec holds {shape.num_leaves} items: "
                f"{display.abridged(shape, self._contexts)}"
            )
        if shape.build is not None:
            return shape.build(leaves, self._contexts)
        shape.rebuilds += 1
        if shape.rebuilds == REPEATS_BEFORE_CODE:
            shape.build = generate_build(shape)
        return rebuild(shape, leaves, self._contexts)

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """The subtrees that `tree` has in the places of this spec's leaves. A ValueError says where it differs."""
        match = self._shape.match
        if match is not None and (flat := match(tree, True)):
            try:
                if flat[1]._contexts == self._contexts:
                    return flat[0]
            except RuntimeError:  # Keys that are tensors, as in an optimizer's state, in another order.
                pass
        return subtrees_at_leaves(self._shape, self._contexts, tree)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TreeSpec):
            return NotImplemented
        return self._shape.same_structure(other._shape) and self._contexts == other._contexts

    def __hash__(self) -> int:
        shape = self._shape
        contexts = [
            _hash_of(context[1] if kind is DEFAULT_DICT else context)
            for kind, context in zip(shape.kinds, self._contexts, strict=True)
            if context is not None
        ]
        return hash((*shape.types, *shape.arities, *shape.offsets, *contexts))

    def __reduce__(self) -> tuple[Any, ...]:
        shape = self._shape
        return _unpickle, (shape.types, shape.arities, shape.offsets, shape.num_leaves, self._contexts)

    def __repr__(self) -> str:
        return display.constructor_form(self._shape, self._contexts)

    def _repr_html_(self) -> str:
        from tracer.pytree.notebook import html_form  # Only notebooks should pay for importing `html`.

        return html_form(self._shape, self._contexts)


class _LeafSpecType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, TreeSpec) and instance.is_leaf()


class LeafSpec(TreeSpec, metaclass=_LeafSpecType):
    """The spec of a single leaf. Every such spec counts as an instance, however it was made."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__(None, None, [])


def assemble(shape: Shape, contexts: list[Any]) -> TreeSpec:
    spec = object.__new__(TreeSpec)
    spec._shape = shape
    spec._contexts = contexts
    return spec


def _unpickle(types: list[Any], arities: list[int], offsets: list[int], num_leaves: int, contexts: Any) -> TreeSpec:
    kinds = {node_type: registry.definition_of(node_type) for node_type in set(types)}
    return assemble(Shape([kinds[node_type] for node_type in types], arities, offsets, num_leaves), contexts)


def _hash_of(context: Any) -> int:
    try:
        return hash(tuple(context) if isinstance(context, list) else context)
    except TypeError:  # A context needs only `==`.
        return 0


def as_spec(treespec: Any, error: type[Exception] = TypeError) -> TreeSpec:
    """`treespec` itself, or the equal of a spec made by torch, such as an exported program has."""
    if isinstance(treespec, TreeSpec):
        return treespec
    if isinstance(treespec, torch_pytree.TreeSpec):
        return TreeSpec(treespec.type, treespec.context, map(as_spec, treespec.children()))
    raise error(f"Expected a TreeSpec, but got a {type(treespec).__name__}. Get one from pytree.tree_structure.")


_LEAF = TreeSpec(None, None, [])


def treespec_leaf() -> TreeSpec:
    """The spec of a leaf."""
    return _LEAF


def treespec_tuple(iterable: Iterable[TreeSpec] = (), /) -> TreeSpec:
    """The spec of a tuple with these children."""
    return TreeSpec(tuple, None, iterable)


def treespec_dict(
    mapping: Mapping[Any, TreeSpec] | Iterable[tuple[Any, TreeSpec]] = (), /, **kwargs: TreeSpec
) -> TreeSpec:
    """The spec of a dict with these children."""
    children = dict(mapping, **kwargs)
    return TreeSpec(dict, [*children], children.values())


def treespec_pprint(treespec: TreeSpec) -> str:
    """The tree with `*` for each leaf: `{'a': *, 'b': [*, *]}`."""
    spec = as_spec(treespec)
    return display.literal_form(spec._shape, spec._contexts)
