"""When a call's edits are safe from other threads and from signal handlers.

A replay reads an object at its start and edits it at its commit point, so it would overwrite what another did between.
"""

from __future__ import annotations

import dis
import functools
import signal
import sys
import threading
import types
from typing import Any

from tracer import torch_private
from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.objects.readers import Reader
from tracer.objects.sources import Source, Test
from tracer.record.frames import frames_between
from tracer.record.heap.heap import Heap, Read, Seen
from tracer.trace import runtime
from tracer.trace.ir import Call, Step

# The threads and handlers of notebooks, debuggers, progress bars and data loaders touch nothing of the program's.
_BYSTANDERS = (
    *("ipykernel.", "IPython.", "debugpy.", "_pydevd_bundle.", "execnet.", "tqdm._monitor."),
    *("multiprocessing.queues.", "multiprocessing.resource_sharer.", *torch_private.HELPER_MODULES),
)
_IDLE_HANDLERS = (*_BYSTANDERS, "asyncio.")  # Those of asyncio only wake its loop.
_RETURNS = frozenset(opcode for name, opcode in dis.opmap.items() if name.startswith("RETURN_"))
_SIGNALS = tuple(map(int, signal.valid_signals()))
_handler_of = sys.modules["_signal"].getsignal  # The public one takes a microsecond to make an enum of each answer.


class Sharing:
    """Follows the edits of one recording, and refuses it where a replay could lose another's.

    The state is taken to be shared. An argument seldom is, so there a second look before the edit will usually do.
    """

    def __init__(self, heap: Heap) -> None:
        self._heap, self._tape = heap, heap.tape
        self._first_edit: tuple[Seen, int] | None = None  # Of the state, with the number of steps before it.
        self._guards_before: dict[Source, tuple[Seen, int]] = {}  # How many there were at each object's first edit.
        self._homes: set[Seen] = set()  # The edited containers whose places have been looked at.
        # What holds a number of the state that the call read and then wrote, with the edit that writes it.
        self._counter: tuple[Seen, Step] | None = None

    def note_edit(self, holder: Seen) -> None:
        """Before an edit that does not depend on what `holder` held. Others would see it late."""
        if holder.source is not None:
            self._guards_before.setdefault(holder.source, (holder, len(self._heap.guards)))
        if _is_state(holder):
            self._recheck_home(holder)
            self._first_edit = self._first_edit or (holder, len(self._tape.steps))

    def note_write(self, holder: Seen, reader: Reader, args: tuple[Any, ...], value: Any) -> None:
        """Before one part of `holder` becomes `value`."""
        earlier = holder.reads.get((reader, args))
        if earlier is None:
            return self.note_edit(holder)
        is_state = _is_state(holder)
        if holder.source is not None and earlier.given is not value:
            self._guards_before.setdefault(holder.source, (holder, len(self._heap.guards)))
        adds_no_risk = earlier.given is value or (earlier.is_written and not is_state)
        if adds_no_risk or holder.source is None or self._tape.refusal:
            return None
        has_plain_key = reader is not readers.item or kinds.is_constant(args[0])
        if earlier.is_written or self._tape.effects or value is ABSENT or not has_plain_key:
            self.require_solitude(holder)
        elif type(earlier.found) in (int, float):  # As in `count += 1`.
            self._recheck(holder, reader, args, earlier)
            if is_state:
                self._counter = holder, self._tape.steps[-1]
        elif not is_state and _others_may_run():
            self._recheck(holder, reader, args, earlier)
        else:
            self.require_solitude(holder)
        return None

    def require_solitude(self, holder: Seen) -> None:
        """Before an edit that depends on what the call read in `holder`."""
        if holder.source is None:
            return
        if _others_may_run():
            remedy = "Nothing is needed: the modules that it calls are replayed."
            self._tape.refuse(f"it changes {holder}, which other threads or signal handlers may be using", remedy)
        self._heap.watch(_others_may_run, (), False)

    def finish(self) -> None:
        """Once the call has returned: whether its edits would come long after the reads or places that they had."""
        if self._guards_before:
            self._check_reads_after_edits()
        if self._counter and not self._is_one_step(*self._counter):
            self.require_solitude(self._counter[0])
        holder, at = self._first_edit or (None, 0)
        if holder and any(value.tensor for step in self._tape.steps[at:] for value in step.outputs()):
            self.require_solitude(holder)

    def _is_one_step(self, holder: Seen, edit: Step) -> bool:
        """Whether the store of a counter follows the second look at once, as in eager it follows the first."""
        tape = self._tape
        is_first = next((step for step in tape.steps if step in tape.edits), None) is edit
        return is_first and len(tape.rechecks) == 1 and not tape.effects and type(holder.thing) in runtime.COUNTER_HOMES

    def _check_reads_after_edits(self) -> None:
        """Two threads that each write to an object and then read it cannot both miss the other's write, in eager."""
        for at, (source, test, expected) in enumerate([*self._heap.guards]):
            holder, start = self._guards_before.get(source.parent, (None, 0))  # type: ignore[arg-type]
            if holder is None or at < start or not _is_data(source, test, expected):
                continue
            is_one_part = source.read in (readers.item, readers.field) and test is Test.MATCHES
            if is_one_part and not (_is_state(holder) or self._tape.effects) and _others_may_run():
                self._recheck(holder, source.read, source.args, Read(expected, expected))
            else:
                self.require_solitude(holder)

    def _recheck_home(self, holder: Seen) -> None:
        """Another thread may swap a log or a table for an empty one, and then never look at the old one again."""
        source = holder.source
        if holder in self._homes or not (source and source.parent and source.read is readers.item):
            return
        self._homes.add(holder)
        if not (kinds.is_constant(source.args[0]) and _others_may_run()):
            return
        home = next((seen for seen in self._heap.seen.values() if seen.source is source.parent), None)
        if home and not home.is_edited:
            self._recheck(home, source.read, source.args, Read(holder.thing, holder.thing))

    def _recheck(self, holder: Seen, reader: Reader, args: tuple[Any, ...], earlier: Read) -> None:
        """Have the replay look again just before its edits, and start afresh if the part has changed."""
        heap = self._heap
        seen = heap.seen.get(id(earlier.given)) or heap.tuples.get(id(earlier.given))
        expected = heap.refer(seen) if seen else heap.symbols.in_trace(earlier.given)
        given = args if earlier.found is None or earlier.found is ABSENT else args[:1]
        self._tape.rechecks.append(Call(runtime.require_unchanged, (expected, reader, heap.refer(holder), *given)))


def _is_data(source: Source, test: Test, expected: Any) -> bool:
    """Whether a guard is on a flag, a count or an item, rather than on the way to a method or a layer."""
    is_attribute = source.parent is not None and source.parent.read in readers.NAMESPACES
    is_value = test is Test.MATCHES and expected is not ABSENT or test is Test.HAS_TYPE and expected in (int, float)
    return is_value or not is_attribute


def _is_state(holder: Seen) -> bool:
    return holder.source is not None and (holder.is_fixed or not holder.source.is_argument)


def _others_may_run() -> bool:
    """Whether Python that the program may have written can run between two lines of this thread."""
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    others = [thread for thread, top in tops.items() if not _is_a_bystander(top)]
    if others and not set(others).issubset(torch_private.compiler_threads()):
        return True
    return any(map(_may_interleave, filter(callable, map(_handler_of, _SIGNALS))))


def _is_a_bystander(top: types.FrameType) -> bool:
    """A thread is known by the module that it started in. The main one is never a bystander."""
    modules = [frame.f_globals.get("__name__") for frame in frames_between(top, None)]
    start = next((module for module in reversed(modules) if module != "threading"), "")
    return f"{start}.".startswith(_BYSTANDERS)


def _may_interleave(handler: Any) -> bool:
    """A signal handler that always raises, as for a timeout, ends the call where it lands."""
    if handler is signal.default_int_handler:
        return False
    function = handler.func if type(handler) is functools.partial else handler
    module, code = getattr(function, "__module__", ""), getattr(function, "__code__", None)
    return not f"{module}.".startswith(_IDLE_HANDLERS) and (code is None or not _RETURNS.isdisjoint(code.co_code[::2]))
