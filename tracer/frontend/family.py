"""What the caches behind one wrapper share."""

from __future__ import annotations

import dataclasses
import itertools

from tracer.frontend.entry import Entry, Options
from tracer.frontend.ledger import Counts, Ledger, Stats
from tracer.trace import Trace


class Family:
    """The options, the ledger and the latest trace of a wrapper. A module has caches for its call and `forward`."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.counts: list[Counts] = []  # Of the caches that the user calls.
        self.clock = itertools.count(1)
        self.clear()

    def clear(self) -> None:
        self.ledger = Ledger()
        self.latest: Entry | None = None
        self.has_warned = False
        self.has_given_up = False  # One of the caches has used up its recordings.
        self._failure: tuple[Trace, int] | None = None
        for counts in self.counts:
            counts.hits = counts.misses = 0

    def stats(self) -> Stats:
        hits, misses = sum(counts.hits for counts in self.counts), sum(counts.misses for counts in self.counts)
        return Stats(hits + misses, hits, misses, self.ledger.traces, self.ledger.eager_calls, self.ledger.partial)

    def note_failure(self, trace: Trace) -> None:
        # It is only for reading, and must not keep a model alive.
        bare = dataclasses.replace(trace, state=dict.fromkeys(trace.state), guards=None, before=None)
        self._failure = bare, self.stats().calls

    @property
    def failed_trace(self) -> Trace | None:
        """The trace of the last call, if that raised."""
        return self._failure[0] if self._failure and self._failure[1] == self.stats().calls else None
