"""C functions of the standard library and of NumPy that read some state of their own, which a guard can read too."""

from __future__ import annotations

import contextvars
import functools
import gc
import importlib.util
import os
import re
import sys
import threading
import types
import warnings
import weakref
from typing import Any

import torch

from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.pytree.constants import is_array
from tracer.record.frames import is_own
from tracer.record.heap import edits
from tracer.record.heap.builder import Builder
from tracer.record.heap.registered import trial
from tracer.record.python import attributes, contents
from tracer.record.python.handlers import BY_TYPE, handles, methods, refuse_call
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.trace import runtime
from tracer.trace.ir import Call, Value


@handles(
    re.compile, re.match, re.fullmatch, re.search, re.sub, re.split, re.findall, re.escape, os.fspath, keywords=None
)
def _use_pattern(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Their cache changes nothing but their speed. Of a subclass of `str` they read just the text."""
    contents.look_at(recorder, [arg for arg in args if type(arg) is str or not issubclass(type(arg), str)], kwargs)
    return function(*args, **kwargs)


@handles(threading.get_ident, os.getpid, sys.getrecursionlimit, sys.getfilesystemencoding, takes=0)
def _ask_again(recorder: Recorder, function: Any) -> Any:
    recorder.heap.watch(function, (), answer := function())
    return answer


def _is_handling_an_exception() -> bool:
    return sys.exception() is not None


def read_outer_exception(recorder: Recorder) -> None:
    """Before Python asks for the exception being handled, which may be one that the caller is handling."""
    if recorder.outer_exception is not None:
        recorder.refuse("it asks for the exception that its caller is handling", is_set_up=True)
    recorder.heap.watch(_is_handling_an_exception, (), False)


@handles(sys.exc_info, sys.exception, takes=0)
def _exception_being_handled(recorder: Recorder, function: Any) -> Any:
    read_outer_exception(recorder)
    return function()


def import_module(recorder: Recorder, level: int, names: Any, name: str, namespace: dict[str, Any]) -> None:
    """Before an `import` statement, which reads no more than `sys.modules` once the module is there."""
    if level:
        package = contents.item_of(recorder, recorder.heap.globals(namespace).thing, "__package__")
        if type(package) is not str:
            return recorder.refuse("it has a relative import outside a package")
        name = importlib.util.resolve_name("." * level + name, package)
    recorder.heap.root(sys.modules, "sys.modules")
    for needed in (name, name if names else name.partition(".")[0]):
        if not isinstance(contents.item_of(recorder, sys.modules, needed), types.ModuleType):
            return recorder.refuse(f"it imports {needed}", "Import it before the call.", is_set_up=True)
    for wanted in names or ():
        if contents.item_of(recorder, recorder.call(vars, sys.modules[name]), wanted) is ABSENT:
            recorder.refuse(f"it imports {name}.{wanted}", "Import it before the call.", is_set_up=True)
    return None


# Weak references and context variables.


@handles(weakref.ref, takes=1)
def _refer_weakly(recorder: Recorder, function: Any, thing: Any) -> Any:
    return function(thing)


@handles(weakref.ref.__call__, takes=1)
def _dereference(recorder: Recorder, function: Any, reference: Any) -> Any:
    seen = recorder.heap.seen.get(id(reference))
    return function(reference) if seen is None else recorder.heap.read(seen, weakref.ref.__call__)


@handles(contextvars.ContextVar.get, takes=(1, 2))
def _get_variable(recorder: Recorder, function: Any, variable: Any, *default: Any) -> Any:
    seen = recorder.heap.seen[id(variable)]
    if variable in recorder.context_variables:
        if recorder.tape.opaque_call:
            recorder.before_opaque_read(variable)
        return function(variable, *default)
    if default and not recorder.heap.read(seen, readers.is_set):
        return default[0]
    found = recorder.heap.read(seen, readers.context_value)
    return function(variable) if found is ABSENT else found


@handles(*methods(contextvars.ContextVar, "set reset"), takes=2)
def _set_variable(recorder: Recorder, function: Any, variable: Any, argument: Any) -> Any:
    """No other thread can see the value, so a trace leaves out a `set` that is reset before the call ends."""
    if recorder.tape.is_trial:
        recorder.tape.before_effect()
    tokens = recorder.context_variables.setdefault(variable, [])
    if function is contextvars.ContextVar.set:
        tokens.append(function(variable, argument))
        return tokens[-1]
    if not tokens or tokens.pop() is not argument:
        recorder.refuse("it resets a context variable out of order")
    if not tokens:
        del recorder.context_variables[variable]
    return function(variable, argument)


# Warnings.


def _would_raise(text: str, category: type, module: str, line: int) -> bool:
    """Whether the filters turn this warning into an error."""
    for action, message, cls, pattern, at in warnings.filters:
        texts = ((message, text), (pattern, module))
        if issubclass(category, cls) and at in (0, line) and all(_fits(*pair) for pair in texts):
            return action == "error"
    return vars(warnings)["defaultaction"] == "error"


def _fits(pattern: Any, text: str) -> bool:
    return pattern is None or (pattern == text if type(pattern) is str else bool(pattern.match(text)))


def warn_past_tracer(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
    """`warnings.warn`, with `stacklevel` counting only the frames that an eager call would have."""
    warnings.warn(message, category, _blamed(stacklevel, sys._getframe())[1], *args, **kwargs)


def _blamed(stacklevel: int, frame: types.FrameType) -> tuple[types.FrameType, int]:
    """The frame that a warning is about, and its level as seen from `frame`."""
    level, left = 1, max(stacklevel, 1)
    while frame.f_back is not None and left:
        frame, level = frame.f_back, level + 1
        left -= not is_own(frame.f_code.co_filename)
    return frame, level


@handles(warnings.warn, takes=(1, 3), keywords=("category", "stacklevel"))
def _warn(recorder: Recorder, function: Any, message: Any, category: Any = None, stacklevel: int = 1) -> None:
    """A replay gives the warning again, as from the same line, and the filters decide then whether it is shown."""
    contents.look_at(recorder, stacklevel)
    frame, cls = _blamed(stacklevel, sys._getframe())[0], category or UserWarning
    if type(message) is not str or not any(frame is inner for inner in recorder.tape.frames()):
        recorder.refuse("it gives a warning that is about its caller, or is no plain text", is_set_up=True)
    else:
        place = recorder.symbols.pin(message), cls, frame.f_globals.get("__name__", "<string>"), frame.f_lineno
        if _would_raise(*place):
            recorder.refuse("it gives a warning that the filters turn into an error")
        recorder.heap.watch(_would_raise, place, False)
        holder = recorder.heap.root(warnings, "warnings")
        registry = recorder.heap.globals(frame.f_globals).thing
        edits.add_edit(
            recorder, holder, runtime.warn, cls, frame.f_code.co_filename, frame.f_lineno, registry, subject=message
        )
    warn_past_tracer(message, category, stacklevel)


# `functools.lru_cache`.


def cache_entry(wrapper: Any, key: Any) -> Any:
    """What the cache of `wrapper` holds for a key: the result, or if it is bounded, the link that holds that."""
    return dict.get(_table_of(wrapper), key, ABSENT)


def _table_of(wrapper: Any) -> dict[Any, Any]:
    # The collector is shown its type; a key, a result and a link type for each entry if it is bounded; then the dict.
    info = wrapper.cache_info()
    return gc.get_referents(wrapper)[1 if info.maxsize is None else 1 + 3 * info.currsize]


def _key_in_cache(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The key of a call, as the C code spells it."""
    is_typed = wrapper.cache_parameters()["typed"]
    if len(args) == 1 and not kwargs and not is_typed and type(args[0]) in (int, str):
        return args[0]
    named = [part for pair in kwargs.items() for part in pair]
    classes = [*map(type, (*args, *kwargs.values()))] if is_typed else []
    return (*args, *([_KEYWORD_MARK, *named] if kwargs else ()), *classes)


def _find_keyword_mark() -> Any:
    sample: Any = functools.cache(dict)
    sample(name=None)
    return next(iter(_table_of(sample)))[0]


_KEYWORD_MARK = _find_keyword_mark()


@handles(kinds.CacheWrapper, table=BY_TYPE, keywords=None)
def _call_cached(recorder: Recorder, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    seen = recorder.heap.seen.get(id(wrapper))
    if seen is not None and not kwargs and (result := _call_cached_on_symbols(recorder, wrapper, args)) is not ABSENT:
        return result
    key = _key_in_cache(wrapper, args, kwargs)
    made = (recorder.tensors.known(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
    if any(value and not recorder.tensors.is_outside(value) for value in made):  # The cache cannot know it yet.
        return _call_past_cache(recorder, wrapper, key, args, kwargs)
    contents.look_at_key(recorder, (*args, *kwargs.values()), wrapper)
    if seen is None or recorder.tape.refusal or (entry := cache_entry(wrapper, key)) is ABSENT:
        name = getattr(wrapper, "__name__", "a function")
        recorder.refuse(f"it fills the cache of {name}", "Nothing is needed if there are few keys.", is_set_up=True)
        return wrapper(*args, **kwargs)
    recorder.heap.keep_entry(seen, cache_entry, key, entry)
    return recorder.heap.fixed(wrapper(*args, **kwargs), f"{seen}(...)")


def _call_past_cache(recorder: Recorder, wrapper: Any, key: Any, args: Any, kwargs: Any) -> Any:
    for (cache, earlier), result in recorder.cached_results.items():
        if cache is wrapper and hash(earlier) == hash(key):
            contents.look_at_key(recorder, (earlier, key))
            if earlier == key:
                return result
    hash(key)  # For its error.
    result = recorder.call(attributes.load(recorder, wrapper, "__wrapped__"), *args, **kwargs)
    recorder.cached_results[wrapper, key] = result
    return result


def _call_cached_on_symbols(recorder: Recorder, wrapper: Any, args: tuple[Any, ...]) -> Any:
    """A pure function of sizes is recorded past its cache, so that new sizes need no new trace.

    The trace still calls the cache, and checks that it agrees. Gives ABSENT for any other function.
    """
    tape, symbols = recorder.tape, recorder.symbols
    numbers = [part for arg in args for part in (arg if type(arg) in (tuple, torch.Size) else (arg,))]
    if tape.effects or tape.is_trial or symbols.by_id.keys().isdisjoint(map(id, numbers)):
        return ABSENT
    with trial(recorder):
        computed = recorder.call(attributes.load(recorder, wrapper, "__wrapped__"), *args)
        builder = Builder(recorder, at_once=True)
        try:
            expected, call = (
                _nest_of_numbers(recorder, computed),
                Call(wrapper, tuple(map(builder.build, args)), result=Value("cached")),
            )
        except Unsupported:
            return ABSENT
        cached = wrapper(*args)
        if runtime.same(cached, computed):
            tape.add(call)
            tape.check(tape.read(runtime.same, call.result, expected), True)
            return _with_symbols(recorder, cached, computed)
    return ABSENT


def _with_symbols(recorder: Recorder, cached: Any, computed: Any) -> Any:
    """The program gets the very lists and dicts that the cache holds, with the symbols put in for the time being."""
    if cached is computed or type(cached) not in (tuple, list, dict):
        return computed
    if type(cached) is tuple:
        return tuple(_with_symbols(recorder, *pair) for pair in zip(cached, computed, strict=True))
    for key in [*cached] if type(cached) is dict else range(len(cached)):
        cached[key] = _with_symbols(recorder, cached[key], computed[key])
    recorder.read_only[id(cached)] = cached
    return cached


def _nest_of_numbers(recorder: Recorder, nest: Any) -> Any:
    if type(nest) is dict:
        return {key: _nest_of_numbers(recorder, item) for key, item in contents.pairs_of(recorder, nest).items()}
    if type(nest) in (tuple, list):
        return type(nest)(_nest_of_numbers(recorder, item) for item in contents.items_of(recorder, nest))
    if not kinds.is_constant(nest):
        raise Unsupported("it is no nest of numbers")
    return recorder.symbols.in_trace(nest)


# NumPy, on constants and on arrays that the call made from them.

_NUMPY_FUNCTIONS = frozenset(
    """
    all any arange argmax argmin argsort around array asarray ceil clip concatenate cumprod cumsum diff dtype eye finfo
    floor full iinfo isscalar linspace max mean min ndim ones outer prod repeat reshape round shape sort stack sum tile
    tril triu where zeros
    """.split()
)
_NUMPY_METHODS = _NUMPY_FUNCTIONS | {"astype", "copy", "flatten", "item", "ravel", "tolist", "transpose", "is_integer"}


def is_pure_numpy(function: Any) -> bool:
    numpy = sys.modules.get("numpy")
    name = getattr(function, "__name__", None) if type(function).__module__ in ("numpy", "builtins") else None
    if numpy is None or name is None:
        return False
    if type(function) in kinds.C_METHODS:
        is_special = type(function) is types.WrapperDescriptorType or name in ("__format__", "__round__", "__getitem__")
        return issubclass(function.__objclass__, numpy.generic | numpy.ndarray | numpy.dtype) and (
            is_special or name in _NUMPY_METHODS
        )
    if type(function) is numpy.ufunc:
        return getattr(numpy, name, None) is function
    is_scalar_type = type(function) is type and issubclass(function, numpy.number | numpy.bool_)
    return is_scalar_type or (name in _NUMPY_FUNCTIONS and vars(numpy).get(name) is function)


def call_numpy(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its result depends on NumPy's settings only where some arithmetic fails, or a value is printed."""
    numpy, name = sys.modules["numpy"], function.__name__
    if name in ("__getattribute__", "__setattr__") and len(args) == 2:
        return recorder.call(object.__getattribute__, *args)
    if name.startswith("__") and any(hasattr(type(arg), "__torch_function__") for arg in args):
        recorder.refuse("it computes with a NumPy value on the left of a tensor", "Convert it with float().")
    waiting = [*args, *kwargs.values()]
    for part in waiting:
        if type(part) in (tuple, list):
            contents.read_whole(recorder, part)
            waiting += part
        elif not is_array(part):
            contents.look_at(recorder, part)
        elif (
            id(part) in recorder.heap.seen
            or recorder.has_shared_an_array
            or name in ("__repr__", "__str__", "__format__")
        ):
            recorder.refuse(
                "it reads a NumPy array that something else may write to", "Make it a tensor before the call."
            )
    if recorder.tape.refusal:
        return function(*args, **kwargs)
    if name.startswith("__i") and name not in ("__int__", "__index__", "__iter__", "__invert__") or "out" in kwargs:
        return refuse_call(recorder, function, *args, **kwargs)
    try:
        with numpy.errstate(all="raise"):
            return function(*args, **kwargs)
    except FloatingPointError:
        recorder.refuse("NumPy meets a floating-point error, which its settings decide about")
        return function(*args, **kwargs)
