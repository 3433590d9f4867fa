"""C functions of the standard library that read some state of their own, which a guard can read too."""

from __future__ import annotations

import contextvars
import importlib.util
import os
import re
import sys
import threading
import types
import warnings
import weakref
from typing import Any

from tracer import python_versions
from tracer.objects import readers
from tracer.objects.kinds import ABSENT
from tracer.record.frames import is_own
from tracer.record.heap import edits
from tracer.record.python import contents
from tracer.record.python.handlers import call_pure, handles, methods, refuse_import
from tracer.record.recorder import Recorder
from tracer.trace import runtime


@handles(re.compile, re.match, re.fullmatch, re.search, re.sub, re.split, re.findall, re.escape, keywords=None)
@handles(*python_versions.functions(re, "prefixmatch"), os.fspath, keywords=None)
def _use_pattern(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Their cache changes nothing but their speed. Of a subclass of `str` they read just the text."""
    looked_at = [arg for arg in args if type(arg) is str or callable(arg) or not issubclass(type(arg), str)]
    contents.look_at(recorder, looked_at, kwargs)
    return call_pure(recorder, function, *args, **kwargs)


@handles(os.path.normpath, os.path.splitroot, takes=1)
def _use_path(recorder: Recorder, function: Any, path: Any) -> Any:
    return function(recorder.symbols.pin(recorder.call(os.fspath, path)))


@handles(threading.get_ident, os.getpid, sys.getrecursionlimit, sys.getfilesystemencoding, takes=0)
def _ask_again(recorder: Recorder, function: Any) -> Any:
    recorder.heap.watch(function, (), answer := function())
    return answer


def _is_handling_an_exception() -> bool:
    return sys.exception() is not None


def read_outer_exception(recorder: Recorder) -> None:
    """Before Python asks for the exception being handled, which may be one that the caller is handling."""
    if recorder.tape.outer_exception is not None:
        recorder.refuse("it asks for the exception that its caller is handling", is_set_up=True)
    recorder.heap.watch(_is_handling_an_exception, (), False)


@handles(sys.exc_info, sys.exception, takes=0)
def _exception_being_handled(recorder: Recorder, function: Any) -> Any:
    read_outer_exception(recorder)
    recorder.tape.before_reading_progress()
    return function()


def import_module(recorder: Recorder, level: int, names: Any, name: str, frame: types.FrameType) -> None:
    """Before an `import` statement, which reads no more than `sys.modules` once the module is there."""
    importer = contents.item_of(recorder, recorder.heap.globals(frame.f_builtins).thing, "__import__")
    if type(importer) is not types.BuiltinFunctionType:
        return recorder.refuse(f"it imports {name} through a replacement of __import__", "Import it before the call.")
    if level:
        package = contents.item_of(recorder, recorder.heap.globals(frame.f_globals).thing, "__package__")
        if type(package) is not str:
            return recorder.refuse("it has a relative import outside a package")
        name = importlib.util.resolve_name("." * level + name, package)
    recorder.heap.root(sys.modules, "sys.modules")
    for needed in (name, name if names else name.partition(".")[0]):
        if not isinstance(contents.item_of(recorder, sys.modules, needed), types.ModuleType):
            return refuse_import(recorder, needed)
    for wanted in names or ():
        if contents.item_of(recorder, recorder.call(vars, sys.modules[name]), wanted) is ABSENT:
            refuse_import(recorder, f"{name}.{wanted}")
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
            if recorder.tape.is_trial:
                recorder.tape.before_effect()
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


@handles(*methods(contextvars.Token, "__enter__"), takes=1)
@handles(*methods(contextvars.Token, "__exit__"), takes=4)
def _use_token(recorder: Recorder, function: Any, token: Any, *error: Any) -> Any:
    return _set_variable(recorder, contextvars.ContextVar.reset, token.var, token) if error else token


# Warnings.


def _would_raise(text: str, category: type, module: str, line: int) -> bool:
    """Whether the filters turn this warning into an error."""
    for action, message, cls, pattern, at in python_versions.warning_filters():
        texts = ((message, text), (pattern, module))
        if issubclass(category, cls) and at in (0, line) and all(_fits(*pair) for pair in texts):
            return action == "error"
    return vars(warnings)["defaultaction"] == "error"


def _has_own_display() -> bool:
    return getattr(warnings.showwarning, "__module__", None) not in ("warnings", "_py_warnings")


def _fits(pattern: Any, text: str) -> bool:
    return pattern is None or (pattern == text if type(pattern) is str else bool(pattern.match(text)))


def warn_past_tracer(
    message: Any, category: Any = None, stacklevel: int = 1, source: Any = None, *, skip_file_prefixes: Any = ()
) -> None:
    """`warnings.warn`, with `stacklevel` counting only the frames that an eager call would have."""
    warnings.warn(message, category, _blamed(stacklevel, sys._getframe(), skip_file_prefixes)[1], source)


def _blamed(stacklevel: int, frame: types.FrameType, skipped: tuple[str, ...] = ()) -> tuple[types.FrameType, int]:
    """The frame that a warning is about, and its level as seen from `frame`."""
    level, counted = 1, 0
    while frame.f_back is not None and counted < max(stacklevel, 2 if skipped else 1):
        frame, level = frame.f_back, level + 1
        file = frame.f_code.co_filename
        counted += not (is_own(file) or (counted and file.startswith(skipped)))
    return frame, level


@handles(warnings.warn, takes=(1, 3), keywords=("category", "stacklevel", "skip_file_prefixes"))
def _warn(
    recorder: Recorder, function: Any, message: Any, category: Any = None, stacklevel: int = 1, **skip: Any
) -> None:
    """A replay gives the warning again, as from the same line, and the filters decide then whether it is shown."""
    contents.look_at(recorder, stacklevel, skip)
    frame, cls = _blamed(stacklevel, sys._getframe(), *skip.values())[0], category or UserWarning
    is_plain = type(message) is str and not contents.has_python(recorder, cls, "__init__")
    is_plain = is_plain and type(recorder.lookup(cls, "__new__")) is not staticmethod
    if not is_plain or not any(frame is inner for inner in recorder.tape.frames()):
        recorder.refuse("it gives a warning that is about its caller, or is not a plain one", is_set_up=True)
    else:
        place = recorder.symbols.pin(message), cls, frame.f_globals.get("__name__", "<string>"), frame.f_lineno
        if _would_raise(*place):
            recorder.refuse("it gives a warning that the filters turn into an error")
        recorder.heap.watch(_would_raise, place, False)
        if _has_own_display():
            recorder.refuse("it gives a warning, which the program's own `showwarning` is to show")
        recorder.heap.watch(_has_own_display, (), False)
        holder = recorder.heap.root(warnings, "warnings")
        registry = recorder.heap.globals(frame.f_globals).thing
        edits.add_edit(
            recorder, holder, runtime.warn, cls, frame.f_code.co_filename, frame.f_lineno, registry, subject=message
        )
    warn_past_tracer(message, category, stacklevel, **skip)
