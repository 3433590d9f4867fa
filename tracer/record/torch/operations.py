"""One torch call turned into steps: a call if it computes, a check if Python looks at its answer."""

from __future__ import annotations

import functools
import operator
import sys
import types
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import readers
from tracer.objects.kinds import ABSENT
from tracer.record.frames import frames_between, is_own
from tracer.record.python.callers import call_from_its_line
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.record.torch import looks, settings
from tracer.record.torch.arguments import SIZE, Arguments
from tracer.record.torch.tensors import lazy_module
from tracer.trace import operators, runtime, undo
from tracer.trace.ir import Call, Value, Varies, map_values, values_in

# Whether these give a view depends on the types of their arguments, or on an equation, and never on sizes.
_COPIES_BY_ARGUMENT_TYPES = ("__getitem__", "einsum", torch_private.GROUPED_MM)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_VIEW_OR_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")


def run_operator(recorder: Recorder, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of torch's operators, and record it."""
    if type(target) is types.FunctionType and not recorder.tape.refusal and _may_call_out(recorder, target, args):
        return recorder.instrumented(target)(*args, **kwargs)
    return run(recorder, target, args, kwargs)


def _may_call_out(recorder: Recorder, function: types.FunctionType, args: tuple[Any, ...]) -> bool:
    """Whether an operator that is written in Python may reach a subclass's method, or a patch on `torch`."""
    if args and issubclass(type(args[0]), torch.Tensor) and type(args[0]) not in _PLAIN:
        return True
    namespace = recorder.heap.globals(vars(torch))
    called = {name: recorder.heap.read(namespace, readers.item, name, ABSENT) for name in _torch_functions_in(function)}
    return not all(torch_private.is_torch_function(each) and each.__name__ == name for name, each in called.items())


@functools.cache
def _torch_functions_in(function: types.FunctionType) -> list[str]:
    return [name for name in function.__code__.co_names if torch_private.is_variable_function(name)]


def run(recorder: Recorder, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, opaque: str = "") -> Any:
    """With `opaque`, which names it, the target is no operator, and is taken to have any effect."""
    tape = recorder.tape
    if tape.refusal:
        return target(*args, **kwargs)
    if overriding := _overriding(recorder, (*args, *kwargs.values())):
        if any(map(torch.nn.parameter.is_lazy, overriding)):
            tape.give_up(lazy_module())
        return _dispatch(recorder, target, overriding, args, kwargs)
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


def _overriding(recorder: Recorder, args: Any) -> list[torch.Tensor]:
    """The tensors whose own `__torch_function__` takes this call over, one of each class, subclasses first."""
    found: list[torch.Tensor] = []
    for arg in args:
        cls = type(arg)
        if cls is list or cls is tuple:
            candidates = [] if {*map(type, arg)} <= {int, float, torch.Tensor} else _overriding(recorder, arg)
        elif cls is torch.Tensor or cls is torch.nn.Parameter or not issubclass(cls, torch.Tensor):
            continue
        else:
            handler = recorder.lookup(cls, "__torch_function__")
            is_active = torch_private.torch_function_enabled() and not torch_private.is_default_handler(handler)
            candidates = [arg] if is_active else []
        for tensor in candidates:
            if not any(type(other) is type(tensor) for other in found):
                bases = (at for at, other in enumerate(found) if issubclass(type(tensor), type(other)))
                found.insert(next(bases, len(found)), tensor)
    return found


def _dispatch(recorder: Recorder, target: Any, overriding: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `__torch_function__` as torch would, so that its Python is recorded like any other."""
    if type(target) is types.FunctionType:  # It finds the overriding arguments itself.
        return recorder.instrumented(target)(*args, **kwargs)
    if target is getattr or target is setattr:
        descriptor = getattr(torch.Tensor, args[1])
        target, args = descriptor.__get__ if target is getattr else descriptor.__set__, (args[0], *args[2:])
    classes = tuple(map(type, overriding))
    for tensor in overriding:
        handler = recorder.call(getattr, tensor, "__torch_function__")
        result = recorder.call(handler, target, classes, args, *([kwargs] if kwargs else []))
        if result is not NotImplemented:
            return result
    recorder.refuse("no __torch_function__ takes one of its calls")
    raise TypeError(f"no implementation found for {target!r} on types that implement __torch_function__: {[*classes]}")


def _prepare(recorder: Recorder, target: Any, args: Any, kwargs: Any, opaque: str) -> tuple[Call, dict[Value, Any]]:
    """Before the real call: its step, and its tensors."""
    tape, tensors = recorder.tape, recorder.tensors
    # Only the legacy constructors take a `Size` for something else than a tuple.
    arguments = Arguments(recorder, keeps_sizes=isinstance(target, type) or target is torch.Tensor.new)
    call = Call(target, arguments.convert(args), arguments.convert(kwargs) if kwargs else {})
    if written := operators.written_arguments(target, call.args, call.kwargs):
        call.writes = tuple(value for value in values_in(written) if value.tensor)
    for value, tensor in arguments.tensors.items():
        value.has_own_methods |= any(hasattr(torch.Tensor, name) for name in readers.instance_dict(tensor))
        if type(tensor) not in _PLAIN:
            tensors.has_subclasses = value.has_own_methods = True
            if torch_private.overrides_dispatch(type(tensor)) and not looks.reads_metadata(call):
                call.eager = True
                if not torch_private.is_traceable_subclass(type(tensor)):
                    opaque = f"an operation on a {type(tensor).__name__}"
    call.eager |= bool(opaque)
    if call.eager:
        tensors.refuse_edited_attributes(arguments.tensors.values())
    if tape.is_trial and (call.eager or call.writes or operators.draws_random(call)):
        tape.before_effect()
    if opaque and not call.writes and not isinstance(target, torch_private.OPERATOR_TYPES):
        call.writes = tuple(arguments.tensors)
    if opaque and not isinstance(target, torch.jit.ScriptFunction) and not _is_declared(target):
        tape.unseen_python = opaque
    return call, arguments.tensors


def _is_declared(target: Any) -> bool:
    """Whether `target` is a custom operator whose kernels compute with their arguments and do nothing else."""
    is_custom = isinstance(target, torch_private.OPERATOR_TYPES) and not operators.is_operator(target)
    return is_custom and not torch_private.may_run_any_python(target)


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
    is_undoable = bool(call.writes) and _is_undoable(recorder, call, tensors)
    if isinstance(result, torch.Tensor):
        made = [_bind_tensor(recorder, call, result, inputs)]
    elif gives_tensors:
        made = _bind_sequence(recorder, call, result, inputs)
    elif result is None:
        made = []
        recorder.tape.add(call)
    else:
        raise Unsupported(f"it takes a {type(result).__name__} from a call that writes to a tensor")
    for value in made if may_share else ():
        recorder.tensors.share_memory(value, operators.may_alias(call))
    if may_share:
        _note_view_or_copy(recorder, call, made, tensors)
    unsure = recorder.symbols.unsure
    if (call.eager and not (operators.is_operator(call.target) or _is_declared(call.target))) or (
        unsure and not unsure.isdisjoint(inputs)
    ):
        unsure.update(() if _is_in_place(call) else made)
    recorder.has_written_a_weight |= any(_is_weight(recorder, value, tensors[value]) for value in call.writes)
    if _is_effect(recorder, call, made):
        recorder.tape.add_effect(call)
        if is_undoable:
            recorder.tape.undoable.add(call)
    if call.writes and operators.may_reshape(call):
        _after_reshaping(recorder, call, tensors)
    return result


def _is_surely_a_copy(call: Call, inputs: list[Value], tensors: dict[Value, Any], result: Any) -> bool:
    """For an operator that may give a view: whether it gave none, for a reason that holds on every replay."""
    if type(result) is not torch.Tensor or not operators.is_operator(call.target) or call.writes or call.eager:
        return False
    if not all(type(each) in _PLAIN and each.layout is torch.strided for each in (result, *tensors.values())):
        return False
    if any(torch_private.share_storage(result, tensor) for tensor in tensors.values()):
        return False
    is_fixed = all(value.tensor and not value.tensor.varies for value in inputs)
    return (
        is_fixed
        or operators.name_of(call) in _COPIES_BY_ARGUMENT_TYPES
        or all(t.dtype != result.dtype for t in tensors.values())
    )


def _is_in_place(call: Call) -> bool:
    """Whether a call gives back the tensor that it wrote to, and always will."""
    return call.returned in call.writes and not isinstance(call.target, torch.jit.ScriptFunction)


def _note_view_or_copy(recorder: Recorder, call: Call, made: list[Value], tensors: dict[Value, Any]) -> None:
    """At other strides, `reshape` gives a view where it gave a copy. A write then passes its history on to the base."""
    known = recorder.tensors
    if operators.name_of(call) in _VIEW_OR_COPY or not known.views_or_copies.isdisjoint(tensors):
        known.views_or_copies.update(value for value in made if value.tensor and value.tensor.varies)
    if not torch.is_grad_enabled() and any(value.tensor and value.tensor.requires_grad for value in tensors):
        known.may_require_grad.update(made)
    for value in known.views_or_copies.intersection(call.writes):
        if value.tensor and tensors[value].requires_grad and not value.tensor.requires_grad:
            raise Unsupported(
                "it gives autograd history to a tensor that may or may not be a view", "Write to a clone."
            )


def _holds_tensors(result: Any) -> bool:
    return isinstance(result, tuple | list) and any(isinstance(item, torch.Tensor) for item in result)


def _is_effect(recorder: Recorder, call: Call, made: list[Value]) -> bool:
    # Hooks on saved tensors are the user's Python, as in a checkpoint.
    is_hooked = recorder.tape.entry_settings["saved_tensor_hooks"]
    is_hooked = is_hooked and any(value.tensor and value.tensor.requires_grad for value in made)
    if recorder.context_variables and (is_hooked or (call.eager and recorder.tape.unseen_python)):
        raise Unsupported("it sets a context variable around a call that runs Python of its own")
    is_unknown = call.eager and not (_is_declared(call.target) and torch_private.is_composed(call.target))
    return is_hooked or is_unknown or any(map(recorder.tensors.is_outside, call.writes)) or operators.draws_random(call)


def _is_weight(recorder: Recorder, value: Value, tensor: torch.Tensor) -> bool:
    """Whether `tensor` has the memory of one whose casts autocast keeps."""
    known = recorder.tensors
    roots = [known.outside[root].thing for root in known.memory(value) if root in known.outside]
    with torch_private.NoTorchFunction():
        tensors = (root for root in (torch_private.base_of(tensor), *roots) if isinstance(root, torch.Tensor))
        return any(root.is_leaf and root.requires_grad for root in tensors)


def _is_undoable(recorder: Recorder, call: Call, tensors: dict[Value, Any]) -> bool:
    """Only a write to an argument is, since another thread could see one to the state."""
    tape, known = recorder.tape, recorder.tensors
    if call.eager or operators.draws_random(call) or settings.counts_saved_tensors(tape.entry_settings):
        return False
    roots = [known.outside[root] for value in call.writes for root in known.memory(value) if root in known.outside]
    if call.target is setattr and any(root.is_edited for root in roots):
        return False  # It must follow an edit such as `grad = None`, which waits for the commit point.
    are_arguments = all(root.source is not None and root.source.is_argument for root in roots)
    return are_arguments and all(undo.can_take_back(call, tensors[value]) for value in call.writes)


def _after_reshaping(recorder: Recorder, call: Call, tensors: dict[Value, Any]) -> None:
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


def _bind_tensor(recorder: Recorder, call: Call, tensor: torch.Tensor, inputs: list[Value]) -> Value:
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
    if before is not None:
        _note_same_object(recorder, call, before, frame)
    elif (
        varies
        and operators.may_return_an_argument(call)
        and inputs
        and inputs[0].tensor
        and inputs[0].tensor.dtype == tensor.dtype
    ):
        known.may_be_aliases.update((value, *inputs[:1]))
    recorder.last_call = (call, frame) if before is None else None
    if is_fixed and _hint(call) == "scaled_dot_product_attention" and not tape.effects:
        _fix_form(recorder, call, value, tensor)
    if varies and not operators.keeps_rank(call) and not looks.keeps_form(call):
        if call.eager and not _is_declared(call.target):
            recorder.symbols.unsure.add(value)
        else:
            tape.check(tape.read(getattr, value, "ndim"), tensor.ndim)
    return value


def _calling_frame(recorder: Recorder) -> int:
    frames = frames_between(sys._getframe(3), recorder.tape.outer_frame)
    return next((id(frame) for frame in frames if not is_own(frame.f_code.co_filename)), 0)


def _note_same_object(recorder: Recorder, call: Call, before: Value, frame: int) -> None:
    """The call gave back a tensor that the program already had, so all its names for that now mean the result."""
    known, value = recorder.tensors, call.result
    assert type(value) is Value
    if before in known.may_be_aliases:
        known.may_be_aliases.add(value)
    if _is_in_place(call) or (operators.always_returns_its_argument(call) and not call.eager):
        return
    # In `x.t().contiguous()` the program has no other name for it.
    last, last_frame = recorder.last_call or (call, None)
    is_chained = last_frame == frame and last.result is before and last.site[2:4] == call.site[2:4]
    if (
        is_chained
        and last.site.column == call.site.column
        and last.site != call.site
        and before not in known.may_be_aliases
    ):
        return
    recorder.tape.check(recorder.tape.read(operator.is_, value, before), True)


def _fix_form(recorder: Recorder, call: Call, value: Value, tensor: torch.Tensor) -> None:
    """Attention sums a growing cache away. With one check of its strides, the rest of a decoding step is fixed."""
    query = operators.argument(call.args, call.kwargs, 0, "query")
    if not query.tensor.varies and call.site[2:4] not in recorder.heap.history.failed_checks:
        assert value.tensor
        value.tensor = value.tensor._replace(varies=Varies.NEVER, size_names=())
        recorder.tape.check(recorder.tape.read(runtime.has_form, value, tuple(tensor.shape), tensor.stride()), True)


def _bind_sequence(recorder: Recorder, call: Call, result: Any, inputs: list[Value]) -> list[Value]:
    tape, known, varies = recorder.tape, recorder.tensors, _varies(call, inputs)
    if not all(item is None or isinstance(item, torch.Tensor) for item in result):
        raise Unsupported(f"{_hint(call)} returns tensors among other things")
    earlier = [None if item is None else known.known(item) for item in result]
    values = call.result = tuple(None if item is None else known.bind(item, _hint(call), varies) for item in result)
    made = [value for value in values if value]
    if varies and known.nested.isdisjoint(inputs):
        known.infer(call)
    if varies and type(result) in (tuple, list) and not call.writes and not looks.has_fixed_count(recorder, call):
        parts = call.result = Value("parts")
        tape.add(call)
        tape.check(tape.read(len, parts), len(result))
        tape.add(Call(runtime.literal, (parts,), result=values), may_raise=False)
    else:
        tape.add(call)
    for before, value in zip(earlier, values, strict=True):
        if before and varies and before not in call.writes:
            tape.check(tape.read(operator.is_, value, before), True)
    recorder.last_call = None
    return made
