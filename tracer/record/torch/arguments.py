"""The arguments of a torch call, as those of a step."""

from __future__ import annotations

from typing import Any

import torch

from tracer.objects import kinds
from tracer.pytree.constants import CONSTANT_TYPES, is_array
from tracer.record.python import contents
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.trace.ir import Value, values_in

SIZE = "shape"  # The name of a `torch.Size` that the trace makes.
_BY_REFERENCE = (torch.Generator, torch.ScriptObject, int, float, str)


class Arguments:
    """Turns the arguments of one torch call into those of a step, and notes the tensors among them."""

    def __init__(self, recorder: Recorder, *, keeps_sizes: bool = False, keeps_texts: bool = False) -> None:
        self.recorder, self._keeps_sizes = recorder, keeps_sizes
        self._keeps_texts = keeps_texts
        self.tensors: dict[Value, torch.Tensor] = {}

    def convert(self, nest: Any) -> Any:
        recorder, cls = self.recorder, type(nest)
        if cls in CONSTANT_TYPES:
            if id(nest) in recorder.addresses:
                raise Unsupported("it passes the result of id() to torch")
            if cls is str and not self._keeps_texts:  # It picks what the call does.
                recorder.symbols.pin(nest)
            return recorder.symbols.in_trace(nest)
        if issubclass(cls, torch.Tensor):
            value = recorder.tensors.value_of(nest)
            self.tensors[value] = nest
            return value
        if issubclass(cls, tuple | list):
            if cls not in (tuple, list) and contents.has_python(recorder, cls, "__iter__", "__getitem__", "__len__"):
                raise Unsupported(f"it passes a {cls.__name__} to torch, which may ask that for its items")
            items = [self.convert(item) for item in contents.items_of(recorder, nest)]
            if cls is torch.Size and self._keeps_sizes:
                return recorder.tape.read(torch.Size, items, hint=SIZE) if values_in(items) else torch.Size(items)
            return items if issubclass(cls, list) else tuple(items)
        if cls is dict:
            return {key: self.convert(item) for key, item in contents.pairs_of(recorder, nest).items()}
        if cls is slice and id(nest) not in recorder.heap.seen:
            return slice(*self.convert((nest.start, nest.stop, nest.step)))
        if kinds.is_constant(nest) or kinds.is_definition(nest):
            return nest
        return self._convert_object(nest)

    def _convert_object(self, thing: Any) -> Any:
        heap = self.recorder.heap
        seen = heap.seen.get(id(thing))
        if seen and seen.source and issubclass(type(thing), _BY_REFERENCE):
            return heap.refer(seen)
        if is_array(thing) and seen and seen.source:
            heap.read(seen, _array_form)
            self.recorder.tensors.outside[heap.refer(seen)] = seen
            return heap.refer(seen)
        if is_array(thing) and not seen:
            owner = thing if thing.base is None else thing.base
            if id(owner) in heap.seen:
                raise Unsupported("it passes torch a view of a NumPy array that outlives it", "Make it a tensor.")
            if id(owner) in self.recorder.shared_arrays:
                raise Unsupported("it passes torch the same NumPy array twice", "Make one tensor of it, and use that.")
            self.recorder.shared_arrays[id(owner)] = owner
            if (copy := thing.copy("K")).strides != thing.strides:
                raise Unsupported("it passes torch a NumPy view with gaps", "Pass a copy of it.")
            return self.recorder.tape.read(type(thing).copy, heap.constant(copy, "array"), "K", hint="array")
        raise Unsupported(f"it passes a {type(thing).__name__} to torch")


def _array_form(array: Any) -> tuple[Any, ...]:
    may_be_a_size = not array.ndim and array.dtype.kind in "biu"
    return str(array.dtype), array.shape, array.strides, array.tobytes() if may_be_a_size else None
