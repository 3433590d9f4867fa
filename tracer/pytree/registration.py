"""The ways to make a type a node, or to keep it a leaf. None of them changes torch's registry."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tracer.pytree import registry
from tracer.pytree.model_output import model_output_node
from tracer.pytree.nodes import BUILTIN, NAMEDTUPLE, GetAttrKey, NodeDef, children_as_list, flatten_constant, positions
from tracer.torch_private import torch_pytree

FlattenFn = Callable[[Any], tuple[Iterable[Any], Any]]
UnflattenFn = Callable[[Any, Any], Any]
FlattenWithKeysFn = Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]]
ToDumpableContextFn = Callable[[Any], Any]
FromDumpableContextFn = Callable[[Any], Any]


def register_pytree_node(
    cls: type[Any],
    flatten_fn: FlattenFn,
    unflatten_fn: UnflattenFn,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: ToDumpableContextFn | None = None,
    from_dumpable_context: FromDumpableContextFn | None = None,
    flatten_with_keys_fn: FlattenWithKeysFn | None = None,
) -> None:
    """Make exactly this type a node: `flatten_fn(value)` gives `(children, context)`, and `unflatten_fn` takes them.

    `flatten_fn` may be called more than once on a value, so it should have no effects. Paths need
    `flatten_with_keys_fn`, whose children are `(key entry, child)` pairs. `treespec_dumps` needs the name and, unless
    the context is JSON data, the two conversions.
    """
    if not (callable(flatten_fn) and callable(unflatten_fn)):
        raise TypeError(f"flatten_fn and unflatten_fn of {cls} must be functions.")
    if (to_dumpable_context is None) != (from_dumpable_context is None):
        raise ValueError(f"Give both to_dumpable_context and from_dumpable_context for {cls}, or neither.")
    kind = NodeDef(
        cls,
        children_as_list(flatten_fn),
        unflatten_fn,
        flatten_with_keys=flatten_with_keys_fn,
        serialized_name=serialized_type_name,
        to_dumpable=to_dumpable_context,
        from_dumpable=from_dumpable_context,
    )
    registry.add(cls, kind)


def register_pytree_node_class[Class: type](cls: Class) -> Class:
    """A decorator for a class with `tree_flatten(self)` and the classmethod `tree_unflatten(context, children)`.

    The arguments are in JAX's and optree's order. Paths use `tree_flatten_with_keys(self)`, or else positions.
    """
    flatten, unflatten = getattr(cls, "tree_flatten", None), getattr(cls, "tree_unflatten", None)
    if flatten is None or unflatten is None:
        raise TypeError(f"{cls} needs a tree_flatten(self) method and a tree_unflatten(context, children) classmethod.")
    with_keys = getattr(cls, "tree_flatten_with_keys", None)
    kind = NodeDef(
        cls,
        children_as_list(flatten),
        lambda children, context: unflatten(context, children),
        None if with_keys else positions,
        with_keys,
        _full_name(cls),
    )
    registry.add(cls, kind)
    return cls


def register_dataclass[Class: type](
    cls: Class,
    *,
    field_names: list[str] | None = None,
    drop_field_names: list[str] | None = None,
    serialized_type_name: str | None = None,
    static_field_names: list[str] | None = None,
) -> Class:
    """Make a node of a dataclass, or of a class whose constructor takes `field_names`. Also a decorator.

    Fields that are None are part of the spec, as are static ones: those named here or declared with
    `field(metadata={"static": True})`. Dropped fields get their defaults when the value is rebuilt.
    """
    dynamic, static = _sort_fields(cls, field_names, drop_field_names or [], static_field_names or [])

    def flatten(value: Any) -> tuple[list[Any], Any]:
        children, present, absent = [], [], []
        for name in dynamic:
            child = getattr(value, name)
            if child is None:
                absent.append(name)
            else:
                children.append(child)
                present.append(name)
        if static:
            return children, [present, absent, {name: getattr(value, name) for name in static}]
        return children, [present, absent]

    def unflatten(children: list[Any], context: Any) -> Any:
        arguments = dict(zip(context[0], children, strict=True))
        for name in context[1]:
            arguments[name] = None
        return cls(**arguments, **context[2]) if static else cls(**arguments)

    def keys(context: Any, arity: int) -> Iterable[Any]:
        return map(GetAttrKey, context[0])

    registry.add(cls, NodeDef(cls, flatten, unflatten, keys, serialized_name=serialized_type_name))
    return cls


def _sort_fields(
    cls: Any, names: list[str] | None, dropped: list[str], static: list[str]
) -> tuple[list[str], list[str]]:
    """The names of the fields that are children, and of those that are static."""
    if dataclasses.is_dataclass(cls):
        fields = [field for field in dataclasses.fields(cls) if field.init and field.name not in dropped]
        declared = [field.name for field in fields]
        static = [*static, *(field.name for field in fields if field.metadata.get("static"))]
        names = declared if names is None else names
        missing, unknown = {*declared} - {*names, *static}, {*names, *static} - {*declared}
        if missing:
            raise ValueError(
                f"field_names of {cls} leaves out {sorted(missing)}. Add them there or to drop_field_names."
            )
        if unknown:
            raise ValueError(f"{cls} has no fields {sorted(unknown)} to keep. Its fields are {declared}.")
    elif names is None:
        raise ValueError(f"{cls} is not a dataclass, so field_names must list the arguments of its constructor.")
    return [name for name in names if name not in static], [*dict.fromkeys(static)]


def register_constant[Class: type](cls: Class) -> Class:
    """Make the instances of `cls` part of the spec, with no leaves. Also a decorator."""
    if cls.__eq__ is object.__eq__ or cls.__hash__ is None:  # type: ignore[comparison-overlap]
        raise TypeError(f"Specs compare constants by value, so {cls} needs a non-default `__eq__` and `__hash__`.")
    registry.add(cls, NodeDef(cls, flatten_constant, lambda _, constant: constant.value, positions))
    return cls


def register_namedtuple[Class: type](cls: Class, *, serialized_type_name: str | None = None) -> Class:
    """Name a namedtuple class for `treespec_dumps`. It is a node in any case. Also a decorator."""
    if not torch_pytree.is_namedtuple_class(cls):
        raise TypeError(f"{cls!r} is not a namedtuple class. Use register_pytree_node.")
    registry.add(cls, dataclasses.replace(NAMEDTUPLE, serialized_name=serialized_type_name or _full_name(cls)))
    return cls


def register_model_output[Class: type](cls: Class, *, serialized_type_name: str | None = None) -> Class:
    """Make a node of a ModelOutput, or any subclass of dict or UserDict. Also a decorator.

    Its items are the children. Key order, None fields and other attributes are kept in the spec, and neither
    `__init__` nor `__post_init__` runs when it is rebuilt.
    """
    registry.add(cls, model_output_node(cls, serialized_type_name or _full_name(cls)))
    return cls


def register_opaque[Class: type](cls: Class) -> Class:
    """Make exactly this type a leaf, whatever else registered it. Also a decorator."""
    registry.add(cls, None)
    return cls


def _full_name(cls: Any) -> str:
    return f"{getattr(cls, '__module__', '')}.{getattr(cls, '__qualname__', '')}"


class _SupportedNodes(Mapping[Any, Any]):
    """A live, read-only view of the node types, with entries in the form that torch gives them."""

    def __getitem__(self, cls: Any) -> Any:
        kind = registry.lookup(cls)
        if kind is None or kind.type is not cls:
            raise KeyError(cls)

        def flatten_with_keys(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
            children, context = kind.flatten(value)
            return [*zip(kind.keys_of(value, context, len(children)) or (), children, strict=True)], context

        def unflatten(children: Iterable[Any], context: Any) -> Any:
            return kind.unflatten([*children], context)

        with_keys = flatten_with_keys if kind.keys else kind.flatten_with_keys
        return torch_pytree.NodeDef(cls, kind.flatten, unflatten, with_keys)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return filter(self.__contains__, {**BUILTIN, **registry.TORCH_NODES, **registry.OWN})

    def __len__(self) -> int:
        return sum(1 for _ in self)


SUPPORTED_NODES: Mapping[Any, Any] = _SupportedNodes()
