"""The cache of one function: finding the trace that fits a call, and recording one when none does."""

from __future__ import annotations

import gc
import inspect
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracer import backends
from tracer.frontend.entry import MATCHED, MISSED, EagerEntry, Entry, Stop, TraceEntry
from tracer.frontend.ledger import Event, Ledger
from tracer.frontend.misses import why_missed
from tracer.record import Recording, is_recording, record, settings
from tracer.record.history import History
from tracer.record.kinds import Wrapper
from tracer.record.recording import Callee
from tracer.record.refusal import Refusal
from tracer.trace import Trace
from tracer.trace.runtime import same

MOST_TRACES = 64  # Both how many are kept, and how many may be recorded without hits to pay for them.
HITS_PER_RECORDING = 100
_MOST_EAGER_ENTRIES = 16
_MOST_CACHE_FILLS = 16  # In a row. Each key of an `lru_cache` needs one.
_FREE_REFUSALS = 8  # After this many in a row, recording is tried less and less often.
_WASTED_RUNS = 4  # Once recording has stopped, traces that stop midway this often in a row are tried rarely:
_RARELY = 64


class NotReplayableError(RuntimeError):
    """Raised under `strict=True` for a call that would otherwise run eagerly."""


class Family:
    """What the caches behind one wrapper share. A module has one for calling it and one for `forward`."""

    def __init__(self, backend: backends.Backend, strict: bool) -> None:
        self.backend, self.strict = backend, strict
        self.ledger = Ledger()
        self.caches: weakref.WeakSet[Cache] = weakref.WeakSet()
        self.latest: Cache | None = None
        self.set_up_trace: Trace | None = None


def _no_entry(args: Any, kwargs: Any) -> Stop:
    return MISSED


class Cache(Wrapper):
    def __init__(self, function: Any, name: str, family: Family) -> None:
        self.__wrapped__, self.name, self.family = function, name, family
        self._lock = threading.Lock()
        self._recorder: object = None
        self.clear()
        family.caches.add(self)

    def clear(self) -> None:
        self.hottest: Callable[[Any, Any], Any] = _no_entry
        self.entries: list[TraceEntry] = []  # The last one used comes first. Replaced whole, never edited.
        self.history = History()
        self._eager_entries: list[EagerEntry] = []
        self._allowance: float = MOST_TRACES
        self._hits_counted = 0
        self._refusals = self._calls_to_wait = self._wasted_runs = 0
        self._last_refusal: Refusal | None = None
        self._last_set_up, self._set_ups = ("", 0), 0  # Its cause and the hits until then; how often in a row.
        self._last_reasons: tuple[str, ...] = ()
        self._limit_reached: Refusal | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = (tried := self.hottest)(args, kwargs)
        return self.search(tried, result, args, kwargs) if type(result) is Stop else result

    def search(self, tried: Any, first: Stop, args: Any, kwargs: Any) -> Any:
        """The rest of a call that the last trace used did not serve."""
        if is_recording():
            return self.__wrapped__(*args, **kwargs)  # As a part of the outer function's trace.
        stops = [] if first is MISSED else [first]
        resting = self._wasted_runs >= _WASTED_RUNS and self.family.ledger.misses % _RARELY
        for entry in self.entries:
            if entry.hit is tried or (resting and entry.answers) or _is_ruled_out(entry, stops):
                continue
            result = entry.hit(args, kwargs)
            if type(result) is not Stop:
                self._wasted_runs = 0
                self._promote(entry)
                return result
            if result is not MISSED:
                stops.append(result)
        self.family.ledger.misses += 1
        try:
            return self._miss(stops, args, kwargs)
        except Exception as error:
            # So that the traceback also shows the line of the trace that raised the same.
            error.__context__ = error.__context__ or next((stop.error for stop in stops if stop.error), None)
            raise
        finally:
            stops.clear()
            first.error = None

    def _promote(self, entry: TraceEntry) -> None:
        self.entries = [entry, *(other for other in self.entries if other is not entry)][:MOST_TRACES]
        self.hottest, self.family.latest = entry.hit if entry.is_compiled else _no_entry, self

    def _miss(self, stops: list[Stop], args: Any, kwargs: Any) -> Any:
        if len(self.history.threads) < 2:
            self.history.threads.add(threading.get_ident())
        eager = next((entry for entry in self._eager_entries if entry.hit(args, kwargs) is MATCHED), None)
        refusal = self._reason_not_to_record(eager, stops)
        if refusal:
            self._ran_eagerly(refusal)
        # One recording at a time, or each would take the other's writes for its own.
        elif self._recorder is None:
            token, collects = object(), gc.isenabled()
            try:
                if self._claim(token):
                    # Finalisers would be taken for the function's own code, and a full collection doubles the wait.
                    gc.disable()
                    return self._record(eager, stops, args, kwargs)
            finally:
                if self._recorder is token:
                    self._recorder = None
                    if collects:
                        gc.enable()
        return self.__wrapped__(*args, **kwargs)

    def _claim(self, token: object) -> bool:
        with self._lock:
            self._recorder = self._recorder or token
        return self._recorder is token

    def _reason_not_to_record(self, eager: EagerEntry | None, stops: list[Stop]) -> Refusal | None:
        if eager and eager.calls_to_wait:
            eager.calls_to_wait -= 1
            return eager.refusal
        if self._calls_to_wait:
            self._calls_to_wait -= 1
            return self._last_refusal
        hits = self.family.ledger.hits
        self._allowance = min(MOST_TRACES, self._allowance + (hits - self._hits_counted) / HITS_PER_RECORDING)
        self._hits_counted = hits
        if self._allowance >= 1:
            self._wasted_runs = 0
            return settings.interception()
        self._wasted_runs += bool(stops)
        if self._wasted_runs >= _WASTED_RUNS:
            self.hottest = _no_entry
        if not self._limit_reached:
            cause = f"it was traced {MOST_TRACES} times and still misses; last, {'; '.join(self._last_reasons)}"
            self._limit_reached = Refusal(
                cause, "Pass what keeps changing as a tensor, or keep it out of the function."
            )
            message = f"tracer: {self.name} now runs eagerly where no trace fits: {self._limit_reached}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        return self._limit_reached

    def _ran_eagerly(self, refusal: Refusal) -> None:
        self.family.ledger.note_refusal("eager", self.name, refusal)
        if self.family.strict:
            raise NotReplayableError(f"{self.name} cannot be replayed: {refusal}")

    def _record(self, eager: EagerEntry | None, stops: list[Stop], args: Any, kwargs: Any) -> Any:
        state_failures = self._learn_from(stops)
        callee = Callee(self.__wrapped__, self.name, _ParameterNames(self.__wrapped__))
        returned, recording = record(callee, args, kwargs, self.history)
        self._eager_entries = [entry for entry in self._eager_entries if entry is not eager]
        if isinstance(recording, Refusal):
            self._refuse(recording)
            return returned
        try:
            refusal = recording.refusal or self._keep(recording, stops, state_failures)
            if refusal:
                recording.refusal = refusal
                entry = EagerEntry(recording, refusal, eager.attempts + 1 if eager else 1)
                self._eager_entries = [entry, *self._eager_entries][:_MOST_EAGER_ENTRIES]
                self._drop_with_arguments(entry)
        except Refusal as too_large:
            refusal = Refusal(too_large.cause, too_large.remedy)
        finally:
            recording.release()
        if refusal:
            self._refuse(refusal, is_new=not eager)
        return returned

    def _refuse(self, refusal: Refusal, *, is_new: bool = True) -> None:
        self._refusals += is_new
        self._last_refusal = refusal
        if is_new and self._refusals > _FREE_REFUSALS:
            self._calls_to_wait = 2 ** min(self._refusals - _FREE_REFUSALS, 10)
        self._ran_eagerly(refusal)

    def _learn_from(self, stops: list[Stop]) -> dict[TraceEntry, Any]:
        """Note the checks that failed and the state that was rebound. Returns each entry's differences in state."""
        if checks := [stop for stop in stops if stop.check]:
            furthest = max(checks, key=lambda stop: stop.check.origin.position)  # type: ignore[union-attr]
            self.history.note_failure(furthest.check.origin, furthest.found)  # type: ignore[union-attr]
        differences = {}
        for entry in self.entries:
            state = entry.guards.state
            failures = list(itertools.islice(state.failures(), 10_000))
            differences[entry] = [failure.difference() for failure in failures[:8]] + list(state.tensor_differences())
            for failure in failures:
                if failure.entry and failure.is_rebinding:
                    self.history.note_rebinding(failure.entry, failure.expected, failure.found)
            if any(issubclass(type(failure.expected), torch.Tensor | torch.nn.Module) for failure in failures):
                self._drop(entry)  # Or it would keep replaced weights alive.
        return differences

    def _keep(self, recording: Recording, stops: list[Stop], state_failures: Any) -> Refusal | None:
        family, set_up = self.family, recording.observer.set_up
        if settings.counts_saved_tensors(recording.tape.entry_settings) and not recording.runs_straight_through:
            remedy = "Jit the code around the checkpoint instead."
            return Refusal(
                "it branches on tensors or edits objects under saved-tensor hooks, as in a checkpoint", remedy
            )
        is_repeat = (str(set_up), family.ledger.hits) == self._last_set_up
        self._set_ups = self._set_ups + 1 if is_repeat else 1
        if set_up and self._set_ups > (_MOST_CACHE_FILLS if recording.fills_a_cache else 1):
            return Refusal(f"{set_up.cause} on every call", set_up.remedy, set_up.site)
        entry = TraceEntry(recording, self.name, family.backend, family.ledger)
        self._allowance -= 1
        self._last_set_up, self._refusals = (str(set_up), family.ledger.hits), 0
        if set_up:
            family.ledger.note_refusal("set-up", self.name, set_up)
            family.set_up_trace = entry.trace
            return None
        event = Event("trace", self.name)
        if state_failures:
            self._last_reasons, site = why_missed(entry.guards, state_failures, stops)
            if fault := recording.why_sizes_are_fixed:
                self._last_reasons += (f"sizes and numbers stay fixed in this trace: {fault.located}",)
            event = Event("retrace", self.name, self._last_reasons, site)
        family.set_up_trace = None
        family.ledger.traces += 1
        family.ledger.note(event)
        self._promote(entry)
        self._drop_with_arguments(entry)
        return None

    def _drop_with_arguments(self, entry: Entry) -> None:
        cache, dropped = weakref.ref(self), weakref.ref(entry)

        def drop(_: Any) -> None:
            if (alive := cache()) is not None:
                alive._drop(dropped())

        entry.guards.weakly_held = [weakref.ref(module(), drop) for module in entry.guards.weakly_held]

    def _drop(self, entry: Entry | None) -> None:
        self.hottest = _no_entry
        self.entries = [other for other in self.entries if other is not entry]
        self._eager_entries = [other for other in self._eager_entries if other is not entry]


def _is_ruled_out(entry: TraceEntry, stops: list[Stop]) -> bool:
    """Whether another trace, which went the same way so far, already found an answer that this one does not expect."""
    answers = entry.answers
    return any(
        stop.check and (key := stop.check.origin.decisions) in answers and not same(stop.found, answers[key])
        for stop in stops
    )


class _ParameterNames:
    """A name for each positional argument of a function."""

    def __init__(self, function: Any) -> None:
        self._function = function.forward if isinstance(function, torch.nn.Module) else function

    def __iter__(self) -> Iterator[str]:
        rest = "args"
        try:
            parameters = list(inspect.signature(self._function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        for parameter in parameters:
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = parameter.name
            elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                yield parameter.name
        yield from (f"{rest}[{place}]" for place in itertools.count())
