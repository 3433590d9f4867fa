"""What a trace is made of: values, the calls that make them, and the checks that they must pass."""

from __future__ import annotations

import enum
import linecache
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Varies(enum.IntEnum):
    """What the sizes and strides of a tensor can change with, from one replay to the next."""

    NEVER = 0
    WITH_SIZES = 1  # Of the inputs, and with the Python numbers among them.
    WITH_VALUES = 2


class Doubt(enum.IntFlag):
    """What a replay may find different about a value, though all guards and checks hold."""

    NONE = 0
    TYPE = 1  # Its Python type, or its dtype or rank.
    HISTORY = 2  # Whether it requires a gradient.
    ALL = TYPE | HISTORY


class TensorInfo(NamedTuple):
    """A tensor as it was recorded. Torch's operators give it this dtype, device, rank and `requires_grad` each time."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    device: torch.device
    requires_grad: bool
    varies: Varies = Varies.NEVER
    size_names: tuple[str | None, ...] = ()  # For display only: sizes are matched to names by value.

    @classmethod
    def of(cls, tensor: torch.Tensor, varies: Varies = Varies.NEVER) -> TensorInfo:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device, tensor.requires_grad, varies)

    @property
    def shown_shape(self) -> tuple[int | str, ...]:
        if not self.size_names:
            return self.shape
        return tuple(name or size for name, size in zip(self.size_names, self.shape, strict=True))


@dataclass(slots=True, eq=False)
class Value:
    """A variable of a trace: a tensor, a Python number, or any other object."""

    hint: str  # What to name it after; a dotted path is shortened.
    tensor: TensorInfo | None = None
    number: int | float | None = None  # What a number was when it was recorded.
    is_named: bool = False  # Whether the hint is a variable of the user's source.
    has_own_methods: bool = False  # Whether a tensor's class or attributes may override torch's methods.
    doubt: Doubt = Doubt.NONE


class Site(NamedTuple):
    """Where in the user's program a step was recorded."""

    module: str = ""  # Path of the innermost module.
    scope: str = ""  # Path of the module whose own code holds `line`.
    file: str = ""
    line: int = 0
    end_line: int = 0  # With the columns, the extent of the expression, as `co_positions` gives it.
    column: int = 0
    end_column: int = 0

    @property
    def expression(self) -> str:
        """The source text of the expression, on one line; "" if it is not known."""
        lines = [line.encode() for line in linecache.getlines(self.file)[self.line - 1 : self.end_line]]
        if not lines or not self.end_column:
            return ""
        lines[-1] = lines[-1][: self.end_column]  # Columns count UTF-8 bytes.
        lines[0] = lines[0][self.column :]
        text = " ".join(line.decode(errors="replace").strip() for line in lines)
        return text.replace("( ", "(").replace(" )", ")") if len(lines) > 1 else text

    def __str__(self) -> str:
        """A library's file is named from its package down."""
        return f"{self.file.rpartition(f'-packages{os.sep}')[2]}:{self.line}"


class Context(NamedTuple):
    """A context manager, such as `torch.no_grad()`, that the function entered around a step."""

    target: Callable[..., Any]
    args: tuple[Any, ...] = ()


class Block(Context):
    """A context that equals no other, so that its `with` block is never joined to the next."""

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


@dataclass(slots=True, eq=False)
class Call:
    """`result = target(*args, **kwargs)`.

    Arguments are values and constants, nested in tuples, lists, dicts and slices. `result` is a value, None, or a
    tuple of those to unpack into. Attributes are read with `getattr`, and arithmetic on numbers uses `operator`.
    """

    target: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Value | tuple[Value | None, ...] | None = None
    site: Site = Site()
    contexts: tuple[Context, ...] = ()
    writes: tuple[Value, ...] = ()  # Tensors that it changes in place.
    returned: Value | None = None  # The argument that came back as the result, as the same object.
    eager: bool = False  # It runs the user's own Python, which may read any tensor.
    caller: Callable[..., Any] | None = None  # For a call that warns: makes it as from the program's own line.

    def inputs(self) -> list[Value]:
        found = values_in(self.args)
        if self.kwargs:
            found += values_in(self.kwargs)
        if type(self.target) is Value:
            found.append(self.target)
        return found

    def outputs(self) -> list[Value]:
        return [self.result] if type(self.result) is Value else values_in(self.result)


@dataclass(slots=True, eq=False)
class Check:
    """Python looked at `value`: the rest of the trace holds only if it is `expected` again."""

    value: Value
    expected: Any
    site: Site = Site()
    contexts: tuple[Context, ...] = ()
    origin: Any = None  # Whatever the recorder wants to know when this check fails.

    def inputs(self) -> list[Value]:
        return [self.value]

    def outputs(self) -> list[Value]:
        return []


Step = Call | Check


def values_in(nest: Any) -> list[Value]:
    """The values in an argument, in order."""
    cls = type(nest)
    if cls is Value:
        return [nest]
    if cls is dict:
        nest = (*nest, *nest.values())
    elif cls is slice:
        nest = nest.start, nest.stop, nest.step
    elif cls is not tuple and cls is not list:
        return []
    found = []
    for item in nest:
        if type(item) is Value:
            found.append(item)
        elif type(item) in _NESTS:
            found += values_in(item)
    return found


_NESTS = frozenset((tuple, list, dict, slice))


def map_values(change: Callable[[Value], Any], nest: Any) -> Any:
    """A copy of an argument with `change` applied to each value in it."""
    cls = type(nest)
    if cls is Value:
        return change(nest)
    if cls is tuple or cls is list:
        return cls([map_values(change, item) for item in nest])
    if cls is dict:
        return {map_values(change, key): map_values(change, item) for key, item in nest.items()}
    if cls is slice:
        return slice(*map_values(change, (nest.start, nest.stop, nest.step)))
    return nest


def substitute(step: Step, replacements: dict[Value, Value]) -> Step:
    """`step` reading other values in place of those in `replacements`; the same step if it reads none of them."""
    if not replacements or replacements.keys().isdisjoint(step.inputs()):
        return step

    def change(value: Value) -> Value:
        return replacements.get(value, value)

    if isinstance(step, Check):
        return Check(change(step.value), step.expected, step.site, step.contexts, step.origin)
    parts = step.target, step.args, step.kwargs, step.writes, step.returned
    target, args, kwargs, writes, returned = map_values(change, parts)
    return Call(target, args, kwargs, step.result, step.site, step.contexts, writes, returned, step.eager, step.caller)


def calls_in(steps: list[Step]) -> Iterator[Call]:
    return (step for step in steps if type(step) is Call)


def doubt_of(values: Iterable[Any]) -> Doubt:
    """What is in doubt about a result of these values and constants."""
    doubt = Doubt.NONE
    for value in values:
        if type(value) is Value and value.doubt:
            doubt |= value.doubt
    return doubt


def makes_a_node(step: Step) -> bool:
    """Whether it adds to autograd's graph."""
    return any(value.tensor and value.tensor.requires_grad for value in step.outputs())
