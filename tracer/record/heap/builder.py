"""The calls that make again, on each replay, the objects that the function made."""

from __future__ import annotations

import enum
import functools
import math
import types
from collections import Counter, defaultdict
from typing import Any

import torch

from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.python_versions import Interpolation, Template
from tracer.pytree import layout, registry
from tracer.pytree.constants import CONSTANT_TYPES, is_array
from tracer.record.heap import registered
from tracer.record.heap.heap import Seen
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.trace import runtime
from tracer.trace.ir import Call, Step, Value, map_values, values_in

_DEEPEST_LITERAL = 16
# Objects that are made from a few fields: the constructor, and the fields that it takes.
_CONSTRUCTORS: dict[type, tuple[Any, tuple[str, ...]]] = {
    slice: (slice, ("start", "stop", "step")),
    types.MethodType: (types.MethodType, ("__func__", "__self__")),
    Interpolation: (Interpolation, ("value", "expression", "conversion", "format_spec")),
    functools.partial: (runtime.new_partial, ("func", "args", "keywords")),
    types.FunctionType: (
        runtime.new_function,
        ("__globals__", "__code__", "__defaults__", "__kwdefaults__", "__closure__"),
    ),
}


class Builder:
    """Turns objects into arguments of steps. Each that it builds is adopted by the heap, so it is built once.

    Its calls are edits, which wait for the commit point, unless `at_once` says that a step needs them now.
    """

    def __init__(self, recorder: Recorder, *, at_once: bool = False, is_last: bool = False) -> None:
        self.recorder, self.heap, self._at_once = recorder, recorder.heap, at_once
        self._is_last = is_last  # Nothing that the call does comes after these edits.
        self._in_progress: set[int] = set()

    def build(self, thing: Any) -> Any:
        """Raises `Unsupported` for an object that cannot be made again."""
        cls = type(thing)
        if cls in CONSTANT_TYPES:
            if id(thing) in self.recorder.addresses:
                raise Unsupported("it keeps the result of id(), which differs on each call", "Compare with `is`.")
            in_trace = self.recorder.symbols.in_trace(thing)
            is_nan = type(in_trace) is float and math.isnan(thing)
            if is_nan and any(guard.expected is thing for guard in self.heap.guards):
                return self.heap.constant(thing, "nan")  # Containers know one such as `math.nan` by its identity.
            return in_trace
        seen = self.heap.seen.get(id(thing)) or self.heap.tuples.get(id(thing))
        if seen is None and id(thing) in self.recorder.read_only:
            holder = self.recorder.read_only[id(thing)][1]
            raise Unsupported(f"it keeps a {cls.__name__} that {holder} holds", "Keep a copy of it.")
        if issubclass(cls, torch.Tensor) and (seen is None or self._at_once or self.recorder.tensors.known(thing)):
            return self.recorder.tensors.value_of(thing)
        if seen is None and issubclass(cls, enum.Enum) and not any(thing is each for each in cls._member_map_.values()):
            raise Unsupported(f"it makes a new member of {cls.__name__}", is_set_up=True)
        if kinds.is_definition(thing) or kinds.is_constant(thing) or thing is ABSENT:
            return thing
        if seen is not None:
            return self.refer(seen)
        if registry.is_opaque(cls):
            raise Unsupported(f"it makes a {cls.__qualname__}, which is registered as opaque and so is never rebuilt")
        if id(thing) in self.recorder.namespaces:
            raise Unsupported("it keeps the __dict__ of an object that it made", "Keep a copy of it.")
        if id(thing) in self._in_progress:
            return self._allocate(thing)
        self._in_progress.add(id(thing))
        value = self._construct(thing)
        self._in_progress.remove(id(thing))
        if cls.__dictoffset__ and id(namespace := readers.instance_dict(thing)) in self.recorder.namespaces:
            self.heap.adopt(namespace, None).owner = value  # The program holds it, and may write to it.
        return self.heap.adopt(thing, value).in_trace

    def refer(self, seen: Seen) -> Any:
        if seen.in_trace is None and seen.owner is not None:
            seen.in_trace = self.add(readers.instance_dict, seen.owner, hint="attributes")
        return self.heap.refer(seen)

    def add(self, target: Any, *args: Any, hint: str | None = None, kwargs: dict[str, Any] | None = None) -> Any:
        call = Call(target, args, kwargs or {}, Value(hint) if hint else None)
        if self._at_once:
            self.recorder.tape.add(call, may_raise=False)
            self.recorder.tape.optional.discard(call)
        else:
            self.recorder.tape.add_edit(call)
        return call.result

    def _allocate(self, thing: Any) -> Value:
        """An object that holds itself is made empty first, and filled once its parts exist."""
        found = layout.layout_of(type(thing))
        if type(thing) is types.CellType:
            value = self.add(types.CellType, hint="cell")
        elif found is None or found.base in layout.FROZEN:
            raise Unsupported(f"it makes a {type(thing).__qualname__} that holds itself")
        else:
            setting = self.build(layout.read_setting(thing, found))
            value = self.add(runtime.new, type(thing), (), setting, hint=_name_for(thing))
        return self.heap.adopt(thing, value).in_trace

    def _construct(self, thing: Any) -> Any:
        cls = type(thing)
        if is_array(thing) and thing.base is None:
            if self.recorder.shared_arrays:
                raise Unsupported("it keeps a NumPy array that a tensor may have written to", "Keep the tensor.")
            return self.add(cls.copy, self.heap.constant(thing.copy("K"), "array"), "K", hint="array")
        if cls is types.CellType:
            return self._cell(thing)
        if cls is Template:
            return self.add(runtime.new_template, *map(self.build, thing), hint="template")
        if cls in _CONSTRUCTORS:
            return self._from_fields(thing)
        if issubclass(cls, tuple) and _is_written_in_c(cls):
            return self.add(cls, [self.build(item) for item in readers.members(thing)], hint=_name_for(thing))
        found = layout.layout_of(cls)
        # An edit waits, so midway the type's own function might meet other settings and tensors than it does now.
        if (self._is_last or not found) and (parts := registered.parts_to_rebuild_from(self.recorder, thing)):
            unflatten, children, context = parts
            built = [self.build(child) for child in children], self.build(context)
            if id(thing) not in self.heap.seen:  # Else it holds itself, and was made empty for its children.
                return self.add(unflatten, *built, hint=_name_for(thing))
        if found is None:
            remedy = "Return or store what it yields or holds, or register its type with tracer.pytree."
            raise Unsupported(f"it makes a {cls.__qualname__}, which cannot be built again", remedy)
        if found.base in (set, frozenset):
            _require_same_order(readers.members(thing))
        return self._from_layout(thing, found)

    def _cell(self, cell: types.CellType) -> Value:
        contents = self.build(readers.cell_contents(cell))
        value = (
            self.heap.seen[id(cell)].in_trace if id(cell) in self.heap.seen else self.add(types.CellType, hint="cell")
        )
        if contents is not ABSENT:
            self.add(setattr, value, "cell_contents", contents)
        return value

    def _from_fields(self, thing: Any) -> Value:
        if type(thing) is types.FunctionType:
            self.heap.globals(thing.__globals__)
        was_stored = type(thing) is functools.partial and id(thing.keywords) in self.heap.seen
        constructor, fields = _CONSTRUCTORS[type(thing)]
        value = self.add(constructor, *(self.build(getattr(thing, name)) for name in fields), hint=_name_for(thing))
        if type(thing) is functools.partial:  # It took a copy.
            if was_stored:
                raise Unsupported("it keeps both a partial and the dict of its keywords")
            self.heap.adopt(thing.keywords, self.add(getattr, value, "keywords", hint="keywords"))
        if type(thing) is types.FunctionType:  # `functools.wraps` changes these.
            # Annotations that are evaluated on demand must stay so: they may name what is not defined.
            annotations = "__annotate__" if getattr(thing, "__annotate__", None) else "__annotations__"
            generic = ["__type_params__"] if thing.__type_params__ else []
            for name in ("__name__", "__qualname__", "__module__", "__doc__", annotations, *generic):
                self.add(setattr, value, name, self.build(getattr(thing, name)))
        if type(thing) in (types.FunctionType, functools.partial) and vars(thing):
            self.add(layout.write_attributes, value, self.build(dict(vars(thing))))
        return value

    def _from_layout(self, thing: Any, found: layout.Layout) -> Value:
        cls, hint = type(thing), _name_for(thing)
        items: Any = layout.read_items(thing, found)
        is_mapping = found.base in layout.MAPPINGS
        items = (
            [(self.build(key), self.build(item)) for key, item in items] if is_mapping else [*map(self.build, items)]
        )
        attributes = {name: self.build(part) for name, part in layout.read_attributes(thing, found).items()}
        if not all(type(name) is str for name in attributes):
            raise Unsupported(f"it keeps a {cls.__name__} with an attribute whose name is no text")
        if found.has_dict and any(slot.key in readers.instance_dict(thing) for slot in found.slots):
            raise Unsupported(f"it keeps a {cls.__name__} whose __dict__ has the name of one of its slots")
        if allocated := self.heap.seen.get(id(thing)):
            if items:
                self.add(layout.write_items, allocated.in_trace, items)
            if attributes:
                self.add(layout.write_attributes, allocated.in_trace, attributes)
            return allocated.in_trace
        if cls in (tuple, list, dict):
            return self.add(runtime.literal, cls(items), hint=hint)
        if is_mapping:
            fields = [field for field in attributes.items() if field[1] is not None]
            mirrors_items = len(items) == len(fields) and all(map(_is_same_field, items, fields))
            if attributes and mirrors_items and found.base is not defaultdict:
                return self.add(runtime.new_output, cls, hint=hint, kwargs=attributes)
            items = dict(items)
        setting = self.build(layout.read_setting(thing, found))
        args = (items, setting) if setting is not None else (items,) if items else ()
        return self.add(runtime.new, cls, *args, hint=hint, kwargs=attributes)


def inline_literals(steps: list[Step], literals: set[Step], result: Any) -> tuple[list[Step], Any]:
    """The steps and the result, with each container among `literals` that has one reader written in its place."""
    uses = Counter([value for step in steps for value in step.inputs()] + values_in(result))
    nests: dict[Value, tuple[Any, int]] = {}
    depths: list[int] = []

    def inlined(value: Value) -> Any:
        nest, depth = nests.get(value, (value, 0))
        depths.append(depth)
        return nest

    kept: list[Step] = []
    for step in steps:
        if isinstance(step, Call) and step in literals:
            depths[:] = [0]
            step.args, step.kwargs = map_values(inlined, (step.args, step.kwargs))
            value = step.result
            if (
                step.target is runtime.literal
                and type(value) is Value
                and uses[value] == 1
                and max(depths) < _DEEPEST_LITERAL
            ):
                nests[value] = step.args[0], max(depths) + 1
                continue
        elif isinstance(step, Call) and nests and not nests.keys().isdisjoint(step.inputs()):
            step.args, step.kwargs = map_values(inlined, (step.args, step.kwargs))
        kept.append(step)
    return kept, map_values(inlined, result)


def _require_same_order(members: tuple[Any, ...]) -> None:
    """A set's order depends on what it once held, and in which order its members came.

    Only that of numbers is the same in each process.
    """
    if all(type(member) in kinds.NUMBERS for member in members) and tuple(set(members)) != members:
        raise Unsupported("it keeps a set that would be rebuilt in another order", "Keep it sorted, in a list.")


def _is_same_field(item: tuple[Any, Any], field: tuple[str, Any]) -> bool:
    return type(item[0]) is str and item[0] == field[0] and item[1] is field[1]


def _is_written_in_c(cls: type) -> bool:
    """Whether only its own constructor can make an instance of a tuple subclass, as with `torch.Size`."""
    constructor = kinds.find_member(cls, "__new__")
    return type(constructor) is types.BuiltinFunctionType and constructor is not tuple.__new__


def _name_for(thing: Any) -> str:
    if type(thing) in (tuple, list, dict):
        return "items"
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in type(thing).__name__).lstrip("_")
