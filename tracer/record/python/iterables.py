"""The built-in functions and those of `itertools` that take iterables. Each step of those stays recorded."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch

from tracer.objects import kinds
from tracer.objects.kinds import ABSENT, NUMBERS
from tracer.record.python import containers, contents, operators, polyfills
from tracer.record.python.contents import look_at
from tracer.record.python.handlers import handles, methods
from tracer.record.recorder import Recorder


@handles(sum, math.prod, takes=(1, 2), keywords=("start",))
def _sum(recorder: Recorder, function: Any, items: Any, *first: Any, **named: Any) -> Any:
    if first and named:
        return function(items, *first, **named)  # For its error.
    (start,) = (*first, *named.values()) or (int(function is math.prod),)
    if function is sum and issubclass(type(start), str | bytes | bytearray):
        return function((), start)  # For its error.
    iterator = operators.iterate(recorder, items)

    def is_plain(cls: type) -> bool:
        return issubclass(cls, int | float | complex) and not contents.has_python(recorder, cls, "__add__", "__radd__")

    numbers, rest = _leading_numbers(iterator, is_plain) if is_plain(type(start)) else ([], iterator)
    # `sum` keeps the rounding errors of floats and complex numbers, which no chain of additions does.
    is_inexact = not {float, complex}.isdisjoint(map(type, (start, *numbers)))
    if function is sum and is_inexact and len(numbers) > 2 - bool(first or named):
        look_at(recorder, start, numbers)
        start, numbers = function(numbers, start), []
    combine = operator.add if function is sum else operator.mul
    return recorder.call(polyfills.fold, combine, itertools.chain(numbers, rest), start)


def _leading_numbers(iterator: Iterator[Any], is_number: Any = NUMBERS.__contains__) -> tuple[list[Any], Any]:
    """The numbers that an iterator starts with, and an iterable of the rest, which is false if there is none."""
    numbers: list[Any] = []
    for item in iterator:
        if not is_number(type(item)):
            return numbers, itertools.chain([item], iterator)
        numbers.append(item)
    return numbers, ()


@handles(functools.reduce, takes=(2, 3), keywords=("initial",))
def _reduce(recorder: Recorder, function: Any, combine: Any, items: Any, *start: Any, **named: Any) -> Any:
    if named:
        start = (function(combine, (), *start, **named),)  # It raises if it does not take them.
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
def _sorted(recorder: Recorder, function: Any, items: Any, **options: Any) -> list[Any]:
    items = [*operators.iterate_to_fill(recorder, items)]
    _sort_own(recorder, items, **options)
    return items


@handles(list.sort, takes=1, keywords=("key", "reverse"))
def _sort(recorder: Recorder, function: Any, items: list[Any], **options: Any) -> None:
    if seen := recorder.heap.seen.get(id(items)):
        recorder.sharing.require_solitude(seen)
    if recorder.tape.refusal:  # Another thread must not find it empty for longer than in eager.
        return function(items, **options)
    ordered = contents.items_of(recorder, items)
    if seen:
        recorder.heap.settle(seen)
    held = list.copy(items)
    list.clear(items)  # To the key, the list looks empty. A replay need not do that.
    try:
        _sort_own(recorder, ordered, **options)
        if list.__len__(items):
            recorder.refuse("it changes a list while it sorts it")
            raise ValueError("list modified during sort")
    finally:
        list.__setitem__(items, slice(None), held)
        containers.edit(recorder, list.__setitem__, items, slice(None), ordered)
    return None


def _sort_own(recorder: Recorder, items: list[Any], key: Any = None, reverse: Any = False) -> None:
    """If a comparison raises, the list is left as far sorted as Python leaves it."""
    keys = items if key is None else [recorder.call(key, item) for item in items]

    def compare(first: int, second: int) -> int:  # A sort asks only whether one is less than another.
        return -operators.truth(recorder, operators.binary(recorder, keys[first], keys[second], "<"))

    order = [*range(len(items))]
    try:
        order.sort(key=functools.cmp_to_key(compare), reverse=operators.truth(recorder, reverse))
    finally:
        items[:] = [items[at] for at in order]


@handles(reversed, takes=1)
def _reversed(recorder: Recorder, function: Any, sequence: Any) -> Any:
    cls = type(sequence)
    if cls is tuple:
        return function(tuple(contents.items_of(recorder, sequence)))
    if recorder.lookup(cls, "__reversed__") is not ABSENT:
        return operators.call_special(recorder, function, "__reversed__", sequence)
    if any(recorder.lookup(cls, name) is ABSENT for name in ("__len__", "__getitem__")):
        return function(sequence)
    return itertools.chain(recorder.call(polyfills.backwards, sequence, operators.length(recorder, sequence)))


# Iterators and containers that are made from iterables, with the places of those and of a function among the arguments.
_ALL = slice(None)
_FILLING = (tuple, tuple.__new__, itertools.product, itertools.permutations, itertools.combinations)
_ITERATING: dict[Any, tuple[slice, int | None]] = {
    **dict.fromkeys((zip, itertools.product, itertools.zip_longest, itertools.pairwise), (_ALL, None)),
    **dict.fromkeys((tuple, enumerate, itertools.islice, itertools.cycle, itertools.tee), (slice(1), None)),
    **dict.fromkeys((itertools.permutations, itertools.combinations, itertools.batched), (slice(1), None)),
    **dict.fromkeys(
        (map, filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile), (slice(1, None), 0)
    ),
    vars(tuple)["__new__"]: (slice(1, None), None),
}


@handles(*_ITERATING, keywords=("strict", "start", "repeat", "fillvalue", "r", "n"))
def _iterating(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    iterables, callback = _ITERATING[function]
    if function is tuple and args and type(args[0]) is tuple:
        return args[0]
    given, start = list(args), operators.iterate_to_tuple if function in _FILLING else operators.iterate
    for at in range(len(args)):
        if at in range(len(args))[iterables]:
            given[at] = start(recorder, args[at])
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


@handles(itertools.chain)
def _chain(recorder: Recorder, function: Any, *rows: Any) -> Any:
    return recorder.call(function.from_iterable, rows)  # Each is started only when the one before has ended.


@handles(*methods(itertools.chain, "from_iterable"), takes=2)
def _flatten(recorder: Recorder, function: Any, cls: type, rows: Any) -> Any:
    return function(cls, map(functools.partial(operators.iterate, recorder), operators.iterate(recorder, rows)))


@handles(itertools.accumulate, takes=(1, 2), keywords=("initial",))
def _accumulate(recorder: Recorder, function: Any, items: Any, combine: Any = None, **initial: Any) -> Any:
    combine = operator.add if combine is None else combine
    return function(operators.iterate(recorder, items), functools.partial(recorder.call, combine), **initial)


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
    return function(*([_as_size(recorder, n) for n in operators.iterate(recorder, each)] for each in items))


def _as_size(recorder: Recorder, number: Any) -> Any:
    return number if kinds.is_constant(number) else operators.as_index(recorder, number)
