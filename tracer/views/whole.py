"""The source of a trace with nothing left out."""

from __future__ import annotations

from tracer.trace import Trace
from tracer.views.listing import Listing
from tracer.views.repeats import repeated_steps
from tracer.views.rows import Row


def source_listing(trace: Trace) -> Listing:
    repeated = repeated_steps(trace)
    rows = [Row(text, step.site.scope, step in repeated) if step else Row(text) for text, step, _ in trace.source.lines]
    return Listing(trace.name, "source", rows)
