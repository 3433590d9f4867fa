"""`tracer show`."""

from __future__ import annotations

import argparse
import sys

import tracer
from tracer.cli.loading import load
from tracer.cli.output import reporting, say
from tracer.cli.samples import Samples, Size
from tracer.cli.warming import warm
from tracer.views.deploy import files
from tracer.views.listing import Viewable


def show(options: argparse.Namespace) -> int:
    if options.html:
        with reporting(OSError):  # Before the wait for the model.
            files.check_writable(options.html, overwrite=options.force, how_to_overwrite="--force")
    model, size = load(options), Size(options.batch, options.length)
    inputs = Samples(model, size)(size)
    fast = tracer.jit(model, backend=options.backend)
    warm(type(model).__name__, fast, inputs)
    if not tracer.traces(fast):
        tracer.explain(fast).show(sys.stderr)
        return 1
    trace = part = tracer.last_trace(fast)
    if options.module:
        with reporting(LookupError):
            part = trace.submodule(options.module)
    if options.html:
        with reporting(OSError):
            files.write_file(options.html, part.to_html(), overwrite=options.force)
        say(f"wrote {options.html}")
    views: list[Viewable] = [part if options.full else part.fold()]
    if options.guards:
        views.append(trace.list_guards())
    if options.profile:
        views.append(trace.profile(**inputs))
    for view in views:
        if view is not views[0]:
            print()
        view.show()
    return 0
