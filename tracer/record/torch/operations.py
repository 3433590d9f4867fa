"""One torch call turned into steps: a call if it computes, a check if Python looks at its answer."""

from __future__ import annotations

from typing import Any

import torch

from tracer import torch_private
from tracer.objects import readers
from tracer.record.python.callers import call_from_its_line
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.record.torch import effects, looks, overrides, paths, results
from tracer.record.torch.arguments import Arguments
from tracer.record.torch.tensors import PLAIN_TENSORS, lazy_module
from tracer.trace import operators
from tracer.trace.ir import Call, Doubt, Value, doubt_of, map_values, values_in

# Whether these give a view depends on the types of their arguments, or on an equation, and never on sizes.
_COPIES_BY_ARGUMENT_TYPES = ("__getitem__", "einsum", torch_private.GROUPED_MM)
_SPELLINGS = {
    name: [special for special, method in torch_private.TENSOR_OPERATORS.items() if method == name]
    for name in torch_private.TENSOR_OPERATORS.values()
}
_COMPARISONS = {id(getattr(torch.Tensor, name)): getattr(torch, name) for name in ("ge", "gt", "le", "lt", "ne")}
_VIEW_OR_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous", "sum_to_size")


def run_operator(recorder: Recorder, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of torch's operators, and record it."""
    if not recorder.tape.refusal and (
        overrides.may_call_out(recorder, target, args) or paths.has_odd_switch(target, args, kwargs)
    ):
        return recorder.instrumented(target)(*args, **kwargs)
    return run(recorder, target, args, kwargs)


def run(recorder: Recorder, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, opaque: str = "") -> Any:
    """With `opaque`, which names it, the target is no operator, and is taken to have any effect."""
    tape = recorder.tape
    if tape.refusal:
        return target(*args, **kwargs)
    if not overrides.is_constructor(target) and (
        overriding := overrides.overriding(recorder, (*args, *kwargs.values()))
    ):
        if any(map(torch.nn.parameter.is_lazy, overriding)):
            tape.give_up(lazy_module())
        return overrides.dispatch(recorder, target, overriding, args, kwargs)
    try:
        call, tensors = _prepare(recorder, target, args, kwargs, opaque)
    except Exception as error:
        tape.give_up(error)
        return target(*args, **kwargs)
    try:
        faster = None if recorder.tensors.has_subclasses or tape.opaque_call else recorder.faster(call)
        if faster:
            target, args, kwargs = faster.target, map_values(tensors.__getitem__, faster.args), faster.kwargs
        result, call.caller = call_from_its_line(target, args, kwargs)
    except BaseException as error:
        call.site, recorder.failed_call = tape.site(), call
        name = operators.name_of(call) or opaque or "a torch call"
        tape.refuse(f"{name} raises {type(error).__name__}", "Test for that before the call.")
        raise
    try:
        return _finish(recorder, call, tensors, result)
    except Exception as error:
        tape.give_up(error)
        return result


def _prepare(recorder: Recorder, target: Any, args: Any, kwargs: Any, opaque: str) -> tuple[Call, dict[Value, Any]]:
    """Before the real call: its step, and its tensors."""
    tape, tensors = recorder.tape, recorder.tensors
    # Only the legacy constructors take a `Size` for something else than a tuple.
    arguments = Arguments(recorder, keeps_sizes=isinstance(target, type) or target is torch.Tensor.new)
    call = Call(target, arguments.convert(args), arguments.convert(kwargs) if kwargs else {})
    paths.fix_path(recorder, call)
    paths.fix_requires_grad(recorder, call)
    if written := operators.written_arguments(target, call.args, call.kwargs):
        call.writes = tuple(value for value in values_in(written) if value.tensor)
    for value, tensor in arguments.tensors.items():
        value.has_own_methods |= any(hasattr(torch.Tensor, name) for name in readers.instance_dict(tensor))
        if type(tensor) not in PLAIN_TENSORS:
            tensors.has_subclasses = value.has_own_methods = True
            if torch_private.overrides_dispatch(type(tensor)) and not looks.reads_metadata(call):
                call.eager = True
                if not torch_private.is_traceable_subclass(type(tensor)):
                    opaque = f"an operation on a {type(tensor).__name__}"
    for special in _SPELLINGS.get(operators.name_of(call), ()):  # The trace writes `a.add(b)` as `a + b`.
        recorder.lookup(torch.Tensor, special)
    if len(args) == 2 and type(args[1]) is torch.nn.Parameter and id(target) in _COMPARISONS:
        call.target = _COMPARISONS[id(target)]  # For `a > b` Python would ask the subclass first, and take its strides.
    call.eager |= bool(opaque)
    if call.eager:
        tensors.refuse_edited_attributes(arguments.tensors.values())
    if tape.is_trial and (call.eager or not looks.reads_metadata(call)):
        tape.before_effect()
    is_script = isinstance(target, torch.jit.ScriptFunction)
    if opaque and not call.writes and not isinstance(target, torch_private.OPERATOR_TYPES):
        call.writes = tuple(arguments.tensors) if not is_script or effects.script_may_write(target) else ()
    if opaque and not is_script and not effects.is_declared(target):
        tensors.distrust_all_but(arguments.tensors)
        tape.unseen_python = opaque
    return call, arguments.tensors


def _finish(recorder: Recorder, call: Call, tensors: dict[Value, Any], result: Any) -> Any:
    """After the real call: record it, and return what the program is to see."""
    gives_tensors = isinstance(result, torch.Tensor) or _holds_tensors(result)
    if not (
        gives_tensors or call.writes or call.eager and result is None or result is None and call.target is not getattr
    ):
        result = looks.look(recorder, call, result)
        if call.eager:
            recorder.tape.add_effect(call)
        return result
    inputs = call.inputs()
    may_share = not operators.is_fresh(call) and not _is_surely_a_copy(call, inputs, tensors, result)
    is_undoable = bool(call.writes) and effects.is_undoable(recorder, call, tensors)
    if isinstance(result, torch.Tensor):
        made = [results.bind_tensor(recorder, call, result, inputs)]
        paths.fix_outline(recorder, call, made[0])
    elif gives_tensors:
        made = results.bind_sequence(recorder, call, result, inputs)
    elif result is None:
        made = []
        recorder.tape.add(call)
    else:
        raise Unsupported(f"it takes a {type(result).__name__} from a call that writes to a tensor")
    for value in made if may_share else ():
        recorder.tensors.share_memory(value, operators.may_alias(call))
    if may_share:
        _note_view_or_copy(recorder, call, made, tensors)
    _pass_on_doubt(recorder, call, inputs, made)
    recorder.has_written_a_weight |= any(effects.is_weight(recorder, value, tensors[value]) for value in call.writes)
    if effects.is_effect(recorder, call, made):
        recorder.tape.add_effect(call)
        if is_undoable:
            recorder.tape.undoable.add(call)
    if call.writes and operators.may_reshape(call):
        results.after_reshaping(recorder, call, tensors)
    return result


def _pass_on_doubt(recorder: Recorder, call: Call, inputs: list[Value], made: list[Value]) -> None:
    is_unknown = call.eager and not (operators.is_operator(call.target) or effects.is_declared(call.target))
    doubt = Doubt.ALL if is_unknown and not results.is_in_place(call) else doubt_of(inputs)
    for value in made if doubt else ():
        value.doubt |= doubt
    if call.writes and Doubt.HISTORY in doubt and torch.is_grad_enabled():  # What is written may bring history along.
        for value in recorder.tensors.sharing_memory(call.writes):
            info = value.tensor
            if info and (info.dtype.is_floating_point or info.dtype.is_complex) and not info.requires_grad:
                value.doubt |= Doubt.HISTORY


def _is_surely_a_copy(call: Call, inputs: list[Value], tensors: dict[Value, Any], result: Any) -> bool:
    """For an operator that may give a view: whether it gave none, for a reason that holds on every replay."""
    if type(result) is not torch.Tensor or not operators.is_operator(call.target) or call.writes or call.eager:
        return False
    if any(value.tensor is None and value.number is None for value in inputs):  # An array may lend its memory.
        return False
    if not all(type(each) in PLAIN_TENSORS and each.layout is torch.strided for each in (result, *tensors.values())):
        return False
    if any(torch_private.share_storage(result, tensor) for tensor in tensors.values()):
        return False
    is_fixed = all(value.tensor and not value.tensor.varies for value in inputs)
    return (
        (is_fixed and operators.sizes_ignore_values(call))
        or operators.name_of(call) in _COPIES_BY_ARGUMENT_TYPES
        or all(t.dtype != result.dtype for t in tensors.values())
    )


def _note_view_or_copy(recorder: Recorder, call: Call, made: list[Value], tensors: dict[Value, Any]) -> None:
    """At other strides, `reshape` gives a view where it gave a copy. A write then passes its history on to the base."""
    known = recorder.tensors
    has_format = torch.memory_format in map(type, (*call.args, *call.kwargs.values()))
    if has_format or operators.name_of(call) in _VIEW_OR_COPY or not known.views_or_copies.isdisjoint(tensors):
        known.views_or_copies.update(value for value in made if value.tensor and value.tensor.varies)
    may_have_grad = any(
        value in known.may_require_grad or value.tensor and value.tensor.requires_grad for value in tensors
    )
    if may_have_grad and not torch.is_grad_enabled():
        known.may_require_grad.update(made)
    for value in call.writes if known.views_or_copies else ():
        gains_history = value.tensor and not value.tensor.requires_grad and tensors[value].requires_grad
        if gains_history and any(known.memory(value) & known.memory(other) for other in known.views_or_copies):
            raise Unsupported(
                "it gives autograd history to a tensor that may or may not be a view", "Write to a clone."
            )


def _holds_tensors(result: Any) -> bool:
    return isinstance(result, tuple | list) and any(isinstance(item, torch.Tensor) for item in result)
