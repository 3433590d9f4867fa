"""Finds a formula among the calls of a trace.

A pattern is a tuple of a call's name and the patterns of its arguments. A string captures an argument, and must be
the same thing wherever it appears. Lists and slices match part by part, and any other constant matches itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tracer.backends.dataflow import Dataflow
from tracer.trace import operators
from tracer.trace.ir import Call, Value

_COMMUTATIVE = ("add", "mul")
_SYNONYMS = {"__pow__": "pow", "concat": "cat"}
_KEYWORDS = {"mean": ("input", "dim", "keepdim"), "cat": ("tensors", "dim")}


class Match(NamedTuple):
    captured: dict[str, Any]
    calls: tuple[Call, ...]  # The outermost comes first.


def find(pattern: tuple[Any, ...], root: Call, flow: Dataflow) -> Match | None:
    """A match that ends in `root`, whose other calls nothing else needs."""
    for match in _match_call(pattern, root, Match({}, ()), flow):
        inner = [call.outputs()[0] for call in match.calls[1:]]
        is_closed = all(value not in flow.outputs and {*flow.readers[value]} <= {*match.calls} for value in inner)
        if is_closed and all(flow.is_plain(call) and flow.run_alike(call, root) for call in match.calls):
            return match
    return None


def _match_call(pattern: tuple[Any, ...], call: Call, match: Match, flow: Dataflow) -> Iterator[Match]:
    name = operators.name_of(call)
    name = _SYNONYMS.get(name, name)
    if name != pattern[0] or call not in flow.pure:
        return
    keywords = _KEYWORDS.get(name, ())[len(call.args) :][: len(call.kwargs)]
    if call.kwargs.keys() != set(keywords):
        return
    args = [*call.args, *(call.kwargs[keyword] for keyword in keywords)]
    match = Match(match.captured, (*match.calls, call))
    for order in (args, args[::-1]) if name in _COMMUTATIVE else (args,):
        yield from _match_each(list(pattern[1:]), order, match, flow)


def _match_each(patterns: list[Any], args: list[Any], match: Match, flow: Dataflow) -> Iterator[Match]:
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
            yield from _match_each(pattern, list(arg), match, flow)
    elif type(pattern) is slice:
        if type(arg) is slice and arg.step is None:
            yield from _match_each([pattern.start, pattern.stop], [arg.start, arg.stop], match, flow)
    elif type(pattern) is float:
        if type(arg) in (int, float) and math.isclose(arg, pattern, rel_tol=1e-7):  # As close as float32 can tell.
            yield match
    elif type(arg) is type(pattern) and arg == pattern:
        yield match
