"""The guards on a large state, such as a model's, checked in bulk by version tags."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from tracer import torch_private
from tracer.guards.rules import holds_on_state
from tracer.objects import readers
from tracer.objects.sources import Guard, Test

_DICT_READERS = (readers.item, readers.length, readers.is_filled, readers.has_member, readers.members)


class BulkCheck:
    """Stands for the guards on dicts, and on the class and `__dict__` of objects. It leaves the others in `rest`.

    A dict whose version tag is as it was needs no look. One that keeps changing has its guards evaluated instead.
    """

    def __init__(self, guards: list[Guard]) -> None:
        self.rest: list[Guard] = []
        self._by_dict: defaultdict[int, list[Guard]] = defaultdict(list)
        self._dicts: dict[int, dict[Any, Any]] = {}
        self._on_objects: list[Guard] = []
        self._objects: dict[int, Any] = {}
        self._sort(guards)
        self._versions: dict[int, int] = {}
        self._changing: set[int] = set()
        self._last_failed: Guard | None = None
        # Replaced whole, since other threads may be using it.
        self._fast: tuple[Callable[[], bool], Callable[[], bool], list[Any], list[int]] | None = None

    def _sort(self, guards: list[Guard]) -> None:
        for guard in guards:
            if guard.source.read is readers.instance_dict and guard.test is Test.IS:
                holder = guard.source.parent.value  # type: ignore[union-attr]
                self._objects[id(holder)] = holder
        for guard in guards:
            source = guard.source
            holder = source.value if guard.test is Test.HAS_TYPE else source.parent.value  # type: ignore[union-attr]
            if id(holder) in self._objects and (guard.test is Test.HAS_TYPE or source.read is readers.instance_dict):
                self._on_objects.append(guard)
            elif guard.test is not Test.HAS_TYPE and source.read in _DICT_READERS and _has_version(holder, guard):
                self._dicts[id(holder)] = holder
                self._by_dict[id(holder)].append(guard)
            else:
                self.rest.append(guard)

    def __call__(self) -> bool:
        fast = self._fast
        if fast is None or not (fast[0]() and fast[1]()) or any(fast[2]):
            return self._refresh()
        return not fast[3] or all(map(self._dict_holds, fast[3]))

    def _dict_holds(self, key: int) -> bool:
        table = self._dicts[key]
        is_filled, version = dict.__len__(table) > 0, torch_private.dict_version(table)
        if version == self._versions.get(key):
            return True
        if not self._all_hold(self._by_dict[key]):
            return False
        if is_filled:  # The tag of an empty dict says nothing, since it may keep that when it is filled.
            self._versions[key] = version
        return True

    def _all_hold(self, guards: list[Guard]) -> bool:
        """Other threads write `_last_failed` too, so it is a hint and never the answer."""
        failed = self._last_failed = next((guard for guard in guards if not holds_on_state(guard)), None)
        return failed is None

    def _refresh(self) -> bool:
        """After a tag has changed: whether every guard still holds. If so, the tags are taken anew."""
        if (failed := self._last_failed) is not None and not holds_on_state(failed):
            return False
        self._changing.update(
            key for key, was in self._versions.copy().items() if torch_private.dict_version(self._dicts[key]) != was
        )
        # Filling an empty dict from another changes no tag, so those are asked whether they are empty.
        steady = [table for key, table in self._dicts.items() if key not in self._changing]
        empty = [table for table in steady if type(table) in (dict, OrderedDict) and not table]
        self._changing.update(
            id(table) for table in steady if type(table) not in (dict, OrderedDict) and not dict.__len__(table)
        )
        # The tags are taken first, so that a write by another thread during the exact check shows in them.
        versions = torch_private.versions_check([table for table in steady if dict.__len__(table)])
        identities = torch_private.identities_check([*self._objects.values()])
        if not self._all_hold(self._on_objects) or not all(map(self._dict_holds, self._dicts)):
            return False
        self._fast = versions, identities, empty, [*self._changing]
        return True


def _has_version(holder: Any, guard: Guard) -> bool:
    """The order of an OrderedDict is kept beside the dict."""
    is_order = guard.source.read is readers.members and issubclass(type(holder), OrderedDict) and guard.expected
    return issubclass(type(holder), dict) and not is_order
