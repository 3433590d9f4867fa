"""The state of one recording, which every hook is given."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable
from typing import Any

from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.record.heap.heap import Heap
from tracer.record.heap.sharing import Sharing
from tracer.record.history import History
from tracer.record.refusal import Refusal
from tracer.record.sizes.symbols import Symbols
from tracer.record.tape import Tape
from tracer.record.torch.tensors import Tensors
from tracer.trace.ir import Call

Faster = Callable[[Call], Call | None]  # Gives a call to make in place of the one that is recorded, if it has one.


class Recorder:
    """Holds the tape, the heap, the symbols and the tensors, and calls code so that it is recorded."""

    def __init__(self, history: History, outer_frame: types.FrameType, calls: types.ModuleType, faster: Faster) -> None:
        self.tape = Tape(outer_frame)
        self.symbols = Symbols(self.tape)
        self.heap = Heap(self.tape, self.symbols, history)
        self.sharing = Sharing(self.heap)
        self.tensors = Tensors(self.heap)
        self.refuse, self.faster = self.tape.refuse, faster
        self.resolved: dict[int, Any] = {}  # What runs in place of functions from before the call, by id.
        self.class_members: dict[tuple[int, str], Any] = {}
        self.getters: dict[tuple[Any, tuple[Any, ...]], Any] = {}  # Torch's settings that were asked for.
        self.has_switched = False  # One of those was changed, for a while.
        self.open_blocks = 0  # Of autocast, inference mode and the like.
        self.addresses = self.symbols.addresses
        self.fixed_addresses: dict[int, int] = {}  # Those of objects that are guarded by their identity.
        self.read_only: dict[int, tuple[Any, str]] = {}  # What the trace does not refer to, with what holds it.
        self.untouchable: dict[int, Any] = {}  # The call's own objects that a trial must not edit, by id.
        self.cached_results: dict[Any, Any] = {}  # What caches would hold for tensors that the call made.
        self.cached_containers: dict[int, tuple[Any, ...]] = {}  # The arguments that first gave each result, by id.
        self.cache_uses: list[Callable[[], Any]] = []  # Calls that an `lru_cache` answered.
        self.raised_types: set[type] = set()
        self.shared_arrays: dict[int, Any] = {}  # With tensors, through which they may be written to. By id.
        self.has_written_a_weight = False
        self.namespaces: dict[int, Any] = {}  # The call's own objects whose `__dict__` it took, by the id of that.
        self.context_variables: dict[Any, list[Any]] = {}  # Those that it set, with the tokens not yet reset.
        self.before_opaque_read: Callable[[Any], None] = id  # type: ignore[assignment]
        self.last_call: Call | None = None
        # The same with the id of its frame, for as long as no code can have kept its result.
        self.temporary: tuple[Call, int] | None = None
        self.failed_call: Call | None = None
        self._calls = calls  # `python.calls`, which imports this module.

    def close(self) -> None:
        """Let go of the call's objects now, rather than when the collector finds the cycles that hold them."""
        self.tape.refusal = self.tape.refusal or Refusal("it has returned")  # A generator may outlive it.
        edited = (seen.thing for seen in self.heap.seen.values() if seen.is_edited or seen.source is None)
        for thing in (*edited, *(thing for thing, _ in self.read_only.values())):
            self.heap.restore_originals(thing)
        for table in (
            self.cached_results,
            self.shared_arrays,
            self.heap.tuples,
            self.heap.seen,
            self.tensors.outside,
            self.resolved,
            self.namespaces,
            self.symbols.on_pin,
            self.class_members,
        ):
            table.clear()
        self.tape.outer_frame = self.tape.outer_exception = None
        self.sharing = Sharing(self.heap)

    def resolve(self, callee: Any) -> Any:
        """What to call in place of `callee`, so that the call is recorded."""
        return callee if self.tape.refusal else self._calls.resolve(self, callee)

    def instrumented(self, function: types.FunctionType) -> Any:
        return self._calls.instrumented(self, function)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For a call that C code makes in eager, and whose result it may keep."""
        result = self.resolve(callee)(*args, **kwargs)
        self.temporary = None
        return result

    def lookup(self, cls: type, name: str, start: int = 0) -> Any:
        """The member of a class, as Python finds it along the method resolution order; else ABSENT."""
        found = self.class_members.get((id(cls), name), self) if not start else self
        if found is not self:
            return found
        heap, found, is_patched = self.heap, ABSENT, False
        for base in self.order_of(cls)[start:]:
            if kinds.is_immutable_class(base):
                found = base.__dict__.get(name, ABSENT)
            else:
                namespace = self.class_dict(base)
                found, is_patched = heap.read(namespace, readers.item, name, ABSENT), is_patched or namespace.is_edited
            if found is not ABSENT:
                break
        if not (start or is_patched) and (found is ABSENT or callable(found) or hasattr(type(found), "__get__")):
            self.class_members[id(cls), name] = found  # Data may be changed by another thread, so it is read each time.
        return found

    def order_of(self, cls: type) -> tuple[type, ...]:
        if kinds.is_immutable_class(cls):
            return cls.__mro__
        return self.heap.read(self.heap.root(cls, ""), readers.class_order)

    def class_dict(self, cls: type) -> Any:
        return self.heap.namespace_of(self.heap.root(cls, ""), readers.class_dict)


class Unobserved:
    """A callable of the recorder's own, which instrumented code calls as it is."""

    __slots__ = ("function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Thread(threading.local):
    recorder: Recorder | None = None


thread = _Thread()
