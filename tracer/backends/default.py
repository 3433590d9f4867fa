"""The default backend: which passes run, and in what order."""

from __future__ import annotations

from collections.abc import Callable

from tracer.backends.by_size import cache_by_size
from tracer.backends.channels_last import use_channels_last
from tracer.backends.choose import choose_kernels, may_change_kernels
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
CHANGE_KERNELS = (fuse_formulas, use_channels_last, choose_kernels)


def optimise(trace: Trace) -> Trace:
    own_kernels = may_change_kernels(trace)
    for rewrite in PASSES:
        if own_kernels or rewrite not in CHANGE_KERNELS:
            trace = rewrite(trace)
    return trace
