"""`cache_key`: what tells one call from another, as a hashable value that reads like the call."""

from __future__ import annotations

import functools
import itertools
import types
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tracer import python_versions, torch_private
from tracer.objects.kinds import find_member
from tracer.objects.sources import Test
from tracer.pretty import format_name, format_tensor, pformat, tensor_sizes
from tracer.pytree import registry
from tracer.pytree.constants import constant_token, is_array, is_array_type, is_constant
from tracer.pytree.contents import Contents, has_identity, has_items, is_readable, look_of_contents, read_contents
from tracer.pytree.limits import MAX_DEPTH
from tracer.pytree.nodes import NodeDef
from tracer.pytree.render import Delimiters, mark_references, render
from tracer.pytree.shape import Flat, Shape
from tracer.pytree.walk import walk
from tracer.record import Capture, interrupts, is_own

_MOST_PARTS = 4096  # Of the key of a trace. Its guards cover all that it reads, however much that is.


def cache_key(*args: Any, **kwargs: Any) -> CacheKey:
    """The key of a call: its structure, each tensor's metadata, and constants by type and value.

    Plain objects count by their items and attributes. Modules, functions, classes, opaque types and objects with
    state that only C code can see count by identity. No argument's `__eq__`, `__hash__` or `__repr__` is called.
    """
    leaves, shape, contexts = _walk(args, kwargs)
    return CacheKey(shape, contexts, [_token(leaf) for leaf in leaves])


def _walk(args: tuple[Any, ...], kwargs: dict[str, Any], is_leaf: Any = None, containers: Any = None) -> Flat:
    table = _wider_table(registry.current())
    return walk(_Call(args, kwargs), table, is_leaf, _is_aliased, containers, MAX_DEPTH + 1)


class PendingKey:
    """The key of a call that is about to be recorded. It is taken first, since the call may edit its arguments."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._containers: list[Any] = []
        self._given = {*map(id, args), *map(id, kwargs.values())}
        self._count = 0
        try:
            with torch_private.NoTorchFunction():
                self._flat: Flat | None = _walk(args, kwargs, self._is_too_much, self._containers)
        except Exception as error:  # A registered flatten function may raise on what the call never reads.
            if interrupts(error):
                raise
            self._flat = None

    def _is_too_much(self, value: Any) -> bool:
        self._count += 1
        return self._count > _MOST_PARTS or (type(value) in (list, tuple, dict) and len(value) > _MOST_PARTS)

    def filed(self, capture: Capture) -> CacheKey | None:
        """The key less what the trace does not read, and the sizes and numbers that it takes at run time."""
        if self._flat is None:
            return None
        leaves, shape, contexts = self._flat
        read = capture.read_ids | self._given
        specs = {id(capture.examples[source]): spec for source, test, spec in capture.guards if test is Test.IS_TENSOR}
        contexts = list(contexts)
        for node, container in enumerate(self._containers):
            if type(contexts[node]) is _TensorMetadata:
                spec = specs.get(id(container))
                if spec is None:
                    contexts[node] = _UNREAD
                elif spec.info.varies:
                    sizes = tuple(spec.info.shown_shape)
                    contexts[node] = contexts[node]._replace(sizes=sizes, strides=None)
        free = capture.free_ids
        tokens = [
            _Token(type(leaf).__name__, None, type(leaf).__name__)
            if id(leaf) in free
            else _token(leaf)
            if id(leaf) in read
            else _UNREAD
            for leaf in leaves
        ]
        return CacheKey(shape, contexts, tokens)


def has_own_lookup(thing: Any) -> bool:
    """Whether asking for an attribute that `thing` lacks runs the program's code, which may raise or do anything."""
    fallback = find_member(type(thing), "__getattr__")
    return type(fallback) is types.FunctionType and not is_own(fallback.__code__.co_filename)


class ParameterNames:
    """A name for each positional argument of a function."""

    def __init__(self, function: Any) -> None:
        if issubclass(type(function), torch.nn.Module):  # A property must not run for the sake of names.
            function = None if isinstance(find_member(type(function), "forward"), property) else function.forward
        self._function = types.MethodType(type(function).__call__, function) if has_own_lookup(function) else function

    def __iter__(self) -> Iterator[str]:
        rest = "args"
        try:
            parameters = list(python_versions.signature(self._function).parameters.values())
        except (TypeError, ValueError, RecursionError):
            parameters = []
        for parameter in parameters:
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = parameter.name
            elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                yield parameter.name
        yield from (f"{rest}[{place}]" for place in itertools.count())


def _is_aliased(value: Any) -> bool:
    """Whether a repeat of `value` differs from a copy of it."""
    return has_identity(value) and not is_array_type(type(value))


class CacheKey:
    """The result of `cache_key`. It holds no tensor."""

    __slots__ = ("_contexts", "_hash", "_shape", "_tokens")

    def __init__(self, shape: Shape, contexts: Sequence[Any], tokens: list[_Token]) -> None:
        self._shape = shape
        self._contexts = contexts
        self._tokens = tokens
        self._hash = hash((*shape.offsets, *contexts, *tokens))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CacheKey):
            return NotImplemented
        # Here a context gives its container's type and arity, so the offsets are all that the shape adds.
        return (
            self._shape.offsets == other._shape.offsets
            and self._contexts == other._contexts
            and self._tokens == other._tokens
        )

    def __str__(self) -> str:
        looks = mark_references(self._shape, self._contexts, self._look_of)
        looks[0] = looks[0]._replace(opening="(")
        return render(self._shape, [token.text() for token in self._tokens], lambda node, depth: looks[node])

    def __repr__(self) -> str:
        return f"cache_key{self}"

    def _look_of(self, node: int) -> Delimiters:
        context = self._contexts[node]
        return look_of_contents(context) if type(context) is Contents else Delimiters(context.text())


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _TensorMetadata(NamedTuple):
    cls: type
    dtype: torch.dtype
    sizes: tuple[int | str, ...]
    strides: tuple[int, ...] | None  # None if they are the contiguous ones, or the layout has none.
    device: torch.device
    layout: torch.layout
    requires_grad: bool

    def text(self) -> str:
        notes = {
            self.cls.__name__: self.cls is not torch.Tensor,
            str(self.device): self.device.type != "cpu",
            str(self.layout).removeprefix("torch."): self.layout is not torch.strided,
            f"strides={self.strides}": self.strides is not None,
            "grad": self.requires_grad,
        }
        unusual = ", ".join(note for note, applies in notes.items() if applies)
        return format_tensor(self.dtype, self.sizes) + (f"{{{unusual}}}" if unusual else "")


@dataclass(frozen=True, slots=True)
class _Token:
    """A leaf of a key."""

    content: Hashable
    held: Any = field(compare=False)  # The constant itself, or whatever keeps the id in `content` from being reused.
    label: str | None = field(default=None, compare=False)

    def text(self) -> str:
        return self.label or pformat(self.held, width=None)


_UNREAD = _Token(..., None, "...")


def _token(value: Any) -> _Token:
    if type(value) is bytearray and not registry.is_opaque(bytearray):
        return _Token((bytearray, bytes(value)), value.copy())
    if is_constant(value):
        return _Token(constant_token(value), value)
    try:
        # An object has one plain weak reference at a time, so that stands for it without keeping it alive.
        held = weakref.ref(value)
        return _Token((weakref.ref, id(held)), held, format_name(value))
    except TypeError:
        return _Token(id(value), value, format_name(value))


def _read_tensor(tensor: torch.Tensor) -> tuple[Sequence[Any], _TensorMetadata]:
    sizes = tensor_sizes(tensor)
    strides = None
    if tensor.layout is torch.strided and str not in map(type, sizes) and tensor.stride() != _dense_strides(sizes):
        strides = tensor.stride()
    return (), _TensorMetadata(
        type(tensor), tensor.dtype, sizes, strides, tensor.device, tensor.layout, tensor.requires_grad
    )


def _dense_strides(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(sizes):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def _read_array(array: Any) -> tuple[list[Any], _Token | Contents]:
    if is_array(array):
        return [], _Token(constant_token(array), None, f"np.{format_tensor(array.dtype, array.shape)}")
    return [array.tolist(), array.shape], Contents(type(array), 1, labels=("shape",))


def _read_sequence(items: Sequence[Any]) -> tuple[Sequence[Any], Contents]:
    """What `read_contents` gives for a plain list or tuple, of which a tree may have millions, but faster."""
    return items, _positional(type(items), len(items))


_positional = functools.lru_cache(maxsize=256)(Contents)


def _read_call(call: _Call) -> tuple[list[Any], Contents]:
    return [*call.args, *call.kwargs.values()], Contents(_Call, len(call.args), labels=tuple(call.kwargs))


def _read_slice(value: slice) -> tuple[list[Any], Contents]:
    return [value.start, value.stop, value.step], Contents(slice, 3)


def _read_method(method: types.MethodType) -> tuple[list[Any], Contents]:
    return [method.__func__, method.__self__], Contents(types.MethodType, 2)


def _read_registered(kind: NodeDef, value: Any) -> tuple[list[Any], Contents]:
    """The context is walked like a child, since its own `==` may be loose and it may hold tensors."""
    children, context = kind.flatten(value)
    if context is None:
        return [*children], Contents(type(value), len(children))
    return [*children, context], Contents(type(value), len(children), labels=("context",))


_READERS: dict[type, Any] = {
    _Call: _read_call,
    tuple: _read_sequence,
    list: _read_sequence,
    slice: _read_slice,
    types.MethodType: _read_method,
}


def _find(cls: type) -> NodeDef | None:
    if registry.is_opaque(cls):
        return None
    if cls in _READERS:
        return NodeDef(cls, _READERS[cls])
    if issubclass(cls, torch.Tensor):  # A node without children, so that the walk notices a tensor passed twice.
        return NodeDef(cls, _read_tensor)
    if is_array_type(cls):
        return NodeDef(cls, _read_array)
    kind = registry.lookup(cls)
    # A container subclass is read whole even if registered: a ModelOutput's flatten leaves out its attributes.
    # A registered constant is its own context, so reading it through the registry would show nothing.
    if kind is None or has_items(cls) or registry.is_constant_class(cls) or issubclass(cls, torch.nn.Module):
        return NodeDef(cls, read_contents) if is_readable(cls) else None
    return NodeDef(cls, functools.partial(_read_registered, kind))


@functools.lru_cache(maxsize=1)
def _wider_table(registrations: registry.Table) -> registry.Table:
    """One table for each state of the registry."""
    return registry.Table(_find)
