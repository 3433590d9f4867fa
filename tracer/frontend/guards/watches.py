"""The exact guards on state: one watch for each part of an object that can change. Each can say what changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tracer.pretty import format_name, pformat
from tracer.pytree.constants import constant_token, is_constant
from tracer.record import kinds
from tracer.record.kinds import ABSENT
from tracer.record.paths import Path
from tracer.record.seen import Key, Seen
from tracer.record.snapshot import attribute_counts
from tracer.record.symbols import unwrapped
from tracer.trace.runtime import same

ANY = object()  # Expected of an entry that is an input: it only has to be there.


class Difference(NamedTuple):
    """One thing that is not as it was."""

    place: str
    was: str
    now: str

    def __str__(self) -> str:
        now = f"another {self.now}" if self.now == self.was else self.now
        return f"{self.place}: was {self.was}, is {now}"


class Failure(NamedTuple):
    path: Path
    expected: Any
    found: Any
    entry: tuple[int, Key] | None = None  # The holder's id and the key, where an entry was rebound.

    @property
    def is_rebinding(self) -> bool:
        """Whether an object made way for another that its form can stand for."""
        kind = kinds.kind_of(type(self.found))
        if self.entry is None or type(self.found) is not type(self.expected):
            return False
        if is_constant(self.found):
            return type(self.found) in (int, float)
        return kind is not None and not kind.by_identity

    def difference(self) -> Difference:
        return Difference(str(self.path), show(self.expected), show(self.found))


def show(thing: Any) -> str:
    if thing is ABSENT or thing is ANY:
        return "absent" if thing is ABSENT else "present"
    if isinstance(thing, torch.nn.Module):
        return type(thing).__name__
    if is_constant(thing) or issubclass(type(thing), torch.Tensor | tuple | list | dict | set):
        return pformat(thing, width=None, max_depth=2, max_items=6, max_string=60)
    return format_name(thing) if callable(thing) else type(thing).__name__


def matches(found: Any, expected: Any) -> bool:
    if found is expected:
        return True
    return found is not ABSENT if expected is ANY else is_plain_constant(expected) and same(found, expected)


def is_plain_constant(thing: Any) -> bool:
    return is_constant(thing) or (type(thing) in (tuple, torch.Size) and all(map(is_constant, thing)))


def _expectation(value: Any, is_input: bool) -> Any:
    if is_input and value is not ABSENT:
        return ANY
    return unwrapped(value)


class Watch:
    __slots__ = ("outline",)

    def __init__(self, seen: Seen) -> None:
        # All that is needed to name an entry, without the object or what it held.
        self.outline = Seen(id(seen.value), seen.kind, seen.path, None, 0)

    def failures(self) -> Iterator[Failure]:
        raise NotImplementedError

    def expectations(self) -> Iterator[tuple[Path, Any]]:
        return iter(())

    def _failure(self, key: Key, expected: Any, found: Any) -> Failure:
        return Failure(self.outline.path_to(key), expected, found, (self.outline.value, key))


class AttributeWatch(Watch):
    __slots__ = ("expected", "known", "names", "read", "subject")

    def __init__(self, seen: Seen, loose: set[Key], names: set[str]) -> None:
        super().__init__(seen)
        assert seen.kind.attributes
        self.subject = seen.kind.attributes(seen.value) if seen.kind.has_live_dict else seen.value
        self.read = None if seen.kind.has_live_dict else seen.kind.attributes
        self.expected = {name: _expectation(value, name in loose) for name, value in seen.followed.items()}
        self.known = tuple(seen.attributes) if seen.scope else ()
        self.outline.scope, self.names = seen.scope, names

    def attributes(self) -> dict[str, Any]:
        return self.read(self.subject) if self.read else self.subject

    def failures(self) -> Iterator[Failure]:
        now, scope = self.attributes(), self.outline.scope
        for name, expected in self.expected.items():
            found = now.get(name, ABSENT)
            if found is not expected and not matches(found, expected):
                yield self._failure(name, expected, found)
        if scope and tuple(now) != self.known:
            for name in now.keys() - self.known:
                if attribute_counts(name, scope, self.names, self.outline.kind is kinds.CLASS):
                    yield self._failure(name, ABSENT, now.get(name))

    def expectations(self) -> Iterator[tuple[Path, Any]]:
        return ((self.outline.path_to(name), expected) for name, expected in self.expected.items())


class ContentsWatch(Watch):
    __slots__ = ("expected", "read", "subject")

    def __init__(self, seen: Seen, loose: set[Key]) -> None:
        super().__init__(seen)
        assert seen.kind.contents and seen.contents is not None
        self.subject, self.read = seen.value, seen.kind.contents
        self.expected = [_expectation(value, place in loose) for place, value in enumerate(seen.contents)]
        self.outline.contents = self.expected

    def failures(self) -> Iterator[Failure]:
        now = self.read(self.subject)
        if len(now) != len(self.expected):
            was, found = (len(kinds.split_contents(self.outline.kind, items)[0]) for items in (self.expected, now))
            yield Failure(Path(None, f"len({self.outline.path})"), was, found)
            return
        for place, (found, expected) in enumerate(zip(now, self.expected, strict=True)):
            if found is not expected and not matches(found, expected):
                yield self._failure(place, expected, found)

    def expectations(self) -> Iterator[tuple[Path, Any]]:
        entries = (entry for entry in enumerate(self.expected) if not self.outline.is_key(entry[0]))
        return ((self.outline.path_to(place), expected) for place, expected in entries)


class Probe:
    """Whatever `read(subject)` gives has to stay the same."""

    __slots__ = ("agree", "expected", "path", "read", "subject")

    def __init__(self, path: Path, read: Callable[[Any], Any], subject: Any, expected: Any, agree: Any = None) -> None:
        self.path, self.read, self.subject, self.expected, self.agree = path, read, subject, expected, agree or matches

    def failures(self) -> Iterator[Failure]:
        if not self.agree(found := self.read(self.subject), self.expected):
            yield Failure(self.path, self.expected, found)

    def expectations(self) -> Iterator[tuple[Path, Any]]:
        return iter(())


def same_array(found: Any, expected: Any) -> bool:
    return constant_token(found) == constant_token(expected)


def keeps_entries(table: dict[Any, Any], expected: dict[Any, Any]) -> bool:
    """A cache may gain entries. One that lost any may compute them anew, and differently."""
    return all(table.get(key, ABSENT) is entry for key, entry in expected.items())
