"""What a call changed in the objects that existed before it, and the edits that redo or undo that."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tracer.pytree import layout
from tracer.pytree.constants import constant_token
from tracer.record import kinds
from tracer.record.kinds import ABSENT
from tracer.record.refusal import Refusal
from tracer.record.seen import Key, Seen
from tracer.record.snapshot import Snapshot
from tracer.record.symbols import is_symbol, plain
from tracer.trace.runtime import same

Edit = tuple[Any, ...]  # A function, the object to edit, and the other arguments.


class Change(NamedTuple):
    seen: Seen
    contents: list[Any] | None  # What they are now, if they changed.
    attributes: dict[str, Any]  # Those that changed, as they are now; ABSENT if deleted.

    def redo(self) -> Iterator[Edit]:
        if self.seen.kind is kinds.ARRAY or self.seen.kind is kinds.CONTEXT_VARIABLE:
            raise Refusal(f"it changes {self.seen.path}, a {type(self.seen.value).__name__}")
        return edits(self.seen, self.seen.contents, self.contents, self.attributes)

    def rebindings(self) -> Iterator[tuple[Key, Any, Any]]:
        """Each entry that holds something else now, with what it held and holds."""
        for name, new in self.attributes.items():
            yield name, self.seen.attributes.get(name, ABSENT), new
        if self.contents is not None:
            for place, (old, new) in enumerate(zip(self.seen.contents or (), self.contents, strict=False)):
                if old is not new:
                    yield place, old, new

    def split(self) -> tuple[Change, Change]:
        """What makes a difference today, and the numbers that are written over equal ones."""
        idle = {key for key, old, new in self.rebindings() if _is_same_number(old, new)}
        old_contents = self.seen.contents or []
        contents_are_idle = self.contents is not None and len(self.contents) == len(old_contents) > 0
        contents_are_idle &= all(key in idle for key, _, _ in self.rebindings() if isinstance(key, int))
        return tuple(  # type: ignore[return-value]
            Change(
                self.seen,
                self.contents if contents_are_idle is is_idle else None,
                {name: new for name, new in self.attributes.items() if (name in idle) is is_idle},
            )
            for is_idle in (False, True)
        )

    def undo(self) -> None:
        seen = self.seen
        before = {name: seen.attributes.get(name, ABSENT) for name in self.attributes}
        if seen.kind is kinds.ARRAY:
            seen.value[...] = seen.attributes["copy"]
        else:
            perform(edits(seen, self.contents, None if self.contents is None else seen.contents, before))


def _is_same_number(old: Any, new: Any) -> bool:
    return (is_symbol(new) or type(new) in (int, float)) and same(plain(old), plain(new))


def perform(all_edits: Iterable[Edit]) -> None:
    for function, *args in all_edits:
        function(*args)


def identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def find_changes(snapshot: Snapshot) -> list[Change]:
    changes = []
    for seen in snapshot.seen.values():
        kind, contents, attributes = seen.kind, None, {}
        if seen.contents is not None and not kind.frozen:
            assert kind.contents
            if not identical(now := kind.contents(seen.value), seen.contents):
                contents = now
        if kind.attributes:
            attributes = _changed_attributes(snapshot, seen, kind.attributes(seen.value))
        elif kind is kinds.ARRAY and constant_token(seen.value) != constant_token(seen.attributes["copy"]):
            contents = []
        if contents is not None or attributes:
            changes.append(Change(seen, contents, attributes))
    return changes


def _changed_attributes(snapshot: Snapshot, seen: Seen, now: dict[str, Any]) -> dict[str, Any]:
    """Only those that the call's code could reach: another thread may have changed the rest."""
    changed = {name: found for name, was in seen.followed.items() if (found := now.get(name, ABSENT)) is not was}
    if seen.scope and (changed or len(now) != len(seen.attributes)):
        added = [name for name in list(now) if name not in seen.attributes and snapshot.counts(seen, name)]
        changed.update((name, now[name]) for name in added)
    if len(changed) > 1:  # In the object's own order, whichever names were met first.
        changed = {name: changed[name] for name in list(now) if name in changed} | changed
    return changed


def edits(seen: Seen, old: list[Any] | None, new: list[Any] | None, attributes: dict[str, Any]) -> Iterator[Edit]:
    """The edits that take the contents from `old` to `new`, unless that is None, and set these attributes."""
    if new is not None:
        yield from _content_edits(seen, old or [], new)
    owner, kind = seen.value, seen.kind
    for name, value in attributes.items():
        is_deleted = value is ABSENT
        if kind is kinds.GLOBALS:
            yield (operator.delitem, owner, name) if is_deleted else (operator.setitem, owner, name, value)
        elif kind is kinds.CLASS:
            yield (type.__delattr__, owner, name) if is_deleted else (type.__setattr__, owner, name, value)
        elif issubclass(type(owner), threading.local) or _is_plain_attribute(type(owner), name):
            yield (delattr, owner, name) if is_deleted else (setattr, owner, name, value)
        else:
            yield (layout.write_attributes, owner, *(({}, (name,)) if is_deleted else ({name: value},)))


def _is_plain_attribute(cls: type, name: str) -> bool:
    """Whether `setattr` and `delattr` would run none of the class's code."""
    if cls.__setattr__ is not object.__setattr__ or cls.__delattr__ is not object.__delattr__:  # type: ignore
        return False
    return not any(hasattr(type(vars(base).get(name)), "__set__") for base in cls.__mro__)


def _content_edits(seen: Seen, old: list[Any], new: list[Any]) -> Iterator[Edit]:
    owner, kind = seen.value, seen.kind
    if kind is kinds.CELL:
        yield (delattr, owner, "cell_contents") if new[0] is ABSENT else (setattr, owner, "cell_contents", new[0])
    elif kind is kinds.CONTEXT_VARIABLE:
        yield type(owner).set, owner, new[0]
    elif kind.base is None or kinds.split_contents(kind, old)[1] is not kinds.split_contents(kind, new)[1]:
        raise Refusal(f"it changes {seen.path}, a {type(owner).__name__}")
    elif kind.base is list and identical(old, new[: len(old)]):
        yield list.extend, owner, new[len(old) :]
    elif type(owner) is dict and identical(old[::2], new[: len(old) : 2]):
        for at in range(1, len(new), 2):
            if at > len(old) or new[at] is not old[at]:
                yield operator.setitem, owner, new[at - 1], new[at]
    else:
        yield layout.write_items, owner, kinds.split_contents(kind, new)[0]
