"""Reading attributes, step by step as Python does it."""

from __future__ import annotations

import collections
import contextvars
import functools
import itertools
import pathlib
import random
import threading
import types
import weakref
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.python_versions import (
    CLASSMETHOD_BINDS_DESCRIPTORS,
    HAS_LAZY_IMPORTS,
    LazyImport,
    Template,
    is_import_pending,
)
from tracer.pytree import layout, registry
from tracer.pytree.constants import CONSTANT_TYPES, is_array_type
from tracer.record.frames import calling_frame, is_own_function
from tracer.record.heap.heap import Seen
from tracer.record.python import contents, polyfills
from tracer.record.python.handlers import handles, methods, refuse, refuse_import
from tracer.record.recorder import Recorder
from tracer.record.torch import operations

FieldGetter = type(vars(collections.namedtuple("Pair", "first"))["first"])
# Classes written in C whose own `__getattribute__` and `__setattr__` do what `object`'s do.
ORDINARY: tuple[Any, ...] = (
    *(object, dict, list, tuple, set, frozenset, collections.deque, collections.defaultdict, collections.OrderedDict),
    *(int, float, str, bytes, slice, BaseException, property, functools.partial, types.SimpleNamespace),
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodWrapperType, *kinds.C_METHODS, types.CodeType),
    *(types.MappingProxyType, types.GeneratorType, types.CellType, types.GetSetDescriptorType, kinds.CacheWrapper),
    *(types.MemberDescriptorType, contextvars.ContextVar, contextvars.Token, random.Random.__base__, weakref.ref),
    *(type({}.keys()), type({}.values()), type({}.items()), type(threading.Lock())),
    *(zip, map, filter, enumerate, reversed, *map(type, map(iter, ([0], (), {0: 0}, {0: 0}.values(), {0: 0}.items())))),
    *(cls for cls in vars(itertools).values() if isinstance(cls, type) and cls.__module__ == "itertools"),
)
_PLAIN_GET = frozenset(methods(ORDINARY, "__getattribute__"))
_BINDING = frozenset(
    (types.FunctionType, *kinds.C_METHODS, kinds.CacheWrapper, torch_private.PybindMethod)
)  # Their `__get__` only binds.
# Classes whose attributes that C code provides are plain fields.
WITH_FIELDS = (
    *(type, object, types.FunctionType, types.BuiltinFunctionType, types.CodeType, types.CellType, property),
    *(types.MethodType, types.MethodWrapperType, *kinds.C_METHODS, collections.deque, BaseException),
    *(types.GetSetDescriptorType, types.GenericAlias, types.UnionType),
)
_RAW_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType, kinds.Absent)
_FRAME_FIELDS = ("__traceback__", "__context__")


def load(recorder: Recorder, thing: Any, name: str, default: Any = ABSENT) -> Any:
    """`getattr(thing, name)`, or with a default other than ABSENT, `getattr(thing, name, default)`."""
    cls = type(thing)
    if cls in CONSTANT_TYPES and kinds.is_immutable_class(cls):
        return _load_from_constant(recorder, thing, name, default)
    getter = recorder.lookup(cls, "__getattribute__")
    try:
        if getter in _PLAIN_GET:
            found = _find(recorder, thing, name)
        else:
            found = recorder.call(getter, thing, name)
    except AttributeError as error:
        if recorder.lookup(cls, "__getattr__") is ABSENT and default is ABSENT:
            _note_place(recorder, error, thing, name)
            raise
        found = ABSENT
    if found is not ABSENT:
        return found
    fallback = recorder.lookup(cls, "__getattr__")
    if fallback is ABSENT:
        return object.__getattribute__(thing, name) if default is ABSENT else default
    try:
        return call_member(recorder, fallback, thing, name)
    except AttributeError as error:
        _note_place(recorder, error, thing, name)
        if default is ABSENT:
            raise
        return default


def _note_place(recorder: Recorder, error: AttributeError, thing: Any, name: str) -> None:
    if error.name is None and error.obj is None and id(error) not in recorder.heap.seen:
        error.name, error.obj = name, thing


def call_member(recorder: Recorder, member: Any, thing: Any, *args: Any) -> Any:
    """Call a special method that was found on the class of `thing`."""
    if type(member) is types.FunctionType or type(member) in (types.WrapperDescriptorType, types.MethodDescriptorType):
        return recorder.resolve(member)(thing, *args)
    return recorder.resolve(bind(recorder, member, thing, type(thing)))(*args)


def _load_from_constant(recorder: Recorder, thing: Any, name: str, default: Any) -> Any:
    found = getattr(thing, name) if default is ABSENT else getattr(thing, name, default)
    if not callable(found):
        recorder.symbols.pin(thing)
    recorder.symbols.settle_type(thing)
    return found


def _find(recorder: Recorder, thing: Any, name: str) -> Any:
    """As `object.__getattribute__`, but ABSENT where there is none."""
    cls = type(thing)
    member = recorder.lookup(cls, name)
    if member is not ABSENT and _is_data_descriptor(recorder, member):
        return bind(recorder, member, thing, cls)
    has_dict = not _is_a_function_wrapper(recorder, cls)
    if has_dict and hides_its_dict(recorder, cls):
        try:
            return object.__getattribute__(thing, name)
        except AttributeError:
            return ABSENT
    if has_dict and (cls.__dictoffset__ or issubclass(cls, threading.local)):
        found = contents.item_of(recorder, namespace_of(recorder, thing, name), name)
        if found is not ABSENT:
            return found
    return member if member is ABSENT else bind(recorder, member, thing, cls)


def _is_a_function_wrapper(recorder: Recorder, cls: type) -> bool:
    """Its `__dict__` is a property that gives the original's, where Python looks up none of its attributes."""
    member = recorder.lookup(cls, "__dict__") if cls.__dictoffset__ else None
    return type(member) is property and is_own_function(member.fget)


def hides_its_dict(recorder: Recorder, cls: type) -> bool:
    """Refuses the call if so, as with a proxy: its attributes cannot be read without running its code."""
    if cls.__dictoffset__ and type(recorder.lookup(cls, "__dict__")) not in _RAW_FIELDS:
        recorder.refuse(f"it uses a {cls.__name__}, whose class has its own __dict__")
        return True
    return False


def namespace_of(recorder: Recorder, thing: Any, name: str = "") -> dict[str, Any]:
    """The `__dict__` of an object, which the heap knows if it knows the object."""
    heap = recorder.heap
    seen = heap.seen.get(id(thing))
    reader = readers.thread_dict if issubclass(type(thing), threading.local) else readers.instance_dict
    if issubclass(type(thing), types.ModuleType):
        return heap.namespace_of(seen or heap.root(thing, ""), reader).thing
    namespace = reader(thing)
    if seen is None:
        return namespace
    if seen.source is None:
        if id(namespace) not in heap.seen:
            heap.adopt(namespace, None).owner = seen.in_trace
        return namespace
    if name and not namespace and issubclass(type(thing), torch.Tensor) and id(namespace) not in heap.seen:
        heap.read(seen, readers.has_attributes)  # One guard for all the methods that are called on a tensor.
        return namespace
    return heap.read(seen, reader)


def _is_data_descriptor(recorder: Recorder, member: Any) -> bool:
    cls = type(member)
    if cls in _BINDING or cls in CONSTANT_TYPES:
        return False
    if recorder.lookup(cls, "__get__") is ABSENT:
        return False
    return recorder.lookup(cls, "__set__") is not ABSENT or recorder.lookup(cls, "__delete__") is not ABSENT


def bind(recorder: Recorder, member: Any, thing: Any, owner: type) -> Any:
    """A member of the class `owner` as an attribute of `thing`, or with None for that, of the class itself."""
    cls = type(member)
    if cls in _BINDING:
        return member.__get__(thing, owner)
    getter = ABSENT if cls in CONSTANT_TYPES else recorder.lookup(cls, "__get__")
    return member if getter is ABSENT else recorder.resolve(getter)(member, thing, owner)


def field(recorder: Recorder, thing: Any, descriptor: Any) -> Any:
    """A slot, or a plain field of an object written in C. ABSENT if it is not set."""
    heap = recorder.heap
    seen = heap.root(thing, "") if issubclass(type(thing), type) else heap.seen.get(id(thing))
    if seen is not None and type(thing) is types.CellType:  # Filed as the writes of `nonlocal` are.
        return heap.read(seen, readers.cell_contents)
    found = readers.field(thing, descriptor) if seen is None else heap.read(seen, readers.field, descriptor)
    if descriptor.__name__ in ("__globals__", "__builtins__"):
        heap.globals(found)
    return found


def named_field(recorder: Recorder, thing: Any, cls: type, name: str) -> Any:
    return field(recorder, thing, vars(cls)[name])


@handles(*methods((*_BINDING, functools.partial, types.MethodType), "__get__"), takes=(2, 3))
def _get_method(recorder: Recorder, function: Any, *args: Any) -> Any:
    return function(*args)


@handles(property.__get__, takes=(2, 3))
def _get_property(recorder: Recorder, function: Any, member: Any, thing: Any, owner: Any = None) -> Any:
    is_plain = thing is None or kinds.is_c_enumeration(type(thing))
    getter = None if is_plain else named_field(recorder, member, property, "fget")
    return function(member, thing, owner) if getter is None else recorder.call(getter, thing)


@handles(staticmethod.__get__, takes=(2, 3))
def _get_static(recorder: Recorder, function: Any, member: Any, *_: Any) -> Any:
    return named_field(recorder, member, staticmethod, "__func__")


@handles(classmethod.__get__, takes=(2, 3))
def _get_class_method(recorder: Recorder, function: Any, member: Any, thing: Any, owner: Any = None) -> Any:
    wrapped = named_field(recorder, member, classmethod, "__func__")
    if CLASSMETHOD_BINDS_DESCRIPTORS and type(wrapped) not in _BINDING and hasattr(type(wrapped), "__get__"):
        recorder.refuse("it uses a classmethod that wraps another descriptor")
    return function(member, thing, owner)


@handles(FieldGetter.__get__, takes=(2, 3))
def _get_named_item(recorder: Recorder, function: Any, member: Any, thing: Any, owner: Any = None) -> Any:
    if not isinstance(thing, tuple):
        return function(member, thing, owner)
    return recorder.call(tuple.__getitem__, thing, member.__reduce__()[1][0])


@handles(types.MemberDescriptorType.__get__, types.GetSetDescriptorType.__get__, takes=(2, 3))
def _get_field(recorder: Recorder, function: Any, member: Any, thing: Any, owner: Any = None) -> Any:
    if thing is None or not issubclass(type(thing), member.__objclass__):
        return function(member, thing, owner)
    name, home = member.__name__, member.__objclass__
    if name == "__dict__":
        return _exposed_namespace(recorder, thing)
    if name == "__class__":
        return type(thing)
    if home is torch_private.TensorBase:
        return _tensor_attribute(recorder, thing, member)
    if home is Template and name == "values":
        return recorder.call(polyfills.template_values, thing)
    if name == "__annotations__" and home in WITH_FIELDS and "__annotate__" in vars(home):
        _evaluate_annotations(recorder, thing, member)
    is_new = id(thing) not in recorder.heap.seen
    if name == "_info" and issubclass(home, pathlib.PurePath):  # What an earlier look at the file found.
        recorder.refuse("it asks a path about its file")
    if (
        kinds.is_constant(thing)
        or kinds.is_c_enumeration(type(thing))
        or (is_new and (home is torch_private.FunctionBase or is_array_type(home)))
    ):
        return function(member, thing, owner)
    is_field = type(member) is types.MemberDescriptorType or home in WITH_FIELDS or registry.lookup(type(thing))
    if not is_field or name in _FRAME_FIELDS or issubclass(home, types.FrameType | types.GeneratorType):
        recorder.refuse(f"it reads {name} of a {type(thing).__name__}, which only C code holds")
    if is_new:
        recorder.tape.before_reading_progress()
    found = field(recorder, thing, member)
    return function(member, thing, owner) if found is ABSENT else found


def _evaluate_annotations(recorder: Recorder, thing: Any, member: Any) -> None:
    """C code runs their function when they are first asked for, and keeps the result."""
    annotate = named_field(recorder, thing, member.__objclass__, "__annotate__")
    if annotate is None or annotate is ABSENT:
        return
    if recorder.tape.is_trial:
        recorder.tape.before_effect()
    seen = recorder.heap.seen.get(id(thing))
    if seen and seen.source:  # It happens once in the object's life, so no replay has to do it.
        recorder.heap.keep_identity(thing, "")
        try:
            member.__get__(thing)
        except Exception:
            recorder.refuse("it asks for annotations that cannot be evaluated", "Define their names.", is_set_up=True)
            raise
    elif seen or id(annotate) in recorder.heap.seen or type(annotate) is not types.FunctionType:
        recorder.refuse("it asks for the annotations of a function that it has stored, or that wraps an older one")
    else:
        recorder.read_only[id(thing)] = thing, "a cache of annotations"
        code, annotate.__code__ = annotate.__code__, recorder.instrumented(annotate).__code__
        try:
            member.__get__(thing)
        finally:
            annotate.__code__ = code


def _exposed_namespace(recorder: Recorder, thing: Any) -> Any:
    if issubclass(type(thing), type):
        return types.MappingProxyType(recorder.class_dict(thing).thing)
    namespace = own_tensor_namespace(recorder, thing) or namespace_of(recorder, thing)
    namespace = namespace.thing if type(namespace) is Seen else namespace
    if id(namespace) not in recorder.heap.seen:
        recorder.namespaces[id(namespace)] = thing
    elif issubclass(type(thing), torch.Tensor):  # One guard says that another tensor has no attributes.
        recorder.heap.aliases_matter.add(type(thing))
    return namespace


def own_tensor_namespace(recorder: Recorder, thing: Any) -> Seen | None:
    """A trace makes the call's tensors but does not build them, so a write to their attributes is an edit."""
    if not issubclass(type(thing), torch.Tensor) or id(thing) in recorder.heap.seen:
        return None
    namespace = readers.instance_dict(thing)
    if recorder.tensors.known(thing) in recorder.tensors.may_be_aliases:
        recorder.refuse("it sets an attribute of a tensor that at other strides may be another of its tensors")
    if id(namespace) not in recorder.heap.seen:
        recorder.heap.adopt(namespace, None).owner = recorder.tensors.known(thing)
    return recorder.heap.seen[id(namespace)]


def is_overridden(recorder: Recorder, tensor: torch.Tensor, member: Any) -> bool:
    """Refuses the call if so, since a trace reads and sets a tensor's attributes by name."""
    if recorder.lookup(type(tensor), member.__name__) is not member:
        recorder.refuse(f"it goes past the {member.__name__} of a {type(tensor).__name__} to torch's own")
    return bool(recorder.tape.refusal)


def _tensor_attribute(recorder: Recorder, tensor: torch.Tensor, member: Any) -> Any:
    seen = recorder.heap.seen.get(id(tensor))
    if (
        member.__name__ == "grad"
        and seen is not None
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_leaf
    ):
        return recorder.heap.read(seen, readers.field, member)
    if is_overridden(recorder, tensor, member):
        return member.__get__(tensor)
    return operations.run(recorder, getattr, (tensor, member.__name__), {})


# The lookups of classes written in C.


@handles(*_PLAIN_GET, torch_private.PybindClass.__getattribute__, vars(threading.local)["__getattribute__"], takes=2)
def _get_plain(recorder: Recorder, function: Any, thing: Any, name: Any) -> Any:
    if issubclass(type(thing), type):
        return _get_of_class(recorder, function, thing, name)
    if name == "__dict__" and issubclass(type(thing), threading.local):
        return namespace_of(recorder, thing)
    found = _find(recorder, thing, recorder.symbols.pin(name))
    return function(thing, name) if found is ABSENT else found


@handles(type.__getattribute__, takes=2)
def _get_of_class(recorder: Recorder, function: Any, cls: type, name: str) -> Any:
    meta = recorder.lookup(type(cls), recorder.symbols.pin(name))
    if meta is not ABSENT and _is_data_descriptor(recorder, meta):
        return bind(recorder, meta, cls, type(cls))
    member = recorder.lookup(cls, name)
    if member is not ABSENT:
        return bind(recorder, member, None, cls)
    return function(cls, name) if meta is ABSENT else bind(recorder, meta, cls, type(cls))


@handles(types.ModuleType.__getattribute__, takes=2)
def _get_of_module(recorder: Recorder, function: Any, module: Any, name: str) -> Any:
    found = _find(recorder, module, recorder.symbols.pin(name))
    if type(found) is LazyImport or (found is ABSENT and _is_lazy_submodule(recorder, module, name)):
        refuse_import(recorder, name)
        return function(module, name)
    if found is not ABSENT:
        return found
    fallback = contents.item_of(recorder, namespace_of(recorder, module), "__getattr__")
    return function(module, name) if fallback is ABSENT else recorder.call(fallback, name)


def _is_lazy_submodule(recorder: Recorder, package: Any, name: str) -> bool:
    if not HAS_LAZY_IMPORTS:
        return False
    full_name = f"{readers.instance_dict(package).get('__name__')}.{name}"
    recorder.heap.watch(is_import_pending, (full_name,), is_pending := is_import_pending(full_name))
    return is_pending


@handles(types.MethodType.__getattribute__, takes=2)
def _get_of_method(recorder: Recorder, function: Any, method: Any, name: str) -> Any:
    if recorder.lookup(types.MethodType, recorder.symbols.pin(name)) is not ABSENT and name != "__doc__":
        return _find(recorder, method, name)
    return load(recorder, named_field(recorder, method, types.MethodType, "__func__"), name)


@handles(super.__getattribute__, takes=2)
def _get_of_super(recorder: Recorder, function: Any, proxy: Any, name: str) -> Any:
    cls, thing, owner = (
        named_field(recorder, proxy, super, f) for f in ("__thisclass__", "__self__", "__self_class__")
    )
    member = ABSENT
    if owner is not None and recorder.symbols.pin(name) != "__class__":
        order = recorder.order_of(owner)
        member = recorder.lookup(owner, name, 1 + next(at for at, base in enumerate(order) if base is cls))
    return (
        function(proxy, name) if member is ABSENT else bind(recorder, member, None if thing is owner else thing, owner)
    )


@handles(*methods((types.GenericAlias, types.UnionType), "__getattribute__"), takes=2)
def _get_of_alias(recorder: Recorder, function: Any, alias: Any, name: str) -> Any:
    if isinstance(alias, types.GenericAlias) and not recorder.symbols.pin(name).startswith("__"):
        return load(recorder, function(alias, "__origin__"), name)
    found = function(alias, recorder.symbols.pin(name))
    return recorder.heap.fixed(found, name) if name == "__args__" and id(alias) in recorder.heap.seen else found


# The built-in functions.


@handles(getattr, hasattr, takes=(2, 3))
def _getattr(recorder: Recorder, function: Any, thing: Any, name: Any, *default: Any) -> Any:
    if type(name) is not str or (default and function is hasattr):
        contents.look_at(recorder, name)
        recorder.refuse(f"it calls {function.__name__} with a name that is no plain text")
        return function(thing, name, *default)
    if function is getattr and not default:
        return load(recorder, thing, recorder.symbols.pin(name))
    found = load(recorder, thing, recorder.symbols.pin(name), _MISSING)
    return found is not _MISSING if function is hasattr else default[0] if found is _MISSING else found


@handles(vars, takes=(0, 1))
def _vars(recorder: Recorder, function: Any, thing: Any = ABSENT) -> Any:
    if thing is ABSENT:
        refuse(recorder, function)
        return dict(calling_frame().f_locals)
    found = load(recorder, thing, "__dict__", _MISSING)
    return function(thing) if found is _MISSING else found


@handles(*methods(object, "__reduce_ex__"), takes=2)
def _reduce(recorder: Recorder, function: Any, thing: Any, protocol: int) -> Any:
    """What `copy` asks of a plain object."""
    contents.look_at(recorder, protocol)
    if kinds.is_constant(thing):
        return function(recorder.symbols.pin(thing), protocol)
    cls, found = type(thing), layout.layout_of(type(thing))
    has_own_way = contents.has_python(
        recorder, cls, "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"
    )
    if found is None or found.base is not object or found.slots or has_own_way or not found.has_dict:
        recorder.refuse(f"it copies or pickles a {cls.__name__} in C code")
        return function(thing, protocol)
    state = contents.pairs_of(recorder, namespace_of(recorder, thing))
    constructor, arguments, _, *rest = function(thing, protocol)
    recorder.heap.root(constructor, "copyreg")
    return constructor, arguments, state or None, *rest


_MISSING = object()
