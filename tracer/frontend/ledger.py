"""A wrapper's counts, and its account of each trace that it recorded and each call that it ran eagerly."""

from __future__ import annotations

import dataclasses
import logging
from typing import NamedTuple

from tracer.record.refusal import Refusal
from tracer.trace.ir import Site

MOST_EVENTS = 200
logger = logging.getLogger("tracer")


@dataclasses.dataclass(frozen=True)
class Stats:
    """`calls == hits + misses`. `traces` were recorded; `eager_calls` are the misses that gave up."""

    calls: int
    hits: int
    misses: int
    traces: int
    eager_calls: int


class Event(NamedTuple):
    """Something that happened to a wrapper, in words. Equal events are counted, not listed."""

    kind: str  # "trace", "retrace", "set-up" or "eager".
    function: str
    reasons: tuple[str, ...] = ()  # What differed from the nearest trace, or why the call ran eagerly.
    site: Site | None = None
    remedy: str = ""

    def __str__(self) -> str:
        place = f" at {self.site}" if self.site and self.site.file else ""
        lines = [f"{_HEADINGS[self.kind].format(self.function)}{place}", *self.reasons, self.remedy]
        return "\n  ".join(filter(None, lines))


_HEADINGS = {
    "trace": "traced {}",
    "retrace": "retraced {}",
    "set-up": "did not keep the trace of {}, because of one-off set-up",
    "eager": "ran {} eagerly",
}


class Ledger:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.hits = self.misses = self.traces = self.eager_calls = 0
        self.events: dict[Event, int] = {}
        self.events_left_out = 0

    def stats(self) -> Stats:
        hits, misses = self.hits, self.misses
        return Stats(hits + misses, hits, misses, self.traces, self.eager_calls)

    def note(self, event: Event) -> None:
        if event in self.events:
            self.events[event] += 1
            return
        logger.info("%s", event)
        if len(self.events) < MOST_EVENTS:
            self.events[event] = 1
        else:
            self.events_left_out += 1

    def note_refusal(self, kind: str, function: str, refusal: Refusal) -> None:
        self.eager_calls += kind == "eager"
        self.note(Event(kind, function, (refusal.cause,), refusal.site, refusal.remedy if kind == "eager" else ""))
