"""An object that a call can reach, with a shallow copy of it and its path."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from tracer.pretty import pformat
from tracer.pytree import layout
from tracer.pytree.constants import is_constant
from tracer.record import kinds
from tracer.record.kinds import Kind
from tracer.record.paths import THE_CALL, Path

Key = int | str  # A place in the contents, or the name of an attribute.
FOLLOWED, NAMED, ALL = range(3)  # Which attributes count: those followed so far, any that code names, or all.
_ARGUMENTS = Kind(base=tuple)


class Seen:
    """One object, with a shallow copy of it."""

    __slots__ = "value kind path parent key contents attributes followed scope is_argument is_shared".split()

    def __init__(self, value: Any, kind: Kind, path: Path, parent: Seen | None, key: Key) -> None:
        self.value, self.kind, self.path, self.parent, self.key = value, kind, path, parent, key
        self.contents: list[Any] | None = None  # None while they cannot have been read.
        self.attributes: dict[str, Any] = {}
        self.followed: dict[str, Any] = {}  # The attributes that count; ABSENT for those that must stay so.
        self.scope = FOLLOWED  # Which further attributes count.
        self.is_argument: bool = parent is not None and parent.is_argument and not kind.by_identity
        self.is_shared = False  # More than one path leads to it.

    def is_key(self, key: Key) -> bool:
        """Whether this entry is a key of a mapping, or a container's setting, rather than an item or attribute."""
        if isinstance(key, str):
            return False
        return (
            not key & 1
            if self.kind.base in layout.MAPPINGS
            else (self.kind.base is deque and key + 1 == len(self.contents or ()))
        )

    def entry(self, key: Key) -> Any:
        return self.followed[key] if isinstance(key, str) else (self.contents or [])[key]

    def entries(self) -> Iterator[tuple[Key, Any]]:
        yield from enumerate(self.contents or ())
        yield from self.followed.items()

    def path_to(self, key: Key) -> Path:
        kind = self.kind
        if isinstance(key, str):
            return Path(None, key) if kind is kinds.GLOBALS else Path(self.path, f".{key}")
        if kind is kinds.CELL or (kind.fields and kind.fields[key] in ("__func__", "__wrapped__")):
            return self.path
        if kind.fields:
            return Path(self.path, f".{kind.fields[key]}")
        assert self.contents is not None
        if kind.base in layout.MAPPINGS and (key | 1) < len(self.contents):
            if not key & 1:
                return Path(self.path, f".keys()[{key // 2}]")
            name = self.contents[key - 1]
            text = repr(name) if type(name) in (str, int) else pformat(name) if is_constant(name) else f"#{key // 2}"
            return Path(self.path, f"[{text}]")
        if self.parent and self.parent.kind is kinds.FUNCTION and self.key == 3:
            return Path(None, self.parent.value.__code__.co_freevars[key])
        return Path(self.path, f"[{key}]")


class Arguments(Seen):
    """The root of a call's arguments: the positional ones, then those given by keyword."""

    __slots__ = ("keywords", "labels")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], parameters: Iterable[str]) -> None:
        super().__init__(None, _ARGUMENTS, Path(None, THE_CALL), None, 0)
        self.contents = [*args, *kwargs.values()]
        self.keywords = list(kwargs)
        self.labels = [name for name, _ in zip(parameters, args, strict=False)] + self.keywords
        self.is_argument = True

    def path_to(self, key: Key) -> Path:
        return Path(None, self.labels[int(key)])

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        assert self.contents is not None
        count = len(self.contents) - len(self.keywords)
        return tuple(self.contents[:count]), dict(zip(self.keywords, self.contents[count:], strict=True))
