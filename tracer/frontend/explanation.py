"""What `explain` returns."""

from __future__ import annotations

import dataclasses

from tracer.frontend.ledger import Event, Stats


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    stats: Stats
    events: dict[Event, int]  # In the order in which each first happened, with how often it did.
    left_out: int

    def __str__(self) -> str:
        stats = self.stats
        lines = [f"{stats.calls} calls: {stats.hits} hits, {stats.traces} traces, {stats.eager_calls} eager"]
        for event, count in self.events.items():
            heading, *rest = str(event).split("\n")
            lines += [heading + f" ({count} times)" * (count > 1), *rest]
        return "\n".join(lines + [f"and {self.left_out} more"] * bool(self.left_out))

    __repr__ = __str__
