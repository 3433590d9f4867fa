"""The default backend: which passes run, and in what order."""

from __future__ import annotations

from collections.abc import Callable

from tracer.backends.by_size import cache_by_size
from tracer.backends.channels_last import use_channels_last
from tracer.backends.choose import choose_kernels
from tracer.backends.fuse import fuse_formulas
from tracer.backends.in_place import reuse_buffers
from tracer.backends.simplify import drop_no_ops, drop_unused, merge_repeats
from tracer.trace import Trace

PASSES: tuple[Callable[[Trace], Trace], ...] = (
    drop_no_ops,
    fuse_formulas,
    merge_repeats,
    drop_unused,
    use_channels_last,
    choose_kernels,
    cache_by_size,
    reuse_buffers,
)
CHANGE_ROUNDING = (fuse_formulas, use_channels_last, choose_kernels)


def optimise(trace: Trace) -> Trace:
    """Under deterministic algorithms every call gives eager's bits, before this and after."""
    for rewrite in PASSES:
        if not (trace.settings.get("deterministic") and rewrite in CHANGE_ROUNDING):
            trace = rewrite(trace)
    return trace
