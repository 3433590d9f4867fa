"""What Python 3.12, 3.14 and 3.15 do not share. `record/python/dialects.py` has the same for their bytecode."""

from __future__ import annotations

import builtins
import functools
import inspect
import string
import sys
import types
import warnings
from typing import Any

if sys.version_info >= (3, 14):
    import string.templatelib

    import annotationlib


def _class(home: Any, name: str) -> Any:
    """A class of the standard library; on a Python that lacks it, one that nothing is an instance of."""
    return getattr(home, name, None) or type(name, (), {})


def functions(home: Any, names: str) -> list[Any]:
    """Those of these functions that this Python has."""
    return [getattr(home, name) for name in names.split() if hasattr(home, name)]


FrozenDict = _class(builtins, "frozendict")
Sentinel = _class(builtins, "sentinel")
LazyImport = _class(types, "LazyImportType")
Template = _class(getattr(string, "templatelib", None), "Template")
Interpolation = _class(getattr(string, "templatelib", None), "Interpolation")
Placeholder = type(functools.Placeholder) if sys.version_info >= (3, 14) else _class(None, "Placeholder")

HAS_FROZEN_DICT = hasattr(builtins, "frozendict")
HAS_LAZY_IMPORTS = hasattr(types, "LazyImportType")
CLASSMETHOD_BINDS_DESCRIPTORS = sys.version_info < (3, 14)
TUPLE_ASKS_FOR_LENGTH = sys.version_info < (3, 14)  # Of the iterable that it is made from, as a list does.


def signature(function: Any) -> inspect.Signature:
    """The parameters of a callable. Their annotations may name what is not defined, or not yet imported."""
    options: Any = {"annotation_format": annotationlib.Format.FORWARDREF} if sys.version_info >= (3, 14) else {}
    return inspect.signature(_without_annotations(function), **options)


def _without_annotations(function: Any) -> Any:
    """A callable with the same parameters. `inspect` runs the code of annotations whichever format it is asked for."""
    if type(function) is types.MethodType:
        return types.MethodType(_without_annotations(function.__func__), function.__self__)
    if type(function) is functools.partial:
        return functools.partial(_without_annotations(function.func), *function.args, **function.keywords)
    if isinstance(function, type) or hasattr(function, "__signature__"):
        return function
    if hasattr(function, "__wrapped__"):
        return _without_annotations(function.__wrapped__)
    if type(function) is not types.FunctionType:
        call = type(function).__call__
        return types.MethodType(_without_annotations(call), function) if inspect.isfunction(call) else function
    bare = types.FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return bare


def is_import_pending(module_name: str) -> bool:
    """Whether a `lazy import` has named this module, so that asking its package for it imports it."""
    return module_name in vars(sys)["lazy_modules"]


def warning_filters() -> list[Any]:
    """The filters in force, which under `-X context_aware_warnings` are those of the current context."""
    return vars(warnings)["_get_filters"]() if sys.version_info >= (3, 14) else [*warnings.filters]
