"""What containers hold, read through the heap, and values made safe for C code to look at."""

from __future__ import annotations

import decimal
import enum
import sys
import types
import weakref
from collections import OrderedDict, deque
from typing import Any

import torch

from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.python_versions import FrozenDict
from tracer.pytree.constants import CONSTANT_TYPES
from tracer.pytree.layout import FROZEN
from tracer.record.heap.heap import Seen
from tracer.record.recorder import Recorder

_PLAIN_CONTAINERS = frozenset((tuple, list, dict, set, frozenset, FrozenDict, OrderedDict, deque, slice, torch.Size))
_LONGEST_READ_BY_ITEM = 64

_RUN_AT_DEFINITION = {"__annotate__", "__annotate_func__", "__init__", "__new__", "__new_member__"}


def guarded(recorder: Recorder, container: Any) -> Seen | None:
    """The heap's record of a container whose reads need guards; None for one whose contents are known."""
    seen = recorder.heap.seen.get(id(container))
    if (seen is None or seen.is_edited) and not isinstance(container, tuple):
        recorder.tape.before_reading_progress()
    if seen is None:
        return None
    if seen.is_edited and not seen.is_known and not issubclass(type(container), dict):
        recorder.heap.settle(seen)
    if seen.is_known and seen.is_edited and recorder.tape.opaque_call:
        recorder.refuse(f"{recorder.tape.opaque_call} reads what the call wrote to {seen}")
    if seen.is_known and recorder.tape.unseen_python:
        recorder.refuse(f"it reads {seen} after {recorder.tape.unseen_python}, whose Python may have changed it")
    return None if seen.is_known else seen


def length_of(recorder: Recorder, container: Any) -> int:
    seen = guarded(recorder, container)
    if seen is None:
        return readers.length(container)
    return len(recorder.heap.read_members(seen)) if seen.is_edited else recorder.heap.read(seen, readers.length)


def items_of(recorder: Recorder, sequence: Any) -> list[Any]:
    """The items of a list, tuple or deque, with symbols for the numbers that have varied."""
    seen = guarded(recorder, sequence)
    if seen is None:
        return [*readers.members(sequence)]
    if readers.length(sequence) > _LONGEST_READ_BY_ITEM:
        recorder.heap.read_all(seen)
        return [*readers.members(sequence)]
    length = recorder.symbols.pin(recorder.heap.read(seen, readers.length))
    return [recorder.heap.read(seen, readers.index, at) for at in range(length)]


def keys_of(recorder: Recorder, container: Any) -> tuple[Any, ...]:
    """The keys of a dict, or the members of a set."""
    seen = guarded(recorder, container)
    return readers.members(container) if seen is None else recorder.heap.read_members(seen)


def item_of(recorder: Recorder, mapping: dict[Any, Any], key: Any) -> Any:
    """The value of a key that `look_at_key` has seen, or ABSENT."""
    seen = recorder.heap.seen.get(id(mapping))
    if seen is None:
        recorder.tape.before_reading_progress()
    read = readers.item_reader(mapping)
    return read(mapping, key, ABSENT) if seen is None else recorder.heap.read(seen, read, key, ABSENT)


def pairs_of(recorder: Recorder, mapping: dict[Any, Any]) -> dict[Any, Any]:
    keys = keys_of(recorder, mapping)
    pairs = {} if recorder.tape.refusal else {key: item_of(recorder, mapping, key) for key in keys}
    if any(value is ABSENT for value in pairs.values()):
        recorder.refuse("another thread or a signal handler changed a dict meanwhile", is_set_up=True)
    return dict(kinds.container_base(type(mapping)).items(mapping)) if recorder.tape.refusal else pairs


def viewed(recorder: Recorder, view: Any) -> Any:
    """The mapping behind a view or a proxy."""
    seen = recorder.heap.seen.get(id(view))
    return readers.viewed(view) if seen is None else recorder.heap.read(seen, readers.viewed)


def read_whole(recorder: Recorder, container: Any) -> None:
    """Before C code copies or rearranges the items of a container, without looking at them."""
    if seen := guarded(recorder, container) or recorder.heap.seen.get(id(container)):
        recorder.heap.read_all(seen)


def look_at(recorder: Recorder, *values: Any) -> None:
    """Before C code reads these through and through. They must be constants, or built-in containers of those."""
    waiting, met = list(values), set()
    while waiting:
        thing = waiting.pop()
        cls = type(thing)
        if cls in CONSTANT_TYPES:
            recorder.symbols.pin(thing)
            if cls is decimal.Decimal:
                recorder.heap.watch(_decimal_rounding, (), _decimal_rounding())
        elif cls in _PLAIN_CONTAINERS:
            if id(thing) not in met:
                met.add(id(thing))
                read_whole(recorder, thing)
                waiting += [*thing, *thing.values()] if kinds.is_mapping(thing) else kinds.parts_of(thing)
        elif kinds.is_constant(thing):
            recorder.heap.watch(_numpy_wording, (), _numpy_wording())
        elif not (
            _is_plain_enum(recorder, thing)
            or kinds.is_c_enumeration(cls)
            or (cls is type and kinds.is_immutable_class(thing))
        ):
            recorder.refuse(f"it hands a {cls.__name__} to C code, which may read anything in it")
            return


def _decimal_rounding() -> tuple[Any, ...]:
    context = decimal.getcontext()
    return context.prec, context.rounding, context.capitals


def _numpy_wording() -> Any:
    """The one print option that changes the text of a NumPy scalar."""
    return sys.modules["numpy"].get_printoptions()["legacy"]


def look_at_key(recorder: Recorder, key: Any, holder: Any = None) -> Any:
    """Before C code hashes `key` and compares it with the keys of `holder`. Gives `key`."""
    cls = type(key)
    if cls in CONSTANT_TYPES:
        if id(key) not in recorder.addresses or id(holder) in recorder.heap.seen:
            recorder.symbols.pin(key)
    elif issubclass(cls, FROZEN) and not has_python(recorder, cls, "__eq__", "__hash__"):
        read_whole(recorder, key)
        for part in (*readers.members(key), *(FrozenDict.values(key) if kinds.is_mapping(key) else ())):
            look_at_key(recorder, part, holder)
            if id(holder) in recorder.heap.seen:
                _pin_identity(recorder, part)
    elif cls is slice or cls is types.GenericAlias or cls is types.UnionType:
        look_at_key(recorder, kinds.parts_of(key) if cls is slice else ())
    elif cls is weakref.ref and issubclass(type(referent := recorder.call(key)), type):  # As `inspect` keys its caches.
        look_at_key(recorder, referent, holder)
    elif _is_hashed_by_identity(recorder, cls):
        seen = recorder.heap.seen.get(id(key))
        refuse_unsure_identity(recorder, key)
        if seen is not None:
            recorder.heap.aliases_matter.add(cls)
        elif id(holder) in recorder.heap.seen and not kinds.is_definition(key):
            recorder.refuse(f"it looks up a {cls.__name__} that it made in {recorder.heap.seen[id(holder)]}")
    elif not (kinds.is_constant(key) or recorder.lookup(cls, "__hash__") is None):
        recorder.refuse(f"it uses a {cls.__name__} as a key, whose __hash__ and __eq__ C code would call")
    return key


def refuse_unsure_identity(recorder: Recorder, thing: Any) -> None:
    if issubclass(type(thing), torch.Tensor) and recorder.tensors.known(thing) in recorder.tensors.may_be_aliases:
        recorder.refuse("it goes by the identity of a tensor that at other strides may be another of its tensors")


def has_python(recorder: Recorder, cls: type, *names: str) -> bool:
    """Whether any of these special methods of `cls` is written in Python."""
    members = (recorder.lookup(cls, name) for name in names)
    return any(not (member is ABSENT or member is None or type(member) in kinds.C_METHODS) for member in members)


def _is_hashed_by_identity(recorder: Recorder, cls: type) -> bool:
    """Or by a value that cannot change, for an object that is guarded by its identity."""
    if kinds.is_c_enumeration(cls) or cls in kinds.C_FUNCTIONS:
        return True
    hashing = recorder.lookup(cls, "__hash__")
    if hashing is torch.Tensor.__hash__ or (type(hashing) is types.FunctionType and "__by_identity__" in vars(hashing)):
        return True
    is_steady = any(hashing is base.__hash__ for base in (object, enum.Enum, int, float, str))
    return is_steady and not has_python(recorder, cls, "__eq__")


def _is_plain_enum(recorder: Recorder, thing: Any) -> bool:
    """Whether `thing` is a member of an enumeration with no special method of the program's, which C code could run."""
    cls = type(thing)
    if not (issubclass(cls, enum.Enum) and kinds.is_constant_nest(thing._value_)):
        return False
    bases = (
        base for base in recorder.order_of(cls) if not kinds.is_immutable_class(base) and base.__module__ != "enum"
    )
    names = {name for base in bases for name in recorder.heap.read_members(recorder.class_dict(base))}
    members = (recorder.lookup(cls, name) for name in sorted(names - _RUN_AT_DEFINITION) if name.startswith("__"))
    return all(getattr(member, "__module__", "enum") == "enum" for member in members if callable(member))


def _pin_identity(recorder: Recorder, part: Any) -> None:
    if not kinds.is_constant_nest(part) and not issubclass(type(part), tuple):
        recorder.heap.keep_identity(part, "a key")
