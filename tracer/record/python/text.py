"""Turning values into text. Where a run-time number or a tensor goes in, the text is a symbol, so it costs no check."""

from __future__ import annotations

import decimal
import operator
import re
import types
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import kinds
from tracer.objects.kinds import ABSENT
from tracer.python_versions import FrozenDict
from tracer.pytree.constants import CONSTANT_TYPES
from tracer.record.python import attributes, contents, operators
from tracer.record.python.handlers import handles, methods, refuse_call
from tracer.record.recorder import Recorder
from tracer.record.torch.arguments import Arguments
from tracer.trace.ir import Call, Value, values_in

_NESTS = (tuple, list, torch.Size)
_SIMPLE = CONSTANT_TYPES - {decimal.Decimal} | {torch.Tensor, torch.nn.Parameter}  # A decimal's text has its settings.
_FIELD_WITH_ATTRIBUTE = re.compile(r"(?<!\{)(\{\{)*\{\w*(\[[^]]*\])*\.")


def words(recorder: Recorder, function: Any, *operands: Any) -> Any:
    """A text that C code makes of constants, symbols, tensors and sequences of those."""
    if not _is_simple(operands, depth=4):
        contents.look_at(recorder, *operands)
        return function(*operands)
    try:
        args = Arguments(recorder, keeps_sizes=True, keeps_texts=True).convert(operands)
    except Exception as error:
        recorder.tape.give_up(error)
        return function(*operands)
    try:
        text = function(*operands)
    except Exception:
        contents.look_at(recorder, *operands)
        raise
    if not values_in(args):
        return text
    options = recorder.heap.seen.get(id(vars(torch_private.PRINT_OPTIONS)))
    if options and options.is_edited:  # A replay would make that edit only afterwards.
        recorder.refuse("it sets torch's print options and then formats a value", "Set them before the call.")
    value = Value("text")
    # A template may ask for a character or a whole number, which not every number has.
    spec = args[1] if function is format and len(args) == 2 else ""
    may_raise = function in (operator.mod, str.format) or type(spec) is not str or spec.endswith("c")
    recorder.tape.add(Call(function, args, result=value), may_raise=may_raise)
    return recorder.symbols.make(value, text)


def _is_simple(nest: Any, depth: int) -> bool:
    if type(nest) in _NESTS:
        return depth > 0 and len(nest) <= 64 and all(_is_simple(item, depth - 1) for item in nest)
    return type(nest) in _SIMPLE


@handles(repr, ascii, takes=1)
@handles(format, takes=(1, 2))
def to_text(recorder: Recorder, function: Any, thing: Any, *spec: Any) -> Any:
    """`repr`, `ascii`, `str` or `format` of anything."""
    if type(thing) is str and function in (str, format) and spec in ((), ("",)):
        return thing
    if spec and not issubclass(type(spec[0]), str):
        return function(thing, *spec)  # For its error.
    if _is_simple(thing, depth=4):
        return words(recorder, function, thing, *spec)
    name = "__repr__" if function is ascii else f"__{function.__name__}__"
    text = operators.call_special(recorder, function, name, thing, *(spec or [""] * (function is format)))
    if not isinstance(text, str):
        function(operators.stand_in(thing, name, text))  # For its error.
    return recorder.symbols.pin(text).encode("ascii", "backslashreplace").decode() if function is ascii else text


@handles(str, takes=(0, 3), keywords=("encoding", "errors"))
def _str(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        return to_text(recorder, str, *args)
    contents.look_at(recorder, args, kwargs)
    return function(*args, **kwargs)


@handles(object.__format__, takes=2)
def _format_object(recorder: Recorder, function: Any, thing: Any, spec: Any) -> Any:
    return function(thing, spec) if recorder.symbols.pin(spec) != "" else to_text(recorder, str, thing)


@handles(object.__str__, takes=1)
def _str_object(recorder: Recorder, function: Any, thing: Any) -> Any:
    return to_text(recorder, repr, thing)


@handles(type.__repr__, takes=1)
def _repr_class(recorder: Recorder, function: Any, cls: type) -> Any:
    contents.look_at(
        recorder, *(attributes.named_field(recorder, cls, type, name) for name in ("__module__", "__qualname__"))
    )
    return function(cls)


@handles(types.UnionType.__repr__, takes=1)
def _repr_union(recorder: Recorder, function: Any, union: Any) -> Any:
    if not all(type(part) is type for part in union.__args__):
        return refuse_call(recorder, function, union)
    for cls in union.__args__:
        _repr_class(recorder, type.__repr__, cls)
    return function(union)


@handles(*methods((*_NESTS, dict, FrozenDict, slice), "__repr__"), takes=1)
def _repr_container(recorder: Recorder, function: Any, container: Any) -> Any:
    contents.look_at(recorder, container)
    return function(container)


@handles(*methods((BaseException, KeyError, AttributeError, ImportError, NameError), "__str__ __repr__"), takes=1)
def _word_exception(recorder: Recorder, function: Any, error: BaseException) -> Any:
    contents.look_at(recorder, attributes.load(recorder, error, "args"))
    if function.__objclass__ is ImportError:
        contents.look_at(recorder, [attributes.load(recorder, error, name) for name in ("msg", "name", "path")])
    return function(error)


@handles(str.__mod__, takes=2)
def _percent(recorder: Recorder, function: Any, template: str, operands: Any) -> Any:
    return words(
        recorder, operator.mod if type(template) is str else function, recorder.symbols.pin(template), operands
    )


@handles(str.format, str.format_map, takes=(1, 64), keywords=None)
def _format_fields(recorder: Recorder, function: Any, template: str, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not all(map(kinds.is_constant_nest, args)):
        if _FIELD_WITH_ATTRIBUTE.search(template):
            recorder.refuse("it has `format` read an attribute", "Use an f-string.")
        contents.look_at(recorder, template, args, kwargs)
        return function(template, *args, **kwargs)
    return words(recorder, function, recorder.symbols.pin(template), *args)


@handles(str.__add__, takes=2)
def _concatenate(recorder: Recorder, function: Any, first: Any, second: Any) -> Any:
    if type(first) is str and type(second) is str:
        return words(recorder, str.join, "", (first, second))
    return function(recorder.symbols.pin(first), recorder.symbols.pin(second))


@handles(str.join, takes=2)
def join(recorder: Recorder, function: Any, separator: str, parts: Any) -> Any:
    if recorder.lookup(type(parts), "__iter__") is ABSENT:
        contents.look_at(recorder, parts)
        return function(separator, parts)
    parts = [*operators.iterate(recorder, parts)]
    if all(type(part) is str for part in (separator, *parts)):
        return words(recorder, function, separator, parts)
    return function(recorder.symbols.pin(separator), [recorder.symbols.pin(part) for part in parts])
