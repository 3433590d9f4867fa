"""What `jit` returns: a wrapper for a function or method, or a module that shares the original's attributes."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from tracer import backends, torch_private
from tracer.frontend.entry import Options, Stop
from tracer.frontend.function_classes import function_class, with_texts_of_instances
from tracer.frontend.key import has_own_lookup
from tracer.frontend.module_classes import by_identity, class_for
from tracer.frontend.root import Jit, Root
from tracer.record import Forward

# The special attributes that are set on the original, and those that are read from it.
_SHARED_PARTS = ("__code__", "__defaults__", "__dict__", "__kwdefaults__")
_TYPING_PARTS = ("__annotate__", "__annotations__", "__type_params__")
_FUNCTION_PARTS = (*_SHARED_PARTS, *_TYPING_PARTS, "__isabstractmethod__", "__self__")
_TEXTS = ("__module__", "__name__", "__qualname__", "__doc__")
_IMPLICIT_DECORATORS = {"__class_getitem__": classmethod, "__init_subclass__": classmethod, "__new__": staticmethod}


def wrap(target: Any, backend: backends.Backend, strict: bool, mode: str | None = None, options: Any = None) -> Any:
    return wrap_into(Jit(Options(backend, strict, mode, options)), target)


def wrap_into(jit: Jit, target: Any) -> Any:
    if isinstance(target, JitFunction):
        return _with_names_of(target, wrap_into(jit, target._wrapper_target))
    if isinstance(target, JitModule) and target._wrapper_state.replaced_forward is None:
        target = target.__wrapped__
    if isinstance(target, torch.nn.Module):
        return module_wrapper(JitModule, _ModuleState(target, jit))
    wrapper: JitFunction = object.__new__(function_class(type(target), JitFunction))
    JitFunction.__init__(wrapper, target, jit)
    return wrapper


def _with_names_of(wrapper: JitFunction, twin: JitFunction) -> JitFunction:
    """The program may have given a wrapper other names than the original's, as `functools.wraps` does."""
    twin._own |= {name: text for name, text in wrapper._own.items() if name in _TEXTS}
    if (shown := wrapper._own.get("__wrapped__")) is not wrapper._wrapper_target:
        twin._own["__wrapped__"] = shown
    return twin


def module_wrapper(mixin: type, state: _ModuleState) -> Any:
    wrapper: Any = object.__new__(class_for(state.module.__class__, mixin))
    _attach(wrapper, state)
    return wrapper


def _attach(wrapper: JitModule, state: _ModuleState) -> None:
    object.__setattr__(wrapper, "__dict__", vars(state.module))
    object.__setattr__(wrapper, "_wrapper_state", state)


def jit_of(wrapper: Any) -> Jit:
    wrapper = wrapper.__func__ if isinstance(wrapper, types.MethodType) else wrapper
    if isinstance(wrapper, JitModule):
        return wrapper._wrapper_state.call.jit
    if isinstance(wrapper, JitFunction):
        return wrapper._wrapper_cache.jit
    raise TypeError(f"expected what tracer.jit returned, not a {type(wrapper).__name__}. Pass the wrapper itself.")


def _recorded_as(original: Callable[..., Any]) -> Callable[[Any], Any]:
    """Inside another jitted or compiled call, `original` is traced in place of the function."""

    def mark(function: Any) -> Any:
        function.__recorded_as__ = original
        setattr(function, torch_private.DYNAMO_TRACES_INSTEAD, original)
        return function

    return mark


def _call(bound: Any, /, *args: Any, **kwargs: Any) -> Any:
    return bound(*args, **kwargs)


def _call_wrapped(wrapper: JitFunction, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper._wrapper_target(*args, **kwargs)


class _WithDict:
    """Dynamo cannot guard an object that shows a `__dict__` and has none of its own. This one stays empty."""


@with_texts_of_instances
class JitFunction(_WithDict):
    """A jitted function, method or other callable. Its `__dict__`, and attributes that it lacks, are the original's."""

    __slots__ = ("_call_bound", "_own", "_wrapper_cache", "_wrapper_target")

    def __init__(self, function: Any, jit: Jit, name: str | None = None) -> None:
        self._stand_for(function)
        name = name or self._own.get("__name__") or type(function).__name__
        self._wrapper_cache = Root(function, name.strip("<>").replace("lambda", "anonymous"), jit)

    def _stand_for(self, function: Any) -> None:
        named = function.__wrapped__ if type(function) is Forward else function
        read: Any = inspect.getattr_static if has_own_lookup(named) else getattr
        # Its names, and what is set on it that the original cannot or must not take.
        self._own: dict[str, Any] = {key: text for key in _TEXTS if type(text := read(named, key, None)) is str}
        self._own["__wrapped__"] = self._wrapper_target = function  # `functools.wraps` may replace the first.
        self._call_bound: Any = None

    @_recorded_as(_call_wrapped)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = (tried := self._wrapper_cache.hottest)(args, kwargs)
        return self._wrapper_cache.miss(tried, result, args, kwargs) if type(result) is Stop else result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        original = self._wrapper_target
        if type(original) is types.MethodType or not hasattr(type(original), "__get__"):
            return self
        bound = type(original).__get__(original, instance, owner)
        if bound is original:
            return self
        if type(bound) is types.MethodType and bound.__func__ is original:
            return types.MethodType(self, bound.__self__)
        if callable(bound) and self._call_bound is None:  # It binds in its own way.
            self._call_bound = JitFunction(_call, self._wrapper_cache.jit, self._wrapper_cache.callee.name)
        return types.MethodType(self._call_bound, bound) if callable(bound) else bound

    def __set_name__(self, owner: type, name: str) -> None:
        if hasattr(type(self._wrapper_target), "__set_name__"):
            self._wrapper_target.__set_name__(owner, name)
        elif name in _IMPLICIT_DECORATORS and type(self._wrapper_target) is types.FunctionType:  # As Python would.
            setattr(owner, name, _IMPLICIT_DECORATORS[name](self))

    def __getattr__(self, name: str) -> Any:
        if name not in JitFunction.__slots__ and name in self._own:
            return self._own[name]
        if name in JitFunction.__slots__ or (name.startswith("__") and name not in _FUNCTION_PARTS):
            raise AttributeError(f"a jitted function has no attribute {name!r}")
        target = self._wrapper_target
        return getattr(target.__wrapped__ if type(target) is Forward else target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in JitFunction.__slots__:
            object.__setattr__(self, name, value)
        elif self._is_own(name):
            self._own[name] = value
        else:
            setattr(self._wrapper_target, name, value)

    def __delattr__(self, name: str) -> None:
        self._own.pop(name) if name in self._own else delattr(self._wrapper_target, name)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return getattr(self._wrapper_target, "__dict__", {})

    def _is_own(self, name: str) -> bool:
        is_special = name.startswith("__") and name not in _SHARED_PARTS
        return is_special or type(self._wrapper_target) in (types.MethodType, Forward)

    @property
    def __func__(self) -> Any:
        """Torch's schedulers and Accelerate take a method apart, and bind its function to the object again."""
        method = self._wrapper_target

        @functools.wraps(method.__func__)
        def function(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_same = (instance.__wrapped__ if isinstance(instance, JitModule) else instance) is method.__self__
            return self(*args, **kwargs) if is_same else method.__func__(instance, *args, **kwargs)

        return function

    def _is_known_by_name(self) -> bool:
        """As a decorator, it took the function's name. Then it is its own copy."""
        home: Any = sys.modules.get(getattr(self, "__module__", ""))
        for part in getattr(self, "__qualname__", "").split("."):
            home = getattr(home, part, None)
        return home is self

    def __copy__(self) -> JitFunction:
        if self._is_known_by_name():
            return self
        return _with_names_of(self, wrap(copy.copy(self._wrapper_target), *self._wrapper_cache.family.options))

    def __deepcopy__(self, memo: dict[int, Any]) -> JitFunction:
        if self._is_known_by_name():
            return self
        twin = memo[id(self)] = object.__new__(type(self))  # The original may lead back to it.
        cache, original = self._wrapper_cache, copy.deepcopy(self._wrapper_target, memo)
        JitFunction.__init__(twin, original, Jit(cache.family.options), cache.callee.name)
        return _with_names_of(self, twin)

    def __reduce__(self) -> Any:
        if self._is_known_by_name():
            return self.__qualname__
        if type(self._wrapper_target) is Forward:  # The module may hold it, and so be half built when it is needed.
            forward = self._wrapper_target
            return _blank_function, (), (forward.module, tuple(self._wrapper_cache.family.options), forward.kept)
        return wrap, (self._wrapper_target, *self._wrapper_cache.family.options)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        module, options, kept = state
        JitFunction.__init__(self, Forward(module, kept), Jit(Options(*options)), type(module).__name__)

    def __repr__(self) -> str:
        return f"<jitted {self._wrapper_cache.callee.name}>"


def _blank_function() -> JitFunction:
    return object.__new__(JitFunction)


@with_texts_of_instances
class _KeptForward(JitFunction):
    """A module's `forward` as it was when it was read. Like a bound method, it does not follow a later patch."""

    __slots__ = ()

    def __init__(self, module: torch.nn.Module, cache: Root) -> None:
        self._stand_for(Forward(module, module.forward))
        self._wrapper_cache = cache

    @_recorded_as(_call_wrapped)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs) if self.is_current() else self._wrapper_target(*args, **kwargs)

    def __eq__(self, other: Any) -> bool:
        """It equals the method that it runs, whether that is bound to the wrapper or to the original."""
        other = other._wrapper_target.kept if type(other) is _KeptForward else other
        if type(other) is types.MethodType and isinstance(other.__self__, JitModule):
            other = types.MethodType(other.__func__, other.__self__.__wrapped__)
        return self._wrapper_target.kept == other

    def __hash__(self) -> int:
        return hash(self._wrapper_target.kept)

    def is_current(self) -> bool:
        return self._wrapper_target.kept == self._wrapper_target.module.forward


class _ModuleState:
    """What the wrapper of a module has of its own, outside the `__dict__` that it shares."""

    def __init__(self, module: torch.nn.Module, jit: Jit) -> None:
        name = type(module).__name__
        self.module, self.call = module, Root(module, name, jit)
        self.jitted_forward = _KeptForward(module, Root(Forward(module), name, jit))
        self.replaced_forward: Any = None
        self.parts: dict[Any, Any] = {}  # Jitted submodules for `generate`, by their role.


def _unjitted_forward(descriptor: _JittedForward, wrapper: JitModule | None, cls: Any) -> Any:
    if wrapper is None:
        return descriptor if cls is JitModule else super(JitModule, cls).forward  # type: ignore[misc]
    state = wrapper._wrapper_state
    return state.module.forward if state.replaced_forward is None else state.replaced_forward


class _JittedForward:
    """The wrapper's own `forward`. On the class it is the original's, whose signature libraries read."""

    @_recorded_as(_unjitted_forward)
    def __get__(self, wrapper: JitModule | None, cls: Any) -> Any:
        if wrapper is not None and not hasattr(wrapper, "_wrapper_state"):  # Pickle looks up a bound method by name.
            return super(JitModule, wrapper).forward  # type: ignore[misc]
        if wrapper is None or wrapper._wrapper_state.replaced_forward is not None or is_compiling():
            return _unjitted_forward(self, wrapper, cls)
        state = wrapper._wrapper_state
        if not state.jitted_forward.is_current():
            state.jitted_forward = _KeptForward(state.module, state.jitted_forward._wrapper_cache)
        return state.jitted_forward

    def __set__(self, wrapper: JitModule, replacement: Any) -> None:
        state = wrapper._wrapper_state
        state.replaced_forward = None
        if type(replacement) is _KeptForward and replacement._wrapper_target.module is state.module:
            if not replacement.is_current():
                state.module.forward = replacement._wrapper_target.kept
        elif _is_own_method(wrapper, replacement):  # As where `train` picks one.
            state.module.forward = types.MethodType(replacement.__func__, state.module)
        else:  # Accelerate and others wrap `forward` and store the result. That is for the wrapper alone.
            state.replaced_forward = replacement

    def __delete__(self, wrapper: JitModule) -> None:
        if wrapper._wrapper_state.replaced_forward is None:
            del wrapper.__wrapped__.forward
        wrapper._wrapper_state.replaced_forward = None


def _is_own_method(wrapper: JitModule, method: Any) -> bool:
    if type(method) is not types.MethodType or id(method.__self__) not in (id(wrapper), id(wrapper.__wrapped__)):
        return False
    return any(member is method.__func__ for base in wrapper.__class__.__mro__ for member in vars(base).values())


def _call_original(self: JitModule, /, *args: Any, **kwargs: Any) -> Any:
    if self._wrapper_state.replaced_forward is not None:
        return super(JitModule, self).__call__(*args, **kwargs)  # type: ignore[misc]
    return self._wrapper_state.module(*args, **kwargs)


class JitModule:
    """Mixed into a subclass of the original's class. The two objects have one `__dict__`."""

    __slots__ = ()
    _wrapper_state: _ModuleState
    forward = _JittedForward()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A copy that the module makes of itself by hand is a plain one."""
        original = cls.__bases__[-1]
        return original.__new__(original, *args, **kwargs)  # type: ignore[call-overload]

    @_recorded_as(_call_original)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = self._wrapper_state
        if state.replaced_forward is not None or is_compiling():  # Another tracer has to see the original.
            return _call_original(self, *args, **kwargs)
        result = (tried := state.call.hottest)(args, kwargs)
        if type(result) is Stop:
            result = state.call.miss(tried, result, args, kwargs)
            self._follow_class()
        return result

    @property
    def __wrapped__(self) -> torch.nn.Module:
        return self._wrapper_state.module

    _wrapper_target = __wrapped__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The original's. Parametrizations and lazy modules change it, through either object."""
        self._follow_class()
        return self._wrapper_state.module.__class__

    @__class__.setter
    def __class__(self, cls: type) -> None:
        self._wrapper_state.module.__class__ = cls
        self._follow_class()

    def _follow_class(self) -> None:
        cls = self._wrapper_state.module.__class__
        if type(self).__bases__[-1] is not cls:
            vars(object)["__class__"].__set__(self, class_for(cls, JitModule))

    def __setattr__(self, name: str, value: Any) -> None:
        self._follow_class()  # A parametrization gives the class a setter.
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapper_state":
            raise AttributeError(name)
        module = self._wrapper_state.module
        # A property that has just raised AttributeError must not run again.
        return module.__getattr__(name) if hasattr(type(self), name) else getattr(module, name)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return self.__wrapped__

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self._wrapper_state
        # The module may lead back to the wrapper, as accelerate's hooks do, so it is restored second.
        return (
            _blank_module,
            (_base_for(state.module),),
            (state.module, tuple(state.call.family.options), state.replaced_forward),
        )

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # The module's own, as `__getstate__` gives it.
            return self.__wrapped__.__setstate__(state)
        module, options, forward = state
        vars(object)["__class__"].__set__(self, class_for(module.__class__, JitModule))
        _attach(self, _ModuleState(module, Jit(Options(*options))))
        if forward is not None:
            self.forward = forward
        return None

    def __copy__(self) -> Any:
        twin = wrap(copy.copy(self.__wrapped__), *self._wrapper_state.call.family.options)
        twin._wrapper_state.replaced_forward = self._wrapper_state.replaced_forward
        return twin

    @by_identity
    def __eq__(self, other: object) -> bool:
        """Hooks are given the original, and `named_modules` gives the wrapper, so the two must be one key."""
        return self._wrapper_state.module is (other._wrapper_state.module if isinstance(other, JitModule) else other)

    @by_identity
    def __hash__(self) -> int:
        return object.__hash__(self._wrapper_state.module)

    def __init_subclass__(cls, **options: Any) -> None:
        """The original's would take a wrapper's class for a new model, and might register it."""

    __deepcopy__ = None  # Past the original's own, which would make an unjitted copy.


def _base_for(module: torch.nn.Module) -> type:
    """A class that can be pickled by name, with the module's layout. Some make theirs as they go."""
    cls = module.__class__
    named = (base for base in cls.__mro__ if getattr(sys.modules.get(base.__module__), base.__name__, None) is base)
    return next((base for base in named if base.__basicsize__ == cls.__basicsize__), cls)


def _blank_module(cls: type) -> JitModule:
    return object.__new__(class_for(cls, JitModule))
