"""The built-in functions and classes that are free of effects, grouped by what they do with their arguments."""

from __future__ import annotations

import bisect
import cmath
import functools
import math
import operator
import re
import sys
import threading
import types
import unicodedata
from collections import defaultdict, deque
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import kinds
from tracer.objects.kinds import ABSENT, NUMBERS
from tracer.python_versions import FrozenDict, Interpolation, Placeholder, Sentinel, Template, functions
from tracer.record.python import attributes, contents, operators, text
from tracer.record.python.contents import look_at
from tracer.record.python.handlers import BY_OWNER, BY_TYPE, call_pure, handles, methods, refuse_call, refuse_finaliser
from tracer.record.recorder import Recorder
from tracer.trace.numbers import NUMBER_FUNCTIONS

_ALLOCATED_EMPTY = (object, dict, list, set, deque, types.SimpleNamespace, property)
_GENERIC: tuple[Any, ...] = (list, dict, tuple, set, frozenset, deque, defaultdict, slice, types.UnionType)
_GENERIC += (FrozenDict, Template, Interpolation)
_MATH = [each for module in (math, cmath) for each in vars(module).values() if type(each) is types.BuiltinFunctionType]
_DELEGATING = (int, float, round, math.floor, math.ceil, math.trunc)  # Each calls the special method of its name.
_ON_INTS = ("gcd", "lcm", "comb", "perm", "factorial", "isqrt", "trunc")
_MATH_ON_ITERABLES = (math.prod, math.fsum, math.dist, math.sumprod)


# They keep their arguments, or look at nothing but their types.
@handles(
    *(slice, types.MethodType, types.MappingProxyType, property, staticmethod, classmethod, types.CellType),
    *(operator.itemgetter, operator.methodcaller, threading.Lock, threading.RLock, object),
    *methods(object, "__init__ __lt__ __le__ __gt__ __ge__ __init_subclass__ __subclasshook__"),
    *methods((type, types.UnionType, types.GenericAlias, Sentinel), "__or__ __ror__"),
    *methods(Sentinel, "__copy__ __deepcopy__"),
    *functions(operator, "is_none is_not_none"),
    *methods(types.NoneType, "__bool__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"),
    *methods((types.UnionType, types.GenericAlias), "__eq__ __ne__"),
    *torch_private.TYPE_TESTS,
    keywords=None,
)
def _keep(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@handles(*methods(_GENERIC, "__class_getitem__"), takes=2)
def _subscript_class(recorder: Recorder, function: Any, cls: type, parameters: Any) -> Any:
    """A trace holds an alias such as `list[int]` as it is, so its parameters must be the same on each call."""
    for part in contents.items_of(recorder, parameters) if type(parameters) is tuple else [parameters]:
        if kinds.is_constant_nest(part):
            look_at(recorder, part)
        elif id(part) in recorder.heap.seen:
            recorder.heap.keep_identity(part, "")
        elif not (kinds.is_definition(part) or type(part).__module__ == "typing"):
            recorder.refuse(f"it makes an alias of {cls.__name__} that holds a {type(part).__name__}")
    return function(cls, parameters)


@handles(*(vars(cls)["__new__"] for cls in _ALLOCATED_EMPTY), takes=(1, 1 << 30), keywords=None)
def _allocate(recorder: Recorder, function: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    refuse_finaliser(recorder, cls)
    return function(cls, *args, **kwargs)


# They look at their arguments through and through, and at nothing else.
@handles(
    *(bin, hex, oct, chr, ord, bytes, complex, sys.intern, unicodedata.normalize, unicodedata.category),
    *(bisect.bisect_left, bisect.bisect_right, torch.finfo, torch.iinfo, torch.promote_types, torch.can_cast),
    *(str.maketrans, operator.attrgetter),
    *torch_private.PURE_FUNCTIONS,
    keywords=None,
)
@handles(
    *(bytes, complex, range, re.Pattern, re.Match, torch.dtype, torch.device, torch.finfo, torch.iinfo),
    *(torch.layout, torch.memory_format, types.EllipsisType, types.NotImplementedType, Sentinel),
    table=BY_OWNER,
    keywords=None,
)
def look_and_call(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__enter__", "__exit__"):  # A device, as the default for a block.
        return refuse_call(recorder, function, *args, **kwargs)
    is_method = type(function) in kinds.C_METHODS
    is_own_match = is_method and type(args[0]) is re.Match and id(args[0]) not in recorder.heap.seen
    if not (name in ("__eq__", "__ne__") and not kinds.is_constant_nest(args[-1])):
        look_at(recorder, args[is_own_match:], kwargs)
    return call_pure(recorder, function, *args, **kwargs)


@handles(int, float, bool, str, table=BY_OWNER, takes=(1, 8), keywords=None)
def _use_primitive(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A method of a number or text. It reads that one's plain value, also in a subclass."""
    name = function.__name__
    if name in ("__int__", "__index__", "__float__") and type(args[0]) in NUMBERS:
        return recorder.symbols.compute(float if name == "__float__" else int, args[0])
    if name == "__format__" and not kinds.is_constant(args[0]) and args[1:] == ("",):
        return text.to_text(recorder, str, args[0])
    is_operator = type(function) is types.WrapperDescriptorType and name not in (
        "__getitem__",
        "__mul__",
        "__rmul__",
        "__rmod__",
    )
    is_operator |= function.__objclass__ is not str and type(function) is types.WrapperDescriptorType
    if (
        is_operator
        and len(args) > 1
        and not issubclass(type(args[1]), str if function.__objclass__ is str else int | float)
    ):
        return function(*args)  # It answers NotImplemented, or raises, from the type alone.
    primitives = [each for each in args if issubclass(type(each), int | float | str)]
    look_at(recorder, [each for each in args if not issubclass(type(each), int | float | str)], kwargs)
    look_at(recorder, [each for each in primitives if type(each) in (int, float, str)])
    return function(*args, **kwargs)


@handles(*(vars(cls)["__new__"] for cls in (int, float, str)), takes=(1, 3))
def _new_primitive(recorder: Recorder, function: Any, cls: type, *args: Any) -> Any:
    refuse_finaliser(recorder, cls)
    look_at(recorder, args)
    return function(cls, *args)


@handles(range, torch.device, takes=(1, 3), keywords=("type", "index"))
def _of_indices(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(operators.as_index(recorder, arg) if hasattr(type(arg), "__index__") else arg for arg in args)
    return look_and_call(recorder, function, *args, **kwargs)


@handles(int, float, round, divmod, pow, *(each for each in _MATH if each not in _MATH_ON_ITERABLES), keywords=None)
def _on_numbers(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    if args and not kwargs and all(type(arg) in NUMBERS for arg in args):
        if function is divmod and len(args) == 2:
            return tuple(recorder.symbols.compute(part, *args) for part in (operator.floordiv, operator.mod))
        if type(args[0]) is function and len(args) == 1:
            recorder.symbols.settle_type(args[0])
            return args[0]
        if function in NUMBER_FUNCTIONS:
            return recorder.symbols.compute(function, *args)
    elif args and not kwargs and not kinds.is_constant(args[0]):
        if function is pow and len(args) == 2:
            return operators.binary(recorder, *args, "**")
        special = recorder.lookup(type(args[0]), f"__{function.__name__}__") if function in _DELEGATING else ABSENT
        if special is not ABSENT and (len(args) == 1 or function is round):
            found = attributes.call_member(recorder, special, *(arg for arg in args if arg is not None))
            return _as_exactly(recorder, function, found, args[0]) if function in (int, float) else found
        if (
            issubclass(type(args[0]), torch.Tensor)
            and function.__module__ == "math"
            and function.__name__ not in _ON_INTS
        ):
            return _on_numbers(recorder, function, _on_numbers(recorder, float, args[0]), *args[1:])
    return look_and_call(recorder, function, *args, **kwargs)


def _as_exactly(recorder: Recorder, cls: type, number: Any, thing: Any) -> Any:
    """What `int` or `float` makes of the answer that `thing` gave. It raises or warns unless that is of the type."""
    if type(number) is cls:
        return number
    recorder.refuse(f"the __{cls.__name__}__ of a {type(thing).__name__} gives a {type(number).__name__}")
    return cls(operators.stand_in(thing, f"__{cls.__name__}__", number))


@handles(*_MATH_ON_ITERABLES[1:], takes=(1, 2))
def _on_iterables_of_numbers(recorder: Recorder, function: Any, *iterables: Any) -> Any:
    return look_and_call(recorder, function, *([*operators.iterate(recorder, each)] for each in iterables))


@handles(functools.partial, takes=(1, 1 << 30), keywords=None)
def _partial(recorder: Recorder, function: Any, called: Any, /, *args: Any, **kwargs: Any) -> Any:
    if issubclass(type(called), functools.partial):  # Its arguments are copied into the new one.
        for part in _parts_of_partial(recorder, called)[1:]:
            recorder.heap.pin(part)
            contents.read_whole(recorder, part)
    return function(called, *args, **kwargs)


def _parts_of_partial(recorder: Recorder, partial: Any) -> list[Any]:
    return [attributes.named_field(recorder, partial, functools.partial, name) for name in ("func", "args", "keywords")]


@handles(functools.partial.__call__, takes=(1, 1 << 30), keywords=None)
def _call_partial(recorder: Recorder, function: Any, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    called, first, keywords = _parts_of_partial(recorder, partial)
    first = contents.items_of(recorder, first)
    gaps = [at for at, arg in enumerate(first) if type(arg) is Placeholder]
    if len(args) < len(gaps):
        return function(partial, *args, **kwargs)  # For its error.
    for at, arg in zip(gaps, args, strict=False):
        first[at] = arg
    return recorder.call(called, *first, *args[len(gaps) :], **contents.pairs_of(recorder, keywords) | kwargs)


@handles(operator.attrgetter, operator.itemgetter, table=BY_TYPE, takes=1)
def _call_getter(recorder: Recorder, getter: Any, thing: Any) -> Any:
    if seen := recorder.heap.seen.get(id(getter)):
        recorder.heap.keep_identity(getter, str(seen))
    keys = getter.__reduce__()[1]
    if type(getter) is operator.itemgetter:
        look_at(recorder, keys if seen else ())
        found = [operators.load_item(recorder, thing, key) for key in keys]
    else:
        found = [functools.reduce(functools.partial(attributes.load, recorder), key.split("."), thing) for key in keys]
    return found[0] if len(found) == 1 else tuple(found)


@handles(operator.call, takes=(1, 1 << 30), keywords=None)
def _call(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return recorder.call(*args, **kwargs)


@handles(types.CodeType.replace, takes=1, keywords=("co_name", "co_qualname"))
def _rename_code(recorder: Recorder, function: Any, code: types.CodeType, **names: Any) -> types.CodeType:
    """As torch's decorators do, for the sake of tracebacks."""
    look_at(recorder, names)
    return function(code, **names)


@handles(callable, takes=1)
def _callable(recorder: Recorder, function: Any, thing: Any) -> bool:
    recorder.lookup(type(thing), "__call__")
    return function(thing)


@handles(hash, takes=1)
def _hash(recorder: Recorder, function: Any, thing: Any) -> Any:
    if contents.has_python(recorder, type(thing), "__hash__"):
        found = operators.call_special(recorder, function, "__hash__", thing)
        if id(found) in recorder.addresses:
            return found
        return function(operators.stand_in(thing, "__hash__", recorder.symbols.pin(found)))
    return look_and_call(recorder, function, thing)


@handles(id, takes=1)
def _id(recorder: Recorder, function: Any, thing: Any) -> int:
    """An address serves to tell objects apart. That of an object which is new on each call must serve nothing else."""
    seen, address = recorder.heap.seen.get(id(thing)), function(recorder.heap.original(thing))
    if (seen is not None and seen.is_fixed) or kinds.is_definition(thing) or thing is None:
        recorder.fixed_addresses[id(address)] = address
    else:
        recorder.addresses[id(address)] = address
    recorder.heap.aliases_matter.add(type(thing))
    contents.refuse_unsure_identity(recorder, thing)
    return address
