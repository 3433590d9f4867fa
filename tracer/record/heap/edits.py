"""Writes to objects that others than the call can reach, as steps of the trace."""

from __future__ import annotations

import operator
import threading
from collections import OrderedDict
from typing import Any

from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.objects.readers import Reader
from tracer.record.heap.builder import Builder
from tracer.record.heap.heap import Read, Seen
from tracer.record.recorder import Recorder
from tracer.record.sizes.symbols import shared_copy
from tracer.trace import runtime
from tracer.trace.ir import Call


def add_edit(recorder: Recorder, holder: Seen, function: Any, *args: Any, subject: Any = None) -> None:
    """Call it just before `function(subject, *args)` changes `holder`. By default the subject is the holder."""
    tape = recorder.tape
    tape.before_effect()
    if tape.opaque_call:
        tape.refuse(f"{tape.opaque_call} changes {holder}", "Return the value instead.")
    if tape.refusal:
        return
    if not holder.is_edited and not holder.is_known and (base := kinds.container_base(type(holder.thing))):
        holder.before = (
            OrderedDict(OrderedDict.items(holder.thing)) if base is OrderedDict else _copy(holder.thing, base)
        )
    if holder.reads and not issubclass(type(holder.thing), dict) and kinds.container_base(type(holder.thing)):
        require_one_thread(recorder, holder)
    holder.is_edited = True
    if holder.source is not None:
        recorder.heap.aliases_matter.add(type(holder.thing))
    builder = Builder(recorder)
    try:
        owner = builder.refer(holder) if subject is None else builder.build(subject)
        builder.add(function, owner, *map(builder.build, args))
    except Exception as error:
        tape.give_up(error)


def _copy(container: Any, base: type) -> Any:
    return dict(dict.items(container)) if base is dict else base(readers.members(container))


def note_write(recorder: Recorder, holder: Seen, reader: Reader, args: tuple[Any, ...], value: Any) -> Any:
    """Note that one part of `holder` is about to be `value`, or ABSENT. Gives the object to store there."""
    earlier = holder.reads.get((reader, args))
    if earlier is None and _is_shared(holder):
        recorder.first_write = recorder.first_write or (holder, len(recorder.tape.steps))
    elif earlier and earlier.given is not value and not recorder.tape.refusal:
        if earlier.is_written or recorder.tape.effects or not _recheck(recorder, holder, reader, args, earlier):
            require_one_thread(recorder, holder)
        else:
            recorder.rechecked = holder
    stored = shared_copy(value)
    holder.reads[reader, args] = Read(stored, value, is_written=True)
    return stored


def require_one_thread(recorder: Recorder, holder: Seen) -> None:
    """A replay reads the state at its start and edits it at its end, so it would miss what a thread does between."""
    if not _is_shared(holder):
        return
    if _has_other_threads():
        remedy = "Nothing is needed: the modules that it calls are replayed."
        recorder.refuse(f"it changes {holder}, which other threads may be using", remedy)
    recorder.heap.watch(_has_other_threads, (), False)


def check_order_of_edits(recorder: Recorder) -> None:
    """Once the call has returned: whether a replay's edits would come long after the reads or places that they had."""
    tape = recorder.tape
    if recorder.rechecked and tape.effects:  # The second look comes before the commit point.
        require_one_thread(recorder, recorder.rechecked)
    holder, at = recorder.first_write or (None, 0)
    if holder and any(value.tensor for step in tape.steps[at:] for value in step.outputs()):
        require_one_thread(recorder, holder)


def _is_shared(holder: Seen) -> bool:
    return holder.source is not None and (holder.is_fixed or not holder.source.is_argument)


def _has_other_threads() -> bool:
    """Daemons that only wait beside the main thread, as a notebook's or a progress bar's do, are not counted."""
    if threading.active_count() == 1:
        return False
    main = threading.main_thread()
    return threading.current_thread() is not main or not all(
        each.daemon or each is main for each in threading.enumerate()
    )


def _recheck(recorder: Recorder, holder: Seen, reader: Reader, args: tuple[Any, ...], earlier: Read) -> bool:
    """For a number, as in `count += 1`, it is enough to look again just before the edit. Tells whether it will."""
    if (
        type(earlier.found) in (int, float)
        and holder.source is not None
        and kinds.is_constant(args[0] if reader is readers.item else 0)
    ):
        expected = recorder.symbols.in_trace(earlier.given)
        recorder.tape.rechecks.append(
            Call(runtime.require_unchanged, (expected, reader, recorder.heap.refer(holder), *args[:1]))
        )
        return True
    return False


def store_item(recorder: Recorder, holder: Seen, base: Any, key: Any, value: Any) -> None:
    """Set an item of a dict as the class `base` does, or with ABSENT delete one that is there."""
    mapping = holder.thing
    if value is ABSENT:
        add_edit(recorder, holder, base.__delitem__, key)
        note_write(recorder, holder, readers.item, (key, ABSENT), ABSENT)
        base.__delitem__(mapping, key)
    else:
        add_edit(recorder, holder, operator.setitem if type(mapping) is base else base.__setitem__, key, value)
        base.__setitem__(mapping, key, note_write(recorder, holder, readers.item, (key, ABSENT), value))
