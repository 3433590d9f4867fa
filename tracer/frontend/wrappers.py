"""What `jit` returns: a wrapper for a function or method, or a module that shares the original's attributes."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import weakref
from typing import Any

import torch
from torch.compiler import is_compiling

from tracer import backends
from tracer.frontend.cache import Cache, Family
from tracer.frontend.entry import Stop
from tracer.record.kinds import Wrapper
from tracer.record.recording import Forward


def wrap(target: Any, backend: backends.Backend, strict: bool) -> Any:
    return wrap_into(Family(backend, strict), target)


def wrap_into(family: Family, target: Any) -> Any:
    if isinstance(target, JitModule | JitFunction):
        target = target.__wrapped__
    if not isinstance(target, torch.nn.Module):
        return JitFunction(target, family)
    wrapper: JitModule = object.__new__(_class_for(type(target)))
    name = type(target).__name__
    forward = JitFunction(Forward(target), family, name)
    caches = _ModuleCaches(target, Cache(target, name, family), forward)
    object.__setattr__(wrapper, "__dict__", vars(target))
    object.__setattr__(wrapper, "_jit", caches)
    return wrapper


def family_of(wrapper: Any) -> Family:
    wrapper = wrapper.__func__ if isinstance(wrapper, types.MethodType) else wrapper
    if isinstance(wrapper, JitModule):
        return wrapper._jit.call.family
    if isinstance(wrapper, Cache):
        return wrapper.family
    raise TypeError(f"expected what tracer.jit returned, not a {type(wrapper).__name__}. Pass the wrapper itself.")


class JitFunction(Cache):
    def __init__(self, function: Any, family: Family, name: str | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        name = name or getattr(function, "__name__", None) or type(function).__name__
        super().__init__(function, name.strip("<>").replace("lambda", "anonymous"), family)
        self._by_module: dict[int, JitFunction] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not hasattr(type(self.__wrapped__), "__get__"):
            return self
        if not isinstance(instance, torch.nn.Module):
            return types.MethodType(self, instance)
        # Modules count by identity, so each gets a cache, and a limit, of its own.
        own = self._by_module.get(id(instance))
        if own is None:
            own = self._by_module[id(instance)] = JitFunction(self.__wrapped__, self.family)
            weakref.finalize(instance, _forget, weakref.ref(self), id(instance)).atexit = False
        return types.MethodType(own, instance)

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` reads it off `forward`."""
        return inspect.unwrap(self).__code__

    def __reduce__(self) -> Any:
        home: Any = sys.modules.get(getattr(self, "__module__", ""))
        for part in getattr(self, "__qualname__", "").split("."):
            home = getattr(home, part, None)
        if home is self:  # As a decorator, it took the function's name.
            return self.__qualname__  # type: ignore[attr-defined]
        return wrap, (self.__wrapped__, self.family.backend, self.family.strict)

    def __repr__(self) -> str:
        return f"<jitted {self.name}>"


def _forget(function: weakref.ref[JitFunction], key: int) -> None:
    if (alive := function()) is not None:
        alive._by_module.pop(key, None)


class _ModuleCaches(Wrapper):
    def __init__(self, module: torch.nn.Module, call: Cache, forward: Any) -> None:
        self.__wrapped__, self.call = module, call
        self.jitted_forward = forward
        self.replaced_forward: Any = None
        self.parts: dict[Any, Any] = {}  # Jitted submodules for `generate`, by their role.


class _JittedForward:
    """The wrapper's own `forward`. On the class it is the original's, whose signature libraries read."""

    def __get__(self, wrapper: JitModule | None, cls: Any) -> Any:
        if wrapper is None:
            return self if cls is JitModule else super(JitModule, cls).forward  # type: ignore[misc]
        caches = wrapper._jit
        if caches.replaced_forward is not None:
            return caches.replaced_forward
        return caches.__wrapped__.forward if is_compiling() else caches.jitted_forward

    def __set__(self, wrapper: JitModule, replacement: Any) -> None:
        # Accelerate and others wrap `forward` and store the result. In the shared dict, it would call itself.
        wrapper._jit.replaced_forward = None if replacement is wrapper._jit.jitted_forward else replacement

    def __delete__(self, wrapper: JitModule) -> None:
        wrapper._jit.replaced_forward = None


class JitModule:
    """Mixed into a subclass of the original's class. The two objects have one `__dict__`."""

    __slots__ = ()
    _jit: _ModuleCaches
    forward = _JittedForward()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that makes another of `type(module)`, as slicing a Sequential does, gets a plain one."""
        return cls.__bases__[1](*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        caches = self._jit
        if caches.replaced_forward is not None:
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        if is_compiling():  # Another tracer is at work, and has to see the original.
            return caches.__wrapped__(*args, **kwargs)
        result = (tried := caches.call.hottest)(args, kwargs)
        return caches.call.search(tried, result, args, kwargs) if type(result) is Stop else result

    @property
    def __wrapped__(self) -> torch.nn.Module:
        return self._jit.__wrapped__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jit.__wrapped__, name)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return self.__wrapped__

    def __reduce_ex__(self, protocol: Any) -> Any:
        family = self._jit.call.family
        return wrap, (self.__wrapped__, family.backend, family.strict)

    __deepcopy__ = None  # Past the original's own, which would make an unjitted copy.


_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _class_for(original: type) -> type:
    """It has the original's name, by which `save_pretrained` and `pipeline` know an architecture."""
    cls = _classes.get(id(original))
    if cls is None:
        members = {"__slots__": ("_jit",), "__module__": original.__module__, "__doc__": original.__doc__}
        if "transformers" in sys.modules:
            from tracer import hf

            members |= hf.overrides(original)
        cls = _classes[id(original)] = type(original)(original.__name__, (JitModule, original), members)
        cls.__qualname__ = original.__qualname__
    return cls
