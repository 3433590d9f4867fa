"""The cache of one callee: finding the trace that fits a call, and recording one when none does."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Hashable
from typing import Any

from tracer import backends, torch_private
from tracer.frontend.delivery import run_interrupted
from tracer.frontend.entry import MISSED, Entry, Fallback, Hit, Stop
from tracer.frontend.family import Family
from tracer.frontend.index import Index
from tracer.frontend.key import PendingKey
from tracer.frontend.ledger import Counts, Event
from tracer.frontend.misses import why_missed
from tracer.frontend.policy import MOST_TRACES, Policy
from tracer.record import Callee, Capture, History, Recording, Refusal

_RACE = Refusal("another thread changed something that it was about to write", "Nothing is needed.", is_set_up=True)


def _no_entry(args: Any, kwargs: Any) -> Stop:
    return MISSED


class Cache:
    """The traces of one callee. A subclass says how a call that none of them serves is run and reported."""

    def __init__(self, callee: Callee, family: Family) -> None:
        self.callee, self.family, self.counts = callee, family, Counts()
        self._recorder: tuple[int, object] | None = None  # With the process, since a fork leaves the thread behind.
        self.clear()

    def clear(self) -> None:
        self.hottest: Hit = _no_entry  # The last entry used, which callers try first.
        self.entries: list[Entry] = []  # Replaced whole, never edited.
        self.history, self.policy = History(), Policy(self.counts, self.family)
        self._index: Index | None = None

    def run_unrecorded(self, refusal: Refusal | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def on_refusal(self, refusal: Refusal, *, lasts: bool) -> None:
        raise NotImplementedError

    def on_trace(self, entry: Entry, event: Event, args: tuple[Any, ...]) -> bool:
        """Tells whether to keep the entry."""
        raise NotImplementedError

    def search(self, tried: Hit, first: Stop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The rest of a call that the last entry used did not serve."""
        if first.interrupted_at:
            return self._run_interrupted(first, args, kwargs)
        stops = [] if first is MISSED else [first]
        index = self._index = self._index or Index(self.entries)
        key: list[Hashable] = []
        candidates = index.candidates(args, kwargs, key)
        for entry in candidates if len(candidates) < 2 else sorted(candidates, key=lambda entry: -entry.last_used):
            if entry.hit is not tried:
                result = entry.hit(args, kwargs)
                if type(result) is not Stop:
                    self.hottest, self.family.latest, entry.last_used = entry.hit, entry, next(self.family.clock)
                    if stops:
                        self._note_stops(stops)
                    return result
                if result.interrupted_at:
                    return self._run_interrupted(result, args, kwargs)
                if result is not MISSED:
                    stops.append(result)
        self.counts.misses += 1
        try:
            return self._miss((*key, *(stop.answer for stop in stops)), stops, args, kwargs)
        finally:
            stops.clear()  # An exception refers to this frame.
            first.error = None

    def _run_interrupted(self, stop: Stop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.counts.misses += 1
        self.family.ledger.eager_calls += 1
        function, *rest = args if self.callee.function is None else (self.callee.function, *args)
        assert stop.error and stop.interrupted_at
        try:
            return run_interrupted(lambda: function(*rest, **kwargs), stop.error, stop.interrupted_at)
        finally:
            stop.error = None  # It refers to this frame.

    def _note_stops(self, stops: list[Stop]) -> None:
        if refusal := self.policy.note_stops(stops):
            self._set_entries([])
            self.on_refusal(refusal, lasts=True)

    def _miss(self, key: Hashable, stops: list[Stop], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(stop.check is None and stop.error is None for stop in stops):
            return self.run_unrecorded(_RACE, args, kwargs)
        self._note_stops(stops)
        if refusal := self.policy.reason_not_to_record(key, stops, args, kwargs):
            return self.run_unrecorded(refusal, args, kwargs)
        claim = os.getpid(), object()
        try:
            # One thread records at a time, as the others would record the same.
            if self._claim(claim):
                return self._record(stops, args, kwargs)
        finally:
            if self._recorder is claim:
                self._recorder = None
        return self.run_unrecorded(None, args, kwargs)

    @property
    def is_recording(self) -> bool:
        return self._recorder is not None

    def _claim(self, claim: tuple[int, object]) -> bool:
        if self._recorder is None or self._recorder[0] != claim[0]:
            self._recorder = claim
        return self._recorder is claim

    def _record(self, stops: list[Stop], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        event = Event("trace", self.callee.name)
        if self.entries:
            with torch_private.NoTorchFunction():  # A subclass must see only the calls that the program makes.
                event = Event("retrace", self.callee.name, *why_missed(self.entries, stops, args, kwargs))
            self._drop_stale_entries()
        self.history.failed_checks.update(stop.check.site[2:4] for stop in stops if stop.check)
        key = PendingKey(args[self.callee.function is None :], kwargs)
        faster = functools.partial(backends.while_recording, self.family.options.backend)
        recording = Recording(self.callee, self.history, faster)
        try:
            result = recording.run(args, kwargs)
        except Exception:
            if (capture := recording.capture) and capture.refusal:
                self.policy.note_error(capture.refusal)
                if capture.trace:
                    self.family.note_failure(capture.trace)
            raise
        assert recording.capture
        self._file(recording.capture, key, event, stops, args)
        return result

    def _file(self, capture: Capture, key: PendingKey, event: Event, stops: list[Stop], args: tuple[Any, ...]) -> None:
        family = self.family
        if refusal := capture.refusal:
            lasts = self.policy.note_refusal(capture, refusal)
            if lasts:
                self._drop_with_modules(self.policy.fallbacks[0])
            return self.on_refusal(refusal, lasts=lasts)
        entry = Entry(capture, key.filed(capture), family.options, self.counts, family.note_failure)
        if self.on_trace(entry, event, args):
            self.policy.last_reasons = event.reasons
            self.policy.note_trace(entry, capture, by_check=any(stop.check for stop in stops))
            entry.number = entry.last_used = next(family.clock)
            family.ledger.traces += 1
            family.latest = entry
            self._set_entries(sorted([entry, *self.entries], key=lambda each: -each.last_used)[:MOST_TRACES])
            self._drop_with_modules(entry)
            entry.round_as_hits(capture)
        return None

    def _set_entries(self, entries: list[Entry]) -> None:
        self.hottest, self.entries, self._index = _no_entry, entries, None

    def _drop(self, dropped: Entry | Fallback | None) -> None:
        self._set_entries([entry for entry in self.entries if entry is not dropped])
        self.policy.forget(dropped)
        if self.family.latest is dropped:
            self.family.latest = None

    def _drop_stale_entries(self) -> None:
        """An entry would keep alive the objects that the state no longer holds."""
        for entry in self.entries:
            if not entry.guards.state_holds() and entry.guards.holds_a_lost_object():
                self._drop(entry)

    def _drop_with_modules(self, entry: Entry | Fallback) -> None:
        """An entry holds the attributes of the modules among its arguments, so it must go when they do."""
        cache, dropped = weakref.ref(self), weakref.ref(entry)

        def drop(_: Any) -> None:
            if (alive := cache()) is not None:
                alive._drop(dropped())

        entry.guards.weakly_held = tuple(
            weakref.ref(module, drop) for each in entry.guards.weakly_held if (module := each()) is not None
        )
