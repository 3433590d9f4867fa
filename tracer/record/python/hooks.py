"""What instrumented code calls in place of its instructions.

Each hook does the instruction's work. While its thread is recording it also records that; after a refusal it is plain.
"""

from __future__ import annotations

import abc
import contextlib
import contextvars
import operator
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.python_versions import FrozenDict, LazyImport
from tracer.record.frames import callee_key, is_library
from tracer.record.heap import edits
from tracer.record.python import (
    attributes,
    classes,
    containers,
    contents,
    handlers,
    libraries,
    mappings,
    operators,
    stores,
    text,
)
from tracer.record.python.cleanup import is_guarded
from tracer.record.python.instrument import is_instrumented
from tracer.record.recorder import Recorder, Unobserved, thread
from tracer.record.sizes.symbols import shared_copy

# What Python and the handled C functions raise. Any other that no `raise` made was sent from outside.
_ORDINARY_ERRORS = (
    LookupError,
    AttributeError,
    TypeError,
    ValueError,
    ArithmeticError,
    StopIteration,
    NameError,
    GeneratorExit,
    RuntimeError,
)
_LOAD_GLOBAL = (lambda: ABSENT).__code__
_NEVER_CATCH = (contextlib.nullcontext, contextvars.Token)


def _active() -> Recorder | None:
    recorder = thread.recorder
    return None if recorder is None or recorder.tape.refusal else recorder


def _hook(plain: Callable[..., Any], recorded: Callable[..., Any]) -> Callable[..., Any]:
    def hook(*operands: Any) -> Any:
        recorder = thread.recorder
        if recorder is None or recorder.tape.refusal:
            return plain(*operands)
        return recorded(recorder, *operands)

    return hook


def _as_it_is(thing: Any, *_: Any) -> Any:
    return thing


def _is_same(left: Any, right: Any) -> bool:
    original = thread.recorder.heap.original if thread.recorder else shared_copy
    return original(left) is original(right)


def _calling(function: Any) -> Callable[..., Any]:
    return _hook(function, lambda recorder, *operands: recorder.call(function, *operands))


load_attribute = _hook(getattr, attributes.load)
store_attribute = _hook(
    lambda value, thing, name: setattr(thing, name, value),
    lambda recorder, value, thing, name: stores.store(recorder, thing, name, value),
)
delete_attribute = _hook(delattr, lambda recorder, thing, name: stores.store(recorder, thing, name, ABSENT))
load_item = _hook(operator.getitem, operators.load_item)
store_item = _hook(
    lambda value, container, key: operator.setitem(container, key, value),
    lambda recorder, value, container, key: recorder.call(operator.setitem, container, key, value),
)
binary = _hook(lambda left, right, sign: operators.FUNCTIONS[sign](left, right), operators.binary)
identical = _hook(_is_same, operators.identical)
is_in = _hook(lambda item, container: item in container, operators.is_in)
truth = _hook(operator.truth, operators.truth)
length = _hook(len, operators.length)
iterate = _hook(iter, operators.iterate)
as_iterable = _hook(_as_it_is, operators.as_iterable)
as_spread = _hook(_as_it_is, lambda recorder, thing: operators.as_iterable(recorder, thing, operators.iterate_to_fill))
as_arguments = _hook(
    _as_it_is, lambda recorder, thing: operators.as_iterable(recorder, thing, operators.iterate_to_tuple)
)
as_delegate = _hook(_as_it_is, operators.as_delegate)
as_dict = _hook(_as_it_is, mappings.as_dict)
as_keys = _hook(_as_it_is, containers.as_keys)
as_key = _hook(_as_it_is, contents.look_at_key)
delete_item, negative, positive, invert = map(_calling, (operator.delitem, operator.neg, operator.pos, operator.invert))
format_value, to_str, to_repr, to_ascii = map(_calling, (format, str, repr, ascii))
build_string = _hook("".join, lambda recorder, parts: text.join(recorder, str.join, "", parts))


def build_set(items: tuple[Any, ...]) -> set[Any]:
    return set(map(as_key, items))


def build_map(parts: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(map(as_key, parts[::2]), parts[1::2], strict=True))


def callee(function: Any) -> Any:
    recorder = thread.recorder
    if recorder is None or recorder.tape.refusal:
        return libraries.warn_past_tracer if function is warnings.warn else function
    if function is super:  # It needs the caller's frame. What it reads there is guarded already.
        return function
    frame = sys._getframe(1)
    if function is globals:
        recorder.heap.globals(frame.f_globals)
        return function
    if function is locals and not {*frame.f_code.co_freevars} - {"__class__"}:
        if id(frame.f_locals) in recorder.heap.seen:
            recorder.refuse("it calls locals(), and so changes the dict that it stored")
        return function
    if type(function) is not types.BuiltinFunctionType:
        recorder.tape.callees[id(frame)] = frame.f_lasti, callee_key(function)
        recorder.tape.surroundings.note_call(frame)
    return recorder.resolve(function)


def load_super_attribute(make: Any, cls: type, thing: Any, name: str) -> Any:
    recorder = _active()
    if recorder is not None and make is not super:
        recorder.refuse("it gives the name `super` another meaning")
    return load_attribute(make(cls, thing), name)


# Variables.


def load_global(name: str) -> Any:
    frame, recorder = sys._getframe(1), thread.recorder
    for namespace in (frame.f_globals, frame.f_builtins):
        if recorder is None or recorder.tape.refusal or recorder.heap.globals(frame.f_globals).is_known:
            found = namespace.get(name, ABSENT)
        else:
            found = recorder.heap.read(recorder.heap.globals(namespace), readers.item, name, ABSENT)
        if type(found) is LazyImport:
            if recorder:
                handlers.refuse_import(recorder, name)
            return _resolve_global(name, frame.f_globals)
        if found is not ABSENT:
            return found
        if name in namespace:  # In tracer's own code, the value may be ABSENT itself.
            if recorder:
                recorder.refuse("it calls a function of tracer's")
            return found
    raise NameError(f"name {name!r} is not defined", name=name)


def _resolve_global(name: str, namespace: dict[str, Any]) -> Any:
    """Python's own instruction makes a lazy import, and puts the result in the global's place."""
    return types.FunctionType(_LOAD_GLOBAL.replace(co_names=(name,)), namespace)()


def store_global(value: Any, name: str) -> None:
    namespace = sys._getframe(1).f_globals
    if recorder := _active():
        edits.store_item(recorder, recorder.heap.globals(namespace), dict, name, value)
    else:
        namespace[name] = value


def delete_global(name: str) -> None:
    if recorder := _active():
        recorder.refuse(f"it deletes the global {name}")


def load_cell(cell: types.CellType, name: str) -> Any:
    recorder = _active()
    seen = recorder and recorder.heap.seen.get(id(cell))
    if recorder and not seen:
        recorder.tape.before_reading_progress()
    found = recorder.heap.read(seen, readers.cell_contents) if recorder and seen else readers.cell_contents(cell)
    if found is ABSENT:
        message = f"cannot access free variable {name!r} where it is not associated with a value in enclosing scope"
        raise NameError(message, name=name)
    return found


def store_cell(value: Any, cell: types.CellType) -> None:
    recorder = _active()
    if recorder and (seen := recorder.heap.seen.get(id(cell))):
        edits.add_edit(recorder, seen, setattr, "cell_contents", value)
        value = edits.note_store(recorder, seen, readers.cell_contents, (), value)
    cell.cell_contents = value


def delete_cell(cell: types.CellType) -> None:
    recorder = _active()
    if recorder and id(cell) in recorder.heap.seen:
        recorder.refuse("it deletes a variable of an enclosing function")


def name_value(thing: Any, name: str) -> None:
    """A result takes the first name that the user's code gives it."""
    recorder = thread.recorder
    if recorder is None or name == "_":
        return
    value = (
        recorder.tensors.known(thing)
        if issubclass(type(thing), torch.Tensor)
        else recorder.symbols.by_id.get(id(thing))
    )
    if value is None or value.is_named or value in recorder.heap.inputs or value in recorder.heap.state:
        return
    if not is_library(sys._getframe(1).f_code.co_filename):
        value.hint, value.is_named = name, True


# Statements.


def import_module(level: int, names: Any, name: str) -> None:
    if recorder := _active():
        libraries.import_module(recorder, level, names, name, sys._getframe(1))


def import_from(module: types.ModuleType, name: str) -> None:
    """The instruction then reads the attribute itself, so a symbol would be lost."""
    if recorder := _active():
        recorder.heap.pin(attributes.load(recorder, module, name, None))


def enter(manager: Any) -> tuple[Any, Any]:
    """What `__enter__` gives, and the bound `__exit__`."""
    recorder, cls = _active(), type(manager)
    find = recorder.lookup if recorder else kinds.find_member
    enter_method, exit_method = find(cls, "__enter__"), find(cls, "__exit__")
    if enter_method is ABSENT or exit_method is ABSENT:
        with manager:  # For its error.
            raise AssertionError("Python found a method where the recorder found none")
    if recorder is None:
        bound_exit = _bound(exit_method, manager)
        return _bound(enter_method, manager)(), bound_exit
    bound_exit = attributes.bind(recorder, exit_method, manager, cls)
    edits_before = len(recorder.tape.edits)
    entered = attributes.call_member(recorder, enter_method, manager)
    may_catch = _may_catch(manager, has_edited=len(recorder.tape.edits) > edits_before)
    recorder.tape.open_managers += may_catch

    def leave(*error: Any) -> Any:
        recorder.tape.open_managers -= may_catch
        return recorder.call(bound_exit, *error)

    return entered, Unobserved(leave)


def _bound(member: Any, thing: Any) -> Any:
    return member.__get__(thing, type(thing)) if hasattr(type(member), "__get__") else member


def _may_catch(manager: Any, *, has_edited: bool) -> bool:
    """Most of torch's managers only put a setting back, as a replay does too. A bare `yield` lets an error pass."""
    generator = vars(manager).get("gen") if type(manager).__module__ == "contextlib" else None
    code, frame = getattr(generator, "gi_code", None), getattr(generator, "gi_frame", None)
    if frame is not None and not is_guarded(frame.f_code, frame.f_lasti):
        return False
    module = type(manager).__module__ if code is None else "torch" * is_library(code.co_filename)
    return has_edited or (type(manager) not in _NEVER_CATCH and module.partition(".")[0] != "torch")


def as_exception(raised: Any) -> Any:
    recorder = _active()
    if recorder is None:
        return raised
    if issubclass(type(raised), type) and issubclass(raised, BaseException):
        raised = recorder.call(raised)
    if id(raised) in recorder.heap.seen:
        recorder.refuse("it raises an exception object from before the call")
    recorder.raised_types.add(type(raised))
    return raised


def reraise(_: None) -> None:
    recorder = _active()
    if recorder and sys.exception() in (None, recorder.tape.outer_exception):
        recorder.refuse("it raises the exception that its caller is handling")


def caught(error: BaseException) -> None:
    """A path through a handler holds only if the exception follows from the guards, so not if it came from outside."""
    recorder = _active()
    if recorder is None:
        return
    trail = error.__traceback__
    while trail is not None and _is_recorded(trail.tb_frame.f_code):
        trail = trail.tb_next
    is_ordinary = type(error) in recorder.raised_types or (
        isinstance(error, _ORDINARY_ERRORS) and not isinstance(error, RecursionError)
    )
    if (trail is not None or not is_ordinary) and not recorder.tape.is_trial:
        recorder.refuse(f"a {type(error).__name__} interrupts it", is_set_up=True)
    elif type(error) is TypeError and "() missing " in str(error):  # No guard says that a function has no defaults.
        recorder.refuse("it handles the error of a call that lacks an argument", "Test for that before the call.")


def _is_recorded(code: types.CodeType) -> bool:
    return is_library(code.co_filename) or is_instrumented(code)


def match_class(subject: Any, cls: Any, names: tuple[str, ...], count: int) -> None:
    """The instruction then does it all again, so this must run none of the user's code."""
    recorder = _active()
    if recorder is None or not issubclass(type(cls), type):
        return
    if contents.has_python(recorder, type(cls), "__instancecheck__") and type(cls).__module__ not in (
        "abc",
        torch_private.C_MODULE,
    ):
        recorder.refuse(f"it matches on {cls.__name__}, which has its own __instancecheck__")
    elif classes.is_instance(recorder, isinstance, subject, cls):
        positional = attributes.load(recorder, cls, "__match_args__", ())[:count] if count else ()
        for name in map(recorder.symbols.pin, (*positional, *names)):
            member = recorder.lookup(type(subject), name)
            is_plain = (
                member is ABSENT or type(member) is attributes.FieldGetter or type(member).__module__ == "builtins"
            )
            if (
                not is_plain
                or type(member) is property
                or contents.has_python(recorder, type(subject), "__getattr__", "__getattribute__")
                or issubclass(type(subject), torch.Tensor | type | types.ModuleType)
            ):
                recorder.refuse(f"it matches on {name}, an attribute of {cls.__name__} that runs code")
                return
            recorder.heap.pin(attributes.load(recorder, subject, name, None))


def match_kind(subject: Any) -> None:
    """A class becomes a sequence or a mapping when it is registered with that abstract class."""
    if (recorder := _active()) and not kinds.is_immutable_class(type(subject)):
        recorder.heap.watch(abc.get_cache_token, (), abc.get_cache_token())


def match_keys(subject: Any, keys: tuple[Any, ...]) -> None:
    recorder = _active()
    if recorder and type(subject) not in (dict, FrozenDict):
        recorder.refuse(f"it matches on the keys of a {type(subject).__name__}")
    elif recorder:
        for key in keys:
            recorder.heap.pin(contents.item_of(recorder, subject, contents.look_at_key(recorder, key, subject)))
