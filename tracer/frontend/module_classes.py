"""The class of a module's wrapper: a subclass of the original's, which stands for it wherever it can."""

from __future__ import annotations

import abc
import copyreg
import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tracer import torch_private
from tracer.objects.kinds import find_member
from tracer.pytree import layout

# Members for the classes of modules' wrappers, by the original's class. `tracer.hf` adds those for `generate`.
extra_members: list[Callable[[type], dict[str, Any]]] = []

# DataParallel edits each replica's attributes, and a GraphModule writes code for the exact class of `self`. The others
# keep `self` in the dict that both objects share.
_FOR_THE_ORIGINAL = (torch_private.REPLICATE, "recompile", "compile", torch_private.ADD_LOAD_HOOK)
_classes: weakref.WeakValueDictionary[tuple[int, type], type] = weakref.WeakValueDictionary()


def by_identity(method: Any) -> Any:
    """Tells the recorder that a comparison or hash depends on nothing that can change."""
    method.__by_identity__ = True
    return method


class _WithState(torch.nn.Module):
    """Gives the wrappers of all classes one memory layout, so that a wrapper's class can change."""

    __slots__ = ("_wrapper_state",)


def _members_for_the_original(original: type) -> dict[str, Any]:
    """What a wrapper must not inherit, as it would then act on the wrong one of the two objects."""
    names = [name for name in _FOR_THE_ORIGINAL if hasattr(original, name)]
    names += ["__eq__", "__hash__"] if original.__eq__ is not object.__eq__ else []
    members: dict[str, Any] = {name: on_the_original(name, is_binary=name == "__eq__") for name in names}
    if hasattr(original, "__del__"):
        members["__del__"] = lambda wrapper: None
    if found := layout.layout_of(original):
        members |= {name: _slot_of_the_original(name) for name, _, key in found.slots if key == name}
    return members


def _slot_of_the_original(name: str) -> property:
    return property(
        lambda wrapper: getattr(wrapper.__wrapped__, name),
        lambda wrapper, value: setattr(wrapper.__wrapped__, name, value),
        lambda wrapper: delattr(wrapper.__wrapped__, name),
    )


def on_the_original(name: str, *, is_binary: bool = False) -> Callable[..., Any]:
    def method(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_binary and hasattr(type(args[0]), "_wrapper_target"):
            args = (args[0]._wrapper_target, *args[1:])
        result = getattr(wrapper._wrapper_target, name)(*args, **kwargs)
        return wrapper if result is wrapper._wrapper_target else result

    return method


def call_with_signature(original: type, mixin: type) -> dict[str, Any]:
    """Libraries choose which keywords to pass by the signature of `__call__`."""
    theirs, ours = find_member(original, "__call__"), find_member(mixin, "__call__")
    if type(theirs) is not types.FunctionType or theirs is torch.nn.Module.__call__:
        return {}
    call = types.FunctionType(ours.__code__, ours.__globals__)
    vars(call).update(vars(ours), __wrapped__=theirs)
    return {"__call__": call}


@functools.cache
def _metaclass_for(meta: type) -> type:
    """`type(wrapper)` stands for the original's class: in tables such as quantisation's, and for what is set on it."""

    def __new__(_: type, name: str, bases: tuple[type, ...], members: dict[str, Any], **options: Any) -> type:
        """A class that the program derives from a wrapper's is derived from the original's."""
        plain = tuple(base.__bases__[-1] if isinstance(base, made) else base for base in bases)
        return meta(name, plain, members, **options)

    def __call__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        """Code that makes another of `type(module)`, as slicing a Sequential does, gets a plain one."""
        return cls.__bases__[-1](*args, **kwargs)

    def __setattr__(cls: type, name: str, value: Any) -> None:
        is_own = name in ("__abstractmethods__", "_abc_impl")
        type.__setattr__(cls, name, value) if is_own else setattr(cls.__bases__[-1], name, value)

    def __delattr__(cls: type, name: str) -> None:
        delattr(cls.__bases__[-1], name)

    @by_identity
    def __eq__(cls: type, other: object) -> bool:
        return cls is other or cls.__bases__[-1] is other

    @by_identity
    def __hash__(cls: type) -> int:
        return hash(cls.__bases__[-1])

    methods = (__new__, __call__, __setattr__, __delattr__, __eq__, __hash__)
    signature = property(lambda cls: inspect.signature(cls.__bases__[-1]))
    made = type(meta.__name__, (meta,), {"__signature__": signature, **{each.__name__: each for each in methods}})
    copyreg.pickle(made, _reduce_to_original)
    return made


def _reduce_to_original(cls: Any) -> Any:
    return operator.getitem, (cls.__bases__[-1:], 0)


def class_for(original: type, mixin: type) -> type:
    """It has the original's name, by which `save_pretrained` and `pipeline` know an architecture."""
    cls = _classes.get((id(original), mixin))
    if cls is None:
        has_slots = original.__basicsize__ != torch.nn.Module.__basicsize__
        members: dict[str, Any] = {
            "__slots__": ("_wrapper_state",) * has_slots,
            "__module__": original.__module__,
            "__qualname__": original.__qualname__,
            "__doc__": original.__doc__,
        }
        for extra in extra_members:
            members |= extra(original)
        bases = (mixin, original) if has_slots else (mixin, _WithState, original)
        members |= _members_for_the_original(original) | call_with_signature(original, mixin)
        # Past the program's own metaclass, which might register it as a new model.
        make = abc.ABCMeta.__new__ if isinstance(original, abc.ABCMeta) else type.__new__
        cls = _classes[id(original), mixin] = make(_metaclass_for(type(original)), original.__name__, bases, members)
    return cls
