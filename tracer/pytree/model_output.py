"""A dict subclass as a node. Its items are the children; it is rebuilt without running any code of its class."""

from __future__ import annotations

import dataclasses
import inspect
import operator
import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable
from typing import Any

from tracer.pytree import layout
from tracer.pytree.nodes import MappingKey, NodeDef
from tracer.pytree.values import same_value

MAPPING_BASES = (dict, UserDict)
Unflatten = Callable[[list[Any], Any], Any]
_CONSTRUCTION = ("__new__", "__post_init__", "__setattr__", "__setitem__")


@dataclasses.dataclass(eq=False)
class Extras:
    """The context of an instance that has more to it than its keys. For any other, the context is the list of keys."""

    keys: list[Any]
    mirrored: list[str]  # Attributes that are the item of the same name.
    attributes: dict[str, Any]
    is_own_namespace: bool = False
    default_factory: Any = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Extras):
            return NotImplemented
        if self._without_values() != other._without_values():
            return False
        try:
            return all(same_value(value, other.attributes[name]) for name, value in self.attributes.items())
        except (RuntimeError, ValueError):  # `==` met tensors or a loop, so they are not known to be equal.
            return False

    def __hash__(self) -> int:
        return hash(tuple(self.keys))

    def _without_values(self) -> tuple[Any, ...]:
        return self.keys, {*self.mirrored}, {*self.attributes}, self.is_own_namespace, self.default_factory


def model_output_node(cls: type, serialized_name: str) -> NodeDef:
    found = layout.layout_of(cls) if isinstance(cls, type) and issubclass(cls, MAPPING_BASES) else None
    if found is None:
        raise TypeError(
            f"register_model_output takes a Python subclass of dict or UserDict, but got {cls!r}. "
            "For other types use register_dataclass or register_pytree_node."
        )
    codec = _Codec(cls, found)
    return NodeDef(cls, codec.flatten, codec.unflatten, _keys, serialized_name=serialized_name)


def skipping_post_init(cls: type, unflatten: Unflatten) -> Unflatten:
    """`unflatten`, made faster if it is the one that Transformers registers with torch, on a plain ModelOutput.

    That one calls the constructor, which looks at values only to drop None and to unpack a lone first field. For other
    values, once it has built a usual instance from some keys, the same instance is made without it.
    """
    generic = sys.modules.get("transformers.utils.generic")
    base, found = getattr(generic, "ModelOutput", None), layout.layout_of(cls)
    if base is None or found is None or not _is_plain_subclass(cls, base):
        return unflatten
    if getattr(getattr(unflatten, "func", None), "__module__", None) != base.__module__:
        return unflatten
    codec, usual_keys = _Codec(cls, found), set()

    def rebuild(children: list[Any], keys: Any) -> Any:
        for child in children:
            if child is None:
                return unflatten(children, keys)
        if tuple(keys) in usual_keys:
            return codec.unflatten(children, keys)
        value = unflatten(children, keys)
        if len(keys) > 1 and codec.flatten(value)[1] == keys:
            usual_keys.add(tuple(keys))
        return value

    return rebuild


def _is_plain_subclass(cls: Any, base: type) -> bool:
    """Whether `cls` only declares fields: none of its own code runs when an instance is made."""
    if not issubclass(cls, base) or not dataclasses.is_dataclass(cls) or type(cls) is not type(base):
        return False
    inherits = all(getattr(cls, name, None) is getattr(base, name, None) for name in _CONSTRUCTION)
    init = getattr(inspect.unwrap(vars(cls).get("__init__", object)), "__code__", None)
    has_generated_init = init is not None and init.co_qualname.startswith("__create_fn__")
    has_descriptors = any(getattr(cls, field.name, None) is not None for field in dataclasses.fields(cls))
    return inherits and has_generated_init and not has_descriptors


def is_model_output(kind: NodeDef) -> bool:
    return kind.keys is _keys


def _keys(context: Any, arity: int) -> Iterable[Any]:
    return map(MappingKey, context.keys if type(context) is Extras else context)


class _Codec:
    """Flattens and rebuilds the instances of one dict subclass.

    A usual instance needs only its keys as context. For a dataclass, that is one with each item as an attribute and
    None for its other fields, as a ModelOutput has. For any other class, it is one with no attributes.
    """

    def __init__(self, cls: type, found: layout.Layout) -> None:
        self.cls = cls
        self.layout = found
        self.wraps_dict = issubclass(cls, UserDict)
        self.is_simple = found.has_dict and not found.slots and found.base in (dict, OrderedDict)
        self.fields = dict.fromkeys(f.name for f in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else {}

    def flatten(self, value: Any) -> tuple[list[Any], Any]:
        if self.is_simple:
            items = dict(self.layout.base.items(value))
            attributes = layout.instance_dict(value)
            usual = self.fields | items if self.fields else {}
            is_usual = [*attributes] == [*usual] and all(map(operator.is_, attributes.values(), usual.values()))
            if is_usual and attributes is not value:
                return [*items.values()], [*items]
        attributes = layout.read_attributes(value, self.layout)
        items = dict(attributes.pop("data") if self.wraps_dict else layout.read_items(value, self.layout))
        is_own_namespace = layout.is_own_namespace(value, self.layout)
        mirrored = [name for name, held in attributes.items() if name in items and held is items[name]]
        for name in mirrored:
            del attributes[name]
        extras = Extras([*items], mirrored, attributes, is_own_namespace, layout.read_setting(value, self.layout))
        is_usual = self.is_simple and extras == self._usual(extras.keys)
        return [*items.values()], extras.keys if is_usual else extras

    def _usual(self, keys: list[Any]) -> Extras:
        return Extras(keys, keys if self.fields else [], {name: None for name in self.fields if name not in keys})

    def unflatten(self, children: list[Any], context: Any) -> Any:
        if self.is_simple and type(context) is list and len(context) == len(children):
            base = self.layout.base
            value, set_item = base.__new__(self.cls), base.__setitem__
            attributes = self.fields.copy()
            for position, key in enumerate(context):
                set_item(value, key, children[position])
                attributes[key] = children[position]
            if self.fields:
                layout.instance_dict(value).update(attributes)
            return value
        extras = context if type(context) is Extras else self._usual(context)
        items = dict(zip(extras.keys, children, strict=True))
        attributes = extras.attributes | {name: items[name] for name in extras.mirrored}
        if self.wraps_dict:
            return layout.write_attributes(layout.allocate(self.cls), attributes | {"data": items})
        value = layout.allocate(self.cls, items.items(), extras.default_factory)
        if extras.is_own_namespace:
            object.__setattr__(value, "__dict__", value)
        return layout.write_attributes(value, attributes)
