"""When to record a call and when to run it split, so that a wrapper never costs much more than eager.

Costs are estimated from counts of steps and elements, never from the clock, so each run takes the same decisions.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from tracer.frontend.entry import Entry, Fallback, Stop
from tracer.frontend.family import Family
from tracer.frontend.ledger import Counts
from tracer.record import Capture, Refusal, interception
from tracer.trace.ir import Check

MOST_TRACES = 64
_FEWEST_TRACES = 8  # However dear a recording is.
_TRACES_ON_TRIAL, _HITS_THAT_PAY = 3, 4  # Once another cache has given up: so many, unless each gets these hits.
_SHARE_FOR_RECORDING = 0.05  # Of the time of later misses. A hit, which saves time, earns as much as four.
_MOST_UNUSED = 6  # After so many traces in a row that were never hit, a key is recorded only when it comes back.
_MOST_UNUSED_PATHS = 3  # After so many for new answers to checks, the call is split there.
_FREE_STEPS = 8  # A call may run this many in vain.
_SHARE_IN_VAIN = 0.25  # Beyond those, of the steps that hits run.
_MOST_FALLBACKS = 8
_FREE_REFUSALS = 4  # After so many in a row, recording is tried less and less often.
_MOST_SET_UPS = 12  # In a row. Each key of an `lru_cache` needs one.
_FREE_ERRORS = 4  # The same, for calls that raise.
_MOST_SIGHTINGS = 256

# Rough microseconds.
_RECORDING, _RECORDING_A_STEP, _RECORDING_A_GUARD = 2000, 120, 20
_EAGER_STEP, _EAGER_ELEMENT = 3, 0.001
_BUDGET_IN_CALLS, _SHORTEST_CALL = 250, 1000


class Policy:
    """The decisions of one cache, and what it remembers in order to take them."""

    def __init__(self, counts: Counts, family: Family) -> None:
        self.fallbacks: list[Fallback] = []
        self.has_given_up = False  # It has used up its recordings.
        self.last_reasons: tuple[str, ...] = ()  # Of the last retrace.
        self._counts, self._family = counts, family
        self._spent, self._allowance, self._calls_counted = 0.0, MOST_TRACES, 0
        self._calls_per_recording = 1.0
        self._unused: list[tuple[Entry, bool]] = []  # The latest traces, each with whether a check called for it.
        self._most_unused = _MOST_UNUSED
        self._sightings: dict[Hashable, None] = {}
        self._in_vain, self._hits_counted, self._steps = 0.0, 0, 0
        self._refusals: list[Refusal] = []  # Since the last trace was kept.
        self._pause: Refusal | None = None
        self._calls_to_wait = self._splits = self._errors = 0
        self._retried: Fallback | None = None

    def note_stops(self, stops: list[Stop]) -> Refusal | None:
        """Count the steps that ran in vain. Gives the reason to split the call, if its checks fail too often."""
        checks = [stop for stop in stops if stop.check]
        if not checks:
            return None
        hits, self._hits_counted = self._counts.hits - self._hits_counted, self._counts.hits
        wasted = max(sum(stop.wasted for stop in checks) - _FREE_STEPS, 0)
        self._in_vain = max(self._in_vain - hits * self._steps * _SHARE_IN_VAIN, 0) + wasted
        paths = [by_check for entry, by_check in self._unused[-_MOST_UNUSED_PATHS:] if not entry.was_hit]
        is_storm = paths.count(True) == _MOST_UNUSED_PATHS and type(checks[-1].found) is not bool
        if not is_storm and self._in_vain <= 8 * self._steps + 200:
            return None
        check = max(checks, key=lambda stop: stop.wasted).check
        assert check
        self._in_vain, self._unused, self._splits = 0, [], self._splits + 1
        self._pause = _keeps_changing(check)
        self._calls_to_wait = 256 * 8**self._splits
        return self._pause

    def reason_not_to_record(
        self, key: Hashable, stops: list[Stop], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Refusal | None:
        """`key` holds the parts of the call's key, and the answers to checks, that no trace had."""
        if self._calls_to_wait:
            self._calls_to_wait -= 1
            return self._pause
        self._retried = next((fallback for fallback in self.fallbacks if fallback.matches(args, kwargs)), None)
        if self._retried and self._retried.calls_to_wait:
            self._retried.calls_to_wait -= 1
            return self._retried.refusal
        return interception() or self._out_of_budget() or self._wait_for_a_repeat(key, stops)

    def _out_of_budget(self) -> Refusal | None:
        calls = 4 * self._counts.hits + self._counts.misses
        self._spent = max(self._spent - (calls - self._calls_counted) / self._calls_per_recording, 0)
        self._calls_counted = calls
        # Parts nest, so with a full budget for each, one loop could be recorded over again at every level.
        is_on_trial = self._family.has_given_up and self._counts.hits < _HITS_THAT_PAY * self._spent
        if self._spent + 1 <= (_TRACES_ON_TRIAL if is_on_trial and not self.has_given_up else self._allowance):
            return None
        self._family.has_given_up = True
        self.has_given_up = self._spent + 1 > self._allowance
        return self._still_misses(f"it was traced {min(math.ceil(self._spent), self._allowance)} times")

    def _wait_for_a_repeat(self, key: Hashable, stops: list[Stop]) -> Refusal | None:
        """Where each call might need a trace of its own, one is recorded only for a key that comes back."""
        # A size or count that a submodule needs as a plain number, as for a loop. The other modules can replay.
        counted = [s.check for s in stops if s.check and type(s.found) is not bool and s.check.site.module]
        is_storm = len(self._unused) == self._most_unused and not any(entry.was_hit for entry, _ in self._unused)
        if not (counted or is_storm) or key in self._sightings:
            return None
        if len(self._sightings) >= _MOST_SIGHTINGS:
            self._sightings.clear()
        self._sightings[key] = None
        return (
            _keeps_changing(counted[0])
            if counted
            else self._still_misses(f"its last {self._most_unused} traces were never used")
        )

    def _still_misses(self, cause: str) -> Refusal:
        remedy = "Pass what keeps changing as a tensor, or keep it out of the function."
        return Refusal(f"{cause}, and it still misses; last, {'; '.join(self.last_reasons)}", remedy)

    def note_trace(self, entry: Entry, capture: Capture, *, by_check: bool) -> None:
        self._steps = len(entry.recorded.steps)
        eager = max(self._steps * _EAGER_STEP + capture.work * _EAGER_ELEMENT, _SHORTEST_CALL)
        cost = (_RECORDING + self._steps * _RECORDING_A_STEP + len(capture.guards) * _RECORDING_A_GUARD) / eager
        affordable, self._calls_per_recording = _BUDGET_IN_CALLS / cost, max(cost / _SHARE_FOR_RECORDING, 400)
        self._allowance = int(min(max(affordable, _FEWEST_TRACES), MOST_TRACES))
        self._spent += 1
        self._most_unused = _MOST_UNUSED if affordable >= _FEWEST_TRACES else _MOST_UNUSED - 2
        self._unused = [*self._unused, (entry, by_check)][-self._most_unused :]
        self._refusals, self._errors = [], 0
        self.fallbacks = [fallback for fallback in self.fallbacks if fallback is not self._retried]

    def forget(self, dropped: Entry | Fallback | None) -> None:
        self.fallbacks = [fallback for fallback in self.fallbacks if fallback is not dropped]
        self._unused = [pair for pair in self._unused if pair[0] is not dropped]
        self._retried = None

    def note_error(self, refusal: Refusal) -> None:
        """A call that raises leaves no trace, so recording many such is a waste."""
        self._errors += 1
        if self._errors > _FREE_ERRORS:
            self._pause, self._calls_to_wait = refusal, 4 ** min(self._errors - _FREE_ERRORS, 5)

    def note_refusal(self, capture: Capture, refusal: Refusal) -> bool:
        """Tells whether the cause is taken to last. A first call often sets things up, and the next does not."""
        earlier = [other.site for other in self._refusals if other.cause == refusal.cause]
        self._refusals = [*self._refusals, refusal][-32:]
        is_cache = "cache" in refusal.cause
        lasts = not refusal.is_set_up or (len(earlier) >= _MOST_SET_UPS if is_cache else refusal.site in earlier)
        if not lasts and len(self._refusals) <= _MOST_SET_UPS:
            return False
        retried = self._retried
        fallback = Fallback(capture, refusal, retried.attempts + 1 if retried else 1)
        self.fallbacks = [fallback, *(other for other in self.fallbacks if other is not retried)][:_MOST_FALLBACKS]
        if retried is None and len(self._refusals) > _FREE_REFUSALS:
            self._pause, self._calls_to_wait = refusal, 4 ** min(len(self._refusals) - _FREE_REFUSALS, 6)
        return True


def _keeps_changing(check: Check) -> Refusal:
    cause = f"`{check.site.expression or 'a value'}` keeps changing, and each answer would need its own trace"
    return Refusal(
        cause, "Use tensor operations there, if you can.", check.site, check.origin.callees if check.origin else ()
    )
