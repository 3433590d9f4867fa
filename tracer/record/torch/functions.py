"""Torch's functions that are no operators: settings, constructors, context managers and opaque calls."""

from __future__ import annotations

import re
import sys
import types
from typing import Any

import torch
from torch.autograd.profiler import record_function

from tracer import torch_private
from tracer.objects import kinds
from tracer.record.frames import calling_frame, is_library
from tracer.record.python import contents, text
from tracer.record.python.handlers import BY_TYPE, handles, methods, refuse_call, refuse_finaliser
from tracer.record.recorder import Recorder
from tracer.record.torch import effects, opaque, operations
from tracer.trace import operators

_GETTER = re.compile(r"_?(cuda_|xpu_|mps_|accelerator_|jit_)?(is|get|has|are|len|peek|meta_in|current)[_A-Z]")
_DEPTH_CHANGES = {"__enter__": 1, "__exit__": -1, "autocast_increment_nesting": 1, "autocast_decrement_nesting": -1}
_LEGACY_TYPES = [
    getattr(torch, f"{name}Tensor") for name in "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()
]


def handler_for(function: Any) -> Any:
    """The handler of a function of torch's that is not listed by name, if it has one."""
    if operators.is_operator(function):
        return operations.run_operator
    if type(function) is types.FunctionType:
        return (
            opaque.checkpoint
            if function is _checkpoint()
            else _leave_out
            if torch_private.is_dynamo_bookkeeping(function)
            else None
        )
    if isinstance(function, torch_private.OPERATOR_TYPES):
        return _call_custom_operator
    if type(function) is types.BuiltinFunctionType and torch_private.is_torch_function(function):
        name = function.__name__
        if name.startswith(torch_private.SETTERS) or name in torch_private.AUTOCAST_BOOKKEEPING:
            return _switch
        return _read_setting if _GETTER.match(name) and name not in torch_private.UNSTEADY_GETTERS else None
    return None


def _leave_out(recorder: Recorder, function: Any, *args: Any) -> Any:
    return function(*args)


def _checkpoint() -> Any:
    return getattr(sys.modules.get("torch.utils.checkpoint"), "checkpoint", None)


def _read_setting(recorder: Recorder, getter: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not all(map(kinds.is_constant, args)):
        if any(issubclass(type(arg), torch.Tensor) for arg in args) and len(args) == 1 and not kwargs:
            return operations.run_operator(recorder, getter, *args)
        return refuse_call(recorder, getter, *args, **kwargs)
    contents.look_at(recorder, args)
    try:
        answer = getter(*args)
    except RuntimeError:
        # On a machine without the device that torch was built for, asking about it fails every time.
        if torch.accelerator.is_available():
            recorder.refuse(f"{getter.__name__} raises RuntimeError")
        raise
    if not (kinds.is_constant_nest(tuple(answer) if type(answer) is list else answer) or kinds.is_definition(answer)):
        recorder.refuse(f"it takes a {type(answer).__name__} from torch's state")
    recorder.getters.setdefault((getter, args), answer if type(answer) is not list else list(answer))
    return answer


@handles(
    *torch_private.SWITCHES,
    *(getattr(each, "__func__", each) for each in methods(torch_private.SWITCHES, "__enter__ __exit__")),
)
def _switch(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each step runs under the settings that were in force for it. They must be as they were by the end."""
    if recorder.tape.is_trial:
        recorder.tape.before_effect()
    if type(function) is types.BuiltinFunctionType and function.__name__ not in ("__enter__", "__exit__"):
        contents.look_at(recorder, *args, *kwargs.values())  # A `finally` block may read no dict of the call's own.
        if "autocast" in function.__name__ and not is_library(calling_frame().f_code.co_filename):
            recorder.refuse(f"it calls torch.{function.__name__}", "Use a `with torch.autocast(...)` block.")
        if "_sdp_" in function.__name__:  # To set one as it is changes nothing today, but might on another call.
            recorder.getters.setdefault((torch_private.attention_switches, ()), None)
        # It is still on, so it was turned on without a block, and would keep its casts.
        if function is torch.clear_autocast_cache and recorder.tape.entry_settings["autocast"]:
            recorder.refuse("it empties the cache of an autocast that outlasts it", "Call it in a `with` block.")
    _count_blocks(recorder, getattr(function, "__name__", ""))
    recorder.has_switched = recorder.tape.settings_changed = True
    return function(*args, **kwargs)


def _count_blocks(recorder: Recorder, name: str) -> None:
    """A replay enters and leaves no block for its caller, even one that seems to change nothing."""
    change = _DEPTH_CHANGES.get(name, 0)
    recorder.open_blocks += change
    if recorder.open_blocks < 0:
        recorder.refuse("it ends a `with` block of torch's that began before it", "Nothing is needed.")
    if change and name.startswith("autocast"):
        recorder.tape.autocast_blocks.change_depth(change)


@handles(*_LEGACY_TYPES, torch.Tensor, torch.autograd.Variable, torch.from_numpy, keywords=None)
@handles(torch.Tensor.as_subclass, *torch_private.MAKE_SUBCLASS, keywords=None)
def _construct(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    for cls in args[:2]:
        refuse_finaliser(recorder, cls)
    return operations.run(recorder, function, args, kwargs)


def _call_custom_operator(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its schema says what it writes, but nothing says what else its kernel does."""
    name = torch_private.operator_name(function)
    if name.startswith(("c10d", "_c10d", "aten.", "prim", "profiler")) or torch_private.may_return_none(function):
        return refuse_call(recorder, function, *args, **kwargs)
    return operations.run(recorder, function, args, kwargs, opaque=f"the operator {name}")


@handles(torch_private.CustomOpDef, table=BY_TYPE, keywords=None)
def _call_custom_op(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call_custom_operator(
        recorder, recorder.call(getattr, function, torch_private.OVERLOAD_OF_CUSTOM_OP), *args, **kwargs
    )


@handles(torch.jit.ScriptFunction, table=BY_TYPE, keywords=None)
def _call_script(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    takes_containers = any(isinstance(arg, list | dict) for arg in (*args, *kwargs.values()))
    if takes_containers or effects.script_reaches_out(function) or torch_private.may_return_none(function):
        return refuse_call(recorder, function, *args, **kwargs)
    recorder.heap.keep_identity(function, function.name)
    return operations.run(recorder, function, args, kwargs, opaque=function.name)


@handles(*methods(record_function, "__enter__ __exit__"))
def _mark_for_profiler(recorder: Recorder, function: Any, marker: Any, *args: Any) -> Any:
    if torch_private.is_profiling():
        recorder.refuse("it marks a range for a running profiler", "Nothing is needed: it is replayed outside.")
    recorder.heap.watch(torch_private.is_profiling, (), False)
    return function(marker, *args)


@handles(torch.Tensor.__repr__, takes=1)
@handles(torch.Tensor.__format__, takes=2)
def _word_tensor(recorder: Recorder, function: Any, tensor: torch.Tensor, *spec: Any) -> Any:
    return text.words(recorder, function, tensor, *spec)


@handles(torch_private.group_by_device_and_dtype, takes=2)
def _group_tensors(recorder: Recorder, function: Any, rows: Any, with_indices: Any) -> Any:
    rows = [contents.items_of(recorder, row) for row in contents.items_of(recorder, rows)]
    for tensor in (item for row in rows for item in row if item is not None):
        recorder.call(getattr, tensor, "dtype")  # Which guards its device too.
    return function(rows, with_indices)


@handles(torch.Tensor.__hash__, takes=1)
def _hash_tensor(recorder: Recorder, function: Any, tensor: torch.Tensor) -> Any:
    return recorder.call(id, tensor)


@handles(*torch_private.TENSOR_LOOKS, takes=(1, 2))
def _look_at_tensor(recorder: Recorder, function: Any, *args: Any) -> Any:
    return operations.run(recorder, function, args, {})
