"""How far one model output is from another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tracer.pretty import pformat
from tracer.pytree.constants import is_constant
from tracer.trace.runtime import same
from tracer.views.numerics import relative_error

TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


class Gap(NamedTuple):
    size: float = 0.0  # As a share of the tensor's largest value. Infinite if the two are not of one form.
    where: str = ""


def largest_gap(expected: Any, found: Any) -> Gap:
    wanted, given = dict(_parts(expected, "output", set())), dict(_parts(found, "output", set()))
    if odd := sorted(wanted.keys() ^ given.keys()):
        return Gap(math.inf, f"{odd[0]} is only in {'eager' if odd[0] in wanted else 'tracer'}'s result")
    return max((_gap(path, part, given[path]) for path, part in wanted.items()), key=lambda gap: gap.size)


def _parts(thing: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Each tensor and constant with its path, and the class of all that holds them, caches included."""
    if isinstance(thing, torch.Tensor) or is_constant(thing):
        yield path, thing
        return
    yield path, type(thing)
    if id(thing) in seen or callable(thing):
        return
    if isinstance(thing, tuple | list):
        children = {f"{path}[{index}]": item for index, item in enumerate(thing)}
    else:
        fields = thing if isinstance(thing, Mapping) else getattr(thing, "__dict__", {})
        children = {f"{path}.{name}": field for name, field in fields.items()}
    for child_path, child in children.items():
        yield from _parts(child, child_path, seen | {id(thing)})


def _gap(path: str, expected: Any, found: Any) -> Gap:
    are_tensors = isinstance(expected, torch.Tensor) and isinstance(found, torch.Tensor)
    if not are_tensors or (expected.dtype, expected.shape) != (found.dtype, found.shape):
        is_same = not are_tensors and same(found, expected)
        return Gap() if is_same else Gap(math.inf, f"{path} is {pformat(found)}, not {pformat(expected)}")
    error = relative_error(expected, found)
    if not error and (expected.is_floating_point() or torch.equal(expected, found)):
        return Gap()
    return Gap(error if expected.is_floating_point() else math.inf, path)
