"""The tensors that a torch call gave, as values: their sizes, and which objects they may be."""

from __future__ import annotations

import operator
import sys
from typing import Any

import torch

from tracer.record.frames import frames_between, is_own
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.record.torch import effects, looks
from tracer.record.torch.arguments import SIZE
from tracer.trace import operators, runtime
from tracer.trace.ir import Call, Doubt, Site, Value, Varies


def bind_tensor(recorder: Recorder, call: Call, tensor: torch.Tensor, inputs: list[Value]) -> Value:
    tape, known = recorder.tape, recorder.tensors
    before, varies = known.known(tensor), _varies(call, inputs)
    if before is None and id(tensor) in recorder.heap.seen:
        raise Unsupported(f"{_hint(call)} gives a tensor from before the call")
    written = before if before in call.writes else None
    if written and written.tensor and not operators.may_reshape(call):
        varies = written.tensor.varies
    value = call.result = known.bind(tensor, written.hint if written else _hint(call), varies)
    call.returned = before if before in inputs else None
    is_fixed = bool(varies) and known.nested.isdisjoint((value, *inputs)) and known.infer(call)
    tape.add(call)
    frame = _calling_frame(recorder)
    value.is_named = bool(written and written.is_named)
    is_temporary = before is None or _is_temporary(recorder, call, before, frame)
    if before is not None:
        _note_same_object(recorder, call, before, is_temporary=is_temporary)
    elif varies and inputs and operators.may_return_an_argument(call):
        _note_possible_alias(recorder, value, inputs[0])
    recorder.last_call, recorder.temporary = (call, (call, frame)) if is_temporary else (None, None)
    if is_fixed and _hint(call) == "scaled_dot_product_attention" and not tape.effects:
        _fix_form(recorder, call, value, tensor)
    if varies and not operators.keeps_rank(call) and not looks.keeps_form(call):
        if call.eager and not effects.is_declared(call.target):
            value.doubt |= Doubt.TYPE
        else:
            tape.check(tape.read(getattr, value, "ndim"), tensor.ndim)
    return value


def bind_sequence(recorder: Recorder, call: Call, result: Any, inputs: list[Value]) -> list[Value]:
    tape, known, varies = recorder.tape, recorder.tensors, _varies(call, inputs)
    if not all(item is None or isinstance(item, torch.Tensor) for item in result):
        raise Unsupported(f"{_hint(call)} returns tensors among other things")
    earlier, bound = [], []
    for item in result:  # One tensor may come twice.
        earlier.append(None if item is None else known.known(item))
        bound.append(None if item is None else known.bind(item, _hint(call), varies))
    values = call.result = tuple(bound)
    writes = call.writes if operators.is_operator(call.target) else ()  # An operator gives back what it wrote to.
    made = [value for value in values if value]
    if varies and known.nested.isdisjoint(inputs):
        known.infer(call)
    if varies and type(result) in (tuple, list) and not writes and not looks.has_fixed_count(recorder, call):
        parts = call.result = Value("parts")
        tape.add(call)
        tape.check(tape.read(len, parts), len(result))
        tape.add(Call(runtime.literal, (parts,), result=values), may_raise=False)
    else:
        tape.add(call)
    for before, value in zip(earlier, values, strict=True):
        if before and varies and before not in writes:
            tape.check(tape.read(operator.is_, value, before), True)
    if varies and operators.may_return_an_argument(call):  # As `broadcast_tensors` does.
        for before, value, given in zip(earlier, values, inputs, strict=False):
            if value and not before:
                _note_possible_alias(recorder, value, given)
    recorder.last_call = recorder.temporary = None
    return made


def _note_possible_alias(recorder: Recorder, result: Value, given: Value) -> None:
    """At other sizes, the call may give back its argument."""
    tape, known = recorder.tape, recorder.tensors
    if given.tensor and result.tensor and given.tensor.dtype == result.tensor.dtype:
        known.may_be_aliases.update((result, given))
        if (seen := known.outside.get(given)) and (type(seen.thing) is not torch.Tensor or vars(seen.thing)):
            tape.check(tape.read(operator.is_, result, given), False)  # A copy lacks its class and attributes.


def after_reshaping(recorder: Recorder, call: Call, tensors: dict[Value, Any]) -> None:
    known = recorder.tensors
    for value in call.writes:
        tensor = tensors[value]
        if value in known.may_be_aliases:
            raise Unsupported("it reshapes in place a tensor that at other sizes may be another of its tensors")
        recorder.heap.aliases_matter.add(type(tensor))
        if known.known(tensor) is value:
            renewed = known.renew(tensor, value, _varies(call, call.inputs()))
            known.share_memory(renewed, [each for each in call.inputs() if each.number is None])


def _varies(call: Call, inputs: list[Value]) -> Varies:
    """What the sizes and strides of the results can change with."""
    if call.target is setattr and call.args[1] != "data":
        return call.args[0].tensor.varies
    if any(value.tensor for value in inputs) and not (operators.sizes_ignore_values(call) or looks.keeps_form(call)):
        return Varies.WITH_VALUES
    varies = Varies.NEVER
    for value in inputs:
        if value.tensor:
            varies = max(varies, value.tensor.varies)
        elif (
            type(value.number) is int
            or value.hint is SIZE
            or (value.number is not None and not looks.ignores_floats(call))
        ):
            varies = max(varies, Varies.WITH_SIZES)
    return Varies.WITH_VALUES if call.eager and not operators.is_operator(call.target) else varies


def _hint(call: Call) -> str:
    return operators.name_of(call).strip("_") or getattr(call.target, "__name__", "result")


def is_in_place(call: Call) -> bool:
    """Whether a call gives back the tensor that it wrote to, and always will."""
    return call.returned in call.writes and not isinstance(call.target, torch.jit.ScriptFunction)


def _calling_frame(recorder: Recorder) -> int:
    frames = frames_between(sys._getframe(3), recorder.tape.outer_frame)
    return next((id(frame) for frame in frames if not is_own(frame.f_code.co_filename)), 0)


def _note_same_object(recorder: Recorder, call: Call, before: Value, *, is_temporary: bool) -> None:
    """The call gave back a tensor that the program already had, so all its names for that now mean the result."""
    known, value = recorder.tensors, call.result
    assert type(value) is Value
    if before in known.may_be_aliases:
        known.may_be_aliases.add(value)
    if is_in_place(call) or (operators.always_returns_its_argument(call) and not call.eager):
        return
    if not is_temporary:
        recorder.tape.check(recorder.tape.read(operator.is_, value, before), True)


def _is_temporary(recorder: Recorder, call: Call, given: Value, frame: int) -> bool:
    """Whether the program has no name for a tensor that it gave to `call`, as in `x.t().contiguous()`."""
    last, last_frame = recorder.temporary or (call, None)
    is_chained = last_frame == frame and last.result is given and _starts(last.site, call.site)
    return is_chained and given not in recorder.tensors.may_be_aliases


def _starts(first: Site, whole: Site) -> bool:
    """Whether the expression at `whole` begins with the one at `first`, and goes on."""
    has_same_start = (first.file, first.line, first.column) == (whole.file, whole.line, whole.column)
    return has_same_start and (first.end_line, first.end_column) < (whole.end_line, whole.end_column)


def _fix_form(recorder: Recorder, call: Call, value: Value, tensor: torch.Tensor) -> None:
    """Attention sums a growing cache away. With one check of its strides, the rest of a decoding step is fixed."""
    query = operators.argument(call.args, call.kwargs, 0, "query")
    if not query.tensor.varies and call.site[2:4] not in recorder.heap.history.failed_checks:
        assert value.tensor
        value.tensor = value.tensor._replace(varies=Varies.NEVER, size_names=())
        recorder.tape.check(recorder.tape.read(runtime.has_form, value, tuple(tensor.shape), tensor.stride()), True)
