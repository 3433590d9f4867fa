"""Runs a chain of elementwise calls in one pass over memory. Some of the calls may work in place."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracer.backends.kernels import formulas
from tracer.backends.native.language import Expr, ceil_div, minimum, multiply_add, spans, splat, sqrt, where
from tracer.backends.native.memory import Array, rounded
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan, run
from tracer.backends.native.threads import shared_loop

_AT_ONCE = 4096  # Elements of a row. Threads share a longer one.


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    is_near_start = abs(weight) < 0.5
    return multiply_add(where(is_near_start, weight, weight - 1), end - start, where(is_near_start, start, end))


# A keyword such as `alpha` or `value` is the last operand.
OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": lambda x, y, alpha=None: x + y if alpha is None else multiply_add(y, alpha, x),
    "sub": lambda x, y, alpha=None: x - y if alpha is None else multiply_add(y, -alpha, x),
    "__rsub__": lambda x, y: y - x,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "square": lambda x: x * x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "cast": lambda x: x,
    "lerp": _lerp,
    "addcmul": lambda x, y, z, value=1: multiply_add(value * y, z, x),
    "addcdiv": lambda x, y, z, value=1: x + value * y / z,
    **{name: activation.formula for name, activation in formulas.ACTIVATIONS.items()},
}


@dataclasses.dataclass(frozen=True)
class Link:
    """One call of a chain. Values are numbered: first the arguments of the chain, and then the result of each link."""

    operation: str
    operands: tuple[int, ...]
    dtype: torch.dtype
    in_place: bool
    eager: Callable[..., Tensor] = dataclasses.field(repr=False)
    keywords: tuple[str, ...] = dataclasses.field(repr=False)  # Of the last operands.
    constants: tuple[tuple[str, Any], ...] = dataclasses.field(repr=False)  # Keywords that are no operands.


@dataclasses.dataclass(frozen=True)
class Chain:
    """Its `repr` holds all that its code depends on."""

    arguments: tuple[torch.dtype | None, ...]  # None for a number. The dtypes of the links follow from these.
    links: tuple[Link, ...]
    results: tuple[int, ...]
    written: tuple[tuple[int, int], ...]  # An argument, and the value that it ends with.

    def writes(self) -> list[int]:
        """For each write to a tensor that outlasts the chain, its place among the arguments and then the results."""
        places = dict(zip(self.results, itertools.count(len(self.arguments))))
        places |= {last: argument for argument, last in self.written}
        found = []
        for number, link in reversed([*enumerate(self.links, len(self.arguments))]):
            if link.in_place and number in places:
                found.append(places.setdefault(link.operands[0], places[number]))
        return found

    def eagerly(self, arguments: Sequence[Any]) -> list[Tensor]:
        values = list(arguments)
        for link in self.links:
            operands = [values[number] for number in link.operands]
            count = len(operands) - len(link.keywords)
            keywords = dict((*zip(link.keywords, operands[count:], strict=True), *link.constants))
            values.append(link.eager(*operands[:count], **keywords))
        return [values[number] for number in self.results]


@functools.lru_cache(maxsize=256)
def kernel_for(chain: Chain) -> Callable[..., list[Tensor]]:
    """A function from the arguments of `chain` to its results."""

    def planner(plan: Plan, arguments: tuple[Any, ...]) -> None:
        _plan(plan, chain, arguments)

    writes = chain.writes()

    def kernel(*arguments: Any) -> list[Tensor]:
        results = run(planner, arguments) if not chain.written or _may_overwrite(chain, arguments) else None
        if results is None:
            return chain.eagerly(arguments)
        if writes:
            tensors = *arguments, *results
            torch.autograd.graph.increment_version([tensors[place] for place in writes])
        return results

    names = [link.operation.strip("_").removesuffix("_nan_at_infinity") for link in chain.links]
    kernel.__name__ = "_".join(["fused", *names[:5], *(["etc"] if names[5:] else [])])
    return kernel


def _may_overwrite(chain: Chain, arguments: Sequence[Any]) -> bool:
    """Whether each tensor that is written shares no memory with another argument, and eager would let it change."""
    extents = {}
    for number, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            if type(argument) not in (Tensor, torch.nn.Parameter) or not argument.is_contiguous():
                return False
            extents[number] = argument.data_ptr(), argument.data_ptr() + argument.nbytes
    for number, _ in chain.written:
        start, stop = extents[number]
        if any(other != number and low < stop and start < high for other, (low, high) in extents.items()):
            return False
        if arguments[number].is_inference() and not torch.is_inference_mode_enabled():
            return False
    return True


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    columns = [set(sizes) - {1} for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)]
    require(all(len(sizes) <= 1 for sizes in columns))
    return tuple(max(sizes, default=1) for sizes in columns[::-1])


def _plan(plan: Plan, chain: Chain, arguments: tuple[Any, ...]) -> None:
    shapes = [argument.shape if type(argument) is Operand else () for argument in arguments]
    dtypes = [getattr(each, "dtype", None) for each in (*arguments, *chain.links)]
    require(tuple(dtypes[: len(arguments)]) == chain.arguments)
    are_rounded = []
    for link in chain.links:
        are_rounded.append(_are_rounded(link, [(dtypes[number], shapes[number]) for number in link.operands]))
        shapes.append(_broadcast([shapes[number] for number in link.operands]))
        require(plan.processor.reads(link.dtype) and (not link.in_place or shapes[-1] == shapes[link.operands[0]]))
    shape = _broadcast(shapes)
    require(all(shapes[number] == shape for number in (*chain.results, *(last for _, last in chain.written))))
    inputs = [argument for argument in arguments if type(argument) is Operand]
    require(all(plan.processor.reads(operand.dtype) and _is_in_order(operand) for operand in inputs))
    largest = min(torch.finfo(link.dtype).max for link in chain.links)  # Torch refuses some numbers beyond it.
    require(all(type(x) is Operand or (type(x) in (int, float) and abs(x) <= largest) for x in arguments))
    outputs = [plan.result(chain.links[number - len(arguments)].dtype, shape) for number in chain.results]
    arrays = iter(_in_three_dimensions([operand.expand(shape) for operand in (*inputs, *outputs)]))
    given = tuple(next(arrays) if type(argument) is Operand else float(argument) for argument in arguments)
    is_constant_in_rows = tuple(type(array) is Operand and not array.stride[2] for array in given)
    plan.add(elementwise, chain, tuple(are_rounded), given, is_constant_in_rows, tuple(arrays), work=math.prod(shape))


def _is_in_order(operand: Operand) -> bool:
    """If all operands are, torch makes a contiguous result."""
    dims = [(size, stride) for size, stride in zip(operand.shape, operand.stride, strict=True) if stride]
    # Dimensions of size 1 count too: their strides tell a later convolution that its input is channels-last.
    pairs = itertools.pairwise(dims)
    return all(outer[1] > inner[1] or (outer[1] == inner[1] and inner[0] == 1) for outer, inner in pairs)


def _in_three_dimensions(operands: list[Operand]) -> list[Operand]:
    """The same elements, with neighbouring dimensions merged wherever all the operands allow it."""
    dims: list[tuple[int, tuple[int, ...]]] = []
    for size, *strides in zip(operands[0].shape, *(operand.stride for operand in operands), strict=True):
        if size > 1:
            merges = bool(dims) and dims[-1][1] == tuple(stride * size for stride in strides)
            dims.append((size * (dims.pop()[0] if merges else 1), tuple(strides)))
    require(0 < len(dims) <= 3 and set(dims[-1][1]) <= {0, 1})
    sizes, strides_by_dim = zip(*[(1, (0,) * len(operands))] * (3 - len(dims)), *dims, strict=True)
    by_operand = zip(operands, zip(*strides_by_dim, strict=True), strict=True)
    return [operand.with_layout(sizes, stride) for operand, stride in by_operand]


def _are_rounded(link: Link, operands: list[tuple[torch.dtype | None, tuple[int, ...]]]) -> tuple[bool, ...]:
    """Which operands torch first converts to the result's dtype, given their dtypes and shapes. A number has no dtype.

    If a tensor with dimensions has another dtype, torch computes in float32. Otherwise it converts the scalars, except
    a factor or a divisor, and a number that is the call's `alpha`, `value` or `weight`.
    """
    if any(shape and dtype is not link.dtype for dtype, shape in operands):
        return (False,) * len(operands)
    main = 3 if link.operation.startswith("addc") else 2
    return tuple(
        dtype is not link.dtype and not ((at == 1 and link.operation in ("mul", "div")) or (at >= main and not dtype))
        for at, (dtype, _) in enumerate(operands)
    )


def elementwise(
    chain: Chain,
    are_rounded: tuple[tuple[bool, ...], ...],
    given: tuple[Any, ...],
    is_constant: tuple[bool, ...],
    results: tuple[Array, ...],
) -> None:
    targets = [*zip(results, chain.results, strict=True), *((given[place], last) for place, last in chain.written)]
    *outer, width = targets[0][0].shape
    for *row, chunk in shared_loop(*outer, ceil_div(width, _AT_ONCE)):
        for offset, count in spans(minimum(width - chunk * _AT_ONCE, _AT_ONCE)):
            column, values = chunk * _AT_ONCE + offset, []
            for argument, is_same in zip(given, is_constant, strict=True):
                if not isinstance(argument, Array):
                    values.append(splat(argument))
                else:
                    values.append(
                        argument.at(*row).broadcast() if is_same else (argument.at(*row) + column).load(count)
                    )
            for link, rounds in zip(chain.links, are_rounded, strict=True):
                operands = [
                    rounded(values[number], link.dtype) if is_rounded else values[number]
                    for number, is_rounded in zip(link.operands, rounds, strict=True)
                ]
                values.append(rounded(OPERATIONS[link.operation](*operands), link.dtype))
            for target, number in targets:
                (target.at(*row) + column).store(values[number], count)
