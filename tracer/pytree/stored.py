"""How one container is stored: the name of its type, and its context as JSON data.

A name in the text is only ever looked up among the registered types and the modules already imported.
"""

from __future__ import annotations

import enum
import json
import reprlib
import sys
import types
from collections import namedtuple
from typing import Any

from tracer.pytree import registry
from tracer.pytree.layout import instance_dict
from tracer.pytree.model_output import Extras, is_model_output
from tracer.pytree.nodes import BUILTIN, DEFAULT_DICT, DEQUE, LIST, REFERENCE, STANDARD_DICT_TYPES, TUPLE, NodeDef
from tracer.torch_private import torch_pytree

_FIXED_NAMES = {kind: f"{cls.__module__}.{cls.__name__}" for cls, kind in BUILTIN.items()}
_FIXED_NAMES[REFERENCE] = "tracer.reference"
_FIXED_TYPES = {name: kind.type for kind, name in _FIXED_NAMES.items()}
_DEFAULT_DICT_FIELDS = ("default_factory_module", "default_factory_name", "dict_context")


class UnknownTypeError(ValueError, NotImplementedError):
    """A type has no serialised name, or a name no type. It is also the NotImplementedError that torch raises."""


def _codec(node_type: Any) -> tuple[str, Any, Any]:
    """A type's serialised name, and the functions that convert its context if it has any."""
    if node_type in _FIXED_TYPES.values():
        return _FIXED_NAMES[registry.definition_of(node_type)], None, None
    own, theirs = registry.OWN.get(node_type), torch_pytree.SUPPORTED_SERIALIZED_TYPES.get(node_type)
    if own is not None:
        if own.serialized_name is not None:
            return own.serialized_name, own.to_dumpable, own.from_dumpable
    elif theirs is not None and theirs.serialized_type_name != torch_pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        return theirs.serialized_type_name, theirs.to_dumpable_context, theirs.from_dumpable_context
    remedy = "pytree.register_namedtuple" if torch_pytree.is_namedtuple_class(node_type) else "a serialized_type_name"
    raise UnknownTypeError(f"{node_type} has no serialised name. Register it with {remedy}.")


def _type_named(name: Any) -> Any:
    if type(name) is not str:
        raise ValueError(f"a type is named by a string, not by {reprlib.repr(name)}")
    if name in _FIXED_TYPES:
        return _FIXED_TYPES[name]
    for cls, kind in reversed([*registry.OWN.items()]):
        if kind is not None and kind.serialized_name == name:
            return cls
    if name == torch_pytree.NO_SERIALIZED_TYPE_NAME_FOUND or name not in torch_pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        raise UnknownTypeError(
            f"no type is registered under the name {name[:200]!r}. Import the module that registers it first"
        )
    return torch_pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name]


def to_json(data: Any) -> str:
    return "null" if data is None else _ENCODER.encode(data)


def _encode_enum(value: Any) -> dict[str, Any]:
    if not isinstance(value, enum.Enum):
        raise TypeError(f"a {type(value).__name__} is not JSON data")
    return {"__enum__": True, "fqn": f"{type(value).__module__}:{type(value).__qualname__}", "name": value.name}


_ENCODER = json.JSONEncoder(default=_encode_enum)


def dump_node(kind: NodeDef, context: Any) -> tuple[str, Any]:
    """The "type" and "context" fields of a container."""
    name, to_dumpable, _ = _codec(kind.type)
    if kind.type is namedtuple:
        return name, _codec(context)[0]
    if kind is DEFAULT_DICT:
        return name, dict(zip(_DEFAULT_DICT_FIELDS, (*_name_of_factory(context[0]), context[1]), strict=True))
    if type(context) is Extras:
        context = vars(context) | {"default_factory": _name_of_factory(context.default_factory)}
    return name, to_json(context) if to_dumpable is None else to_dumpable(context)


def _name_of_factory(factory: Any) -> tuple[str | None, str | None]:
    if factory is None:
        return None, None
    name = getattr(factory, "__qualname__", "<none>")
    if "<" in name:
        raise TypeError(f"the default_factory {factory!r} has no name at the top level of a module")
    return factory.__module__, name


def load_node(name: Any, stored: Any, arity: int) -> tuple[NodeDef, Any]:
    """The definition and context that `dump_node` stored, checked against the number of children."""
    kind = registry.definition_of(_type_named(name))
    if kind.type is namedtuple:
        cls = _type_named(stored)
        _require(
            torch_pytree.is_namedtuple_class(cls) and len(cls._fields) == arity, f"a namedtuple of {arity}", stored
        )
        return kind, cls
    if kind is DEFAULT_DICT:
        _require(type(stored) is dict, "an object", stored)
        _require({*stored} == {*_DEFAULT_DICT_FIELDS}, f"the fields {', '.join(_DEFAULT_DICT_FIELDS)}", [*stored])
        module, factory, keys = map(stored.get, _DEFAULT_DICT_FIELDS)
        return kind, [_factory_named(module, factory), _keys(keys, arity)]
    if (from_dumpable := _codec(kind.type)[2]) is not None:
        try:
            return kind, from_dumpable(stored)
        except Exception as error:
            raise ValueError(f"the from_dumpable_context of {name} raised {error!r}") from error
    _require(type(stored) is str, "a string of JSON", stored)
    try:
        context = None if stored == "null" else _DECODER.decode(stored)
    except json.JSONDecodeError as error:
        raise ValueError(f"the context {reprlib.repr(stored)} is not JSON: {error}") from None
    except RecursionError:
        raise ValueError(f"the context {reprlib.repr(stored)} is nested too deeply") from None
    return kind, _checked(kind, context, arity)


def _checked(kind: NodeDef, context: Any, arity: int) -> Any:
    if is_model_output(kind) and type(context) is dict:
        return _extras(context, arity)
    if kind.type in STANDARD_DICT_TYPES or is_model_output(kind):
        return _keys(context, arity)
    if kind is TUPLE or kind is LIST:
        _require(context is None, "null", context)
    elif kind is DEQUE:
        fits = context is None or (type(context) is int and arity <= context <= sys.maxsize)
        _require(fits, f"null or a maxlen of at least {arity}", context)
    elif kind is REFERENCE:
        _require(type(context) is int and context > 0 and not arity, "a positive distance, and no children", context)
    return context


def _require(condition: bool, expected: str, found: Any) -> None:
    if not condition:
        raise ValueError(f"as the context, expected {expected}, but found {reprlib.repr(found)}")


def _keys(stored: Any, arity: int) -> list[Any]:
    _require(type(stored) is list, "a list of keys", stored)
    keys = [*map(_key, stored)]
    _require(len(keys) == len({*keys}) == arity, f"{arity} distinct keys", stored)
    return keys


def _key(stored: Any) -> Any:
    """JSON has no tuples, but a list can be no key, so it was one."""
    if type(stored) is dict:
        _require("__enum__" in stored, "a key", stored)
        return _decode_enum(stored)
    return tuple(map(_key, stored)) if type(stored) is list else stored


def _extras(stored: dict[str, Any], arity: int) -> Extras:
    match stored:
        case {
            "keys": list(keys),
            "mirrored": list(mirrored),
            "attributes": dict(attributes),
            "is_own_namespace": bool(is_own_namespace),
            "default_factory": [module, factory],
        }:
            keys, mirrored = _keys(keys, arity), _keys(mirrored, len(mirrored))
            if {*mirrored} <= {*keys}:
                return Extras(keys, mirrored, attributes, is_own_namespace, _factory_named(module, factory))
    raise ValueError(f"{reprlib.repr(stored)} does not give the keys and attributes of a dict subclass")


def _decode_enum(data: dict[str, Any]) -> Any:
    if "__enum__" not in data:
        return data
    fqn, name = data.get("fqn"), data.get("name")
    _require(type(fqn) is str and type(name) is str, 'an enum member with "fqn" and "name"', data)
    module, _, qualified_name = str(fqn).partition(":")
    cls = _already_imported(module, qualified_name)
    if not issubclass(type(cls), enum.EnumType) or name not in cls.__members__:
        raise ValueError(f"{reprlib.repr(fqn)} is not an enum with a member {reprlib.repr(name)}")
    return cls.__members__[name]


_DECODER = json.JSONDecoder(object_hook=_decode_enum)


def _factory_named(module: Any, name: Any) -> Any:
    if module is None and name is None:
        return None
    _require(type(module) is str and type(name) is str, "the module and name of a default_factory", [module, name])
    factory = _already_imported(module, name)
    _require(callable(factory), "a default_factory that can be called", f"{module}.{name}")
    return factory


def _already_imported(module: str, qualified_name: str) -> Any:
    """Reads namespaces directly, since `getattr` on a lazy module imports."""
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        namespace = {}
        if issubclass(type(found), types.ModuleType):
            namespace = instance_dict(found)
        elif issubclass(type(found), type):
            namespace = type.__getattribute__(found, "__dict__")
        if part not in namespace:
            raise ValueError(f"{qualified_name[:200]!r} is not found in {module[:200]!r}. Import it before loading")
        found = namespace[part]
    return found
