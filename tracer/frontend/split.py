"""Splitting a call that cannot be replayed whole.

Its own Python runs, and each module or function that it calls is offered to a cache of its own. One that cannot be
replayed either is split in turn, so the largest parts that can replay do.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Hashable
from typing import Any

import torch

from tracer import torch_private
from tracer.frontend import split_hooks
from tracer.frontend.cache import Cache
from tracer.frontend.entry import Entry, Stop
from tracer.frontend.family import Family
from tracer.frontend.key import ParameterNames
from tracer.frontend.ledger import Event
from tracer.frontend.split_hooks import thread
from tracer.objects.kinds import find_member
from tracer.objects.sources import ROOT_MODULE
from tracer.record import Callee, Instrumenter, Refusal, UnknownCode, callee_key, is_own, is_standard
from tracer.trace import operators
from tracer.trace.ir import calls_in

_instrumenter = Instrumenter(split_hooks, calls_only=True)
_WRAPPERS = (contextlib.__file__, functools.__file__, "<frozen contextlib>", "<frozen functools>")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_STACK_NAMES = frozenset(("_getframe", "currentframe", "f_back"))
_TRIAL_CALLS = 8  # A callee in which no part has replayed by then runs as it is.
_FIRST_WAIT, _WAIT_FACTOR = 64, 16
_FEWEST_CALLS = 2  # On tensors, for a function to be worth its guards.
_TINY_WORK = 4096  # Elements. A module of one call on fewer costs less than its guards.
_MOST_TINY_CALLS = 16
_MOST_CALLEES = 4096


class Verdict:
    """That a callee is not offered to a cache for a while, and whether to look for parts inside it meanwhile."""

    __slots__ = ("calls_left", "descends", "trial_calls", "wait")

    def __init__(self, *, descends: bool, earlier: Verdict | None = None) -> None:
        self.wait: int = earlier.wait * (1 if earlier.calls_left else _WAIT_FACTOR) if earlier else _FIRST_WAIT
        self.calls_left: int = self.wait
        self.descends, self.trial_calls = descends, _TRIAL_CALLS


class Splitter:
    """The parts of the split calls of one wrapper."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.parts: dict[Hashable, Part] = {}
        self._verdicts: dict[Hashable, Verdict] = {}
        self._useful: set[int] = set()  # The code in which a part has replayed, by id.
        self._has_trials = False
        self.tiny_calls = 0  # Of parts that gain nothing, in the current call.
        self.skips_tiny_parts = False

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = callee_key(function)
        verdict = self._verdicts.get(key)
        if verdict is None or not verdict.calls_left:
            verdict = self._verdicts[key] = Verdict(descends=True, earlier=verdict)
        outer, self.tiny_calls = thread.offer, 0
        try:
            thread.offer = self.offer
            return self._follow(verdict, function)(*args, **kwargs)
        finally:
            thread.offer = outer

    def mark(self, keys: tuple[Hashable, ...], *, descends: bool = True) -> None:
        """These callees cannot be replayed whole, or without `descends`, are not worth it."""
        if len(self._verdicts) > _MOST_CALLEES:
            self._verdicts.clear()
        for key in keys:
            self._verdicts[key] = Verdict(descends=descends, earlier=self._verdicts.get(key))

    def keep_marked(self, keys: tuple[Hashable, ...]) -> None:
        """The same, for a refusal that is known already."""
        for key in keys:
            if key not in self._verdicts or not self._verdicts[key].calls_left:
                self.mark((key,))

    def offer(self, callee: Any) -> Any:
        """What a split call runs in place of `callee`."""
        cls = type(callee)
        if cls is not types.FunctionType and cls is not types.MethodType and not issubclass(cls, torch.nn.Module):
            return self._offer_object(callee)
        key = callee_key(callee)
        verdict = self._verdicts.get(key)
        if verdict is not None and verdict.calls_left:
            return self._follow(verdict, callee)
        # Like layers share a cache, and so do the methods of like objects.
        group: Any = key if cls is types.FunctionType else id(cls)
        if cls is types.MethodType:
            group = callee_key(callee.__func__), id(type(callee.__self__))
        part = self.parts.get(group) or self._new_part(group, key, callee)
        if part is not None and part.is_worthless and verdict is None:  # So are its like, until their verdict expires.
            self.mark((key,), descends=False)
            return callee
        return self.offer(callee) if part is None else types.MethodType(part, callee)

    def _offer_object(self, callee: Any) -> Any:
        if type(callee) is functools.partial:
            return functools.partial(split_hooks.callee(callee.func), *callee.args, **callee.keywords)
        method = _python_call(callee)
        return callee if method is None or is_own(method.__func__.__code__.co_filename) else self.offer(method)

    def _new_part(self, group: Hashable, key: Hashable, callee: Any) -> Part | None:
        function = _function_of(callee)
        if function is None or _runs_as_it_is(function) or len(self.parts) > _MOST_CALLEES:
            self.mark((key,), descends=False)
        elif _is_never_a_part(function.__code__):
            self.mark((key,))
        else:
            is_module = issubclass(type(callee), torch.nn.Module)
            name = type(callee).__name__ if is_module else function.__qualname__.rpartition("<locals>.")[2].strip("<>")
            names = [ROOT_MODULE if is_module else "self" if function is not callee else name]
            self.parts[group] = Part(Callee(None, name, [*names, *itertools.islice(ParameterNames(callee), 256)]), self)
        return self.parts.get(group)

    def _follow(self, verdict: Verdict, callee: Any) -> Any:
        verdict.calls_left -= 1
        if not verdict.descends:
            return callee
        twin = self.descend(callee)
        if verdict.trial_calls:
            verdict.trial_calls -= 1
            self._has_trials = True
            function = _function_of(twin)
            verdict.descends = verdict.trial_calls > 0 or function is None or id(function.__code__) in self._useful
        return twin

    def descend(self, callee: Any) -> Any:
        """`callee`, with its own calls offered in turn. It adds no frame, so logs and warnings name the same lines."""
        cls = type(callee)
        if cls is types.FunctionType:
            try:
                return callee if _runs_as_it_is(callee) else _instrumenter.twin(callee)
            except UnknownCode:
                return callee
        if cls is functools.partial:
            return functools.partial(self.descend(callee.func), *callee.args, **callee.keywords)
        method = callee if cls is types.MethodType else _python_call(callee)
        return callee if method is None else types.MethodType(self.descend(method.__func__), method.__self__)

    def note_tiny(self) -> None:
        """A few such parts do no harm. A call that has many is looked at afresh without them."""
        self.tiny_calls += 1
        if self.tiny_calls > _MOST_TINY_CALLS and not self.skips_tiny_parts:
            self.skips_tiny_parts = True
            self.parts = {group: part for group, part in self.parts.items() if not part.is_tiny}
            self._useful.clear()
            for verdict in self._verdicts.values():
                verdict.trial_calls = _TRIAL_CALLS

    def note_useful(self) -> None:
        """Call it from inside a part that is replayed."""
        if self._has_trials:
            self._has_trials = False
            frame: types.FrameType | None = sys._getframe()
            while frame is not None and frame.f_code is not Splitter.run.__code__:
                self._useful.add(id(frame.f_code))
                frame = frame.f_back


def _python_call(thing: Any) -> types.MethodType | None:
    """The bound `__call__` of an instance, if it is written in Python."""
    found = find_member(type(thing), "__call__")
    is_python = type(found) is types.FunctionType and not issubclass(type(thing), type)
    return types.MethodType(found, thing) if is_python else None


def _function_of(callee: Any) -> types.FunctionType | None:
    if type(callee) is not types.FunctionType and type(callee) is not types.MethodType:
        callee = _python_call(callee)
    function = callee.__func__ if type(callee) is types.MethodType else callee
    return function if type(function) is types.FunctionType else None


def _is_never_a_part(code: types.CodeType) -> bool:
    """Generators, the standard decorators, and comprehensions, which are handed an iterator that has started."""
    if not _STACK_NAMES.isdisjoint(code.co_names):  # A cache would put its frames between this one and its caller's.
        return True
    return bool(code.co_flags & _RESUMABLE) or code.co_filename in _WRAPPERS or code.co_varnames[:1] == (".0",)


def _runs_as_it_is(function: types.FunctionType) -> bool:
    file, options = function.__code__.co_filename, function.__dict__
    if torch_private.is_made_by_dynamo(function) or options.get("__eager__") or "__recorded_as__" in options:
        return True
    return (is_standard(file) and file not in _WRAPPERS) or operators.is_operator(function)


class Part(Cache):
    """The cache of the callees of one kind inside split calls. Its first argument is the callee."""

    def __init__(self, callee: Callee, splitter: Splitter) -> None:
        super().__init__(callee, splitter.family)
        self._splitter, self.is_tiny, self.is_worthless = splitter, True, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        hits = self.counts.hits
        result = (tried := self.hottest)(args, kwargs)
        if type(result) is Stop:
            self._key = callee_key(args[0])
            result = self.search(tried, result, args, kwargs)
        if self.counts.hits != hits:
            thread.parts_replayed += 1
            self._splitter.note_useful()
            if self.is_tiny:
                self._splitter.note_tiny()
        return result

    def run_unrecorded(self, refusal: Refusal | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if refusal and refusal.site.file and not refusal.is_set_up:
            self._splitter.keep_marked((callee_key(args[0]), *refusal.callees))
        return self._splitter.descend(args[0])(*args[1:], **kwargs)

    def on_refusal(self, refusal: Refusal, *, lasts: bool) -> None:
        if lasts:
            self._splitter.mark((self._key, *refusal.callees))
            if refusal.site.file and ROOT_MODULE in itertools.islice(self.callee.parameters, 1):
                self.family.ledger.note_refusal("split", self.callee.name, refusal)

    def on_trace(self, entry: Entry, event: Event, args: tuple[Any, ...]) -> bool:
        count = sum(
            any(value.tensor for value in (*call.outputs(), *call.writes)) for call in calls_in(entry.recorded.steps)
        )
        is_tiny = count < _FEWEST_CALLS and entry.work < _TINY_WORK
        is_module = issubclass(type(args[0]), torch.nn.Module)
        if count < (1 if is_module else _FEWEST_CALLS) or (is_tiny and self._splitter.skips_tiny_parts):
            self.is_worthless = is_module and not self.entries
            self._splitter.mark((callee_key(args[0]),), descends=False)
            return False
        self.is_tiny &= is_tiny
        self.family.ledger.note(event._replace(kind="part") if event.kind == "trace" else event)
        self._splitter.note_useful()
        return True
