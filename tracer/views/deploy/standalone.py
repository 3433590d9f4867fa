"""The helpers that a saved trace carries, in place of those that it would import from tracer.

The source of each is copied into the file, so it may use only torch, the built-ins and the helpers that it names.
"""

from __future__ import annotations

import linecache
import sys
from typing import Any

import torch


class Miss(Exception):
    """These inputs take another path through the program than the one that was traced."""


def check(condition: Any) -> None:
    if not condition:
        raise Miss(failed_line())


def check_equal(found: Any, expected: Any) -> None:
    if type(found) is not type(expected) or repr(found) != repr(expected):
        raise Miss(f"{failed_line()}, which found {found!r}")


def failed_line() -> str:
    frame = sys._getframe(2)
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() or f"line {frame.f_lineno}"
    return f"these inputs take another path than the traced ones, at {line}"


def check_weights(weights: Any, names: list[str]) -> None:
    if missing := [name for name in names if name not in weights]:
        raise KeyError(f"the weights lack {len(missing)} of {len(names)}, such as {missing[:3]}. Pass trace.weights().")


def check_input(name: str, tensor: Any, dtype: torch.dtype, shape: list[int | None]) -> None:
    """A size of None may vary."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    sizes_fit = all(wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=False))
    if tensor.dtype != dtype or tensor.ndim != len(shape) or not sizes_fit:
        raise ValueError(f"{name} was traced as {dtype} {shape}, but is {tensor.dtype} {list(tensor.shape)}")


def same(found: Any, expected: Any) -> bool:
    return type(found) is type(expected) and repr(found) == repr(expected)


def built_in_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ in ("builtins", "collections", "types"))


def write_attributes(thing: Any, attributes: dict[str, Any], deleted: Any = ()) -> Any:
    for name, attribute in attributes.items():
        if hasattr(thing, "__dict__") and type(getattr(type(thing), name, None)).__name__ != "member_descriptor":
            vars(thing)[name] = attribute
        else:
            object.__setattr__(thing, name, attribute)
    for name in deleted:
        object.__delattr__(thing, name)
    return thing


def write_items(thing: Any, items: Any) -> None:
    base = built_in_base(type(thing))
    base.clear(thing)
    if issubclass(base, dict):
        for key, item in items:
            base.__setitem__(thing, key, item)
    else:
        (base.update if base is set else base.extend)(thing, items)


def new(cls: Any, items: Any = (), setting: Any = None, /, **attributes: Any) -> Any:
    """An instance with these items and attributes. Its constructor ran when the trace was recorded."""
    base = built_in_base(cls)
    if base in (tuple, frozenset):
        return write_attributes(base.__new__(cls, items), attributes)
    made = base.__new__(cls)
    if setting is not None:  # A defaultdict's factory, or a deque's length.
        base.__init__(made, *([setting] if issubclass(base, dict) else [(), setting]))
    if items:
        write_items(made, items.items() if type(items) is dict else items)
    return write_attributes(made, attributes)


def new_output(cls: Any, /, **fields: Any) -> Any:
    return new(cls, {name: field for name, field in fields.items() if field is not None}, **fields)
