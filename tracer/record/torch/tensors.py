"""Which value of the trace each live tensor is, with its sizes and the memory that it may share."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import readers
from tracer.objects.sources import Guard, Source, TensorSpec, Test
from tracer.record.heap.heap import Heap, Seen
from tracer.record.refusal import Unsupported
from tracer.record.schedule import check_apart
from tracer.record.sizes.names import SizeNames
from tracer.trace import runtime
from tracer.trace.ir import Call, Doubt, Site, Step, TensorInfo, Value, Varies
from tracer.trace.size_arithmetic import recorded
from tracer.trace.sizes import Size, infer_sizes

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_FORM = ("shape", "ndim", "stride")  # A trace reads these by name.


class Tensors:
    """The tensors of one recording. Those that the call made are held weakly, so it takes no more memory than eager."""

    def __init__(self, heap: Heap) -> None:
        self.heap, self.tape, self.symbols = heap, heap.tape, heap.symbols
        self.outside: dict[Value, Seen] = {}
        self.may_be_aliases: set[Value] = set()  # At other sizes, these may be the same object as another.
        self.views_or_copies: set[Value] = set()  # At other strides, these may be the other of the two.
        self.may_require_grad: set[Value] = set()  # Without grad mode, a view of a weight does, and a copy not.
        self.nested: set[Value] = set()
        self.has_subclasses = False
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self._memory: dict[Value, frozenset[Value]] = {}
        self._sizes: dict[Value, list[Size]] = {}  # Only for tensors whose sizes vary. None until one is read.
        self._free_dims: dict[Value, set[int]] = {}
        self._names = SizeNames()
        self._distrusted: set[Value] = set()

    def known(self, tensor: torch.Tensor) -> Value | None:
        entry = self._values.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def value_of(self, tensor: torch.Tensor) -> Value:
        value = self.known(tensor)
        if value is None:
            value = self._first_use(tensor)
            self._distrusted.update([value] if self.tape.unseen_python else ())
        if value in self._distrusted:
            value = self.renew(tensor, value, Varies.WITH_VALUES)
            value.doubt = Doubt.ALL
        assert value.tensor
        if type(tensor) in PLAIN_TENSORS and value.tensor.requires_grad != tensor.requires_grad:
            return self.renew(tensor, value, value.tensor.varies, keeps_sizes=True)  # Through a write to a view of it.
        return value

    def distrust_all_but(self, given: Iterable[Value]) -> None:
        """Before Python that is not followed. It may resize or convert the tensors that it finds in the state."""
        may_be_stored = self.tape.edits or self.tape.unseen_python
        found = {value for value in self.alive() if may_be_stored or self.is_outside(value)}
        self._distrusted |= found.difference(given)

    def bind(self, tensor: torch.Tensor, hint: str, varies: Varies) -> Value:
        """A new value for a result."""
        if type(tensor) is torch.Tensor and tensor.is_nested and tensor.layout is torch.strided:
            # It has no sizes of its own. Torch's encoder makes one on its fast path.
            self.has_subclasses = True
            value = Value(
                hint,
                TensorInfo(
                    tensor.dtype,
                    (0,) * tensor.ndim,
                    (0,) * tensor.ndim,
                    tensor.device,
                    tensor.requires_grad,
                    Varies.WITH_VALUES,
                ),
            )
            self.nested.add(value)
        else:
            value = Value(hint, _describe(tensor, varies))
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def renew(self, tensor: torch.Tensor, value: Value, varies: Varies, *, keeps_sizes: bool = False) -> Value:
        """A new value for a tensor whose description changed in place."""
        renewed = self.bind(tensor, value.hint, varies)
        renewed.is_named, renewed.doubt = value.is_named, value.doubt
        self.share_memory(renewed, [value])
        if keeps_sizes:
            self.copy_sizes(renewed, value)
        self.tape.add(Call(runtime.literal, (value,), result=renewed), may_raise=False)
        return renewed

    def memory(self, value: Value) -> frozenset[Value]:
        return self._memory.get(value) or frozenset((value,))

    def share_memory(self, value: Value, others: list[Value]) -> None:
        if others:
            self._memory[value] = frozenset().union(*map(self.memory, others))

    def sharing_memory(self, values: tuple[Value, ...]) -> set[Value]:
        """All the values so far that may share memory with one of these, themselves included."""
        roots = frozenset().union(*map(self.memory, values))
        return {*roots, *(value for value, memory in self._memory.items() if not roots.isdisjoint(memory))}

    def is_outside(self, value: Value) -> bool:
        """Whether `value` may share memory with something from before the call."""
        return not self.outside.keys().isdisjoint(self.memory(value))

    def alive(self) -> dict[Value, torch.Tensor]:
        found = ((value, reference()) for reference, value in self._values.values())
        return {value: tensor for value, tensor in found if tensor is not None}

    def made_and_alive(self) -> dict[Value, torch.Tensor]:
        return {value: tensor for value, tensor in self.alive().items() if not self.is_outside(value)}

    def forget(self, tensor: torch.Tensor) -> None:
        """For one that no step of the trace gives. A use of it then refuses the call."""
        del self._values[id(tensor)]

    def refuse_edited_attributes(self, tensors: Iterable[torch.Tensor]) -> None:
        """For a call that runs Python of its own, which would not see edits that wait for the commit point."""
        namespaces = (self.heap.seen.get(id(readers.instance_dict(tensor))) for tensor in tensors)
        if any(seen and seen.is_edited for seen in namespaces):
            raise Unsupported("it sets an attribute of a tensor, and then hands that to code that it cannot follow")

    # Sizes.

    def sizes_of(self, value: Value) -> tuple[Size, ...]:
        """Each size as an int, a value, or None where only the tensor itself can tell."""
        assert value.tensor
        if not value.tensor.varies:
            return value.tensor.shape
        if value in self._free_dims and None in self._sizes[value]:
            self._read_sizes(value)
        sizes = self._sizes.get(value) or (None,) * len(value.tensor.shape)
        return tuple(size.number if type(size) is Value and not self.symbols.is_free(size) else size for size in sizes)  # type: ignore[misc]

    def size(self, value: Value, dim: int) -> int:
        """One size as the program sees it: an int, or a symbol."""
        if self.sizes_of(value)[dim] is None:
            self._read_sizes(value)
        size: Any = self.sizes_of(value)[dim]
        return self.symbols.make(size, size.number) if type(size) is Value else size

    def copy_sizes(self, value: Value, model: Value) -> None:
        self.set_sizes(value, self.sizes_of(model))

    def infer(self, call: Call) -> bool:
        """Work out the sizes of the results of `call` from those of its arguments. Tells whether all are fixed."""
        symbols = self.symbols

        def compute(function: Any, first: Any, second: Any) -> Value:
            size = symbols.step(function, (first, second), function(recorded(first), recorded(second)))
            self._names.note_formula(size, "+" if function is operator.add else "*", first, second)
            return size

        equal, at_most = (functools.partial(symbols.assume, test) for test in (operator.eq, operator.le))
        shapes = infer_sizes(call, self.sizes_of, equal, compute, at_most)
        results = [value for value in call.outputs() if value.tensor]
        for value, sizes in zip(results, shapes or (), strict=False):
            self.set_sizes(value, sizes)
        if shapes is None and self._free_dims:
            for value in results:
                assert value.tensor
                names = self._names.name_result(value.tensor.shape, call.inputs())
                value.tensor = value.tensor._replace(size_names=names)
        return shapes is not None and all(type(size) is int for sizes in shapes for size in sizes)

    def set_sizes(self, value: Value, sizes: tuple[Size, ...]) -> None:
        assert value.tensor
        if value.tensor.varies:
            self._sizes[value] = list(sizes)
            value.tensor = value.tensor._replace(size_names=tuple(map(self._names.of, sizes)))

    def _read_sizes(self, value: Value) -> None:
        info = value.tensor
        assert info
        sizes = self._sizes.setdefault(value, [None] * len(info.shape))
        names = info.size_names or (None,) * len(sizes)
        read = [
            Value(names[dim] or "size", number=n) if sizes[dim] is None else None for dim, n in enumerate(info.shape)
        ]
        self.tape.add(Call(getattr, (value, "shape"), result=tuple(read)), may_raise=False)
        for dim, size in enumerate(read):
            if size is not None:
                sizes[dim] = size
                if value in self._free_dims:
                    self.symbols.on_pin[size] = functools.partial(self._free_dims[value].discard, dim)
                    self.symbols.sizes.add(size)

    # Tensors from before the call.

    def history_check(self, site: Site) -> list[Step]:
        """If one of them comes to require gradients, its views do too, so no other may be one."""
        tensors = {value: seen.thing for value, seen in self.outside.items() if isinstance(seen.thing, torch.Tensor)}
        with torch_private.NoTorchFunction():
            dense = {value for value, tensor in tensors.items() if tensor.layout is torch.strided}
            with_history = {value for value in dense if tensors[value].grad_fn}
            bases = (value for value in dense if torch_private.base_of(tensors[value]) is tensors[value])
            arguments = (value for value in bases if (source := self.outside[value].source) and source.is_argument)
            with_history.update(value for value in arguments if tensors[value].requires_grad)
        with_history.update(value for value in dense if Doubt.HISTORY in value.doubt)
        gained = {value for value in with_history if value.tensor and not value.tensor.requires_grad}
        return check_apart(gained, dense, site) if gained and len(dense) > 1 else []

    def guards(self) -> list[Guard]:
        guards = []
        for value, seen in self.outside.items():
            if value.tensor and seen.source:
                free = frozenset(self._free_dims.get(value, ()))
                if value.tensor.size_names:
                    names = (name if dim in free else None for dim, name in enumerate(value.tensor.size_names))
                    value.tensor = value.tensor._replace(size_names=tuple(names))
                guards.append(Guard(seen.source, Test.IS_TENSOR, TensorSpec(type(seen.thing), value.tensor, free)))
        return guards

    def _first_use(self, tensor: torch.Tensor) -> Value:
        seen = self.heap.seen.get(id(tensor))
        if seen is None or seen.source is None:
            raise Unsupported("it uses a tensor that no recorded call made", "Pass the tensor in as an argument.")
        info = _describe(tensor, Varies.NEVER)
        value = self.heap.refer(seen)
        history, path = self.heap.history, seen.source.key
        dims = history.varying_dims(path, info.shape)
        if dims or history.varies((path, info.shape), info.stride) and 0 not in info.shape:
            info = info._replace(
                varies=max(info.varies, Varies.WITH_SIZES),
                size_names=self._names.name_input(info, dims) if dims else (),
            )
            self._free_dims[value] = set(dims)
            self._sizes[value] = [None if dim in dims else size for dim, size in enumerate(info.shape)]
        value.tensor = info
        self.outside[value] = seen
        self._values[id(tensor)] = weakref.ref(tensor), value
        if torch_private.is_traceable_subclass(type(tensor)):
            source = Source(seen.source, torch_private.flattened_form)
            self.heap.guards.append(Guard(source, Test.EQUALS, torch_private.flattened_form(tensor)))
        return value


def lazy_module() -> Unsupported:
    return Unsupported("it initialises a lazy module", "Nothing is needed: later calls are replayed.", is_set_up=True)


def _describe(tensor: Any, varies: Varies) -> TensorInfo:
    with torch_private.NoTorchFunction():  # A subclass must see only the calls that the program makes.
        if torch.nn.parameter.is_lazy(tensor):
            raise lazy_module()
        cls = type(tensor)
        if cls is not torch.Tensor and any(getattr(cls, name) is not getattr(torch.Tensor, name) for name in _FORM):
            raise Unsupported(f"it uses a {cls.__name__}, which has its own way to tell its sizes")
        if tensor.layout is not torch.strided or tensor.is_nested:
            if tensor.layout is not torch.sparse_coo:
                raise Unsupported("it uses a nested or compressed tensor", "Pass dense or sparse COO tensors.")
            varies = Varies.WITH_VALUES
        return TensorInfo.of(tensor, varies)
