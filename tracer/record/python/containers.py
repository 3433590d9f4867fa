"""The methods of lists, tuples, deques and sets. Each guards what it reads, and records what it writes."""

from __future__ import annotations

import itertools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.python_versions import FrozenDict
from tracer.pytree.constants import CONSTANT_TYPES
from tracer.record.heap import edits
from tracer.record.python import attributes, contents, operators, polyfills
from tracer.record.python.contents import guarded, items_of, keys_of, look_at_key
from tracer.record.python.handlers import BY_OWNER, handles, methods, refuse_call
from tracer.record.recorder import Recorder

SEQUENCES = (list, tuple, deque, torch.Size)
# Any other iterable may read, as it goes, the container that it is filling.
_NEVER_LAZY = frozenset((*SEQUENCES, dict, range, str, type({}.keys()), type({}.values()), type({}.items())))
# These change nothing if they raise.
_ATOMIC = frozenset("pop popleft popitem remove insert move_to_end __setitem__ __delitem__".split())
_COMPARISONS = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"
_SIGNS = dict(zip(_COMPARISONS.split(), "== != < <= > >=".split(), strict=True))


def edit(recorder: Recorder, function: Any, container: Any, *args: Any, reads: bool = True) -> Any:
    """Call a method that changes a container. Unless it `reads`, what the container held makes no difference to it."""
    seen = recorder.heap.seen.get(id(container))
    refuse_if_read_only(recorder, container)
    if seen is None:
        return function(container, *args)
    if reads:
        recorder.sharing.require_solitude(seen)
        recorder.heap.settle(seen)
    else:
        recorder.sharing.note_edit(seen)
    edits.add_edit(recorder, seen, function, *args)
    return edits.make_edit(recorder, function, container, *args, is_atomic=function.__name__ in _ATOMIC)


def refuse_if_read_only(recorder: Recorder, container: Any) -> None:
    """Before an edit that a replay would not make in the object that holds the container."""
    if id(container) in recorder.untouchable:
        recorder.tape.before_effect()
    if id(container) in recorder.read_only:
        recorder.refuse(
            f"it edits a {type(container).__name__} that {recorder.read_only[id(container)][1]} holds",
            "Edit a copy of it.",
        )


def _position(recorder: Recorder, index: Any) -> Any:
    """An index or slice of plain numbers."""
    if type(index) is slice:
        bounds = (attributes.load(recorder, index, name) for name in ("start", "stop", "step"))
        return slice(*(bound if bound is None else _position(recorder, bound) for bound in bounds))
    if recorder.lookup(type(index), "__index__") is not ABSENT:
        index = operators.as_index(recorder, index)
    contents.look_at(recorder, index if type(index) is int else 0)
    return index


@handles(*methods((*SEQUENCES, dict, FrozenDict, set, frozenset), "__len__"), takes=1)
def _length(recorder: Recorder, function: Any, container: Any) -> int:
    return contents.length_of(recorder, container)


@handles(*methods(SEQUENCES, "__getitem__"), takes=2)
def _sequence_item(recorder: Recorder, function: Any, sequence: Any, index: Any) -> Any:
    index = _position(recorder, index)
    seen = guarded(recorder, sequence)
    if seen is None or type(index) not in (int, bool, slice):
        return function(sequence, index)
    length = readers.length(sequence)
    if type(index) is not slice and -length <= index < length:
        return recorder.heap.read(seen, readers.index, int(index))
    recorder.symbols.pin(recorder.heap.read(seen, readers.length))
    found = function(sequence, index)
    if found is sequence:
        return found
    return type(found)(recorder.heap.read(seen, readers.index, at) for at in range(length)[index])


@handles(*methods(SEQUENCES, "__iter__"), takes=1)
def _iterate_sequence(recorder: Recorder, function: Any, sequence: Any) -> Iterator[Any]:
    seen = guarded(recorder, sequence)
    if seen is not None and issubclass(type(sequence), list) and list.__len__(sequence) <= 64:
        return itertools.chain(_walk_list(recorder, sequence))  # A program may tell generators apart.
    if seen is not None and issubclass(type(sequence), tuple):
        return iter(items_of(recorder, sequence))
    contents.read_whole(recorder, sequence)
    return function(sequence)


def _walk_list(recorder: Recorder, items: list[Any]) -> Iterator[Any]:
    """One item at a time, since the loop may edit the list."""
    at = 0
    while at < recorder.symbols.pin(contents.length_of(recorder, items)):
        yield _sequence_item(recorder, list.__getitem__, items, at)
        at += 1


@handles(*methods(SEQUENCES, "__reversed__ copy __copy__"), takes=1)
def _copy_sequence(recorder: Recorder, function: Any, sequence: Any) -> Any:
    if function.__objclass__ is deque and type(sequence) is not deque:
        return refuse_call(recorder, function, sequence)
    contents.read_whole(recorder, sequence)
    return function(sequence)


@handles(*methods(SEQUENCES, "__add__ __radd__ __mul__ __rmul__"), takes=2)
def _join_sequences(recorder: Recorder, function: Any, sequence: Any, other: Any) -> Any:
    if function.__objclass__ is deque and type(sequence) is not deque:  # It calls the subclass to make the result.
        return refuse_call(recorder, function, sequence, other)
    first = _own_copy(recorder, sequence)
    second = _position(recorder, other) if "mul" in function.__name__ else _own_copy(recorder, other)
    joined = function(first, second)
    # Python gives a tuple back as it is, where there is nothing to add to it.
    same = [given for given, copy in ((sequence, first), (other, second)) if copy is joined and type(given) is tuple]
    return same[0] if same else joined


def _own_copy(recorder: Recorder, thing: Any) -> Any:
    """A plain sequence with the same items, in place of one that the heap knows."""
    base = kinds.container_base(type(thing))
    if base in (list, tuple) and id(thing) in recorder.heap.seen:
        return base(items_of(recorder, thing))
    if base is deque:
        contents.read_whole(recorder, thing)
    return thing


@handles(*methods(SEQUENCES, "__contains__ index count remove"), takes=2)
def _search_sequence(recorder: Recorder, function: Any, sequence: Any, wanted: Any) -> Any:
    name, items = function.__name__, items_of(recorder, sequence)
    if name == "count":
        return recorder.call(polyfills.count, items, wanted)
    if _are_plain(recorder, (wanted, *items)):
        at = items.index(wanted) if wanted in items else -1
    else:
        at = recorder.call(polyfills.position, items, wanted)
    if name == "__contains__":
        return at >= 0
    if at < 0:
        contents.look_at(recorder, wanted)
        return function(function.__objclass__(), wanted)  # For its error.
    return at if name == "index" else edit(recorder, function.__objclass__.__delitem__, sequence, at)


def _are_plain(recorder: Recorder, items: Any) -> bool:
    return all(
        type(item) in CONSTANT_TYPES
        and id(item) not in recorder.symbols.by_id
        and id(item) not in recorder.addresses
        and item == item  # A NaN is found by its identity.
        for item in items
    )


@handles(*methods(SEQUENCES, _COMPARISONS), takes=2)
def _compare_sequences(recorder: Recorder, function: Any, sequence: Any, other: Any) -> Any:
    if kinds.container_base(type(other)) is not kinds.container_base(type(sequence)):
        return NotImplemented
    sign, items, others = _SIGNS[function.__name__], items_of(recorder, sequence), items_of(recorder, other)
    if _are_plain(recorder, items + others):
        return operators.FUNCTIONS[sign](items, others)
    if sign in ("==", "!=") and len(items) != len(others) and not isinstance(sequence, tuple):
        return sign == "!="
    at = recorder.call(polyfills.first_difference, items, others)
    if at < 0:
        return operators.FUNCTIONS[sign](len(items), len(others))
    return sign == "!=" if sign in ("==", "!=") else operators.binary(recorder, items[at], others[at], sign)


@handles(*methods((list, deque), "append appendleft"), takes=2)
@handles(*methods((list, deque, set), "clear"), takes=1)
def _append(recorder: Recorder, function: Any, container: Any, *item: Any) -> None:
    edit(recorder, function, container, *item, reads=not item)


@handles(*methods((list, deque), "extend extendleft __iadd__"), takes=2)
def _extend(recorder: Recorder, function: Any, container: Any, items: Any) -> Any:
    items = items_of(recorder, items) if items is container else items
    if type(items) in _NEVER_LAZY:
        return edit(recorder, function, container, [*operators.iterate(recorder, items)], reads=False)
    append = getattr(function.__objclass__, "appendleft" if function is deque.extendleft else "append")
    start = operators.iterate_to_fill if function.__objclass__ is list else operators.iterate
    for item in start(recorder, items):
        edit(recorder, append, container, item, reads=False)
    return container if function.__name__ == "__iadd__" else None


@handles(list.__init__, takes=(1, 2))
@handles(deque.__init__, takes=(1, 3), keywords=("maxlen",))
def _fill_sequence(recorder: Recorder, function: Any, container: Any, *args: Any, **kwargs: Any) -> None:
    if id(container) in recorder.heap.seen:
        return refuse_call(recorder, function, container, *args, **kwargs)
    contents.look_at(recorder, args[1:], kwargs)
    if function is list.__init__ and args:
        return function(container, operators.iterate_to_fill(recorder, *args))
    return function(container, *(operators.iterate(recorder, items) for items in args[:1]), *args[1:], **kwargs)


@handles(*methods((list, deque), "pop popleft reverse rotate __delitem__ __imul__"), takes=(1, 2))
@handles(*methods((list, deque), "insert __setitem__"), takes=3)
def _edit_at(recorder: Recorder, function: Any, container: Any, *args: Any) -> Any:
    place = [_position(recorder, index) for index in args[:1]]
    if len(args) == 2 and type(place[0]) is slice:
        return edit(recorder, function, container, *place, [*operators.iterate(recorder, args[1])])
    return edit(recorder, function, container, *place, *args[1:])


@handles(slice.indices, takes=2)
def _slice_indices(recorder: Recorder, function: Any, bounds: slice, length: Any) -> Any:
    return function(_position(recorder, bounds), _position(recorder, length))


@handles(torch.Size.numel, takes=1)
def _count_elements(recorder: Recorder, function: Any, size: torch.Size) -> int:
    return recorder.symbols.product(size) if {*map(type, size)} <= {int} else function(size)


# Sets.


def as_keys(recorder: Recorder, items: Any) -> Any:
    """The items of an iterable, ready to be hashed."""
    if not operators.is_iterable(recorder, items):
        return items
    if issubclass(type(items), set | frozenset):
        if contents.has_python(recorder, type(items), "__iter__"):  # Some C functions call it, and others do not.
            recorder.refuse(f"it hands a {type(items).__name__}, which has its own __iter__, to C code")
        look_at_key(recorder, keys_of(recorder, items))
        return items
    keys = (look_at_key(recorder, item) for item in operators.iterate(recorder, items))
    if type(items) is dict:  # A set makes room for all its keys at once, which changes their order.
        return dict.fromkeys(keys)
    return [*keys] if type(items) in _NEVER_LAZY else keys


@handles(*methods((set, frozenset), "__contains__"), takes=2)
def _has_member(recorder: Recorder, function: Any, members: Any, key: Any) -> bool:
    if type(key) is set:  # Python looks for an equal frozenset.
        key = frozenset(keys_of(recorder, key))
    look_at_key(recorder, key, members)
    seen = guarded(recorder, members)
    return function(members, key) if seen is None else recorder.heap.read(seen, readers.has_member, key)


@handles(*methods(set, "add discard remove"), takes=2)
def _edit_member(recorder: Recorder, function: Any, members: Any, key: Any) -> None:
    if function is not set.add and type(key) is set:
        contents.look_at(recorder, key)
    edit(recorder, function, members, look_at_key(recorder, key, members), reads=function is set.remove)


@handles(set, frozenset, table=BY_OWNER, takes=(1, 1 << 30))
def _set_algebra(recorder: Recorder, function: Any, members: Any, *others: Any) -> Any:
    name = function.__name__
    if name in ("__reduce__", "__repr__", "__hash__"):
        contents.look_at(recorder, members)
    if name == "pop" and id(members) in recorder.heap.seen:  # Which one it takes depends on the set's history.
        return refuse_call(recorder, function, members, *others)
    seen = recorder.heap.seen.get(id(members))
    if name == "__iter__" and seen and seen.is_edited and readers.length(members) > 1:
        recorder.refuse(
            f"it edits {seen} and then loops over it, in an order that no guard can tell", "Nothing is needed."
        )
    keys = keys_of(recorder, members)
    look_at_key(recorder, keys if others else ())
    is_operator = name.startswith("__") and name != "__init__"
    others = tuple(
        as_keys(recorder, each) if not is_operator or isinstance(each, set | frozenset) else each for each in others
    )
    if name == "update" and any(type(each) is types.GeneratorType for each in others):
        for key in itertools.chain(*others):
            edit(recorder, set.add, members, key, reads=False)
        return None
    if name.endswith("update") or name in ("pop", "__init__", "__ior__", "__iand__", "__isub__", "__ixor__"):
        return edit(recorder, function, members, *others)
    return function(members, *others)
