"""Which C functions a trace may leave out, because their results follow from what is guarded."""

from __future__ import annotations

import collections
import contextvars
import enum
import re
import sys
import threading
import types
from typing import Any

import torch

from tracer import torch_private
from tracer.pytree.constants import CONSTANT_TYPES
from tracer.record.refusal import Refusal


class Effect(enum.Enum):
    NONE = enum.auto()
    TORCH = enum.auto()  # The mode sees it, or else `torch_effect` says what it does.
    PICKS_ATTRIBUTE = enum.auto()  # By a name that is its second argument.
    READS_ATTRIBUTES = enum.auto()  # All those of its first argument.
    READS_OWNER = enum.auto()  # All the attributes of the object that it is bound to.
    READS_IDENTITY = enum.auto()
    READS_CONTEXT = enum.auto()
    READS_SETTING = enum.auto()  # It takes no arguments, and can be asked again in a guard.
    CHANGES_SETTING = enum.auto()
    WARNS = enum.auto()
    UNKNOWN = enum.auto()


_PURE_MODULES = frozenset(
    """
    builtins math cmath _operator itertools _functools _collections _abc _sre _weakref _heapq _bisect _struct _json
    _string unicodedata _typing binascii _codecs _statistics
    """.split()
)
_BY_NAME = {
    **dict.fromkeys(("getattr", "hasattr", "setattr", "delattr"), Effect.PICKS_ATTRIBUTE),
    **dict.fromkeys(("vars", "dir"), Effect.READS_ATTRIBUTES),
    **dict.fromkeys(("id", "is_", "is_not"), Effect.READS_IDENTITY),
    **dict.fromkeys(["print", "input", "open", "eval", "exec", "compile", "globals", "breakpoint"], Effect.UNKNOWN),
    **dict.fromkeys(("__import__", "__build_class__"), Effect.UNKNOWN),
}
_ELSEWHERE = {
    **dict.fromkeys(("sys.exc_info", "sys.exception", "sys.intern", "posix.fspath"), Effect.NONE),
    **dict.fromkeys(("_thread.allocate_lock", "sys.getfilesystemencoding"), Effect.NONE),
    **dict.fromkeys(("_thread.get_ident", "posix.getpid", "sys.getrecursionlimit"), Effect.READS_SETTING),
    "_warnings.warn": Effect.WARNS,
}
_PURE_OWNERS = (
    *CONSTANT_TYPES,
    *(list, tuple, dict, set, frozenset, bytearray, slice, collections.deque, re.Match, BaseException, property),
    *(types.MappingProxyType, types.GeneratorType, types.CodeType, type({}.keys()), type({}.items())),
    *(type(threading.Lock()), type(threading.RLock())),
)
_NUMPY_IO = ("fromfile", "tofile", "dump")
_GETTER = re.compile(r"_?(cuda_|xpu_|mps_|accelerator_)?(is|get|has|are)[_A-Z]")


def effect_of(function: Any) -> Effect:
    name, owner = function.__name__, function.__self__
    module = function.__module__ or ""
    if module.startswith("torch") or issubclass(type(owner), torch.Tensor):
        return Effect.TORCH
    if type(owner) is types.ModuleType:
        module = owner.__name__
        if module in _PURE_MODULES:
            return _BY_NAME.get(name, Effect.NONE)
        return _numpy_effect(module, name) or _ELSEWHERE.get(f"{module}.{name}", Effect.UNKNOWN)
    if name in ("__reduce_ex__", "__reduce__", "__getstate__", "__dir__"):
        return Effect.READS_OWNER
    cls = owner if issubclass(type(owner), type) else type(owner)
    if cls is contextvars.ContextVar:
        return Effect.READS_CONTEXT
    if owner is None:
        return Effect.NONE if name == "maketrans" else Effect.TORCH if _is_torch_static(function) else Effect.UNKNOWN
    if issubclass(cls, _PURE_OWNERS) or (name in _TYPE_METHODS and cls is owner) or name in _OBJECT_METHODS:
        return Effect.NONE
    home = cls.__module__
    return Effect.TORCH if home.startswith("torch") else _numpy_effect(home, name) or Effect.UNKNOWN


_TYPE_METHODS = ("mro", "__instancecheck__", "__subclasscheck__", "__subclasshook__", "__init_subclass__")
_OBJECT_METHODS = ("__new__", "__format__", "__class_getitem__")


def _is_torch_static(function: Any) -> bool:
    return torch_private.is_torch_function(function) or hasattr(torch_private.TensorBase, function.__name__)


def _numpy_effect(module: str, name: str) -> Effect | None:
    is_numpy = module.partition(".")[0] == "numpy" and "numpy" in sys.modules
    return Effect.NONE if is_numpy and "random" not in module and name not in _NUMPY_IO else None


def torch_effect(function: Any, caller: types.CodeType) -> Effect:
    """The effect of one of torch's own C functions that did not pass through the mode."""
    name = function.__name__
    if name in torch_private.HARMLESS:
        return Effect.NONE
    if name.startswith(torch_private.SETTERS):
        return Effect.CHANGES_SETTING
    if caller.co_filename.startswith(torch_private.PLUMBING):
        if name in torch_private.MODE_STACK_EDITS:
            return Effect.NONE
        if name in ("__enter__", "__exit__"):
            return Effect.CHANGES_SETTING
    is_method = issubclass(type(function.__self__), torch.Tensor | torch.Generator)
    return Effect.READS_SETTING if _GETTER.match(name) and not is_method else Effect.UNKNOWN


def refusal_for(function: Any) -> Refusal:
    owner = function.__self__
    home = owner.__name__ if isinstance(owner, types.ModuleType | type) else function.__module__ or type(owner).__name__
    name = f"{home}.{function.__name__}".removeprefix("builtins.").removeprefix("NoneType.").lstrip("_")
    return Refusal(f"it calls {name}, whose effect or result a replay would lose")


def refuse_if_impure(function: Any) -> None:
    """For a callable that C code will call, which raises no profile event."""
    if type(function) is types.BuiltinFunctionType and effect_of(function) is Effect.UNKNOWN:
        raise refusal_for(function)
