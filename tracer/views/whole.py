"""The source of a trace with nothing left out."""

from __future__ import annotations

from tracer.trace import Trace
from tracer.views.listing import Listing
from tracer.views.repeats import find_repeats
from tracer.views.rows import Row


def source_listing(trace: Trace) -> Listing:
    repeated = {step for repeat in find_repeats(trace.steps) for step in repeat.steps}
    rows = [Row(text, step.site.scope, step in repeated) if step else Row(text) for text, step in trace.source.lines]
    return Listing(trace.name, "source", rows)
