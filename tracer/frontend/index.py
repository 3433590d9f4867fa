"""Finding the entries that may fit a call, by the parts of its key in which the entries differ."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from tracer import torch_private
from tracer.frontend.entry import Entry
from tracer.guards.rules import BROKEN_PATH
from tracer.objects import kinds
from tracer.objects.sources import Guard, Source, Test

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SMALL_STATE = 200  # Guards. Those on a larger state are not worth comparing.


class _Column(NamedTuple):
    """One part of a key: where to find it, and what tells its values apart."""

    source: Source
    token: Callable[[Any], Hashable]


class Index:
    """A tree of dicts. Each level files the entries under the part of the key that tells most of them apart."""

    def __init__(
        self, entries: list[Entry], keys: dict[Entry, dict[Hashable, tuple[_Column, Hashable]]] | None = None
    ) -> None:
        self.entries = entries  # Only at a leaf. The last one used comes first.
        self._column: _Column | None = None
        self._branches: dict[Hashable, Index] = {}
        self._others: Index | None = None  # The entries that do not read that part.
        if len(entries) > 1:
            self._split(keys or {entry: dict(_key_parts(entry)) for entry in entries})

    def _split(self, keys: dict[Entry, dict[Hashable, tuple[_Column, Hashable]]]) -> None:
        tokens: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        for entry in self.entries:
            for name, (_, token) in keys[entry].items():
                tokens[name].add(token)
        best = max(tokens, key=lambda name: len(tokens[name]), default=None)
        if best is None or len(tokens[best]) < 2:
            return
        groups: defaultdict[Hashable, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            if best in keys[entry]:
                self._column, token = keys[entry][best]
                groups[token].append(entry)
        self._branches = {token: Index(group, keys) for token, group in groups.items()}
        others = [entry for entry in self.entries if best not in keys[entry]]
        self._others, self.entries = Index(others, keys) if others else None, []

    def candidates(self, args: tuple[Any, ...], kwargs: dict[str, Any], path: list[Hashable]) -> list[Entry]:
        """The entries whose keys agree with the call so far. `path` receives the parts of its key that were read."""
        if self._column is None:
            return self.entries
        try:
            token = self._column.token(self._column.source.follow(args, kwargs))
        except BROKEN_PATH:
            token = None
        path.append(token)
        branch = self._branches.get(token)
        found = branch.candidates(args, kwargs, path) if branch else []
        return found + self._others.candidates(args, kwargs, path) if self._others else found


def _key_parts(entry: Entry) -> Iterator[tuple[Hashable, tuple[_Column, Hashable]]]:
    guards = entry.guards
    for guard in guards.all if len(guards.on_state) <= _SMALL_STATE else guards.on_inputs:
        if (
            guard.source.is_fixed
            and guard.test in (Test.HAS_TYPE, Test.IS_TENSOR)
            or Source in map(type, guard.source.args)
        ):
            continue
        start = guard.source.parent
        while start is not None and not start.is_fixed:
            start = start.parent
        for aspect, token, expected in _aspects(guard):
            yield (guard.source.key, start and id(start.value), aspect), (_Column(guard.source, token), expected)


def _aspects(guard: Guard) -> Iterator[tuple[Hashable, Callable[[Any], Hashable], Hashable]]:
    _, test, expected = guard
    if test is Test.HAS_TYPE:
        yield test, _type_token, id(expected)
    elif test in (Test.MATCHES, Test.ALL_MATCH, Test.IS):
        yield Test.MATCHES, _value_token, _value_token(expected)
    elif test is Test.IS_TENSOR and expected.cls in _PLAIN:
        info = expected.info
        yield test, _tensor_token, (info.dtype, len(info.shape), info.requires_grad)
        for dim, size in enumerate(info.shape):
            if dim not in expected.free_dims:
                yield dim, functools.partial(_size_token, dim), size


def _type_token(thing: Any) -> Hashable:
    return id(type(thing))


def _value_token(thing: Any, depth: int = 4) -> Hashable:
    """The same for all that one guard accepts."""
    cls = type(thing)
    if cls is str or cls is int:
        return thing
    if cls is tuple or cls is slice:
        return depth and tuple([_value_token(part, depth - 1) for part in kinds.parts_of(thing)[:16]])
    return id(cls) if cls is frozenset else repr(thing) if kinds.is_constant_nest(thing) else id(thing)


def _tensor_token(tensor: Any) -> Hashable:
    with torch_private.NoTorchFunction():  # A mode must see only the calls that the program makes.
        return (tensor.dtype, tensor.ndim, tensor.requires_grad) if type(tensor) in _PLAIN else None


def _size_token(dim: int, tensor: Any) -> Hashable:
    with torch_private.NoTorchFunction():
        return tensor.shape[dim] if type(tensor) in _PLAIN and not tensor.is_nested else None
