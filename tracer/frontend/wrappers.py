"""What `jit` returns: a wrapper for a function or method, or a module that shares the original's attributes."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from tracer import backends, torch_private
from tracer.frontend.entry import Options, Stop
from tracer.frontend.root import Jit, Root
from tracer.record import Forward

# Members for the classes of modules' wrappers, by the original's class. `tracer.hf` adds those for `generate`.
extra_members: list[Callable[[type], dict[str, Any]]] = []

_FUNCTION_PARTS = ("__self__", "__defaults__", "__kwdefaults__", "__annotations__")
# DataParallel edits each replica's attributes, and a GraphModule writes code for the exact class of `self`.
_FOR_THE_ORIGINAL = (torch_private.REPLICATE, "recompile")


def wrap(target: Any, backend: backends.Backend, strict: bool, mode: str | None = None, options: Any = None) -> Any:
    return wrap_into(Jit(Options(backend, strict, mode, options)), target)


def wrap_into(jit: Jit, target: Any) -> Any:
    if isinstance(target, JitFunction) or (isinstance(target, JitModule) and target._jit.replaced_forward is None):
        target = target.__wrapped__
    if not isinstance(target, torch.nn.Module):
        return JitFunction(target, jit)
    wrapper: JitModule = object.__new__(_class_for(target.__class__))
    object.__setattr__(wrapper, "__dict__", vars(target))
    object.__setattr__(wrapper, "_jit", _ModuleState(target, jit))
    return wrapper


def jit_of(wrapper: Any) -> Jit:
    wrapper = wrapper.__func__ if isinstance(wrapper, types.MethodType) else wrapper
    if isinstance(wrapper, JitModule):
        return wrapper._jit.call.jit
    if isinstance(wrapper, JitFunction):
        return wrapper._cache.jit
    raise TypeError(f"expected what tracer.jit returned, not a {type(wrapper).__name__}. Pass the wrapper itself.")


def _recorded_as(original: Callable[..., Any]) -> Callable[[Any], Any]:
    """Inside another jitted call, `original` is recorded in place of the function, as a part of the outer trace."""

    def mark(function: Any) -> Any:
        function.__recorded_as__ = original
        return function

    return mark


def _by_identity(method: Any) -> Any:
    """Tells the recorder that a comparison or hash depends on nothing that can change."""
    method.__by_identity__ = True
    return method


class JitFunction:
    """A jitted function, method or other callable. Attributes that it lacks are the original's."""

    def __init__(self, function: Any, jit: Jit, name: str | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        name = name or getattr(function, "__name__", None) or type(function).__name__
        self._cache = Root(function, name.strip("<>").replace("lambda", "anonymous"), jit)

    @_recorded_as(lambda self, /, *args, **kwargs: self.__wrapped__(*args, **kwargs))
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = (tried := self._cache.hottest)(args, kwargs)
        return self._cache.miss(tried, result, args, kwargs) if type(result) is Stop else result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if (
            instance is None
            or not hasattr(type(self.__wrapped__), "__get__")
            or type(self.__wrapped__) is types.MethodType
        ):
            return self
        return types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in _FUNCTION_PARTS:
            raise AttributeError(f"a jitted function has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("__") or name == "_cache" or type(self.__wrapped__) is types.MethodType
        object.__setattr__(self, name, value) if is_own else setattr(self.__wrapped__, name, value)

    @property
    def __func__(self) -> Any:
        """Torch's schedulers and Accelerate take a method apart, and bind its function to the object again."""
        method = self.__wrapped__

        @functools.wraps(method.__func__)
        def function(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_same = (instance.__wrapped__ if isinstance(instance, JitModule) else instance) is method.__self__
            return self(*args, **kwargs) if is_same else method.__func__(instance, *args, **kwargs)

        return function

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` reads it off `forward`."""
        return inspect.unwrap(self).__code__

    def __reduce__(self) -> Any:
        home: Any = sys.modules.get(getattr(self, "__module__", ""))
        for part in getattr(self, "__qualname__", "").split("."):
            home = getattr(home, part, None)
        if home is self:  # As a decorator, it took the function's name.
            return self.__qualname__
        if type(self.__wrapped__) is Forward:  # The module may hold it, and so be half built when it is needed.
            return _blank_function, (), (self.__wrapped__.module, tuple(self._cache.family.options))
        return wrap, (self.__wrapped__, *self._cache.family.options)

    def __setstate__(self, state: tuple[torch.nn.Module, tuple[Any, ...]]) -> None:
        module, options = state
        JitFunction.__init__(self, Forward(module), Jit(Options(*options)), type(module).__name__)

    def __repr__(self) -> str:
        return f"<jitted {self._cache.callee.name}>"


def _blank_function() -> JitFunction:
    return object.__new__(JitFunction)


class _ModuleState:
    """What the wrapper of a module has of its own, outside the `__dict__` that it shares."""

    def __init__(self, module: torch.nn.Module, jit: Jit) -> None:
        name = type(module).__name__
        self.module, self.call = module, Root(module, name, jit)
        self.jitted_forward = JitFunction(Forward(module), jit, name)
        self.replaced_forward: Any = None
        self.parts: dict[Any, Any] = {}  # Jitted submodules for `generate`, by their role.


class _JittedForward:
    """The wrapper's own `forward`. On the class it is the original's, whose signature libraries read."""

    def __get__(self, wrapper: JitModule | None, cls: Any) -> Any:
        if wrapper is None:
            return self if cls is JitModule else super(JitModule, cls).forward  # type: ignore[misc]
        state = wrapper._jit
        if state.replaced_forward is not None:
            return state.replaced_forward
        return state.module.forward if is_compiling() else state.jitted_forward

    def __set__(self, wrapper: JitModule, replacement: Any) -> None:
        # Accelerate and others wrap `forward` and store the result. In the shared dict, it would call itself.
        wrapper._jit.replaced_forward = None if replacement is wrapper._jit.jitted_forward else replacement

    def __delete__(self, wrapper: JitModule) -> None:
        wrapper._jit.replaced_forward = None


def _call_original(self: JitModule, /, *args: Any, **kwargs: Any) -> Any:
    if self._jit.replaced_forward is not None:
        return super(JitModule, self).__call__(*args, **kwargs)  # type: ignore[misc]
    return self._jit.module(*args, **kwargs)


class JitModule:
    """Mixed into a subclass of the original's class. The two objects have one `__dict__`."""

    __slots__ = ()
    _jit: _ModuleState
    forward = _JittedForward()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that makes another of `type(module)`, as slicing a Sequential does, gets a plain one."""
        return cls.__bases__[-1](*args, **kwargs)

    @_recorded_as(_call_original)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = self._jit
        if state.replaced_forward is not None or is_compiling():  # Another tracer has to see the original.
            return _call_original(self, *args, **kwargs)
        result = (tried := state.call.hottest)(args, kwargs)
        if type(result) is Stop:
            result = state.call.miss(tried, result, args, kwargs)
            self._follow_class()
        return result

    @property
    def __wrapped__(self) -> torch.nn.Module:
        return self._jit.module

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The original's. Parametrizations and lazy modules change it, through either object."""
        self._follow_class()
        return self._jit.module.__class__

    @__class__.setter
    def __class__(self, cls: type) -> None:
        self._jit.module.__class__ = cls
        self._follow_class()

    def _follow_class(self) -> None:
        cls = self._jit.module.__class__
        if type(self).__bases__[-1] is not cls:
            vars(object)["__class__"].__set__(self, _class_for(cls))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jit.module, name)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return self.__wrapped__

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self._jit
        # The module may lead back to the wrapper, as accelerate's hooks do, so it is restored second.
        return (
            _blank_module,
            (_base_for(state.module),),
            (state.module, tuple(state.call.family.options), state.replaced_forward),
        )

    def __setstate__(self, state: tuple[torch.nn.Module, tuple[Any, ...], Any]) -> None:
        module, options, forward = state
        vars(object)["__class__"].__set__(self, _class_for(module.__class__))
        object.__setattr__(self, "__dict__", vars(module))
        object.__setattr__(self, "_jit", _ModuleState(module, Jit(Options(*options))))
        self._jit.replaced_forward = forward

    def __copy__(self) -> Any:
        twin = wrap(copy.copy(self.__wrapped__), *self._jit.call.family.options)
        twin._jit.replaced_forward = self._jit.replaced_forward
        return twin

    @_by_identity
    def __eq__(self, other: object) -> bool:
        """Hooks are given the original, and `named_modules` gives the wrapper, so the two must be one key."""
        return self._jit.module is (other._jit.module if isinstance(other, JitModule) else other)

    @_by_identity
    def __hash__(self) -> int:
        return object.__hash__(self._jit.module)

    def __init_subclass__(cls, **options: Any) -> None:
        """The original's would take a wrapper's class for a new model, and might register it."""

    __deepcopy__ = None  # Past the original's own, which would make an unjitted copy.


class _WithState(torch.nn.Module):
    """Gives the wrappers of all classes one memory layout, so that a wrapper's class can change."""

    __slots__ = ("_jit",)


def _base_for(module: torch.nn.Module) -> type:
    """A class that can be pickled by name, with the module's layout. Some make theirs as they go."""
    cls = module.__class__
    named = (base for base in cls.__mro__ if getattr(sys.modules.get(base.__module__), base.__name__, None) is base)
    return next((base for base in named if base.__basicsize__ == cls.__basicsize__), cls)


def _blank_module(cls: type) -> JitModule:
    return object.__new__(_class_for(cls))


_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _on_the_original(name: str) -> Callable[..., Any]:
    return lambda wrapper, *args, **kwargs: getattr(wrapper.__wrapped__, name)(*args, **kwargs)


@functools.cache
def _metaclass_for(meta: type) -> type:
    """`type(wrapper)` stands for the original's class: in tables such as quantisation's, and for what is set on it."""

    def __setattr__(cls: type, name: str, value: Any) -> None:
        is_own = name in ("__abstractmethods__", "_abc_impl")
        type.__setattr__(cls, name, value) if is_own else setattr(cls.__bases__[-1], name, value)

    @_by_identity
    def __eq__(cls: type, other: object) -> bool:
        return cls is other or cls.__bases__[-1] is other

    @_by_identity
    def __hash__(cls: type) -> int:
        return hash(cls.__bases__[-1])

    return type(meta.__name__, (meta,), {"__setattr__": __setattr__, "__eq__": __eq__, "__hash__": __hash__})


def _class_for(original: type) -> type:
    """It has the original's name, by which `save_pretrained` and `pipeline` know an architecture."""
    cls = _classes.get(id(original))
    if cls is None:
        has_slots = original.__basicsize__ != torch.nn.Module.__basicsize__
        members: dict[str, Any] = {
            "__slots__": ("_jit",) * has_slots,
            "__module__": original.__module__,
            "__qualname__": original.__qualname__,
            "__doc__": original.__doc__,
        }
        for extra in extra_members:
            members |= extra(original)
        bases = (JitModule, original) if has_slots else (JitModule, _WithState, original)
        members |= {name: _on_the_original(name) for name in _FOR_THE_ORIGINAL if hasattr(original, name)}
        cls = _classes[id(original)] = _metaclass_for(type(original))(original.__name__, bases, members)
    return cls
