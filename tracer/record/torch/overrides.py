"""Torch calls that reach the program's own Python: a subclass's, or a patch on `torch`."""

from __future__ import annotations

import functools
import types
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tracer import torch_private
from tracer.objects import readers
from tracer.objects.kinds import ABSENT
from tracer.record.recorder import Recorder
from tracer.record.torch.tensors import PLAIN_TENSORS

_CONSTRUCTORS = (torch.Tensor.as_subclass, torch.as_tensor, *torch_private.MAKE_SUBCLASS)
_FROM_DATA = (torch.tensor, torch.Tensor.new_tensor)


def is_constructor(target: Any) -> bool:
    """Whether `target` makes a tensor without asking any `__torch_function__`, which is how a subclass is unwrapped."""
    return isinstance(target, type) or any(target is each for each in _CONSTRUCTORS)


def overriding(recorder: Recorder, args: Any) -> list[torch.Tensor]:
    """The tensors whose own `__torch_function__` takes this call over, one of each class, subclasses first."""
    found: list[torch.Tensor] = []
    for arg in args:
        cls = type(arg)
        if cls is list or cls is tuple:
            candidates = [] if {*map(type, arg)} <= {int, float, torch.Tensor} else overriding(recorder, arg)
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


def dispatch(recorder: Recorder, target: Any, overriding: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `__torch_function__` as torch would, so that its Python is recorded like any other."""
    if type(target) is types.FunctionType:  # It finds the overriding arguments itself.
        return recorder.instrumented(target)(*args, **kwargs)
    if any(target is each for each in _FROM_DATA):
        recorder.refuse(f"it copies a {type(overriding[0]).__name__} as data, which torch asks for its elements")
        return target(*args, **kwargs)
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


def may_call_out(recorder: Recorder, function: Any, args: tuple[Any, ...]) -> bool:
    """Whether an operator that is written in Python may reach a subclass's method, or a patch on torch."""
    if type(function) is not types.FunctionType:
        return False
    if args and issubclass(type(args[0]), torch.Tensor) and type(args[0]) not in PLAIN_TENSORS:
        return True
    heap, reach = recorder.heap, _reach_of(function)
    found = [(name, recorder.lookup(torch.Tensor, name)) for name in reach.methods]
    for namespace, names in ((vars(torch), reach.of_torch), (function.__globals__, reach.of_module)):
        found += [(name, heap.read(heap.globals(namespace), readers.item, name, ABSENT)) for name in names]
    return not all(_is_torchs_own(member, name) for name, member in found)


class _Reach(NamedTuple):
    """The names of the operators that a function of torch's may call, itself or through its helpers."""

    of_torch: list[str]
    of_module: list[str]
    methods: list[str]


@functools.cache
def _reach_of(function: types.FunctionType) -> _Reach:
    module, names = function.__globals__, list(function.__code__.co_names)
    for name in names:
        if type(helper := module.get(name)) is types.FunctionType and helper.__globals__ is module:
            names += [each for each in dict.fromkeys(helper.__code__.co_names) if each not in names]
    public = [name for name in names if not name.startswith(("_", "has_torch_function", "handle_torch_function"))]
    return _Reach(
        [name for name in names if torch_private.is_variable_function(name)],
        [name for name in public if module is vars(F) and callable(module.get(name)) and name.islower()],
        [name for name in public if type(vars(torch_private.TensorBase).get(name)) is types.MethodDescriptorType],
    )


def _is_torchs_own(member: Any, name: str) -> bool:
    return torch_private.is_torch_function(member) and member.__name__.replace("_", "") == name.replace("_", "")
