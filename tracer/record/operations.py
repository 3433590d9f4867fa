"""One torch call, as the mode sees it, turned into steps: a call if it computes, a check if Python looks."""

from __future__ import annotations

import operator
import types
from typing import Any

import torch

from tracer import torch_private
from tracer.pytree.constants import CONSTANT_TYPES, is_array, is_constant
from tracer.record import kinds
from tracer.record.refusal import Refusal
from tracer.record.size_names import name_joined
from tracer.record.symbols import UNSAID, is_symbol, make_symbol
from tracer.record.tape import Tape
from tracer.trace import operators, runtime, undo
from tracer.trace.ir import Call, Value, Varies, map_values, values_in

# Looks whose answers follow from the guards on the inputs.
_SETTLED = frozenset(
    """
    dtype device ndim dim ndimension requires_grad layout is_cuda is_cpu is_meta is_mps is_xpu is_xla is_sparse
    is_nested is_quantized is_floating_point is_complex is_signed element_size itemsize get_device
    """.split()
)
_IRREVERSIBLE = frozenset(
    """
    backward grad register_hook register_post_accumulate_grad_hook apply_ map_ share_memory_ __deepcopy__
    __reduce_ex__ __setstate__
    """.split()
)
_MOST_SYMBOLS_IN_A_LIST = 64


def as_attribute_access(function: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """`Tensor.shape.__get__(x)` as `getattr(x, "shape")`, and the same for assignment."""
    if type(function) is types.MethodWrapperType and function.__name__ in ("__get__", "__set__"):
        descriptor: Any = function.__self__
        name = getattr(descriptor, "fget", descriptor).__name__
        return getattr if function.__name__ == "__get__" else setattr, (args[0], name, *args[1:])
    return function, args


def tensors_in(nest: Any) -> list[torch.Tensor]:
    if isinstance(nest, torch.Tensor):
        return [nest]
    return [tensor for item in nest for tensor in tensors_in(item)] if type(nest) in (tuple, list) else []


def refuse_if_collective(target: Any) -> None:
    home = torch_private.operator_name(target) or getattr(target, "__module__", None) or ""
    if home.startswith(("torch.distributed", "c10d", "_c10d")):
        raise Refusal("it communicates with other processes, which must happen exactly once")


class Operations:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.generators: dict[Value, None] = {}
        self.undo_log: undo.UndoLog = []  # For a rehearsal.
        self.computed: list[Call] = []
        self.kept_for_backward: list[Any] = []
        self._sizes: dict[Value, Any] = {}
        self._only_varying_dim: dict[Value, int] = {}
        self._tensors: list[tuple[torch.Tensor, Value]] = []  # The arguments of the current call.
        self._inside: set[Value] = set()  # Values that share no memory with anything from before the call.

    def prepare(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, list[Any]]:
        """Before the real call: its step, and its tensors with their values and versions."""
        self._tensors = []
        name = operators.home_of(target)[1]
        if target is not getattr and (not name or type(target) is types.FunctionType):
            refuse_if_collective(target)
            if name in _IRREVERSIBLE or not (name or target is setattr or torch_private.operator_name(target)):
                raise Refusal(f"it calls {getattr(target, '__name__', target)}, which could not be taken back")
        call = Call(target, self._convert(args), self._convert(kwargs) if kwargs else {})
        if name == "new" and type(args[-1]) is torch.Size:  # The one call that takes a tuple for something else.
            call.args = *call.args[:-1], self.tape.read(torch.Size, call.args[-1], hint="shape")
        tensors, self._tensors = self._tensors, []
        if written := tensors_in(operators.written_arguments(target, args, kwargs)):
            call.writes = tuple(map(self.tape.value_of, written))
            for tensor in written:
                if not undo.can_take_back(call, tensor):
                    self.tape.note_final_write(tensor)
            if self.tape.is_rehearsal:
                self._save_before(call, tensors)
        return call, [(tensor, value, torch_private.version_of(tensor)) for tensor, value in tensors]

    def finish(self, call: Call, tensors: list[Any], result: Any) -> Any:
        """After the real call: record it, and return what the program is to see."""
        if not call.writes:
            call.writes = tuple(value for tensor, value, was in tensors if torch_private.version_of(tensor) != was)
            if not self._inside.issuperset(call.writes):
                self.tape.history.forbid_rehearsals()  # They save only what a call is known to write to.
        if isinstance(result, torch.Tensor) or tensors_in(tuple(result) if isinstance(result, tuple) else result):
            self._computation(call, tensors, result)
        elif call.writes or (result is None and operators.name_of(call) and call.target is not getattr):
            self._computation(call, tensors, None)
        else:
            return self._look(call, result)
        return result

    def _convert(self, nest: Any) -> Any:
        cls = type(nest)
        if cls in CONSTANT_TYPES:
            return nest
        if issubclass(cls, torch.Tensor):
            value = self.tape.value_of(nest)
            self._tensors.append((nest, value))
            return value
        if cls is list:
            return [self._convert(item) for item in nest]
        if issubclass(cls, tuple):
            return tuple([self._convert(item) for item in tuple.__iter__(nest)])
        if cls is dict:
            return {key: self._convert(item) for key, item in nest.items()}
        if cls is slice:
            return slice(*self._convert((nest.start, nest.stop, nest.step)))
        if is_symbol(nest):
            return nest.in_trace()
        if kinds.is_shared_constant(nest):
            return nest
        return self._convert_object(nest)

    def _convert_object(self, thing: Any) -> Any:
        tape, seen = self.tape, self.tape.snapshot.seen.get(id(thing))
        if seen and type(thing) is torch.Generator:
            self.generators[tape.refer_to(seen)] = None
            undo.save_random(self.undo_log, thing)
            return tape.refer_to(seen)
        if is_array(thing):
            if seen:
                return tape.refer_to(seen)
            if thing.base is None or id(thing.base) not in tape.snapshot.seen:
                return tape.read(type(thing).copy, tape.constant(thing.copy(), "array"), hint="array")
        if issubclass(type(thing), list):
            return self._convert(list(list.__iter__(thing)))
        if seen and issubclass(type(thing), int | float | str):
            return tape.refer_to(seen)
        raise Refusal(f"it passes a {type(thing).__name__} to torch")

    def _save_before(self, call: Call, tensors: list[tuple[torch.Tensor, Value]]) -> None:
        real = {value: tensor for tensor, value in tensors}
        for written in call.writes:
            if written not in self._inside:
                for saver, *args in undo.savers(call, written):
                    saver(self.undo_log, *map_values(lambda value: real.get(value, value.number), args))

    def _computation(self, call: Call, tensors: list[Any], result: Any) -> None:
        tape, inputs, name = self.tape, call.inputs(), operators.name_of(call)
        varies = Varies.WITH_VALUES
        if operators.sizes_ignore_values(call) or not tensors:
            varies = max((_varies(value) for value in inputs), default=Varies.NEVER)
        tape.add(call)
        self.computed.append(call)
        hint = name.strip("_") or getattr(call.target, "__name__", "result")
        if isinstance(result, torch.Tensor):
            is_guess = varies is Varies.WITH_SIZES and self._probably_keeps_its_form(call)
            made = [self._bind_tensor(call, result, hint, Varies.NEVER if is_guess else varies, inputs)]
            if name == "cat" and varies is Varies.WITH_SIZES:
                self._note_joined_dims(call, made[0])
            if is_guess:
                tape.check(tape.read(runtime.has_form, made[0], tuple(result.shape), result.stride()), True)
            if result.device.type != "cpu" and operators.draws_random(call):
                raise Refusal(f"it draws random numbers on {result.device.type}, where they could not be taken back")
        else:
            made = [] if result is None else self._bind_sequence(call, result, hint, varies, inputs)
        if operators.is_fresh(call) or all(value in self._inside for value in operators.may_alias(call)):
            self._inside.update(made)
        if call.writes and operators.may_reshape(call):
            for tensor, value, _ in tensors:
                if value in call.writes and tape.known(tensor) == value:
                    tape.renew(tensor, value, varies)

    def _probably_keeps_its_form(self, call: Call) -> bool:
        """Attention sums a growing cache away. With one check there, the rest of a decoding step has fixed sizes."""
        if operators.name_of(call) != "scaled_dot_product_attention":
            return False
        has_failed = (call.site.file, call.site.line) in self.tape.history.failed_looks
        return not has_failed and not _varies(operators.argument(call.args, call.kwargs, 0, "query"))

    def _note_joined_dims(self, call: Call, joined: Value) -> None:
        """In each dimension but one, the result of `cat` has the size that all its parts have."""
        info, dim = joined.tensor, operators.argument(call.args, call.kwargs, 1, "dim", call.kwargs.get("axis", 0))
        parts = values_in(operators.argument(call.args, call.kwargs, 0, "tensors"))
        if info and type(dim) is int and len(info.shape) > 1 and not call.writes:
            fixed = (part.tensor for part in parts if part.tensor and not part.tensor.varies)
            if any(len(part.shape) == len(info.shape) for part in fixed):
                self._only_varying_dim[joined] = dim = dim % len(info.shape)
                joined.tensor = info._replace(size_names=name_joined(info, dim, parts))

    def _bind_tensor(self, call: Call, tensor: torch.Tensor, hint: str, varies: Varies, inputs: list[Value]) -> Value:
        tape, before, name = self.tape, self.tape.known(tensor), operators.name_of(call)
        if before in call.writes and not operators.may_reshape(call):
            varies = _varies(before)
        value = call.result = self.bind(tensor, before.hint if before in call.writes else hint, varies, inputs)
        if before in inputs:
            call.returned = before
        if before and not (operators.always_returns_its_argument(call) or (call.returned and before in call.writes)):
            tape.check(tape.read(operator.is_, value, before), True)
        elif not before and varies and name == "contiguous" and call.site.file in tape.files_that_use_is:
            tape.check(tape.read(operator.is_, value, inputs[0]), False)  # At a size of 1 it may copy nothing.
        if name == "grad":  # Nothing that is guarded says what this tensor is like.
            tape.check(tape.read(runtime.outline, value), runtime.outline(tensor))
        elif varies and not operators.keeps_rank(call):
            tape.check(tape.read(getattr, value, "ndim"), tensor.ndim)
        return value

    def _bind_sequence(self, call: Call, result: Any, hint: str, varies: Varies, inputs: list[Value]) -> list[Value]:
        tape = self.tape
        if not all(item is None or isinstance(item, torch.Tensor) for item in result):
            raise Refusal(f"{hint} returns tensors among other things")
        earlier = [None if item is None else tape.known(item) for item in result]
        values = tuple(None if item is None else self.bind(item, hint, varies, inputs) for item in result)
        if varies and type(result) in (tuple, list) and not call.writes:
            parts = call.result = Value("parts")
            tape.check(tape.read(len, parts), len(result))
            tape.add(Call(runtime.literal, (parts,), result=values))
        else:
            call.result = values
        for before, value in zip(earlier, values, strict=True):
            if before and varies and before not in call.writes:
                tape.check(tape.read(operator.is_, value, before), True)
        return [value for value in values if value]

    def bind(self, tensor: torch.Tensor, hint: str, varies: Varies, inputs: list[Value]) -> Value:
        value = self.tape.bind(tensor, hint, varies)
        if varies and self.tape.varying_dims and value.tensor:
            names = self.tape.size_names.name_result(value.tensor.shape, inputs)
            value.tensor = value.tensor._replace(size_names=names)
        return value

    def _look(self, call: Call, answer: Any) -> Any:
        tape, inputs, name = self.tape, call.inputs(), operators.name_of(call)
        if not _is_constant_nest(answer) or (answer is None and call.target is not getattr):
            shown = name or torch_private.operator_name(call.target)
            raise Refusal(f"it takes a {type(answer).__name__} from {shown}, which a trace cannot follow")
        if name in _SETTLED or name == "type" or call.target is torch.device:
            return answer
        is_size = name in operators.SIZE_READS
        if is_size and name != "storage_offset" and len(inputs) == 1 and not _varies(inputs[0]):
            return answer
        if tape.is_rehearsal:
            if name in ("shape", "size") and len(inputs) == 1:
                dim = operators.argument(call.args, call.kwargs, 1, "dim") if name == "size" else None
                sizes = self._read_sizes(inputs[0])
                return sizes if dim is None else sizes[dim]
            if name in ("__format__", "__repr__") and tape.leaves_out_text():
                return UNSAID
            site = tape.site()
            if name in ("numel", "nelement") or (
                name in ("item", "tolist") and (site.file, site.line) in tape.history.varying_looks
            ):
                return self._symbolic_look(call, answer)
        call.result = Value("found")
        tape.check(tape.add(call).result, _copy(answer), decides=not is_size)  # type: ignore[arg-type]
        return answer

    def _symbolic_look(self, call: Call, answer: Any) -> Any:
        tape = self.tape
        value = call.result = Value(operators.name_of(call))
        tape.add(call)
        if type(answer) in (int, float):
            value.number = answer
            return make_symbol(tape, value)
        if type(answer) is list and len(answer) <= _MOST_SYMBOLS_IN_A_LIST and {*map(type, answer)} <= {int, float}:
            numbers = tuple(Value("item", number=number) for number in answer)
            tape.check(tape.read(len, value), len(answer))
            tape.add(Call(runtime.literal, (value,), result=numbers))
            return [make_symbol(tape, number) for number in numbers]
        tape.check(value, _copy(answer), decides=True)
        return answer

    def _read_sizes(self, value: Value) -> Any:
        if value not in self._sizes:
            info = value.tensor
            assert info
            dims = self.tape.varying_dims.get(value, range(len(info.shape)))
            if value in self._only_varying_dim:
                dims = [self._only_varying_dim[value]]
            names = info.size_names or (None,) * len(info.shape)
            numbers = tuple(
                Value(names[dim] or "size", number=size) if dim in dims else None for dim, size in enumerate(info.shape)
            )
            self.tape.add(Call(getattr, (value, "shape"), result=numbers))
            sizes = zip(numbers, info.shape, strict=True)
            self._sizes[value] = [make_symbol(self.tape, n) if n else size for n, size in sizes]
        return torch.Size(self._sizes[value])


def _varies(value: Value | None) -> Varies:
    if value is None or value.tensor is None:
        return Varies.NEVER if value is None or value.number is None else Varies.WITH_SIZES
    return value.tensor.varies


def _is_constant_nest(answer: Any) -> bool:
    return is_constant(answer) or (isinstance(answer, tuple | list) and all(map(_is_constant_nest, answer)))


def _copy(answer: Any) -> Any:
    """The program may go on to edit a list that it was given."""
    return [_copy(item) for item in answer] if type(answer) is list else answer
