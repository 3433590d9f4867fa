"""Making instances, and asking for their classes."""

from __future__ import annotations

import abc
import builtins
import types
import weakref
from typing import Any

from tracer.objects.kinds import ABSENT
from tracer.record.python import attributes, contents, operators
from tracer.record.python.callers import call_from_its_line
from tracer.record.python.handlers import handles, methods, refuse_call, refuse_finaliser
from tracer.record.recorder import Recorder, Unobserved

_EXCEPTIONS = tuple(cls for cls in vars(builtins).values() if isinstance(cls, type) and issubclass(cls, BaseException))


@handles(type, takes=(1, 3), keywords=None)
def _type(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> type:
    if len(args) == 1:
        recorder.symbols.settle_type(args[0])
        return function(*args, **kwargs)
    return refuse_call(recorder, function, *args, **kwargs)


@handles(isinstance, issubclass, takes=2)
def is_instance(recorder: Recorder, function: Any, thing: Any, classes: Any) -> bool:
    if type(classes) is types.UnionType or issubclass(type(classes), tuple):
        each = classes.__args__ if type(classes) is types.UnionType else contents.items_of(recorder, classes)
        return any(is_instance(recorder, function, thing, cls) for cls in each)
    recorder.symbols.settle_type(thing)
    if function is isinstance and type(thing) is classes:
        return True
    check = recorder.lookup(type(classes), "__instancecheck__" if function is isinstance else "__subclasscheck__")
    if check is ABSENT:
        return function(thing, classes)
    return operators.truth(recorder, attributes.call_member(recorder, check, classes, thing))


@handles(type.__instancecheck__, takes=2)
def _instance_check(recorder: Recorder, function: Any, cls: type, thing: Any) -> bool:
    if any(base is cls for base in recorder.order_of(type(thing))):
        return True
    if not _may_claim_a_class(recorder, type(thing)):
        return False
    claimed = attributes.load(recorder, thing, "__class__", None)
    return issubclass(type(claimed), type) and any(base is cls for base in recorder.order_of(claimed))


def _may_claim_a_class(recorder: Recorder, cls: type) -> bool:
    """Whether the `__class__` of an instance may be another than its type, as that of a proxy is."""
    is_proxy = cls in weakref.ProxyTypes or contents.has_python(recorder, cls, "__getattribute__")
    return is_proxy or recorder.lookup(cls, "__class__") is not vars(object)["__class__"]


@handles(type.__subclasscheck__, takes=2)
def _subclass_check(recorder: Recorder, function: Any, cls: type, other: Any) -> bool:
    if issubclass(type(other), type):
        recorder.order_of(other)
    return function(cls, other)


@handles(vars(abc)["_abc_instancecheck"], vars(abc)["_abc_subclasscheck"], takes=2)
def _abstract_check(recorder: Recorder, function: Any, cls: type, thing: Any) -> bool:
    """An abstract class remembers its answers until some class is registered with one."""
    recorder.heap.watch(abc.get_cache_token, (), abc.get_cache_token())
    home = getattr(recorder.lookup(type(cls), "__subclasscheck__"), "__module__", "")
    if function.__name__ == "_abc_instancecheck" and home not in ("abc", "typing", "typing_extensions"):
        recorder.refuse(f"it asks for an instance of {cls.__name__}, whose __subclasscheck__ C code would call")
    if _may_claim_a_class(recorder, type(thing)) and not isinstance(thing, type):
        attributes.load(recorder, thing, "__class__")
    return call_from_its_line(function, (cls, thing), {})[0]  # A protocol asks whether its caller is `abc`.


@handles(type.__call__, takes=(1, 1 << 30), keywords=None)
def instantiate(recorder: Recorder, function: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    new, init = attributes.load(recorder, cls, "__new__"), recorder.lookup(cls, "__init__")
    refuse_finaliser(recorder, cls)
    if isinstance(cls, abc.ABCMeta):
        recorder.lookup(cls, "__abstractmethods__")  # For its guard: `object.__new__` asks whether there are any.
    if type(new) is types.BuiltinFunctionType and issubclass(cls, BaseException):
        new = Unobserved(new)
        if issubclass(cls, SyntaxError | BaseExceptionGroup):  # These unpack a sequence.
            for arg in args:
                if type(arg) is list:
                    contents.read_whole(recorder, arg)
        if cls is OSError and len(args) > 1:  # The error number picks the subclass.
            recorder.symbols.pin(args[0])
    elif (
        type(new) is types.BuiltinFunctionType
        and type(init) is types.WrapperDescriptorType
        and recorder.resolve(new) is new
    ):
        return call_from_its_line(function, (cls, *args), kwargs)[0]  # Some name their caller's module.
    made = recorder.call(new, cls, *args, **kwargs)
    if issubclass(type(made), cls):
        init = recorder.lookup(type(made), "__init__")
        answer = recorder.call(attributes.bind(recorder, init, made, type(made)), *args, **kwargs)
        if answer is not None:
            raise TypeError(f"__init__() should return None, not '{type(answer).__name__}'")
    return made


@handles(property.__init__, keywords=None)
@handles(*methods(_EXCEPTIONS, "__init__ with_traceback"), keywords=None)
def _start_own(recorder: Recorder, function: Any, made: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(made) in recorder.heap.seen:
        return refuse_call(recorder, function, made, *args, **kwargs)
    return function(made, *args, **kwargs)
