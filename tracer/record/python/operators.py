"""Python's operators and the built-in functions that call a special method, step by step as Python does them."""

from __future__ import annotations

import contextlib
import itertools
import operator
import types
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from tracer import torch_private
from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT, NUMBERS
from tracer.objects.sources import Guard, Test
from tracer.python_versions import TUPLE_ASKS_FOR_LENGTH, FrozenDict
from tracer.record.frames import is_library
from tracer.record.python import contents, polyfills
from tracer.record.python.attributes import call_member, load
from tracer.record.python.handlers import call_pure, handles, methods
from tracer.record.recorder import Recorder
from tracer.record.sizes.symbols import SHARED_INTS
from tracer.record.torch import overrides
from tracer.record.torch.tensors import PLAIN_TENSORS
from tracer.trace.ir import Doubt, doubt_of

_ARITHMETIC = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "truediv",
    "//": "floordiv",
    "%": "mod",
    "**": "pow",
    "@": "matmul",
    "&": "and",
    "|": "or",
    "^": "xor",
    "<<": "lshift",
    ">>": "rshift",
}
_COMPARISONS = {"<": ("lt", "gt"), "<=": ("le", "ge"), ">": ("gt", "lt"), ">=": ("ge", "le")}
_COMPARISONS |= {"==": ("eq", "eq"), "!=": ("ne", "ne")}
# The function for each sign, and the function that does the same to numbers.
FUNCTIONS = {sign: getattr(operator, names[0]) for sign, names in _COMPARISONS.items()}
FUNCTIONS |= {sign: getattr(operator, f"__{name}__") for sign, name in _ARITHMETIC.items()}
_ON_NUMBERS = FUNCTIONS | {f"{sign}=": FUNCTIONS[sign] for sign in _ARITHMETIC}
FUNCTIONS |= {f"{sign}=": getattr(operator, f"__i{name}__") for sign, name in _ARITHMETIC.items()}
_SIGNS = {function: sign for sign, function in FUNCTIONS.items()}
_UNARY = {operator.neg: "__neg__", operator.pos: "__pos__", operator.invert: "__invert__", abs: "__abs__"}
# These raise where a number's would return NotImplemented, so Python asks the other operand first.
_SEQUENCE_OPERATORS = frozenset(methods((list, tuple, str, bytes, deque), "__add__ __mul__ __iadd__ __imul__"))
_REPEATS = frozenset(methods((list, tuple, str, bytes, deque), "__rmul__"))
# A loop reads these one item at a time.
_WALKED: tuple[type, ...] = (list, type({}.values()), type({}.items()))
_DICT_PARTS: dict[type, Any] = {type(part({})): part for part in (dict.keys, dict.values, dict.items)}
_DICT_PARTS[dict] = dict.keys
_SIZED = frozenset(methods((dict, FrozenDict, list, tuple, set, frozenset, deque), "__len__"))


def binary(recorder: Recorder, left: Any, right: Any, sign: str) -> Any:
    if type(left) in NUMBERS and type(right) in NUMBERS:
        if recorder.addresses and sign in ("==", "!=") and _are_addresses(recorder, left, right):
            return FUNCTIONS[sign](left, right)
        return recorder.symbols.compute(_ON_NUMBERS[sign], left, right)
    if sign in _COMPARISONS:
        return _compare(recorder, left, right, sign)
    name = _ARITHMETIC.get(sign) or _ARITHMETIC[sign[:-1]]
    attempts = [(left, f"__{name}__", right)]
    if type(right) is not type(left):
        reflected = right, f"__r{name}__", left
        is_first = issubclass(type(right), type(left)) and recorder.lookup(
            type(right), reflected[1]
        ) is not recorder.lookup(type(left), reflected[1])
        is_first |= (
            recorder.lookup(type(left), f"__{name}__") in _SEQUENCE_OPERATORS
            and recorder.lookup(type(right), reflected[1]) not in _REPEATS
        )
        attempts.insert(0 if is_first else 1, reflected)
    if sign not in _ARITHMETIC:
        # A list is extended only if the other operand has no sum to offer.
        is_second = type(left) in (list, deque) and attempts[0][1] == f"__r{name}__"
        attempts.insert(is_second, (left, f"__i{name}__", right))
    result = _first_answer(recorder, [attempt for attempt in attempts if not _is_bad_repeat(recorder, *attempt)])
    if result is NotImplemented:
        _raise_for(recorder, sign, left, right, attempts)
    return result


def _is_bad_repeat(recorder: Recorder, thing: Any, name: str, count: Any) -> bool:
    if "mul" not in name or recorder.lookup(type(thing), name) not in _SEQUENCE_OPERATORS | _REPEATS:
        return False
    return recorder.lookup(type(count), "__index__") is ABSENT


def _raise_for(recorder: Recorder, sign: str, left: Any, right: Any, attempts: list[tuple[Any, str, Any]]) -> NoReturn:
    """Python words the error. An operand whose Python has answered already is replaced by a mute one of its name."""
    talkers = [thing for thing, name, _ in attempts if contents.has_python(recorder, type(thing), name)]
    FUNCTIONS[sign](*(stand_in(each) if any(each is one for one in talkers) else each for each in (left, right)))
    raise AssertionError("Python found an answer where the recorder found none")


def stand_in(thing: Any, special: str = "", answer: Any = None) -> Any:
    """An object whose class is named as that of `thing`, and has at most one special method, which gives `answer`.

    Python can then judge an answer that `thing` has given, in the words of its own release, without asking again.
    """
    cls = type(thing)
    members = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (), members | ({special: lambda *_: answer} if special else {}))()


def _first_answer(recorder: Recorder, attempts: list[tuple[Any, str, Any]]) -> Any:
    for thing, name, other in attempts:
        method = recorder.lookup(type(thing), name)
        if method is not ABSENT and (result := call_member(recorder, method, thing, other)) is not NotImplemented:
            return result
    return NotImplemented


def _compare(recorder: Recorder, left: Any, right: Any, sign: str) -> Any:
    name, reflected = _COMPARISONS[sign]
    attempts = [(left, f"__{name}__", right), (right, f"__{reflected}__", left)]
    if type(right) is not type(left) and issubclass(type(right), type(left)):
        attempts.reverse()
    result = _first_answer(recorder, attempts)
    if result is not NotImplemented:
        return result
    if name in ("eq", "ne"):
        return identical(recorder, left, right) is (name == "eq")
    _raise_for(recorder, sign, left, right, attempts)


def _are_addresses(recorder: Recorder, *numbers: Any) -> bool:
    return all(id(number) in recorder.addresses or id(number) in recorder.fixed_addresses for number in numbers)


def identical(recorder: Recorder, left: Any, right: Any) -> bool:
    if type(left) is not type(right) or left is None or type(left) is bool:
        return left is right
    heap = recorder.heap
    if kinds.is_constant_nest(left) and kinds.is_constant_nest(right):
        return _identical_constants(recorder, left, right)
    if type(left) is weakref.ref:  # Python keeps one for each object, so a new one may be an old one.
        identical(recorder, recorder.call(left), recorder.call(right))
    if left is not right:
        seens = [heap.seen.get(id(each)) for each in (left, right)]
        sources = [seen.source for seen in seens if seen and seen.source]
        if len(sources) == 2 and not all(source.is_fixed for source in sources):
            heap.guards.append(Guard(sources[0], Test.IS_NO_ALIAS, sources[1]))
        elif kinds.is_constant_nest(left) or kinds.is_constant_nest(right):  # The other might become that constant.
            for nest in (left, right):
                contents.read_whole(recorder, nest)
        elif type(left) in (list, dict) and id(left) in recorder.read_only and id(right) in recorder.read_only:
            recorder.refuse("it asks whether two results of an lru_cache are one object", "Use `==`.")
        if issubclass(type(left), torch.Tensor):
            values = [recorder.tensors.known(each) for each in (left, right)]
            if any(value in recorder.tensors.may_be_aliases for value in values) or Doubt.TYPE in doubt_of(values):
                values = [recorder.tensors.value_of(each) for each in (left, right)]
                recorder.symbols.assume(operator.is_, *values, answer=False)
    return left is right


def _identical_constants(recorder: Recorder, left: Any, right: Any) -> bool:
    """Guards compare constants by value, which settles their identity only where Python keeps one of each."""
    if type(left) is int and left in SHARED_INTS:
        if not (left is right or recorder.symbols.compute(operator.eq, left, right)):
            return False
        return recorder.symbols.compute(operator.eq, recorder.symbols.pin(left), right)
    is_symbolic = id(left) in recorder.symbols.by_id or id(right) in recorder.symbols.by_id
    contents.look_at(recorder, left, right)
    if left is right and not is_symbolic:
        recorder.heap.compared_constants.add(id(left))
    elif left is not right and readers.matches(left, right):
        recorder.refuse(f"it asks whether two equal values of type {type(left).__name__} are one object", "Use `==`.")
    return recorder.heap.original(left) is recorder.heap.original(right)


def truth(recorder: Recorder, thing: Any) -> bool:
    cls = type(thing)
    if cls is bool or thing is None:
        return thing is True
    if cls in NUMBERS:
        return recorder.symbols.compute(operator.ne, thing, 0)
    if cls is str:
        return bool(thing) if id(thing) not in recorder.symbols.by_id else _is_filled_text(recorder, thing)
    method = recorder.lookup(cls, "__bool__")
    if method is not ABSENT:
        answer = call_member(recorder, method, thing)
        return answer if type(answer) is bool else bool(stand_in(thing, "__bool__", answer))
    method = recorder.lookup(cls, "__len__")
    if method in _SIZED:
        seen = recorder.heap.seen.get(id(thing))
        if seen is not None and not seen.is_edited:
            return recorder.heap.read(seen, readers.is_filled)
    return method is ABSENT or truth(recorder, length(recorder, thing))


def _is_filled_text(recorder: Recorder, text: str) -> bool:
    recorder.symbols.assume(bool, recorder.symbols.in_trace(text))
    return True


def length(recorder: Recorder, thing: Any) -> int:
    method = recorder.lookup(type(thing), "__len__")
    if method is ABSENT:
        return len(thing)
    found = as_index(recorder, call_member(recorder, method, thing))
    if (
        type(method) is types.FunctionType
        and not issubclass(type(thing), torch.Tensor)
        and recorder.symbols.compute(operator.lt, found, 0)
    ):
        raise ValueError("__len__() should return >= 0")
    return found


def as_index(recorder: Recorder, thing: Any) -> Any:
    """`operator.index(thing)`, which may be a symbol."""
    if type(thing) is int:
        return thing
    method = recorder.lookup(type(thing), "__index__")
    if method is ABSENT:
        return operator.index(thing)
    answer = call_member(recorder, method, thing)
    return answer if type(answer) is int else call_pure(recorder, operator.index, stand_in(thing, "__index__", answer))


def call_special(recorder: Recorder, native: Any, name: str, thing: Any, *args: Any) -> Any:
    """`native(thing, *args)`, for a function that does nothing but call the special method `name`."""
    method = recorder.lookup(type(thing), name)
    return native(thing, *args) if method is ABSENT or method is None else call_member(recorder, method, thing, *args)


def load_item(recorder: Recorder, container: Any, key: Any) -> Any:
    if issubclass(type(container), type) and recorder.lookup(type(container), "__getitem__") is ABSENT:
        method = load(recorder, container, "__class_getitem__", None)
        return container[key] if method is None else recorder.call(method, key)
    return call_special(recorder, operator.getitem, "__getitem__", container, key)


def is_in(recorder: Recorder, item: Any, container: Any) -> bool:
    cls = type(container)
    method = recorder.lookup(cls, "__contains__")
    if method is not ABSENT and method is not None:
        return truth(recorder, call_member(recorder, method, container, item))
    if method is None or not is_iterable(recorder, container):
        return item in container
    return recorder.call(polyfills.position, container, item) >= 0


def is_iterable(recorder: Recorder, thing: Any) -> bool:
    method = recorder.lookup(type(thing), "__iter__")
    return recorder.lookup(type(thing), "__getitem__") is not ABSENT if method is ABSENT else method is not None


def iterator_of(recorder: Recorder, thing: Any) -> Any:
    """`iter(thing)`."""
    if not is_iterable(recorder, thing):
        return iter(thing)
    method = recorder.lookup(type(thing), "__iter__")
    if method is ABSENT:
        return itertools.chain(recorder.call(polyfills.by_index, thing))  # A program may tell generators apart.
    if type(method) is types.WrapperDescriptorType and hasattr(type(thing), "__next__"):
        return thing
    iterator = call_member(recorder, method, thing)
    is_iterator = recorder.lookup(type(iterator), "__next__") is not ABSENT
    return iterator if is_iterator else iter(stand_in(thing, "__iter__", iterator))


def iterate(recorder: Recorder, thing: Any) -> Any:
    """An iterator over `thing` that C code can drive, with each step still recorded."""
    if type(thing) in (tuple, list) and id(thing) not in recorder.heap.seen:
        contents.guarded(recorder, thing)
        return iter(thing)
    iterator = iterator_of(recorder, thing)
    method = recorder.lookup(type(iterator), "__next__")
    if type(method) is not types.WrapperDescriptorType and type(iterator) is not _Steps:
        return _Steps(recorder, iterator)
    _before_advancing(recorder, iterator, is_new=iterator is not thing)
    return iterator


def iterate_to_fill(recorder: Recorder, thing: Any) -> Any:
    """The same for C code that fills a list, and first asks how long it will be."""
    iterator = _iterate_at_once(recorder, thing)
    if type(thing) not in PLAIN_TENSORS and contents.has_python(recorder, type(thing), "__len__"):
        with contextlib.suppress(TypeError):
            length(recorder, thing)
    elif contents.has_python(recorder, type(thing), "__length_hint__"):
        with contextlib.suppress(TypeError):
            call_special(recorder, operator.length_hint, "__length_hint__", thing)
    return iterator


def iterate_to_tuple(recorder: Recorder, thing: Any) -> Any:
    """The same for C code that makes a tuple."""
    return (iterate_to_fill if TUPLE_ASKS_FOR_LENGTH else _iterate_at_once)(recorder, thing)


def _iterate_at_once(recorder: Recorder, thing: Any) -> Any:
    """C code copies a dict in one step, which programs rely on while another thread edits it."""
    if type(thing) not in _DICT_PARTS:
        return iterate(recorder, thing)
    mapping, part = thing if type(thing) is dict else contents.viewed(recorder, thing), _DICT_PARTS[type(thing)]
    if part is dict.keys:
        return iter(contents.keys_of(recorder, mapping))
    return iter(part(contents.pairs_of(recorder, mapping)))


def as_iterable(recorder: Recorder, thing: Any, start: Any = iterate) -> Any:
    """The same for an instruction that has its own words for what is not iterable."""
    if type(thing) in (tuple, list):
        return thing if id(thing) not in recorder.heap.seen else contents.items_of(recorder, thing)
    if type(thing) is dict:  # An error of unpacking says how long one is.
        contents.keys_of(recorder, thing)
        return thing
    return start(recorder, thing) if is_iterable(recorder, thing) else thing


def as_delegate(recorder: Recorder, thing: Any) -> Any:
    """The same for `yield from`, whose caller may edit a list between two of its items."""
    return itertools.chain(iterate(recorder, thing)) if type(thing) is list else as_iterable(recorder, thing)


class _Steps:
    """Drives an iterator whose `__next__` is written in Python."""

    def __init__(self, recorder: Recorder, iterator: Any) -> None:
        self._recorder, self._iterator = recorder, iterator

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return call_special(self._recorder, next, "__next__", self._iterator)

    def __getattr__(self, name: str) -> Any:
        """`yield from` passes on `send`, `throw` and `close`."""
        return self._recorder.resolve(load(self._recorder, self._iterator, name))


def _before_advancing(recorder: Recorder, iterator: Any, *, is_new: bool = False) -> None:
    if not is_new:
        recorder.tape.before_reading_progress()
    code = iterator.gi_code if type(iterator) is types.GeneratorType else None
    if code is not None and code.co_exceptiontable and not is_library(code.co_filename):
        recorder.tape.generators.add(iterator)
    if seen := recorder.heap.seen.get(id(iterator)):
        remedy = "Take what you need from it before the call, and pass that."
        recorder.refuse(f"it advances {seen}, an iterator from before the call", remedy)


# The same, as functions.


@handles(*_SIGNS, takes=2)
def _binary(recorder: Recorder, function: Any, left: Any, right: Any) -> Any:
    return binary(recorder, left, right, _SIGNS[function])


@handles(*_UNARY, takes=1)
def unary(recorder: Recorder, function: Any, operand: Any) -> Any:
    if type(operand) is bool:
        return call_pure(recorder, function, operand)
    if type(operand) in NUMBERS:
        return recorder.symbols.compute(function, operand)
    return call_special(recorder, function, _UNARY[function], operand)


@handles(operator.is_, operator.is_not, takes=2)
def _is(recorder: Recorder, function: Any, left: Any, right: Any) -> bool:
    return identical(recorder, left, right) is (function is operator.is_)


@handles(bool, operator.truth, operator.not_, takes=(0, 1))
def _truth(recorder: Recorder, function: Any, *thing: Any) -> bool:
    return function(*(truth(recorder, each) for each in thing))


@handles(len, takes=1)
def _len(recorder: Recorder, function: Any, thing: Any) -> int:
    return length(recorder, thing)


@handles(operator.index, takes=1)
def _index(recorder: Recorder, function: Any, thing: Any) -> Any:
    return as_index(recorder, thing)


@handles(operator.getitem, takes=2)
def _getitem(recorder: Recorder, function: Any, container: Any, key: Any) -> Any:
    return load_item(recorder, container, key)


@handles(operator.setitem, takes=3)
@handles(operator.delitem, takes=2)
def _setitem(recorder: Recorder, function: Any, *args: Any) -> None:
    call_special(recorder, function, f"__{function.__name__}__", *args)


@handles(operator.contains, takes=2)
def _contains(recorder: Recorder, function: Any, container: Any, item: Any) -> bool:
    return is_in(recorder, item, container)


@handles(iter, takes=1)
def _iter(recorder: Recorder, function: Any, thing: Any) -> Any:
    if type(thing) in _WALKED:  # The program can keep this iterator and look at it, so it must be the real one.
        container = thing if type(thing) is list else contents.viewed(recorder, thing)
        if not ((seen := recorder.heap.seen.get(id(container))) and seen.is_of_class):  # That would hide its symbols.
            contents.read_whole(recorder, container)
            return function(thing)
    return iterator_of(recorder, thing)


@handles(next, takes=(1, 2))
def _next(recorder: Recorder, function: Any, iterator: Any, *default: Any) -> Any:
    method = recorder.lookup(type(iterator), "__next__")
    if method is ABSENT or type(method) is types.WrapperDescriptorType or type(iterator) is _Steps:
        _before_advancing(recorder, iterator)
        return function(iterator, *default)
    return function(_Steps(recorder, iterator), *default)


@handles(*methods(types.GeneratorType, "send throw close __next__"), takes=(1, 2))
def _resume(recorder: Recorder, function: Any, generator: Any, *args: Any) -> Any:
    _before_advancing(recorder, generator)
    return function(generator, *args)


@handles(*methods(object, "__eq__ __ne__"), takes=2)
def _object_equality(recorder: Recorder, function: Any, left: Any, right: Any) -> Any:
    if function is object.__eq__:
        return True if identical(recorder, left, right) else NotImplemented
    equal = call_member(recorder, recorder.lookup(type(left), "__eq__"), left, right)
    return equal if equal is NotImplemented else not truth(recorder, equal)


@handles(*methods((types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType), "__eq__ __ne__"), takes=2)
def _method_equality(recorder: Recorder, function: Any, left: Any, right: Any) -> Any:
    if type(right) is type(left) and not (kinds.is_definition(left) and kinds.is_definition(right)):
        for name in ("__func__", "__self__") if type(left) is types.MethodType else ("__self__",):
            identical(recorder, load(recorder, left, name), load(recorder, right, name))
    return function(left, right)


@handles(*methods(torch_private.TensorBase, " ".join(torch_private.TENSOR_OPERATORS)), takes=(1, 2))
def _tensor_operator(recorder: Recorder, function: Any, tensor: torch.Tensor, *other: Any) -> Any:
    """Torch's operators answer NotImplemented for what is no tensor or number, and else call the named method."""
    if other and not (issubclass(type(other[0]), torch.Tensor | int | float | complex) or _is_numpy_number(other[0])):
        if hasattr(type(other[0]), "__torch_function__") or hasattr(type(other[0]), "__array__"):
            recorder.refuse(f"it computes with a tensor and a {type(other[0]).__name__}")
        return function(tensor, *other)
    if function.__name__ == "__eq__" and (overriding := overrides.overriding(recorder, (tensor, *other))):
        return overrides.dispatch(recorder, function, overriding, (tensor, *other), {})  # It alone keeps its own name.
    method = getattr(torch_private.TensorBase, torch_private.TENSOR_OPERATORS[function.__name__])
    return recorder.resolve(method)(tensor, *other)


def _is_numpy_number(thing: Any) -> bool:
    return type(thing).__module__ == "numpy" and kinds.is_constant(thing)
