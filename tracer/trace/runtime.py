"""The few functions, besides torch's, that the source of a trace calls."""

from __future__ import annotations

import functools
import types
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch

from tracer.python_versions import Template
from tracer.pytree import layout
from tracer.pytree.constants import constant_token, is_constant

COUNTER_HOMES = (dict, Counter, defaultdict, types.CellType)


class Miss(Exception):
    """A check failed, so the trace does not hold for this call. Its arguments: the check, and what it found."""


def same(found: Any, expected: Any) -> bool:
    """Whether `found` is the constant, or the nest of constants, `expected`, in type and content."""
    if found is expected:
        return True
    if type(found) is not type(expected):
        return False
    if is_constant(expected):
        return constant_token(found) == constant_token(expected)
    if type(expected) is dict:
        return same([*found.items()], [*expected.items()])
    return isinstance(expected, tuple | list) and len(found) == len(expected) and all(map(same, found, expected))


def has_form(tensor: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """The stride of a dimension of size 1 places no element, and does not count."""
    found = tensor.stride()
    return tensor.shape == shape and (
        found == strides or all(size == 1 or now == was for size, now, was in zip(shape, found, strides, strict=True))
    )


def outline(tensor: Any) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor.dtype, tensor.layout, tensor.requires_grad)


def literal(value: Any) -> Any:
    """Gives a name to a container that is referred to more than once. It is printed as the container itself."""
    return value


def new(cls: type, items: Any = (), setting: Any = None, /, **attributes: Any) -> Any:
    """An instance of `cls` with these items and attributes. Its constructor ran when the trace was recorded."""
    made = layout.allocate(cls, items.items() if type(items) is dict else items, setting)
    return layout.write_attributes(made, attributes)


def new_output(cls: type, /, **fields: Any) -> Any:
    """As `new`, for a mapping whose items are those of its attributes that are not None."""
    made = layout.allocate(cls, [field for field in fields.items() if field[1] is not None])
    return layout.write_attributes(made, fields)


def in_context(variables: list[tuple[Any, Any]], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with these context variables set, as they were around the recorded call."""
    tokens = [variable.set(value) for variable, value in variables]
    try:
        return function(*args, **kwargs)
    finally:
        for token in tokens:
            token.var.reset(token)


def new_function(namespace: dict[str, Any], code: types.CodeType, defaults: Any, keywords: Any, cells: Any) -> Any:
    function = types.FunctionType(code, namespace, None, defaults, cells)
    function.__kwdefaults__ = keywords
    return function


def new_partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def new_template(*parts: Any) -> Any:
    return Template(*parts)  # The class itself refuses even an empty `**kwargs`.


def commit() -> None:
    """Marks the commit point. No check follows it, and an error after it goes to the caller as it is."""


class sharing_casts:
    """Autocast keeps its casts of the weights until the end of this block, as it does in an outer one of its own."""

    def __enter__(self) -> None:
        torch.autocast_increment_nesting()

    def __exit__(self, *error: Any) -> None:
        if not torch.autocast_decrement_nesting():
            torch.clear_autocast_cache()


def are_apart(first: list[Any], second: list[Any]) -> bool:
    """Whether no tensor among `first` has its memory in the same range as another among `second`."""

    def spans(given: Any) -> list[range]:
        tensor = torch.as_tensor(given)  # It may be an array.
        if tensor.is_sparse and not tensor.is_coalesced():
            return [range(1 << 64)]  # Torch does not show its memory.
        parts = (tensor.indices(), tensor.detach().values()) if tensor.is_sparse else (tensor,)
        storages = (part.untyped_storage() for part in parts)
        return [range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]

    for one in first:
        for other in second:
            pairs = ((this, that) for this in spans(one) for that in spans(other))
            if one is not other and any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs):
                return False
    return True


def require_unchanged(expected: Any, read: Any, holder: Any, *args: Any) -> None:
    """Stop the replay if another thread has changed something that it is about to write over."""
    found = read(holder, *args)
    is_same = found is expected or same(found, expected)
    if is_same and type(holder) in COUNTER_HOMES and type(found) in (int, float):
        # Python may switch threads after a call, but not between this look and the store that follows.
        is_same = found is (holder[args[0]] if args else holder.cell_contents)
    if not is_same:
        raise Miss(None, found)


def warn(message: str, category: type[Warning], file: str, line: int, namespace: dict[str, Any]) -> None:
    """Give a warning as from a line of the module whose globals are `namespace`."""
    shown = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, namespace.get("__name__", "<string>"), shown)
