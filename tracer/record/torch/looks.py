"""Python's looks at tensors: at their metadata, their sizes and their values."""

from __future__ import annotations

from typing import Any

import torch

from tracer import torch_private
from tracer.objects import kinds
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.trace import operators, runtime
from tracer.trace.ir import Call, Doubt, Value, doubt_of

# Looks whose answers follow from the guards on the inputs.
_SETTLED = frozenset(
    """
    dtype device ndim dim ndimension requires_grad layout is_cuda is_cpu is_meta is_mps is_xpu is_xla is_sparse
    is_nested is_quantized is_floating_point is_complex is_signed element_size itemsize get_device type is_mkldnn
    """.split()
)
_NUMBER_READS = frozenset(("item", "tolist", "__float__", "__int__", "__index__"))
_MOST_SYMBOLS_IN_A_LIST = 64
# Calls beside torch's operators whose results have the sizes that they are given.
_SAME_FORM = (torch.Tensor.as_subclass, torch.autograd.Variable, *torch_private.MAKE_SUBCLASS)
_SIZED_BY_FLOATS = ("arange", "range", "interpolate", "upsample", "fractional")


def reads_metadata(call: Call) -> bool:
    name = operators.name_of(call)
    return name in _SETTLED and name != "type" or name in operators.SIZE_READS


def keeps_form(call: Call) -> bool:
    return any(call.target is target for target in _SAME_FORM)


def ignores_floats(call: Call) -> bool:
    """Whether the sizes of the results are known not to depend on the floats among the arguments."""
    name = operators.name_of(call)
    return bool(name) and not any(word in name for word in _SIZED_BY_FLOATS)


def has_fixed_count(recorder: Recorder, call: Call) -> bool:
    """Whether a call that gives several tensors gives as many for all sizes."""
    name, inputs = operators.name_of(call), call.inputs()
    if name in ("split", "chunk", "unbind") and inputs[0].tensor:
        if name == "split" and type(operators.argument(call.args, call.kwargs, 1, "split_size")) in (tuple, list):
            return True
        dim = operators.argument(call.args, call.kwargs, 1 if name == "unbind" else 2, "dim", 0)
        return len(inputs) == 1 and type(dim) is int and type(recorder.tensors.sizes_of(inputs[0])[dim]) is int
    return not torch_private.returns_a_list(call.target, name)


def look(recorder: Recorder, call: Call, answer: Any) -> Any:
    """Record a call that gave Python something else than tensors. Gives what the program is to see."""
    tape, inputs, name = recorder.tape, call.inputs(), operators.name_of(call)
    if not _is_constant_nest(answer):
        raise Unsupported(f"it takes a {type(answer).__name__} from {name or 'torch'}, which a trace cannot follow")
    doubt = doubt_of(inputs)
    is_sure = Doubt.TYPE not in doubt
    if name == "requires_grad" and (doubt or inputs[0] in recorder.tensors.may_require_grad):
        is_sure = False
    if name in _SETTLED and is_sure:
        return answer
    if (
        name in operators.SIZE_READS
        and name != "storage_offset"
        and len(inputs) == 1
        and inputs[0].tensor
        and inputs[0] not in recorder.tensors.nested
    ):
        if not inputs[0].tensor.varies and (is_sure or name != "nbytes"):
            return answer
        if not is_sure:
            tape.check(tape.read(getattr, inputs[0], "ndim"), len(inputs[0].tensor.shape))
        if (sizes := _read_sizes(recorder, call, name, inputs[0])) is not None:
            return sizes
    value = call.result = Value(name.strip("_") or "found", doubt=doubt & Doubt.TYPE)
    tape.add(call, may_raise=not reads_metadata(call))
    if name in _NUMBER_READS or name in ("numel", "nelement", "nbytes", "stride", "storage_offset"):
        if type(answer) in (int, float):
            return recorder.symbols.make(value, answer)
        if type(answer) is list and len(answer) <= _MOST_SYMBOLS_IN_A_LIST and {*map(type, answer)} <= {int, float}:
            recorder.symbols.pin(recorder.tensors.size(inputs[0], 0))
            return _read_numbers(recorder, value, answer)
    if name == "stride" and type(answer) is tuple:
        return tuple(_read_numbers(recorder, value, answer))
    tape.check(value, _copy(answer))
    if name == "__bool__" and (last := recorder.last_call) and last.result is inputs[0]:
        tape.steps[-1].site = last.site if last.site[:4] == call.site[:4] else call.site  # The condition, not its `if`.
    return answer


def _read_sizes(recorder: Recorder, call: Call, name: str, tensor: Value) -> Any:
    assert tensor.tensor
    dim = operators.argument(call.args, call.kwargs, 1, "dim") if name == "size" else 0 if name == "__len__" else None
    if type(dim) is int:
        return recorder.tensors.size(tensor, dim)
    if name not in ("shape", "size", "numel", "nelement") or dim is not None:
        return None
    sizes = [recorder.tensors.size(tensor, dim) for dim in range(len(tensor.tensor.shape))]
    return torch.Size(sizes) if name in ("shape", "size") else recorder.symbols.product(sizes)


def _read_numbers(recorder: Recorder, value: Value, answer: Any) -> list[Any]:
    numbers = tuple(Value("item", number=number) for number in answer)
    recorder.tape.add(Call(runtime.literal, (value,), result=numbers), may_raise=False)
    return [recorder.symbols.make(number, number.number) for number in numbers]


def _is_constant_nest(answer: Any) -> bool:
    return kinds.is_constant(answer) or (isinstance(answer, tuple | list) and all(map(_is_constant_nest, answer)))


def _copy(answer: Any) -> Any:
    """The program may go on to edit a list that it was given."""
    return [_copy(item) for item in answer] if type(answer) is list else answer
