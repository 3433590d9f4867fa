"""Setting up a rehearsal: finding that arguments vary, and putting run-time numbers in place of those that do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tracer.record import changes, kinds
from tracer.record.history import History
from tracer.record.seen import Arguments, Key, Seen
from tracer.record.snapshot import Snapshot
from tracer.record.symbols import make_symbol
from tracer.record.tape import Tape
from tracer.trace.ir import Value
from tracer.trace.undo import UndoLog


def is_called_for(arguments: Arguments, history: History) -> bool:
    if history.has_varied:
        return True
    snapshot = Snapshot(arguments, history.argument_names, arguments_only=True)
    snapshot.settle()
    tensors = (seen for seen in snapshot.tensors if not seen.value.is_nested)
    return any(history.varying_dims(seen.path.key, tuple(seen.value.shape)) for seen in tensors) or any(
        _varying_numbers(snapshot, history)
    )


def _varying_numbers(snapshot: Snapshot, history: History) -> Iterator[tuple[Seen, Key, Any]]:
    for seen in [snapshot.arguments, *snapshot.seen.values()]:
        if seen.is_argument and _can_take_symbols(seen):
            for key, number in list(seen.entries()):
                if type(number) in (int, float) and not seen.is_key(key):
                    if history.number_varies(seen.path_to(key).key, number):
                        yield seen, key, number


def _can_take_symbols(seen: Seen) -> bool:
    if seen.kind.frozen:
        is_simple = (seen.kind.base is tuple and not seen.kind.attributes) or type(seen.value) is slice
        parent = seen.parent
        return (
            is_simple
            and not seen.is_shared
            and parent is not None
            and _can_take_symbols(parent)
            and (not parent.is_key(seen.key))
        )
    return seen.kind.base not in (None, set)


def substitute_symbols(tape: Tape, log: UndoLog) -> None:
    """The snapshot then takes the symbols for what the arguments held; `log` puts the numbers back."""
    snapshot, history = tape.snapshot, tape.history

    def substitute(seen: Seen, key: Key, number: Any) -> None:
        symbol = make_symbol(tape, Value(seen.path_to(key).dotted(), number=number))
        _replace(snapshot, seen, key, symbol, log)

    def on_number(seen: Seen, key: Key, number: Any) -> None:
        if (id(seen.value), key) in history.varying_state and seen.entry(key) is number:
            # Python binds a function's defaults before the walk learns that it runs.
            is_default = seen.parent is not None and seen.parent.kind is kinds.FUNCTION and type(seen.key) is int
            if not (seen.kind.frozen or seen.is_key(key) or seen.kind.base is set or is_default):
                substitute(seen, key, number)

    for found in list(_varying_numbers(snapshot, history)):
        substitute(*found)
    # Another thread must never find a symbol in state that it shares.
    if history.varying_state and len(history.threads) == 1:
        snapshot.watch_numbers(on_number)


def _replace(snapshot: Snapshot, seen: Seen, key: Key, new: Any, log: UndoLog) -> None:
    if isinstance(key, str):
        log += changes.edits(seen, None, None, {key: seen.followed[key]})
        changes.perform(changes.edits(seen, None, None, {key: new}))
        seen.attributes[key] = seen.followed[key] = new
        return
    assert seen.contents is not None
    old, seen.contents[key] = list(seen.contents), new
    if seen.kind.frozen:
        assert seen.parent
        cls = type(seen.value)
        if cls is slice:
            copy = slice(*seen.contents)
        else:
            copy = cls(seen.contents) if kinds.is_built_in_tuple(cls) else tuple.__new__(cls, seen.contents)
        del snapshot.seen[id(seen.value)]
        seen.value, snapshot.seen[id(copy)] = copy, seen
        _replace(snapshot, seen.parent, seen.key, copy, log)
    elif seen is not snapshot.arguments:
        log += changes.edits(seen, seen.contents, old, {})
        changes.perform(changes.edits(seen, old, seen.contents, {}))
