"""Which stage in the history of a trace suits a view."""

from __future__ import annotations

import itertools

from tracer.trace import Trace, tidy, undo


def has_undo_log(trace: Trace) -> bool:
    return trace.made_by == undo.add_undo.__name__


def without_undo_log(trace: Trace) -> Trace:
    return trace.before if trace.before and has_undo_log(trace) else trace


def before_backend(trace: Trace) -> Trace:
    """The last stage that makes the user's own calls and no others."""
    recorded, *later = trace.history()
    return [recorded, *itertools.takewhile(lambda stage: hasattr(tidy, stage.made_by), later)][-1]
