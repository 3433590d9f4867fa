"""Setting and deleting attributes, step by step as Python does it."""

from __future__ import annotations

import threading
import types
from collections import defaultdict
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.pytree import layout
from tracer.record.heap import edits
from tracer.record.heap.heap import Seen
from tracer.record.python import contents
from tracer.record.python.attributes import (
    ORDINARY,
    WITH_FIELDS,
    call_member,
    field,
    hides_its_dict,
    is_overridden,
    named_field,
    namespace_of,
    own_tensor_namespace,
)
from tracer.record.python.handlers import handles, methods
from tracer.record.recorder import Recorder
from tracer.record.torch import operations

_PLAIN_SET = methods(ORDINARY, "__setattr__ __delattr__")
_SETTABLE = (*WITH_FIELDS, defaultdict, torch_private.FunctionBase)  # Where the call made the object.


def store(recorder: Recorder, thing: Any, name: str, value: Any) -> None:
    """`setattr`, or with ABSENT for the value, `delattr`."""
    if id(thing) in recorder.untouchable:
        recorder.tape.before_effect()
    special, more = ("__delattr__", ()) if value is ABSENT else ("__setattr__", (value,))
    call_member(recorder, recorder.lookup(type(thing), special), thing, name, *more)


@handles(*_PLAIN_SET, *methods((type, types.ModuleType, threading.local), "__setattr__ __delattr__"), takes=(2, 3))
def _set_plain(recorder: Recorder, function: Any, thing: Any, name: Any, *value: Any) -> None:
    cls = type(thing)
    member = recorder.lookup(cls, recorder.symbols.pin(name)) if type(name) is str else ABSENT
    setter = ABSENT if member is ABSENT else recorder.lookup(type(member), "__set__" if value else "__delete__")
    if setter is not ABSENT:
        return recorder.call(setter, member, thing, *value)
    is_class = issubclass(cls, type)
    if is_class and not kinds.is_immutable_class(thing):
        holder: Seen | None = recorder.class_dict(thing)
        recorder.class_members.clear()
    elif is_class or hides_its_dict(recorder, cls):
        holder = None
    elif cls.__dictoffset__ or issubclass(cls, threading.local):
        holder = own_tensor_namespace(recorder, thing) or recorder.heap.seen.get(id(namespace_of(recorder, thing)))
    else:
        holder = None
    if holder is not None and (value or contents.item_of(recorder, holder.thing, name) is not ABSENT):
        spelled = setattr if value else delattr
        is_plain = recorder.lookup(cls, f"__{spelled.__name__}__") is function
        edits.add_edit(recorder, holder, spelled if is_plain else function, name, *value, subject=thing)
        stored = edits.note_store(recorder, holder, readers.item, (name, ABSENT), value[0] if value else ABSENT)
        return edits.make_edit(recorder, function, thing, name, *[stored] * len(value))
    return function(thing, name, *value)


@handles(property.__set__, property.__delete__, takes=(2, 3))
def _set_property(recorder: Recorder, function: Any, member: Any, thing: Any, *value: Any) -> None:
    setter = named_field(recorder, member, property, "fset" if value else "fdel")
    function(member, thing, *value) if setter is None else recorder.call(setter, thing, *value)


@handles(*methods((types.MemberDescriptorType, types.GetSetDescriptorType), "__set__ __delete__"), takes=(2, 3))
def _set_field(recorder: Recorder, function: Any, member: Any, thing: Any, *value: Any) -> None:
    name, home = member.__name__, member.__objclass__
    seen = recorder.heap.seen.get(id(thing))
    if home is torch_private.TensorBase and value:
        return _set_tensor_attribute(recorder, thing, member, value[0])
    found = layout.layout_of(type(thing))
    slots = layout.slot_members(type(thing), found) if found else {}
    key = next((key for key, slot in slots.items() if slot is member), None)
    if seen is not None and key and (value or field(recorder, thing, member) is not ABSENT):
        edits.add_edit(recorder, seen, layout.write_attributes, *(({key: value[0]},) if value else ({}, (key,))))
        stored = edits.note_store(recorder, seen, readers.field, (member,), value[0] if value else ABSENT)
        value = (stored,) if value else ()
    elif seen is not None or name in ("__class__", "__dict__") or issubclass(type(thing), type | torch.Tensor):
        recorder.refuse(f"it sets {name} of a {type(thing).__name__}")
    elif not (key or home in _SETTABLE or issubclass(home, BaseException)):
        recorder.refuse(f"it sets {name} of a {type(thing).__name__}, which only C code holds")
    return function(member, thing, *value)


def _set_tensor_attribute(recorder: Recorder, tensor: torch.Tensor, member: Any, value: Any) -> None:
    name, seen = member.__name__, recorder.heap.seen.get(id(tensor))
    if is_overridden(recorder, tensor, member):
        return member.__set__(tensor, value)
    if name not in ("data", "real", "imag", "requires_grad", "grad"):
        recorder.refuse(f"it sets {name} of a tensor")
    elif name == "data" and value is tensor:  # As `module.to` does where there is nothing to convert.
        return member.__set__(tensor, value)
    elif name == "grad" and seen is not None:
        if value is None:
            edits.add_edit(recorder, seen, setattr, name, None)
            edits.note_write(recorder, seen, readers.field, (member,), None)
            return member.__set__(tensor, None)
        edits.note_write(recorder, seen, readers.field, (member,), value)
    return operations.run(recorder, setattr, (tensor, name, value), {})


@handles(setattr, takes=3)
@handles(delattr, takes=2)
def _setattr(recorder: Recorder, function: Any, thing: Any, name: Any, value: Any = ABSENT) -> None:
    store(recorder, thing, name, value)
