"""The guard on state: which watches a recording needs, and the stamps that stand for them on a hit."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracer import torch_private
from tracer.frontend.guards import watches
from tracer.frontend.guards.partition import Partition
from tracer.frontend.guards.stamps import Identities, ManyVersions, Stamps, expose_attribute_writes
from tracer.frontend.guards.tensors import Read, describe_tensor, tensor_check
from tracer.frontend.guards.watches import AttributeWatch, ContentsWatch, Difference, Failure, Probe
from tracer.pytree import layout, registry
from tracer.record import Recording, caches, kinds
from tracer.record.changes import identical
from tracer.record.kinds import ABSENT
from tracer.record.paths import Path
from tracer.record.seen import Key, Seen
from tracer.record.snapshot import holds_methods
from tracer.trace.ir import TensorInfo
from tracer.trace.names import Names
from tracer.trace.source import define

_LARGE_STATE = 200  # Objects. From here on, tests in bulk repay what they cost to start.
_VERSIONS = torch_private.dict_version, operator.eq
_FEW_GLOBALS = 24  # Up to this many are looked up one by one, so that a script's other variables may change freely.
_FALSE_WHEN_EMPTY = (dict, OrderedDict, list, set)


class StateGuard:
    def __init__(self, recording: Recording, partition: Partition) -> None:
        self.watches: list[Any] = []
        self.by_holder: dict[tuple[Seen, bool], Any] = {}  # Emptied once the inputs' guards are written.
        self._groups: dict[Any, Any] = {}
        self._identities = Identities()
        self._is_large = len(partition.state) > _LARGE_STATE
        self._empty: list[Any] = []
        self._unstamped: list[Any] = []  # A stamp would keep their inputs alive, or cost as much as the watch.
        self._last_failed: Any = None
        names = recording.snapshot.names
        globals_read = sum(len(seen.followed) for seen in partition.state if not seen.scope)
        for seen, loose in partition.state.items():
            if not loose and _needs_no_guard(seen):
                continue
            if seen.kind.attributes and (seen.followed or (seen.scope and _may_gain_attributes(seen))):
                self._watch_attributes(seen, loose, names, globals_read <= _FEW_GLOBALS)
            if seen.contents is not None and not seen.kind.frozen and seen not in partition.logs:
                self._watch_contents(seen, loose)
            if seen.kind.base and seen not in partition.weakly_held:
                self._watch_identity(seen)
            elif seen.kind is kinds.ARRAY:
                self._add(Probe(seen.path, _itself, seen.value, seen.attributes["copy"], watches.same_array))
            elif seen.kind is kinds.CACHE:
                table = caches.table_of(seen.value)
                live = {key: entry for key, entry in table.items() if caches.can_be_found(key, recording.snapshot)}
                probe = Probe(seen.path, _itself, table, live, watches.keeps_entries)
                self._add(probe, torch_private.dict_version, operator.eq, table)
        for getter in recording.reads.settings:
            probe = Probe(Path(None, f"{getter.__name__}()"), operator.call, getter, getter(), operator.eq)
            self._add(probe, operator.call, operator.eq, getter)
        if recording.reads.uses_trees:
            self._watch_registry(registry.TORCH_NODES)
        if recording.reads.uses_trees or recording.write_back:  # Building asks which types are opaque.
            self._watch_registry(registry.OWN)
        if self._is_large and _VERSIONS in self._groups:
            self._groups[_VERSIONS] = ManyVersions(self._groups[_VERSIONS])
        if self._identities.objects:
            self._groups[Identities] = self._identities
        used = [(seen, value.tensor) for seen, value in recording.tape.outside.items() if seen in partition.state]
        self.tensors = [(seen.path, seen.value, info) for seen, info in used if info]
        reads: list[Read] = [(tensor, info, []) for _, tensor, info in self.tensors]
        self._tensors_hold = functools.partial(tensor_check(reads), *(read[0] for read in reads)) if reads else None

    def _add(self, watch: Any, read: Any = None, agree: Any = None, *row: Any) -> None:
        if not self.watches or self.watches[-1] is not watch:
            self.watches.append(watch)
        if read is None:
            self._unstamped.append(watch)
        elif agree:
            if (read, agree) not in self._groups:
                self._groups[read, agree] = Stamps(read, agree)
            self._groups[read, agree].add(watch, *row)

    def _watch_attributes(self, seen: Seen, loose: set[Key], names: set[str], one_by_one: bool) -> None:
        watch = self.by_holder[seen, True] = AttributeWatch(seen, loose, names)
        expose_attribute_writes(seen.value)
        if watch.read:
            found = layout.layout_of(type(seen.value))
            slots = [name for name, _ in found.slots if name in names or seen.scope > 1] if found else []
            if not found or loose or not watch.expected.keys() >= {*slots}:
                return self._add(watch)
            for name in slots:
                self._add(watch, _attribute_reader(seen), operator.is_, seen.value, name)
            if found.has_dict:
                self._add(watch, torch_private.dict_version, operator.eq, layout.instance_dict(seen.value))
        elif one_by_one and not seen.scope and not loose:
            for name in watch.expected:
                self._add(watch, dict.get, operator.is_, watch.subject, name, ABSENT)
        else:
            self._add(watch, torch_private.dict_version, operator.eq, watch.subject)

    def _watch_contents(self, seen: Seen, loose: set[Key]) -> None:
        watch = self.by_holder[seen, False] = ContentsWatch(seen, loose)
        value, kind = seen.value, seen.kind
        if not watch.expected and type(value) in _FALSE_WHEN_EMPTY:
            self._empty.append(value)
            self.watches.append(watch)
        elif kind.base in (dict, defaultdict) or (kind.base is OrderedDict and len(watch.expected) <= 2):
            self._add(watch, torch_private.dict_version, operator.eq, value)
            if kind.base is defaultdict:
                self._add(watch, getattr, operator.is_, value, "default_factory")
        elif loose or any(expected is ABSENT for expected in watch.expected if kind is kinds.CELL):
            self._add(watch)
        elif kind is kinds.FUNCTION or kind is kinds.CELL:
            for name, expected in zip(kind.fields[:3], watch.expected, strict=False):
                if expected is not None or kind is kinds.CELL:
                    self._add(watch, getattr, operator.is_, value, name)
        else:
            self._add(watch, list if type(value) in (list, set) else watch.read, identical, value)

    def _watch_registry(self, table: dict[type, Any]) -> None:
        probe = Probe(Path(None, "the registered types"), _itself, table, table.copy(), operator.eq)
        self._add(probe, torch_private.dict_version, operator.eq, table)

    def _watch_identity(self, seen: Seen) -> None:
        """An object can be given another class, as `parametrize` does, or another `__dict__`."""
        value = seen.value
        if kinds.is_immutable_class(type(value)):
            return
        of_class = Probe(Path(seen.path, ".__class__"), type, value, type(value))
        if seen.kind.has_live_dict:
            of_dict = Probe(Path(seen.path, ".__dict__"), layout.instance_dict, value, layout.instance_dict(value))
            if self._is_large:
                self._identities.objects.append(value)
                self._identities.watches += of_class, of_dict
                self.watches += of_class, of_dict
                return
            self._add(of_dict, _attribute_reader(seen), operator.is_, value, "__dict__")
        self._add(of_class, type, operator.is_, value)

    def test(self, names: Names) -> list[str]:
        """Statements that return `MISSED` unless the state is as it was."""
        stamped = " and ".join(group.test(names) for group in self._groups.values()) or "True"
        exact = [f"any({names.bind(self._empty, 'empty')})"] if self._empty else []
        exact += [f"any({names.bind(watch, 'watch')}.failures())" for watch in self._unstamped]
        if self._tensors_hold:
            exact.append(f"not {names.bind(self._tensors_hold, 'tensors_hold')}()")
        return [
            f"try: unchanged = {stamped}",
            "except (AttributeError, ValueError): unchanged = False",
            f"if not unchanged and not {names.bind(self, 'state')}.refresh(): return MISSED",
            *(f"if {condition}: return MISSED" for condition in exact),
        ]

    def holds(self) -> bool:
        """Check the state alone, as a hit does."""
        return self._check() is None

    @functools.cached_property
    def _check(self) -> Callable[[], Any]:
        names = Names(("MISSED", "unchanged", "check"))
        body = "".join(f"    {line}\n" for line in self.test(names))
        return define("check", f"def check():\n{body}", {**names.bound, "MISSED": False})

    def refresh(self) -> bool:
        """After a stamp has changed: whether every watch still holds."""
        if self._last_failed and any(self._last_failed.failures()):
            return False
        self._last_failed = next(filter(None, (group.refresh() for group in self._groups.values())), None)
        return self._last_failed is None

    def failures(self) -> Iterator[Failure]:
        if not self.refresh() or any(self._empty) or self._unstamped:
            for watch in self.watches:
                yield from watch.failures()

    def tensor_differences(self) -> Iterator[Difference]:
        for path, tensor, info in self.tensors:
            if (now := TensorInfo.of(tensor))[:5] != info[:5]:
                yield Difference(str(path), describe_tensor(info, torch.Tensor), describe_tensor(now, torch.Tensor))


def _itself(thing: Any) -> Any:
    return thing


def _needs_no_guard(seen: Seen) -> bool:
    if seen.key in torch_private.HOOK_OPTIONS and seen.parent and "_forward_hooks" in seen.parent.followed:
        return not seen.contents and not seen.is_shared
    owner = seen.parent.parent if seen.parent and type(seen.parent.value) is types.MappingProxyType else None
    return kinds.is_sealed(seen.value) or (owner is not None and type(owner.value) is inspect.Signature)


def _attribute_reader(seen: Seen) -> Callable[[Any, str], Any]:
    return getattr if kinds.has_plain_attributes(type(seen.value)) else object.__getattribute__


def _may_gain_attributes(seen: Seen) -> bool:
    if seen.kind is kinds.FUNCTION:
        return seen.contents is not None or not holds_methods(seen.parent)
    return type(seen.value) is not OrderedDict or bool(seen.contents)  # Each module has many empty ones.
