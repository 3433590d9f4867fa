"""A wrapper's counts, and its account of each trace that it recorded and each call that it split or ran eagerly."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from typing import NamedTuple

from tracer.record import Refusal
from tracer.trace.ir import Site

MOST_EVENTS = 200
logger = logging.getLogger("tracer")

if os.environ.get("TRACER_LOG", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("tracer: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)


@dataclasses.dataclass(frozen=True)
class Stats:
    """`calls == hits + misses`. A miss that is not recorded is `partial` if parts of it were replayed, else eager."""

    calls: int
    hits: int
    misses: int
    traces: int
    eager_calls: int
    partial: int = 0


class Counts:
    """How the calls of one cache were served."""

    __slots__ = ("hits", "misses")

    def __init__(self) -> None:
        self.hits = self.misses = 0


class Event(NamedTuple):
    """Something that happened to a wrapper, in words. Equal events are counted, not listed."""

    kind: str  # A key of the headings below.
    function: str
    reasons: tuple[str, ...] = ()  # What differed from the nearest trace, or why the call was not replayed whole.
    site: Site | None = None
    remedy: str = ""

    def __str__(self) -> str:
        place = f" at {self.site}" if self.site and self.site.file else ""
        lines = [f"{_HEADINGS[self.kind].format(self.function)}{place}", *self.reasons, self.remedy]
        return "\n  ".join(filter(None, lines))


_HEADINGS = {
    "trace": "traced {}",
    "part": "traced the part {}",
    "retrace": "retraced {}",
    "set-up": "did not keep the trace of {}, because of one-off set-up",
    "split": "split {} into parts",
    "eager": "ran {} eagerly",
}


class Ledger:
    """What `stats` and `explain` report, beside the hits and misses that each cache counts."""

    def __init__(self) -> None:
        self.traces = self.eager_calls = self.partial = 0
        self.events: dict[Event, int] = {}
        self.events_left_out = 0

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
        self.note(_event_of(kind, function, refusal.cause, refusal.remedy, refusal.site))


@functools.lru_cache(maxsize=64)
def _event_of(kind: str, function: str, cause: str, remedy: str, site: Site) -> Event:
    return Event(kind, function, (cause,), site._replace(module="", scope=""), remedy if kind == "eager" else "")
