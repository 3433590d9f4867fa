"""The parts of a trace with nothing left out: its source, and its guards."""

from __future__ import annotations

from tracer.trace import Trace
from tracer.views.listing import Listing
from tracer.views.repeats import find_repeats
from tracer.views.rows import Row, counted


def source_listing(trace: Trace) -> Listing:
    repeated = {step for repeat in find_repeats(trace.steps) for step in repeat.steps}
    rows = [Row(text, step.site.scope, step in repeated) if step else Row(text) for text, step in trace.source.lines]
    return Listing(trace.name, "source", rows)


def guard_lines(trace: Trace) -> list[str]:
    return [] if trace.guards is None else list(trace.guards.lines())


def guard_listing(trace: Trace, containing: str) -> Listing:
    lines = guard_lines(trace)
    found = [f"  {line}" for line in lines if containing in line]
    title = f"{counted(len(lines), 'guard')} of {trace.name}" + f", {len(found):,} with {containing!r}" * bool(
        containing
    )
    return Listing.of_text(title, "report", [title, *found])
