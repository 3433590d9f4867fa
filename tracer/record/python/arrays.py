"""NumPy, on constants and on arrays that the call made from them."""

from __future__ import annotations

import itertools
import sys
import types
from typing import Any

from tracer.objects import kinds
from tracer.pytree.constants import is_array
from tracer.record.python import contents, polyfills
from tracer.record.python.callers import call_from_its_line
from tracer.record.python.handlers import refuse_call
from tracer.record.recorder import Recorder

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
    if name == "__iter__" and is_array(args[0]) and args[0].ndim and id(args[0]) not in recorder.heap.seen:
        return itertools.chain(recorder.call(polyfills.by_index, args[0]))  # A tensor may yet write to it.
    waiting = [*args, *kwargs.values()]
    for part in waiting:
        if type(part) in (tuple, list):
            contents.read_whole(recorder, part)
            waiting += part
        elif not is_array(part):
            contents.look_at(recorder, part)
        elif (
            id(part) in recorder.heap.seen
            or (part.base is not None and id(part.base) in recorder.heap.seen)
            or recorder.shared_arrays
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
            result, has_warned = call_from_its_line(function, args, kwargs)
    except FloatingPointError:
        recorder.refuse("NumPy meets a floating-point error, which its settings decide about")
    else:
        if has_warned:
            recorder.refuse("NumPy gives a warning, which a replay would lose")
        return result
    return call_from_its_line(function, args, kwargs)[0]  # Out here, so that its error has no context.
