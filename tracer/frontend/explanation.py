"""What `explain` returns."""

from __future__ import annotations

import dataclasses
import sys

from tracer.frontend.ledger import Event, Stats
from tracer.views.listing import Listing, Viewable
from tracer.views.rows import counted


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Viewable):
    stats: Stats
    events: dict[Event, int]  # In the order in which each first happened, with how often it did.
    left_out: int

    def listing(self) -> Listing:
        stats = self.stats
        served = f"{counted(stats.hits, 'hit')}, {counted(stats.traces, 'trace')}, {stats.eager_calls:,} eager"
        served += f", {stats.partial:,} in parts" if stats.partial else ""
        lines = [f"{counted(stats.calls, 'call')}: {served}"]
        for event, count in self.events.items():
            heading, *rest = str(_with_short_path(event)).split("\n")
            lines += [heading + f" ({count} times)" * (count > 1), *rest]
        return Listing.of_text(lines[0], "report", lines + [f"and {self.left_out} more"] * bool(self.left_out))


def _with_short_path(event: Event) -> Event:
    if event.site is None:
        return event
    return event._replace(site=event.site._replace(file=_short_name(event.site.file)))


def _short_name(file: str) -> str:
    """A notebook's cell is named as in its tracebacks."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_cell = getattr(getattr(shell, "compile", None), "format_code_name", None)
    cell = name_cell(file) if name_cell else None
    return " ".join(cell) if cell else file
