"""Which values are constants, and when two constants are the same."""

from __future__ import annotations

import decimal
import pathlib
import re
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tracer.python_versions import Placeholder, Sentinel


def _itself(value: Any) -> Hashable:
    return value


# Each immutable type, with what tells its values apart. `==` would not: 0.0 == -0.0 and NaN != NaN.
_CONTENT: dict[type, Callable[[Any], Hashable]] = {
    **dict.fromkeys((types.NoneType, types.EllipsisType, types.NotImplementedType, bool, int, str, bytes), _itself),
    **dict.fromkeys((torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme), _itself),
    **dict.fromkeys((re.Pattern, pathlib.PurePosixPath, pathlib.PosixPath, Sentinel, Placeholder), _itself),
    **dict.fromkeys((complex, range, decimal.Decimal, torch.finfo, torch.iinfo), repr),
    float: float.hex,
}
CONSTANT_TYPES = frozenset(_CONTENT)


def is_constant(value: Any) -> bool:
    """Whether `value` is immutable and holds no other object: a number, string, dtype, NumPy scalar and the like."""
    return type(value) in CONSTANT_TYPES or _is_numpy(value, "generic") or _is_numpy(value, "dtype")


def is_array(value: Any) -> bool:
    """Whether `value` is a NumPy array of plain data."""
    return is_array_type(type(value)) and not value.dtype.hasobject


def is_array_type(cls: type) -> bool:
    """Whether `cls` is a type of NumPy array, whose instances may hold plain data or objects."""
    return issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _is_numpy(value: Any, kind: str) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), getattr(numpy, kind))


def constant_token(value: Any) -> Hashable:
    """A hashable that is equal only for constants, or NumPy arrays, of one type and content."""
    cls: Any = type(value)
    if cls in _CONTENT:
        return cls, _CONTENT[cls](value)
    if _is_numpy(value, "dtype"):
        return cls, value, repr(value.metadata)
    if issubclass(cls, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):  # Its `tobytes` fills the gaps in.
        return cls, constant_token(value.data), constant_token(value.mask), value.tobytes()
    return cls, value.dtype, value.shape, value.tobytes()
