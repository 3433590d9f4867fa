"""The class of a function's or callable object's wrapper, for what Python looks up on a class."""

from __future__ import annotations

import dataclasses
from typing import Any

from tracer.frontend.module_classes import call_with_signature, on_the_original
from tracer.objects.kinds import find_member, is_immutable_class

_ARITHMETIC = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor".split()
_BINARY = [f"__{form}{name}__" for name in _ARITHMETIC for form in ("", "r", "i")]
_BINARY += ["__ge__", "__gt__", "__le__", "__lt__"]
_OTHERS = "abs bool float format index int invert neg pos round str".split()
_OTHERS += "contains delitem enter exit getitem iter len next reversed setitem".split()
# Python looks these up on the class, past `__getattr__`.
_PROTOCOLS = [*_BINARY, *(f"__{name}__" for name in _OTHERS)]


class _ClassText(str):
    """The `__doc__` or `__module__` of a class, in whose place each instance gives its own."""

    name: str

    def __get__(self, wrapper: Any, cls: type) -> Any:
        return str(self) if wrapper is None else wrapper._own.get(self.name)


def with_texts_of_instances(cls: Any) -> Any:
    for name in ("__doc__", "__module__"):
        text = _ClassText(getattr(cls, name) or "")
        text.name = name
        setattr(cls, name, text)
    return cls


def function_class(cls: type, base: type) -> type:
    """The wrapper of a callable object is an instance of its class, and has its length, items and operators."""
    if is_immutable_class(cls) or issubclass(cls, type):
        return base
    names = [name for name in _PROTOCOLS if callable(find_member(cls, name))]
    members: dict[str, Any] = {name: on_the_original(name, is_binary=name in _BINARY) for name in names}
    if any(find_member(cls, name) is not vars(object)[name] for name in ("__eq__", "__hash__")):
        members |= {name: on_the_original(name, is_binary=True) for name in ("__eq__", "__ne__")}
        members["__hash__"] = None if cls.__hash__ is None else on_the_original("__hash__")
    if dataclasses.is_dataclass(cls):
        members |= {name: getattr(cls, name) for name in ("__dataclass_fields__", "__dataclass_params__")}
    members["__new__"] = lambda _, /, *args, **kwargs: cls(*args, **kwargs)  # Another of its type is a plain one.
    members |= {"__slots__": (), "__class__": property(lambda _: cls), **call_with_signature(cls, base)}
    return with_texts_of_instances(type(base.__name__, (base,), members))
