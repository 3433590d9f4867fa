"""The calls that make again, on each replay, the objects that the function made."""

from __future__ import annotations

import functools
import types
from collections import Counter
from typing import Any

import torch

from tracer.pytree import layout, registry
from tracer.pytree.constants import CONSTANT_TYPES, is_array
from tracer.record import changes, kinds
from tracer.record.kinds import ABSENT, Kind
from tracer.record.refusal import Refusal
from tracer.record.seen import Seen
from tracer.record.symbols import is_symbol
from tracer.record.tape import Tape
from tracer.trace import runtime
from tracer.trace.ir import Call, Value, map_values, values_in

_DEEPEST_LITERAL = 16


class Builder:
    """With `copies_arguments`, it copies the caller's containers and objects too, so that edits to them stay inside."""

    def __init__(self, tape: Tape, *, copies_arguments: bool = False) -> None:
        self.tape = tape
        self.calls: list[Call] = []
        self.mutable: list[tuple[Any, Value]] = []  # What it built that can be edited.
        self.referred: list[tuple[Any, Any]] = []  # Tensors, symbols and state that it did not build.
        self._copies_arguments = copies_arguments
        self._built: dict[int, Any] = {}
        self._in_progress: set[int] = set()
        self._alive: list[Any] = []  # So that no id is reused.

    def build(self, thing: Any) -> Any:
        """`thing` as an argument of a call."""
        if type(thing) in CONSTANT_TYPES:
            return thing
        if id(thing) in self._built:
            return self._built[id(thing)]
        self._alive.append(thing)
        seen = self.tape.snapshot.seen.get(id(thing))
        if is_symbol(thing):
            return self._refer(thing, thing.in_trace())
        if issubclass(type(thing), torch.Tensor):
            return self._tensor(thing, seen)
        if kinds.is_shared_constant(thing) or self.tape.snapshot.is_method(thing):
            return self._refer(thing, thing)
        if seen and not (self._copies_arguments and seen.is_argument and seen.kind.base):
            return self._refer(thing, self.tape.refer_to(seen))
        if seen:
            self.tape.snapshot.open(thing)
        return self._make(thing)

    def has_built(self, thing: Any) -> bool:
        return id(thing) in self._built

    def add_edits(self, edits: Any) -> None:
        for function, *args in edits:
            self._add(function, *map(self.build, args), hint=None)

    def finish(self, root: Any) -> tuple[list[Call], Any]:
        """The calls, and `root`, with each container that has one reader written in that reader's place."""
        uses = Counter([value for call in self.calls for value in call.inputs()] + values_in(root))
        nests: dict[Value, tuple[Any, int]] = {}
        depths: list[int] = []

        def inlined(value: Value) -> Any:
            nest, depth = nests.get(value, (value, 0))
            depths.append(depth)
            return nest

        calls = []
        for call in self.calls:
            depths[:] = [0]
            call.args, call.kwargs = map_values(inlined, (call.args, call.kwargs))
            value = call.result
            is_literal = call.target is runtime.literal and max(depths) < _DEEPEST_LITERAL
            if is_literal and type(value) is Value and uses[value] == 1:
                nests[value] = call.args[0], max(depths) + 1
            else:
                calls.append(call)
        return calls, map_values(inlined, root)

    def _refer(self, thing: Any, nest: Any) -> Any:
        self._built[id(thing)] = nest
        self.referred.append((thing, nest))
        return nest

    def _tensor(self, tensor: torch.Tensor, seen: Seen | None) -> Value:
        if seen and not self.tape.known(tensor) and not self._copies_arguments:
            return self._refer(tensor, self.tape.refer_to(seen))  # Nothing read it, so any tensor will do.
        value = self._refer(tensor, self.tape.value_of(tensor))
        if not seen and vars(tensor):
            self._add(layout.write_attributes, value, self.build(dict(vars(tensor))), hint=None)
        return value

    def _make(self, thing: Any) -> Any:
        cls = type(thing)
        kind = kinds.kind_of(cls)
        if registry.is_opaque(cls):
            raise Refusal(f"it makes a {cls.__qualname__}, which is registered as opaque and so is never rebuilt")
        if is_array(thing) and thing.base is None:
            value = self._add(cls.copy, self.tape.constant(thing.copy(), "array"), hint="array")
        elif id(thing) in self._in_progress:
            value = self._allocate(thing, kind)
        else:
            self._in_progress.add(id(thing))
            value = self._construct(thing, kind)
            self._in_progress.remove(id(thing))
        self._built[id(thing)] = value
        return value

    def _allocate(self, thing: Any, kind: Kind | None) -> Value:
        """An object that holds itself is made empty first, and filled once its parts exist."""
        if kind is kinds.CELL:
            return self._add(types.CellType, hint="cell")
        if kind is None or not kind.base or kind.frozen:
            raise Refusal(f"it makes a {type(thing).__qualname__} that holds itself")
        setting = kinds.split_contents(kind, kind.contents(thing))[1] if kind.contents else None
        return self._add(runtime.new, type(thing), (), self.build(setting), hint=_name_for(thing))

    def _construct(self, thing: Any, kind: Kind | None) -> Value:
        cls = type(thing)
        if kind is None or not (kind.base or cls in _CONSTRUCTORS):
            remedy = "Return or store what it yields or holds."
            raise Refusal(f"it makes a {cls.__qualname__}, which cannot be built again", remedy)
        contents = kind.contents(thing) if kind.contents else []
        parts = [self.build(part) for part in contents]
        attributes = kind.attributes(thing) if kind.attributes else {}
        attributes = {name: self.build(part) for name, part in list(attributes.items())}
        if id(thing) in self._built:
            value = self._built[id(thing)]
            if kind is kinds.CELL:
                self._add(setattr, value, "cell_contents", *parts, hint=None)
            elif parts:
                self._add(layout.write_items, value, kinds.split_contents(kind, parts)[0], hint=None)
        elif kind.base:
            value = self._container(thing, kind, parts, attributes)
            attributes = {}
        elif kind is kinds.FUNCTION:
            value = self._add(runtime.new_function, self.tape.constant(thing.__globals__, "globals"), *parts)
        else:
            value = self._add(_CONSTRUCTORS[cls], *(part for part in parts if part is not ABSENT), hint=cls.__name__)
        if attributes:
            self._add(layout.write_attributes, value, attributes, hint=None)
        if not kind.frozen and kind is not kinds.FUNCTION:
            self.mutable.append((thing, value))
        return value

    def _container(self, thing: Any, kind: Kind, parts: list[Any], attributes: dict[str, Any]) -> Value:
        cls, hint = type(thing), _name_for(thing)
        items: Any
        items, setting = kinds.split_contents(kind, parts)
        if cls in (tuple, list, dict):
            return self._add(runtime.literal, cls(items), hint=hint)
        if kind.base is tuple and kinds.is_built_in_tuple(cls):
            return self._add(cls, items, hint=hint)
        if kind.base in layout.MAPPINGS:
            fields = [part for field in attributes.items() if field[1] is not None for part in field]
            if attributes and changes.identical(parts, fields):
                return self._add(runtime.new_output, cls, hint=hint, kwargs=attributes)
            items = dict(items)
        args = (items, setting) if setting is not None else (items,) if items else ()
        return self._add(runtime.new, cls, *args, hint=hint, kwargs=attributes)

    def _add(self, target: Any, *args: Any, hint: str | None = "function", kwargs: Any = None) -> Any:
        call = Call(target, args, kwargs or {}, Value(hint) if hint else None)
        self.calls.append(call)
        return call.result


_CONSTRUCTORS: dict[type, Any] = {
    **{cls: cls for cls in (types.CellType, types.MethodType, slice)},
    types.FunctionType: runtime.new_function,
    functools.partial: runtime.new_partial,
}


def _name_for(thing: Any) -> str:
    name = type(thing).__name__
    if type(thing) in (tuple, list, dict):
        return "items"
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name).lstrip("_")
