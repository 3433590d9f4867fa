"""What runs in place of a callee while a call is recorded."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.objects.sources import ROOT_MODULE
from tracer.record.frames import is_own_function
from tracer.record.python import (
    arrays,
    attributes,
    caches,
    contents,
    functions,
    handlers,
    hooks,
    iterables,
    mappings,
    polyfills,
    templates,
    trees,
)
from tracer.record.python.assembler import UnknownCode
from tracer.record.python.handlers import BY_FUNCTION, BY_OWNER, BY_TYPE, handles
from tracer.record.python.instrument import Instrumenter
from tracer.record.recorder import Recorder, Unobserved
from tracer.record.tape import Scope
from tracer.record.torch import functions as torch_functions
from tracer.record.torch import opaque

__all__ = ["caches", "iterables", "mappings", "resolve", "templates", "trees"]  # Importing these lists their handlers.

_instrumenter = Instrumenter(hooks, calls_only=False)
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def resolve(recorder: Recorder, callee: Any) -> Any:
    """A callable that does what `callee` does and records it. For an effect, `callee` itself, after a refusal."""
    cls = type(callee)
    if cls is types.FunctionType:
        recorder.temporary = None
    if known := recorder.resolved.get(id(callee)):
        return known
    if cls is types.FunctionType:
        return _handled(recorder, callee) or _function(recorder, callee)
    if cls is types.MethodType:
        function, owner = (attributes.named_field(recorder, callee, cls, name) for name in ("__func__", "__self__"))
        if opaque.is_function_apply(callee):
            _keep_identity(recorder, function)
            return functools.partial(opaque.apply_function, recorder, callee)
        if type(function) is types.BuiltinFunctionType and kinds.is_c_enumeration(type(owner)):
            return functools.partial(functions.look_and_call, recorder, callee)
        return types.MethodType(resolve(recorder, function), owner)
    if cls is Unobserved:
        return callee.function
    if handled := _handled(recorder, callee):
        return handled
    if cls in kinds.C_FUNCTIONS and kinds.is_bound(callee):
        return _bound_c_function(recorder, callee)
    if cls in kinds.C_FUNCTIONS or cls in kinds.C_METHODS:
        handlers.refuse(recorder, callee)
        return callee
    method = recorder.lookup(cls, "__call__")
    if method is ABSENT:
        return callee
    call = resolve(recorder, attributes.bind(recorder, method, callee, cls))
    return functools.partial(_call_module, recorder, callee, call) if issubclass(cls, torch.nn.Module) else call


def _handled(recorder: Recorder, callee: Any) -> Any:
    entry = BY_FUNCTION.get(id(callee))
    handler: Any = entry[1].__call__ if entry else torch_functions.handler_for(callee)
    if handler is None and arrays.is_pure_numpy(callee):
        handler = arrays.call_numpy
    if handler is None and type(callee) in kinds.C_METHODS:
        handler = BY_OWNER.get(callee.__objclass__)
    if handler is None:
        by_type = BY_TYPE.get(type(callee))
        return functools.partial(by_type.__call__, recorder, callee) if by_type else None
    handled = functools.partial(handler, recorder, callee)
    if _keep_identity(recorder, callee) or entry:  # Then it stays alive, so its id stays its own.
        recorder.resolved[id(callee)] = handled
    return handled


def _keep_identity(recorder: Recorder, callee: Any) -> bool:
    """For a callee that is followed as what it is, rather than by its code. Tells whether the heap knows it."""
    seen = recorder.heap.seen.get(id(callee))
    if seen and seen.source:
        recorder.heap.keep_identity(callee, "")
    return seen is not None


def _bound_c_function(recorder: Recorder, callee: Any) -> Any:
    """A method of a class written in C is handled as its descriptor, with the object for a first argument."""
    owner = attributes.named_field(recorder, callee, type(callee).__mro__[-2], "__self__")
    if type(callee) is types.BuiltinFunctionType and opaque.is_function_apply(callee):
        return functools.partial(opaque.apply_function, recorder, callee)
    is_class = issubclass(type(owner), type)
    for base in (*type(owner).__mro__, *(owner.__mro__ if is_class else ())):
        descriptor: Any = base.__dict__.get(callee.__name__)
        if type(descriptor) is types.ClassMethodDescriptorType:
            is_found = is_class and issubclass(owner, base) and descriptor.__get__(None, owner) == callee
        else:
            is_found = (
                type(descriptor) in kinds.C_METHODS
                and issubclass(type(owner), base)
                and descriptor.__get__(owner, type(owner)) == callee
            )
        if is_found and (handled := _handled(recorder, descriptor)):
            return lambda *args, **kwargs: handled(owner, *args, **kwargs)  # `owner` may be a placeholder.
    handlers.refuse(recorder, callee)
    return callee


def _function(recorder: Recorder, function: types.FunctionType) -> Any:
    options = function.__dict__
    if "__recorded_as__" in options and is_own_function(function):  # `functools.wraps` copies the mark.
        _keep_identity(recorder, function)
        return resolve(recorder, options["__recorded_as__"])
    if torch_private.hidden_from_dynamo(function):
        attributes.named_field(recorder, function, types.FunctionType, "__code__")
        return resolve(recorder, attributes.load(recorder, function, "__wrapped__"))
    if torch_private.is_made_by_dynamo(function) or options.get("__eager__"):
        recorder.refuse(
            f"it calls {recorder.tape.library_call() or function.__name__}, which is compiled or marked to run eagerly",
            "Nothing is needed.",
        )
        return function
    return instrumented(recorder, function)


def instrumented(recorder: Recorder, function: types.FunctionType) -> Any:
    """The twin of a function, with all that Python binds on a call of it guarded."""
    try:
        if function.__code__.co_flags & _ASYNCHRONOUS:
            raise UnknownCode("it is asynchronous")
        twin = _instrumenter.twin(function)
    except UnknownCode as reason:
        recorder.refuse(f"it calls {function.__qualname__}, which cannot be followed: {reason}")
        return function
    heap = recorder.heap
    heap.globals(function.__globals__).is_known |= function.__globals__ is vars(polyfills)
    seen = heap.seen.get(id(function))
    if seen is None or seen.source is None:
        return twin
    code = attributes.named_field(recorder, function, types.FunctionType, "__code__")
    if not seen.is_fixed:
        attributes.named_field(recorder, function, types.FunctionType, "__globals__")
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            heap.pin(defaults := attributes.named_field(recorder, function, types.FunctionType, name))
            contents.read_whole(recorder, defaults)
    for at, name in enumerate(code.co_freevars):
        cell = heap.read(seen, readers.cell_at, at, label=name)
        if name == "__class__" and not seen.is_fixed:  # `super()` reads it in C.
            heap.read(heap.seen[id(cell)], readers.cell_contents)
    if seen.is_fixed and not function.__kwdefaults__:  # The call may edit those.
        recorder.resolved[id(function)] = twin
    return twin


def _call_module(recorder: Recorder, module: torch.nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Steps are filed under the module that made them, and a result that the source does not name is named after it."""
    tape, seen, cls = recorder.tape, recorder.heap.seen.get(id(module)), type(module)
    path = seen.source.dotted() if seen and seen.source else cls.__name__
    if path == ROOT_MODULE and seen and str(seen.source) == ROOT_MODULE:  # A submodule may have the same name.
        path = ""
    is_layer = cls.__module__.startswith("torch.nn.") and len(tape.scopes) > 1
    tape.scopes.append(Scope(path, tape.scopes[-1].owner if is_layer else path))
    try:
        result = call(*args, **kwargs)
    finally:
        tape.scopes.pop()
    value = recorder.tensors.known(result) if issubclass(type(result), torch.Tensor) else None
    last = recorder.last_call
    if path and last and last.result is value and value and not value.is_named and last.site.module == path:
        *outer, name = path.split(".")
        value.hint = f"{outer[-1]}_{name}" if outer and name.isdigit() else name
    return result


@handles(types.FunctionType.__call__, types.MethodType.__call__, types.BuiltinFunctionType.__call__, keywords=None)
def _call_by_name(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or type(args[0]) not in (types.FunctionType, types.MethodType, *kinds.C_FUNCTIONS):
        return handlers.refuse_call(recorder, function, *args, **kwargs)
    return recorder.call(*args, **kwargs)
