"""Reads the arguments of calls however they were spelt, and finds formulas among calls.

A pattern is a tuple of a call's name and the patterns of its arguments. A string captures an argument, and must be
the same thing wherever it appears. Lists and slices match part by part, and any other constant matches itself.
A sum or a product matches in either order, unless its name is "ordered add" or "ordered mul".
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tracer import torch_private
from tracer.backends.kernels.formulas import ACTIVATIONS
from tracer.backends.passes.dataflow import Dataflow, info_of
from tracer.trace import operators
from tracer.trace.ir import Call, Value, doubt_of

_COMMUTATIVE = ("add", "mul")
_SYNONYMS = {"__pow__": "pow", "concat": "cat", "__matmul__": "matmul", "mm": "matmul", "__iadd__": "add_"}
_SYNONYMS |= dict.fromkeys(("bfloat16", "float", "half", "to", "type_as"), "cast")
_KEYWORDS = {"mean": ("input", "dim", "keepdim"), "cat": ("tensors", "dim"), "transpose": ("input", "dim0", "dim1")}
REQUIRED = object()


def name_of(call: Call) -> str:
    """One name for all the spellings of an operation. Those from `torch.ops` have other parameters, and get none."""
    name = operators.name_of(call)
    return "" if torch_private.operator_name(call.target) else _SYNONYMS.get(name, name)


def bind(call: Call, **parameters: Any) -> dict[str, Any] | None:
    """The arguments of `call` by name, given its parameters in order with their defaults. None if they do not fit."""
    given = dict(zip(parameters, call.args, strict=False))
    if len(given) < len(call.args) or not call.kwargs.keys() <= parameters.keys() - given.keys():
        return None
    bound = parameters | given | call.kwargs
    return None if any(argument is REQUIRED for argument in bound.values()) else bound


def activation_of(call: Call) -> str | None:
    """The key of `ACTIVATIONS` for what `call` applies to its one tensor, in place or not."""
    name = name_of(call).removesuffix("_")
    if name not in (*ACTIVATIONS, "hardtanh") or len(call.inputs()) != 1:
        return None
    if name == "hardtanh":
        limits = bind(call, input=REQUIRED, min_val=-1, max_val=1, inplace=False)
        return "relu6" if limits and (limits["min_val"], limits["max_val"]) == (0, 6) else None
    return "gelu_tanh" if name == "gelu" and call.kwargs.get("approximate") == "tanh" else name


def sum_keyword(call: Call, result: Value) -> dict[str, Value]:
    """If `call` adds a tensor of the same layout to `result`, the keyword that makes a kernel do so."""
    name = name_of(call)
    if name not in ("add", "add_") or call.kwargs or len(call.args) != 2:
        return {}
    left, right = call.args
    other = right if left is result else left
    ours, theirs = result.tensor, info_of(other)
    if other is result or not (ours and theirs) or (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return {}
    if any(size > 1 and one != two for size, one, two in zip(ours.shape, ours.stride, theirs.stride, strict=True)):
        return {}
    return {"add_in_place" if name == "add_" else "add" if left is result else "add_to": other}


def view_shape(call: Call | None, names: tuple[str, ...] = ("view",)) -> tuple[Any, ...] | None:
    """The sizes that `call` gives to `view`."""
    if call is None or name_of(call) not in names or call.kwargs:
        return None
    sizes = call.args[1] if len(call.args) == 2 and isinstance(call.args[1], tuple | list) else call.args[1:]
    return tuple(sizes) if all(type(size.number if type(size) is Value else size) is int for size in sizes) else None


class Match(NamedTuple):
    captured: dict[str, Any]
    calls: tuple[Call, ...]  # The outermost comes first.


def find(pattern: tuple[Any, ...], root: Call, flow: Dataflow) -> Match | None:
    """A match that ends in `root`, whose other calls nothing else needs."""
    if doubt_of(root.inputs()):  # A formula is matched by the dtypes that were recorded.
        return None
    for match in _match_call(pattern, root, Match({}, ()), flow):
        calls = set(match.calls)
        inner = [call.outputs()[0] for call in match.calls[1:]]
        is_closed = all(value not in flow.outputs and calls.issuperset(flow.readers[value]) for value in inner)
        is_closed &= not any(type(found) is Value and found in inner for found in match.captured.values())
        if is_closed and all(flow.is_plain(call) and flow.run_alike(call, root) for call in calls):
            return match
    return None


def _match_call(pattern: tuple[Any, ...], call: Call, match: Match, flow: Dataflow) -> Iterator[Match]:
    name = name_of(call)
    if name != pattern[0].removeprefix("ordered ") or call not in flow.pure:
        return
    if name == "cast":
        args = list(call.args[:1]) if call.kwargs.keys() <= {"dtype"} and len(call.args) <= 2 else []
    else:
        keywords = _KEYWORDS.get(name, ())[len(call.args) :][: len(call.kwargs)]
        if call.kwargs.keys() != set(keywords):
            return
        args = [*call.args, *(call.kwargs[keyword] for keyword in keywords)]
    match = Match(match.captured, (*match.calls, call))
    for order in (args, args[::-1]) if pattern[0] in _COMMUTATIVE else (args,):
        yield from _match_each(pattern[1:], order, match, flow)


def _match_each(patterns: Any, args: Any, match: Match, flow: Dataflow) -> Iterator[Match]:
    if patterns and len(patterns) == len(args):
        for partial in _match(patterns[0], args[0], match, flow):
            yield from _match_each(patterns[1:], args[1:], partial, flow)
    elif not patterns and not args:
        yield match


def _match(pattern: Any, arg: Any, match: Match, flow: Dataflow) -> Iterator[Match]:
    if type(pattern) is str:
        if pattern not in match.captured or match.captured[pattern] == arg:
            yield Match({**match.captured, pattern: arg}, match.calls)
    elif type(pattern) is tuple:
        if type(arg) is Value and arg in flow.maker:
            yield from _match_call(pattern, flow.maker[arg], match, flow)
    elif type(pattern) is list:
        if type(arg) in (list, tuple):
            yield from _match_each(pattern, arg, match, flow)
    elif type(pattern) is slice:
        if type(arg) is slice and arg.step is None:
            yield from _match_each([pattern.start, pattern.stop], [arg.start, arg.stop], match, flow)
    elif type(pattern) is float:
        if type(arg) in (int, float) and math.isclose(arg, pattern, rel_tol=1e-7):  # As close as float32 can tell.
            yield match
    elif type(arg) is type(pattern) and arg == pattern:
        yield match
