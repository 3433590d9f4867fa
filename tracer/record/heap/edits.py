"""Writes to objects that others than the call can reach, as steps of the trace."""

from __future__ import annotations

import operator
from collections import OrderedDict
from typing import Any

from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.objects.readers import Reader
from tracer.record.heap.builder import Builder
from tracer.record.heap.heap import Read, Seen
from tracer.record.recorder import Recorder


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
        recorder.sharing.require_solitude(holder)
    holder.is_edited = True
    if holder.source is not None:
        recorder.heap.aliases_matter.update((type(holder.thing), type(holder.thing if subject is None else subject)))
    builder = Builder(recorder)
    try:
        owner = builder.refer(holder) if subject is None else builder.build(subject)
        builder.add(function, owner, *map(builder.build, args))
    except Exception as error:
        tape.give_up(error)


def make_edit(recorder: Recorder, function: Any, *args: Any, is_atomic: bool = False) -> Any:
    """Make the edit that was just added. If it raises, that follows from the guards, so a replay must not try it."""
    try:
        return function(*args)
    except Exception as error:
        if not is_atomic:
            recorder.refuse(f"{function.__name__} raises {type(error).__name__}", "Test for that before the call.")
        recorder.tape.drop_last_edit()
        raise


def _copy(container: Any, base: type) -> Any:
    return dict(dict.items(container)) if base is dict else base(readers.members(container))


def note_store(recorder: Recorder, holder: Seen, reader: Reader, args: tuple[Any, ...], value: Any) -> Any:
    """`note_write` for the edit that was just added. If it puts back what the call read there, it is dropped."""
    earlier = holder.reads.get((reader, args))
    if earlier and earlier.given is value and not earlier.is_written and not recorder.tape.unseen_python:
        recorder.tape.drop_last_edit()  # It could only undo the write of another thread.
    return note_write(recorder, holder, reader, args, value)


def note_write(recorder: Recorder, holder: Seen, reader: Reader, args: tuple[Any, ...], value: Any) -> Any:
    """Note that one part of `holder` is about to be `value`, or ABSENT. Gives the object to store there."""
    recorder.sharing.note_write(holder, reader, args, value)
    # Python and C code read dicts and cells past the heap, so those hold the symbol itself until the call ends.
    holds_symbols = holder.is_edited and reader is not readers.field and not holder.is_of_class
    stored = value if holds_symbols else recorder.heap.original(value)
    holder.reads[reader, args] = Read(stored, value, is_written=True)
    return stored


def store_item(recorder: Recorder, holder: Seen, base: Any, key: Any, value: Any) -> None:
    """Set an item of a dict as the class `base` does, or with ABSENT delete one that is there."""
    mapping = holder.thing
    if not recorder.tape.refusal:
        base.__setitem__(base(), key, None)  # For its error, before there is a step that would raise it again.
    if value is ABSENT:
        add_edit(recorder, holder, base.__delitem__, key)
        note_write(recorder, holder, readers.item, (key, ABSENT), ABSENT)
        base.__delitem__(mapping, key)
    else:
        add_edit(recorder, holder, operator.setitem if type(mapping) is base else base.__setitem__, key, value)
        base.__setitem__(mapping, key, note_store(recorder, holder, readers.item, (key, ABSENT), value))
