"""The built-in functions and classes that are free of effects, grouped by what they do with their arguments."""

from __future__ import annotations

import abc
import bisect
import builtins
import cmath
import functools
import itertools
import math
import operator
import re
import sys
import threading
import types
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import kinds
from tracer.objects.kinds import ABSENT, NUMBERS
from tracer.record.frames import calling_frame
from tracer.record.python import attributes, containers, contents, operators, polyfills
from tracer.record.python.contents import look_at
from tracer.record.python.handlers import BY_OWNER, BY_TYPE, handles, methods, refuse_call
from tracer.record.recorder import Recorder, Unobserved
from tracer.trace.numbers import NUMBER_FUNCTIONS

_ALLOCATED_EMPTY = (object, dict, list, set, deque, types.SimpleNamespace, property)
_EXCEPTIONS = tuple(cls for cls in vars(builtins).values() if isinstance(cls, type) and issubclass(cls, BaseException))
_MATH = [each for module in (math, cmath) for each in vars(module).values() if type(each) is types.BuiltinFunctionType]
_DELEGATING = (int, float, round, math.floor, math.ceil, math.trunc)  # Each calls the special method of its name.
_ON_INTS = ("gcd", "lcm", "comb", "perm", "factorial", "isqrt", "trunc")
_MATH_ON_ITERABLES = (math.prod, math.fsum, math.dist, getattr(math, "sumprod", math.fsum))


# They keep their arguments, or look at nothing but their types.
@handles(
    *(slice, types.MethodType, types.MappingProxyType, property, staticmethod, classmethod, types.CellType),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller, threading.Lock, threading.RLock, object),
    *(vars(cls)["__new__"] for cls in _ALLOCATED_EMPTY),
    *methods(object, "__init__ __lt__ __le__ __gt__ __ge__ __init_subclass__ __subclasshook__"),
    *methods((list, dict, tuple, set, frozenset, deque, defaultdict), "__class_getitem__"),
    *methods((type, types.UnionType, types.GenericAlias), "__or__ __ror__"),
    *methods(types.NoneType, "__bool__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"),
    *methods(
        (types.BuiltinFunctionType, types.MethodWrapperType, types.UnionType, types.GenericAlias), "__eq__ __ne__"
    ),
    *torch_private.TYPE_TESTS,
    keywords=None,
)
def _keep(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# They look at their arguments through and through, and at nothing else.
@handles(
    *(bin, hex, oct, chr, ord, bytes, complex, sys.intern, unicodedata.normalize, unicodedata.category),
    *(bisect.bisect_left, bisect.bisect_right, torch.finfo, torch.iinfo, torch.promote_types, torch.can_cast),
    str.maketrans,
    *torch_private.PURE_FUNCTIONS,
    keywords=None,
)
@handles(
    *(bytes, complex, range, re.Pattern, re.Match, torch.dtype, torch.device, torch.finfo, torch.iinfo),
    *(torch.layout, torch.memory_format, types.EllipsisType, types.NotImplementedType),
    table=BY_OWNER,
    keywords=None,
)
def look_and_call(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__enter__", "__exit__"):  # A device, as the default for a block.
        return refuse_call(recorder, function, *args, **kwargs)
    is_method = type(function) in kinds.C_METHODS
    is_own_match = is_method and type(args[0]) is re.Match
    if not (name in ("__eq__", "__ne__") and not kinds.is_constant_nest(args[-1])):
        look_at(recorder, args[is_own_match:], kwargs)
    return function(*args, **kwargs)


@handles(int, float, bool, str, table=BY_OWNER, takes=(1, 8), keywords=None)
def _use_primitive(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A method of a number or text. It reads that one's plain value, also in a subclass."""
    name = function.__name__
    if name in ("__int__", "__index__", "__float__") and type(args[0]) in NUMBERS:
        return recorder.symbols.compute(float if name == "__float__" else int, args[0])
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
    look_at(recorder, args)
    return function(cls, *args)


@handles(range, torch.device, takes=(1, 3), keywords=("type", "index"))
def _of_indices(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(operators.as_index(recorder, arg) if hasattr(type(arg), "__index__") else arg for arg in args)
    return look_and_call(recorder, function, *args, **kwargs)


@handles(int, float, round, divmod, pow, *(each for each in _MATH if each not in _MATH_ON_ITERABLES), keywords=None)
def _on_numbers(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    if args and not kwargs and all(type(arg) in NUMBERS and id(arg) not in recorder.addresses for arg in args):
        if function is divmod and len(args) == 2:
            return tuple(recorder.symbols.compute(part, *args) for part in (operator.floordiv, operator.mod))
        if type(args[0]) is function and len(args) == 1:
            return args[0]
        if function in NUMBER_FUNCTIONS:
            return recorder.symbols.compute(function, *args)
    elif args and not kwargs and not kinds.is_constant(args[0]):
        if function is pow and len(args) == 2:
            return operators.binary(recorder, *args, "**")
        special = recorder.lookup(type(args[0]), f"__{function.__name__}__") if function in _DELEGATING else ABSENT
        if special is not ABSENT and (len(args) == 1 or function is round):
            found = attributes.call_member(recorder, special, *args)
            return _as_exactly(function, found) if function in (int, float) else found
        if (
            issubclass(type(args[0]), torch.Tensor)
            and function.__module__ == "math"
            and function.__name__ not in _ON_INTS
        ):
            return _on_numbers(recorder, function, _on_numbers(recorder, float, args[0]), *args[1:])
    return look_and_call(recorder, function, *args, **kwargs)


def _as_exactly(cls: type, number: Any) -> Any:
    if not issubclass(type(number), cls):
        raise TypeError(f"__{cls.__name__}__ returned non-{cls.__name__} (type {type(number).__name__})")
    return number if type(number) is cls else vars(cls)[f"__{cls.__name__}__"](number)


@handles(*_MATH_ON_ITERABLES[1:], takes=(1, 2))
def _on_iterables_of_numbers(recorder: Recorder, function: Any, *iterables: Any) -> Any:
    return look_and_call(recorder, function, *([*operators.iterate(recorder, each)] for each in iterables))


@handles(sum, math.prod, takes=(1, 2), keywords=("start",))
def _sum(recorder: Recorder, function: Any, items: Any, *first: Any, **named: Any) -> Any:
    (start,) = (*first, *named.values()) or (int(function is math.prod),)
    if function is sum and issubclass(type(start), str | bytes | bytearray):
        return function((), start)  # For its error.
    numbers, rest = _leading_numbers(operators.iterate(recorder, items))
    # From 3.12, `sum` keeps the rounding errors of floats, which no chain of additions does.
    if function is sum and sys.version_info >= (3, 12) and type(start) in NUMBERS:
        if float in map(type, (start, *numbers)) and len(numbers) > 2 - bool(first or named):
            look_at(recorder, start, numbers)
            start, numbers = function(numbers, start), []
    combine = operator.add if function is sum else operator.mul
    return recorder.call(polyfills.fold, combine, itertools.chain(numbers, rest), start)


def _leading_numbers(iterator: Iterator[Any]) -> tuple[list[Any], Any]:
    """The numbers that an iterator starts with, and an iterable of the rest, which is false if there is none."""
    numbers: list[Any] = []
    for item in iterator:
        if type(item) not in NUMBERS:
            return numbers, itertools.chain([item], iterator)
        numbers.append(item)
    return numbers, ()


@handles(functools.reduce, takes=(2, 3))
def _reduce(recorder: Recorder, function: Any, combine: Any, items: Any, *start: Any) -> Any:
    iterator = itertools.chain(start, operators.iterate(recorder, items))
    first = next(iterator, ABSENT)
    return function(combine, ()) if first is ABSENT else recorder.call(polyfills.fold, combine, iterator, first)


@handles(any, all, takes=1)
def _any(recorder: Recorder, function: Any, items: Any) -> bool:
    return recorder.call(polyfills.any_of if function is any else polyfills.all_of, items)


@handles(min, max, takes=(1, 1 << 30), keywords=("key", "default"))
def _extreme(recorder: Recorder, function: Any, *args: Any, **options: Any) -> Any:
    if len(args) > 1 and "default" in options:
        return function(*args, **options)  # For its error.
    items, key = operators.iterate(recorder, args[0] if len(args) == 1 else args), options.get("key")
    if key is None:
        numbers, rest = _leading_numbers(items)
        if not rest and len(numbers) > 1 and {*map(type, numbers)} in ({int}, {float}):
            return recorder.symbols.compute(function, *numbers)
        items = itertools.chain(numbers, rest)
    if (first := next(items, ABSENT)) is ABSENT:
        return function((), **options)
    return recorder.call(polyfills.extreme, first, items, key, operator.lt if function is min else operator.gt)


@handles(sorted, takes=1, keywords=("key", "reverse"))
def _sorted(recorder: Recorder, function: Any, items: Any, key: Any = None, reverse: Any = False) -> list[Any]:
    items = [*operators.iterate(recorder, items)]
    keys = items if key is None else [recorder.call(key, item) for item in items]

    def compare(first: int, second: int) -> int:  # A sort asks only whether one is less than another.
        return -operators.truth(recorder, operators.binary(recorder, keys[first], keys[second], "<"))

    order = function(range(len(items)), key=functools.cmp_to_key(compare), reverse=operators.truth(recorder, reverse))
    return [items[at] for at in order]


@handles(reversed, takes=1)
def _reversed(recorder: Recorder, function: Any, sequence: Any) -> Any:
    cls = type(sequence)
    if cls is tuple:
        return function(tuple(contents.items_of(recorder, sequence)))
    if recorder.lookup(cls, "__reversed__") is not ABSENT:
        return operators.call_special(recorder, function, "__reversed__", sequence)
    if any(recorder.lookup(cls, name) is ABSENT for name in ("__len__", "__getitem__")):
        return function(sequence)
    return recorder.call(polyfills.backwards, sequence, operators.length(recorder, sequence))


# Iterators and containers that are made from iterables, with the places of those and of a function among the arguments.
_ALL = slice(None)
_ITERATING: dict[Any, tuple[slice, int | None]] = {
    **dict.fromkeys((zip, itertools.chain, itertools.product, itertools.zip_longest, itertools.pairwise), (_ALL, None)),
    **dict.fromkeys((tuple, enumerate, itertools.islice, itertools.cycle, itertools.tee), (slice(1), None)),
    **dict.fromkeys((itertools.permutations, itertools.combinations), (slice(1), None)),
    **dict.fromkeys(
        (map, filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile), (slice(1, None), 0)
    ),
    vars(tuple)["__new__"]: (slice(1, None), None),
}


@handles(*_ITERATING, keywords=("strict", "start", "repeat", "fillvalue", "r"))
def _iterating(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    iterables, callback = _ITERATING[function]
    if function is tuple and args and type(args[0]) is tuple:
        return args[0]
    given = list(args)
    for at in range(len(args)):
        if at in range(len(args))[iterables]:
            given[at] = operators.iterate(recorder, args[at])
        elif at == callback:
            called = args[at] if function is map else recorder.call(polyfills.truth_of, args[at])
            given[at] = functools.partial(recorder.call, called)
        elif not isinstance(args[at], type):
            look_at(recorder, args[at])
    look_at(recorder, [option for name, option in kwargs.items() if name != "fillvalue"])
    return function(*given, **kwargs)


@handles(itertools.starmap, takes=2)
def _starmap(recorder: Recorder, function: Any, called: Any, rows: Any) -> Any:
    rows = map(functools.partial(operators.as_iterable, recorder), operators.iterate(recorder, rows))
    return function(functools.partial(recorder.call, called), rows)


@handles(*methods(itertools.chain, "from_iterable"), takes=2)
def _flatten(recorder: Recorder, function: Any, cls: type, rows: Any) -> Any:
    return function(cls, map(functools.partial(operators.iterate, recorder), operators.iterate(recorder, rows)))


@handles(itertools.accumulate, takes=(1, 2), keywords=("initial",))
def _accumulate(recorder: Recorder, function: Any, items: Any, combine: Any = None, **initial: Any) -> Any:
    return function(
        operators.iterate(recorder, items), functools.partial(recorder.call, combine or operator.add), **initial
    )


@handles(itertools.groupby, takes=(1, 2), keywords=("key",))
def _group(recorder: Recorder, function: Any, items: Any, key: Any = None) -> Any:
    def key_of(item: Any) -> Any:
        found = item if key is None else recorder.call(key, item)
        look_at(recorder, found)
        return found

    return function(operators.iterate(recorder, items), key_of)


@handles(itertools.repeat, itertools.count, takes=(0, 2))
def _repeat(recorder: Recorder, function: Any, *args: Any) -> Any:
    look_at(recorder, args[function is itertools.repeat :])
    return function(*args)


@handles(vars(frozenset)["__new__"], takes=(1, 2))
def _new_frozenset(recorder: Recorder, function: Any, cls: type, *items: Any) -> Any:
    return function(cls, *(containers.as_keys(recorder, each) for each in items))


@handles(torch.Size, takes=(0, 1))
def _size(recorder: Recorder, function: Any, *items: Any) -> Any:
    return function(*([operators.as_index(recorder, n) for n in operators.iterate(recorder, each)] for each in items))


@handles(functools.partial, takes=(1, 1 << 30), keywords=None)
def _partial(recorder: Recorder, function: Any, called: Any, /, *args: Any, **kwargs: Any) -> Any:
    if issubclass(type(called), functools.partial):  # Its arguments are copied into the new one.
        for part in _parts_of_partial(recorder, called)[1:]:
            contents.read_whole(recorder, part)
    return function(called, *args, **kwargs)


def _parts_of_partial(recorder: Recorder, partial: Any) -> list[Any]:
    return [attributes.named_field(recorder, partial, functools.partial, name) for name in ("func", "args", "keywords")]


@handles(functools.partial.__call__, takes=(1, 1 << 30), keywords=None)
def _call_partial(recorder: Recorder, function: Any, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    called, first, keywords = _parts_of_partial(recorder, partial)
    return recorder.call(
        called, *contents.items_of(recorder, first), *args, **contents.pairs_of(recorder, keywords) | kwargs
    )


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


class _Hashed:
    """Lets Python treat what a `__hash__` gave as it always does."""

    def __init__(self, found: Any) -> None:
        self.found = found

    def __hash__(self) -> int:
        return self.found


@handles(callable, takes=1)
def _callable(recorder: Recorder, function: Any, thing: Any) -> bool:
    recorder.lookup(type(thing), "__call__")
    return function(thing)


@handles(hash, takes=1)
def _hash(recorder: Recorder, function: Any, thing: Any) -> Any:
    if contents.has_python(recorder, type(thing), "__hash__"):
        found = recorder.symbols.pin(operators.call_special(recorder, function, "__hash__", thing))
        return function(_Hashed(found))
    return look_and_call(recorder, function, thing)


@handles(id, takes=1)
def _id(recorder: Recorder, function: Any, thing: Any) -> int:
    """An address serves to tell objects apart. That of an object which is new on each call must serve nothing else."""
    seen, address = recorder.heap.seen.get(id(thing)), function(thing)
    if (seen is not None and seen.is_fixed) or kinds.is_definition(thing) or thing is None:
        recorder.fixed_addresses[id(address)] = address
    else:
        recorder.addresses[id(address)] = address
    recorder.heap.aliases_matter.add(type(thing))
    return address


# Classes.


@handles(type, takes=(1, 3), keywords=None)
def _type(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> type:
    if len(args) == 1:
        recorder.symbols.settle_type(args[0])
        return function(*args, **kwargs)
    if len(args) == 3 and type(args[2]) is dict and "__module__" not in args[2]:  # It would be that of this frame.
        args = *args[:2], {**args[2], "__module__": calling_frame().f_globals.get("__name__")}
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
    if recorder.lookup(type(thing), "__class__") is vars(object)["__class__"]:
        return False
    claimed = attributes.load(recorder, thing, "__class__", None)
    return issubclass(type(claimed), type) and any(base is cls for base in recorder.order_of(claimed))


@handles(type.__subclasscheck__, takes=2)
def _subclass_check(recorder: Recorder, function: Any, cls: type, other: Any) -> bool:
    if issubclass(type(other), type):
        recorder.order_of(other)
    return function(cls, other)


@handles(vars(abc)["_abc_instancecheck"], vars(abc)["_abc_subclasscheck"], takes=2)
def _abstract_check(recorder: Recorder, function: Any, cls: type, thing: Any) -> bool:
    """An abstract class remembers its answers until some class is registered with one."""
    recorder.heap.watch(abc.get_cache_token, (), abc.get_cache_token())
    if recorder.lookup(type(thing), "__class__") is not vars(object)["__class__"] and not isinstance(thing, type):
        attributes.load(recorder, thing, "__class__")
    return function(cls, thing)


@handles(type.__call__, takes=(1, 1 << 30), keywords=None)
def instantiate(recorder: Recorder, function: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    new, init = attributes.load(recorder, cls, "__new__"), recorder.lookup(cls, "__init__")
    if recorder.lookup(cls, "__del__") is not ABSENT:
        recorder.refuse(f"it makes a {cls.__name__}, which has a finaliser")
    elif type(new) is types.BuiltinFunctionType and issubclass(cls, BaseException):
        new = Unobserved(new)
        if cls is OSError and len(args) > 1:  # The error number picks the subclass.
            recorder.symbols.pin(args[0])
    elif (
        type(new) is types.BuiltinFunctionType
        and type(init) is types.WrapperDescriptorType
        and recorder.resolve(new) is new
    ):
        return function(cls, *args, **kwargs)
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
