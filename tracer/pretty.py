"""`pformat`: any value as text, in bounded time and size."""

from __future__ import annotations

import array
import contextvars
import dataclasses
import enum
import gc
import types
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch

from tracer.python_versions import Sentinel
from tracer.pytree import registry
from tracer.pytree.constants import is_array, is_array_type, is_constant
from tracer.pytree.contents import Contents, has_identity, has_items, is_readable, look_of_contents, read_contents
from tracer.pytree.layout import count_items, layout_of
from tracer.pytree.nodes import NodeDef, labels_of
from tracer.pytree.render import Delimiters, mark_references, render
from tracer.pytree.shape import Shape
from tracer.pytree.walk import walk

_DTYPE_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, Sentinel)
_SMALL = 100  # An object that reaches more values than this is not asked for its own repr.
_BUFFERS = (str, bytes, bytearray, array.array)
_LONG = 100_000  # Nor is one that reaches a buffer of more items than this.
_inside_repr = contextvars.ContextVar("inside_repr", default=False)


def format_tensor(dtype: Any, shape: Iterable[Any]) -> str:
    """`f32[2,3]`. A size may be a name, as in `f32[batch,3]`."""
    name = str(dtype).removeprefix("torch.")
    for prefix, short in _DTYPE_PREFIXES.items():
        if name.startswith(prefix):
            name = short + name.removeprefix(prefix)
            break
    return f"{name}[{','.join(map(str, shape))}]"


def tensor_sizes(tensor: torch.Tensor) -> tuple[int | str, ...]:
    """The shape of `tensor`, with text for the sizes that are not plain numbers."""
    if torch.nn.parameter.is_lazy(tensor):
        return ("?",)
    if tensor.is_nested and tensor.layout is torch.strided:
        return tensor.size(0), *["?"] * (tensor.dim() - 1)
    return tuple(size if type(size) is int else str(size) for size in tensor.shape)


def format_name(value: Any) -> str:
    """A short text for an object that is known by its identity. Runs no `__repr__`."""
    cls = type(value)
    if issubclass(cls, _NAMED):
        return getattr(value, "__qualname__", None) or getattr(value, "__name__", f"<{cls.__name__}>")
    if issubclass(cls, enum.Enum):
        return f"{cls.__name__}.{value._name_}"
    return f"<{cls.__name__}>"


def pformat(
    value: Any,
    *,
    width: int | None = 120,
    max_depth: int = 12,
    max_items: int = 32,
    max_nodes: int = 1000,
    max_string: int = 200,
) -> str:
    """`value` as text: tensors as `f32[2,3]`, a container seen before as `#1`, and `...` where a limit cuts in.

    `max_items` bounds each container, `max_nodes` the whole and `max_string` each leaf. Containers that do not fit
    in `width` columns get a line for each child; None keeps everything on one line.
    """
    reader = _Reader(max_items, max_nodes)
    table = registry.Table(lambda cls: reader.kind if is_readable(cls) or registry.lookup(cls) else None)
    try:
        leaves, shape, contexts = walk(value, table, _prefers_own_repr, has_identity, None, max_depth, truncate=True)
    except Exception as error:  # noqa: BLE001 - such as a container that another thread is changing.
        return _unprintable(value, error)
    texts = [_format_leaf(leaf, max_string) for leaf in leaves]
    all_delimiters = mark_references(
        shape, contexts, lambda node: look_of_contents(contexts[node], lambda key: _format_leaf(key, max_string))
    )
    if width is None:
        return render(shape, texts, lambda node, depth: all_delimiters[node])
    widths = _flat_widths(shape, texts, all_delimiters)
    return render(
        shape,
        texts,
        lambda node, depth: (
            all_delimiters[node]
            if 2 * depth + widths[node] <= width
            else _one_child_a_line(all_delimiters[node], depth)
        ),
    )


class _Reader:
    """Reads containers for one call of `pformat`, until its budget of nodes is spent."""

    def __init__(self, max_items: int, max_nodes: int) -> None:
        self.max_items = max_items
        self.budget = max_nodes
        self.kind = NodeDef(object, self.read)

    def read(self, value: Any) -> tuple[list[Any], Contents]:
        limit = max(0, min(self.max_items, self.budget))
        kind = None if has_items(type(value)) else registry.lookup(type(value))
        try:
            children, contents = read_contents(value, limit) if kind is None else _read_node(value, kind, limit)
        except Exception:  # noqa: BLE001 - a half-built object that its flatten function refuses is still worth seeing.
            children, contents = read_contents(value, limit)
        self.budget -= len(children)
        return children, contents


def _read_node(value: Any, kind: NodeDef, limit: int) -> tuple[list[Any], Contents]:
    children, context = kind.flatten(value)
    if not children and is_readable(type(value)):  # All of it is context, as with a registered constant.
        return read_contents(value, limit)
    shown = [*children[:limit]]
    labels = labels_of(islice(kind.keys_of(value, context, len(children)) or (), limit)) or ()
    contents = Contents(type(value), num_omitted=len(children) - len(shown))
    if len(labels) == len(shown):
        return shown, contents._replace(labels=labels)
    return shown, contents._replace(num_items=len(shown))


def _prefers_own_repr(value: Any) -> bool:
    """Whether `value` is a plain object with a `__repr__` that is safe to prefer to its attributes."""
    cls: Any = type(value)
    if cls.__repr__ is object.__repr__ or has_items(cls) or dataclasses.is_dataclass(cls) or registry.lookup(cls):
        return False
    return _may_call_repr(value)


def _may_call_repr(value: Any) -> bool:
    """A repr prints what the object holds, so ask for it only if that is little, has no cycle and is no tensor."""
    if _inside_repr.get():  # A `__repr__` written as `return pformat(self)`.
        return False
    pending, budget = [value], _SMALL
    while pending:
        held = pending.pop()
        cls = type(held)
        if issubclass(cls, (*_NAMED, enum.Enum)):
            continue
        if issubclass(cls, torch.Tensor) or (is_array_type(cls) and not is_array(held)):
            return False
        if any(issubclass(cls, base) and base.__len__(held) > _LONG for base in _BUFFERS):
            return False
        layout = layout_of(cls)
        if layout is not None and count_items(held, layout) > budget:
            return False
        referents = gc.get_referents(held)
        budget -= len(referents)
        if budget < 0:
            return False
        pending += referents
    return True


def _format_leaf(value: Any, max_string: int) -> str:
    try:
        text = _leaf_text(value, max_string)
    except Exception as error:  # noqa: BLE001 - a `__repr__` may raise anything.
        text = _unprintable(value, error)
    return text if len(text) <= max_string else f"{text[:max_string]}..."


def _leaf_text(value: Any, max_string: int) -> str:
    cls = type(value)
    if issubclass(cls, torch.Tensor):
        return format_tensor(value.dtype, tensor_sizes(value))
    if is_array_type(cls):
        return f"np.{format_tensor(value.dtype, value.shape)}"
    if cls in (str, bytes, bytearray):
        return repr(value[:max_string])
    if cls is int and value.bit_length() > 4 * max_string:
        return f"<int of {value.bit_length():,} bits>"
    if is_constant(value):
        return repr(value)
    if has_items(cls) or registry.lookup(cls):  # Cut off by the depth limit.
        delimiters = look_of_contents(Contents(cls))
        return f"{delimiters.opening}...{delimiters.closing}"
    if issubclass(cls, (*_NAMED, enum.Enum)) or cls.__repr__ is object.__repr__ or not _may_call_repr(value):
        return format_name(value)
    token = _inside_repr.set(True)
    try:
        return str.__str__(repr(value))
    finally:
        _inside_repr.reset(token)


def _unprintable(value: Any, error: Exception) -> str:
    return f"<{type(value).__name__}: printing it raised {type(error).__name__}>"


def _flat_widths(shape: Shape, texts: list[str], all_delimiters: list[Delimiters]) -> list[int]:
    """How wide each container is on one line, with the label before it."""
    widths = [len(delimiters.opening) + len(delimiters.closing) for delimiters in all_delimiters]
    for node, _, parent, position in reversed([*shape.preorder()][1:]):
        label = len(all_delimiters[parent].prefixes[position])
        if node >= 0:
            widths[node] += label
        widths[parent] += widths[node] if node >= 0 else label + len(texts[~node])
    return widths


def _one_child_a_line(delimiters: Delimiters, depth: int) -> Delimiters:
    """`delimiters` with a line for each child."""
    if not delimiters.prefixes:
        return delimiters
    outer, inner = "\n" + "  " * depth, "\n" + "  " * (depth + 1)
    first, *rest = delimiters.prefixes
    prefixes = [inner + first, *(f",{inner}{prefix[2:]}" if prefix.startswith(", ") else prefix for prefix in rest)]
    bracket = delimiters.closing[-1]
    omitted = delimiters.closing[:-1].removeprefix(",").strip()  # Such as "...3 more".
    last_line = inner + omitted if omitted else ""
    return Delimiters(delimiters.opening, prefixes, f",{last_line}{outer}{bracket}")
