"""The guard on state. A hit compares cheap stamps in bulk; only where one differs is the exact watch asked."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracer import torch_private
from tracer.frontend.guards import watches
from tracer.frontend.guards.partition import Partition
from tracer.frontend.guards.tensors import describe_tensor, tensor_check
from tracer.frontend.guards.watches import ANY, AttributeWatch, ContentsWatch, Difference, Failure, Probe
from tracer.pytree import layout, registry
from tracer.record import Recording, kinds
from tracer.record.changes import identical
from tracer.record.kinds import ABSENT
from tracer.record.paths import Path
from tracer.record.snapshot import Key, Seen
from tracer.trace.expressions import is_identifier
from tracer.trace.ir import TensorInfo
from tracer.trace.names import Names
from tracer.trace.source import define

_MOST_INLINE = 8  # Below this many, a test written out is faster than `map`.
_FEW_GLOBALS = 24  # Up to this many are looked up one by one, so that a script's other variables may change freely.
_FALSE_WHEN_EMPTY = (dict, OrderedDict, list, set)


class _Stamps:
    """`read(*row)` for many rows, each of which stands for a watch."""

    def __init__(self, read: Callable[..., Any], agree: Callable[[Any, Any], bool]) -> None:
        self.read, self.agree = read, agree
        self.rows: list[tuple[Any, ...]] = []
        self.watches: list[Any] = []
        self.stamps: list[Any] = []

    def add(self, watch: Any, *row: Any) -> None:
        self.rows.append(row)
        self.watches.append(watch)
        self.stamps.append([ANY] if self.agree is identical else ANY)  # Agrees with nothing, until first taken.

    def test(self, names: Names) -> str:
        stamps, read = names.bind(self.stamps, "stamps"), names.bind(self.read, "read")
        if len(self.rows) > _MOST_INLINE:
            columns = ", ".join(names.bind(column, "column") for column in zip(*self.rows, strict=True))
            if self.agree is operator.eq:
                return f"[*map({read}, {columns})] == {stamps}"
            return f"all(map({names.bind(self.agree, 'agree')}, map({read}, {columns}), {stamps}))"
        template = _SPELLINGS.get(self.agree) or names.bind(self.agree, "agree") + "({}, {})"
        return " and ".join(
            template.format(self._reading(row, names), f"{stamps}[{at}]") for at, row in enumerate(self.rows)
        )

    def _reading(self, row: tuple[Any, ...], names: Names) -> str:
        subject, *more = (names.bind(part, "subject") for part in row)
        if self.read is getattr and is_identifier(row[1]):
            return f"{subject}.{row[1]}"
        if self.read is dict.get:
            return f"{subject}.get({', '.join(more)})"
        return f"{names.bind(self.read, 'read')}({', '.join((subject, *more))})"

    def refresh(self) -> Any:
        """Take new stamps, unless a watch fails: then return it."""
        now = [_attempt(self.read, row) for row in self.rows] if self.read in _MAY_RAISE else None
        now = now or list(itertools.starmap(self.read, self.rows))
        agreed = map(self.agree, now, self.stamps)
        for watch in dict.fromkeys(itertools.compress(self.watches, map(operator.not_, agreed))):
            if any(watch.failures()):
                return watch
        self.stamps[:] = now
        return None


_SPELLINGS: dict[Any, str] = {operator.is_: "{} is {}", operator.eq: "{} == {}"}
_MAY_RAISE = (getattr, object.__getattribute__)


def _attempt(read: Callable[..., Any], row: tuple[Any, ...]) -> Any:
    with contextlib.suppress(AttributeError, ValueError):  # An unset slot, an empty cell.
        return read(*row)
    return ABSENT


class StateGuard:
    def __init__(self, recording: Recording, partition: Partition) -> None:
        self.watches: list[Any] = []
        self.by_holder: dict[tuple[Seen, bool], Any] = {}  # Emptied once the inputs' guards are written.
        self._groups: dict[Any, _Stamps] = {}
        self._empty: list[Any] = []
        self._unstamped: list[Any] = []  # A stamp would keep their inputs alive, or cost as much as the watch.
        self._last_failed: Any = None
        names = recording.snapshot.names
        globals_read = sum(len(seen.followed) for seen in partition.state if not seen.scope)
        for seen, loose in partition.state.items():
            if seen.kind.attributes and not _is_idle_method(seen) and (seen.scope or seen.followed):
                self._watch_attributes(seen, loose, names, globals_read <= _FEW_GLOBALS)
            if seen.contents is not None and not seen.kind.frozen:
                self._watch_contents(seen, loose)
            if seen.kind.base and seen not in partition.weakly_held:
                self._watch_identity(seen)
            elif seen.kind is kinds.ARRAY:
                self._add(Probe(seen.path, _itself, seen.value, seen.attributes["copy"], watches.same_array))
            elif seen.kind is kinds.CACHE:
                table = kinds.cache_entries(seen.value)[0]
                probe = Probe(seen.path, _itself, table, table.copy(), watches.keeps_entries)
                self._add(probe, torch_private.dict_version, operator.eq, table)
        for getter in recording.observer.settings_read:
            self._add(
                Probe(Path(None, f"{getter.__name__}()"), operator.call, getter, getter()),
                operator.call,
                operator.eq,
                getter,
            )
        if recording.write_back:
            probe = Probe(Path(None, "the registered types"), len, registry.OWN, registry.OWN.copy())
            probe.read, probe.agree = _itself, operator.eq
            self._add(probe, torch_private.dict_version, operator.eq, registry.OWN)
        used = [(seen, value.tensor) for seen, value in recording.tape.outside.items() if seen in partition.state]
        self.tensors = [(seen.path, seen.value, info) for seen, info in used if info]
        reads = [(tensor, info, []) for _, tensor, info in self.tensors]
        self._tensors_hold = functools.partial(tensor_check(reads), *(read[0] for read in reads)) if reads else None

    def _add(self, watch: Any, read: Any = None, agree: Any = None, *row: Any) -> None:
        if not self.watches or self.watches[-1] is not watch:
            self.watches.append(watch)
        if read is None:
            self._unstamped.append(watch)
        elif agree:
            if (read, agree) not in self._groups:
                self._groups[read, agree] = _Stamps(read, agree)
            self._groups[read, agree].add(watch, *row)

    def _watch_attributes(self, seen: Seen, loose: set[Key], names: set[str], one_by_one: bool) -> None:
        watch = self.by_holder[seen, True] = AttributeWatch(seen, loose, names)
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
            self._add(watch, list.copy if type(value) is list else watch.read, identical, value)

    def _watch_identity(self, seen: Seen) -> None:
        """An object can be given another class, as `parametrize` does, or another `__dict__`."""
        value = seen.value
        if not kinds.is_immutable_class(type(value)):
            self._add(Probe(Path(seen.path, ".__class__"), type, value, type(value)), type, operator.is_, value)
            if seen.kind.has_live_dict:
                probe = Probe(Path(seen.path, ".__dict__"), layout.instance_dict, value, layout.instance_dict(value))
                is_plain = _attribute_reader(seen) is getattr
                self._add(probe, *((vars, operator.is_, value) if is_plain else (probe.read, operator.is_, value)))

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


def _attribute_reader(seen: Seen) -> Callable[[Any, str], Any]:
    return getattr if kinds.has_plain_attributes(type(seen.value)) else object.__getattribute__


def _is_idle_method(seen: Seen) -> bool:
    is_method = seen.kind is kinds.FUNCTION and seen.parent is not None and seen.parent.kind is kinds.CLASS
    return is_method and seen.contents is None and not seen.followed
