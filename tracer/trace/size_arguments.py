"""The arguments of a call, read as sizes and dimensions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tracer.trace import operators
from tracer.trace.ir import Call, Value
from tracer.trace.size_arithmetic import Shape, Size, SizeArithmetic, as_size


class Unknown(Exception):
    """The call has a form that its rule does not cover."""


@dataclass(slots=True)
class Arguments:
    """One call, as a rule reads it."""

    call: Call
    kwargs: dict[str, Any]
    recorded: list[tuple[int, ...]]  # The shapes of its results.
    sizes_of: Callable[[Value], Shape]
    math: SizeArithmetic

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return operators.argument(self.call.args, self.kwargs, position, name, default)

    def of(self, tensor: Any) -> Shape:
        if type(tensor) is not Value or tensor.tensor is None:
            raise Unknown
        return tuple(self.sizes_of(tensor))

    def shape(self, position: int = 0, name: str = "input") -> Shape:
        return self.of(self.get(position, name))

    def dim(self, position: int, rank: int, default: Any = None, name: str = "dim") -> int:
        return as_dim(self.get(position, name, default), rank)

    def sequence(self, position: int, name: str) -> Shape:
        """A list of ints, which may be spread over the remaining positions."""
        given = self.get(position, name)
        if type(given) in (tuple, list, torch.Size):
            return tuple(map(as_size, given))
        if as_size(given) is None:
            raise Unknown
        return tuple(map(as_size, self.call.args[position:] or (given,)))

    def if_fixed(self, dim: int, *sizes: Size, result: int = 0) -> Size:
        """The recorded size of a dimension that follows from `sizes` and from the numbers among the arguments."""
        has_numbers = any(value.tensor is None for value in self.call.inputs())
        return None if has_numbers or any(type(size) is not int for size in sizes) else self.recorded[result][dim]


Rule = Callable[[Arguments], Shape | list[Shape]]


def as_dim(dim: Any, rank: int) -> int:
    if type(dim) is not int or not rank:
        raise Unknown
    return dim % rank
