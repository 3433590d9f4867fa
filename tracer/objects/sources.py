"""Where a call found an object, and what it relied on there."""

from __future__ import annotations

import enum
import operator
import re
import weakref
from typing import Any, NamedTuple

from tracer import torch_private
from tracer.objects import readers
from tracer.objects.kinds import is_constant_nest
from tracer.pretty import format_name, pformat
from tracer.trace.ir import TensorInfo

ROOT_MODULE = "model"
_MEMBER = re.compile(rf"\.(?:{'|'.join(torch_private.MODULE_MEMBERS)})\['(\w+)'\]")
_KEY = re.compile(r"\['?(\w+)'?\]")
_MOST_STEPS = 60
_WORDING: dict[Any, str] = {
    readers.length: "len({})",
    readers.is_filled: "bool({})",
    readers.members: "tuple({})",
    readers.class_order: "{}.__mro__",
    readers.context_value: "{}.get()",
    readers.cell_contents: "{}",
    readers.viewed: "{}",
    weakref.ref.__call__: "{}()",
    readers.has_attributes: "bool({}.__dict__)",
}


class Source:
    """The path to an object: a root, or `read(parent's object, *args)`. An argument may itself be a `Source`.

    A fixed source always leads to the same object, which it holds. Any other is followed afresh on each call.
    """

    __slots__ = ("args", "is_argument", "is_fixed", "key", "label", "parent", "read", "value")

    def __init__(self, parent: Source | None, read: Any = None, args: tuple[Any, ...] = (), label: str = "") -> None:
        self.parent, self.read, self.args, self.label = parent, read, args, label
        self.is_argument: bool = parent is not None and parent.is_argument and not parent.is_fixed
        self.is_fixed: bool = False
        self.value: Any = None
        # The same for the same path in a later recording.
        self.key: int = hash((parent.key, read, args) if parent else label)

    def __hash__(self) -> int:
        return self.key

    def fix(self, value: Any) -> Source:
        self.is_fixed, self.value = True, value
        return self

    def follow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What is at the end of this path now, for a call with these arguments."""
        path: list[Source] = []
        start = self
        while start.parent is not None and not (path and start.is_fixed):
            path.append(start)
            start = start.parent
        found = start.value if start.is_fixed else args if start is ARGS else kwargs
        for step in reversed(path):
            found = step.read(found, *(a.follow(args, kwargs) if type(a) is Source else a for a in step.args))
        return found

    def __str__(self) -> str:
        return self.as_code({})

    def as_code(self, known: dict[int, str]) -> str:
        """The path in the caller's own names. `known` keeps its parts by id, for the paths that share them."""
        path, start = [], self
        while start.parent is not None and not start.label and id(start) not in known:
            path.append(start)
            start = start.parent
        text = known.get(id(start), start.label)
        if len(path) > _MOST_STEPS:
            text, path = f"{text}...", path[:_MOST_STEPS]
        for step in reversed(path):
            text = step._after(text)
            text = known[id(step)] = _MEMBER.sub(r".\1", text) if text.endswith("']") else text
        return f"{text}.__dict__" if self.read in readers.NAMESPACES else text

    def dotted(self) -> str:
        """The path as `named_modules` would spell it."""
        return _KEY.sub(r".\1", str(self)).removeprefix(f"{ROOT_MODULE}.")

    def _after(self, text: str) -> str:
        read, args = self.read, self.args
        assert self.parent
        if read in readers.NAMESPACES:
            return text
        if read is readers.item and self.parent.read in readers.NAMESPACES:
            return f"{text}.{args[0]}"
        if read is readers.item and self.parent.label.startswith(GLOBALS):
            return str(args[0])
        if read in (readers.item, readers.frozen_item, readers.index):
            return f"{text}[{_shown(args[0])}]"
        if read is readers.field:
            return text if args[0].__name__ in ("__func__", "__self__") else f"{text}.{args[0].__name__}"
        if read is readers.has_member:
            return f"{_shown(args[0])} in {text}"
        if read is operator.call:
            return f"{text}({', '.join(map(_shown, args))})"
        return _WORDING.get(read, f"{read.__name__}({{}})").format(text)


def _shown(key: Any) -> str:
    if type(key) is Source:
        return str(key)
    if type(key) is int or (type(key) is str and len(key) <= 60):
        return repr(key)
    return pformat(key, width=None, max_string=60) if is_constant_nest(key) else format_name(key)


GLOBALS = "the globals of "
ARGS, KWARGS = Source(None, label="the positional arguments"), Source(None, label="the keyword arguments")
ARGS.is_argument = KWARGS.is_argument = True


class Test(enum.Enum):
    """How a guard compares what it finds with what it expects."""

    IS = enum.auto()
    MATCHES = enum.auto()  # A constant, by type and value.
    ALL_MATCH = enum.auto()  # A tuple, each item by identity or as a constant.
    EQUALS = enum.auto()  # With `==`.
    HAS_TYPE = enum.auto()
    IS_ALIAS = enum.auto()  # Of what another source leads to.
    IS_NO_ALIAS = enum.auto()
    IS_TENSOR = enum.auto()  # As a `TensorSpec` describes it.


class Guard(NamedTuple):
    """One condition for replaying a trace. Its code and its message both come from this."""

    source: Source
    test: Test
    expected: Any


class TensorSpec(NamedTuple):
    """What a guard asks of a tensor. If any size may vary, so may all strides."""

    cls: type
    info: TensorInfo
    free_dims: frozenset[int]
