"""The default backend: which passes run, and in what order."""

from __future__ import annotations

from tracer.backends.passes.attention import fuse_attention
from tracer.backends.passes.by_size import cache_by_size
from tracer.backends.passes.chains import fuse_chains
from tracer.backends.passes.convolutions import fuse_convolutions
from tracer.backends.passes.formulas import fuse_formulas
from tracer.backends.passes.linears import fuse_linears
from tracer.backends.passes.rewriter import Rewriter
from tracer.backends.passes.rows import skip_unread_rows
from tracer.backends.passes.simplify import drop_no_ops, drop_unused, merge_repeats
from tracer.backends.passes.training import use_training_kernels
from tracer.trace import Trace

FUSIONS = fuse_linears, fuse_attention, fuse_convolutions, skip_unread_rows


def optimise(trace: Trace) -> Trace:
    trace = cache_by_size(use_kernels(trace))
    return use_training_kernels(fuse_chains(trace)) if _may_use_kernels(trace) else trace


def use_kernels(trace: Trace) -> Trace:
    trace = drop_no_ops(trace)
    if not _may_use_kernels(trace):
        return drop_unused(merge_repeats(trace))
    flow = Rewriter(trace)
    fuse_formulas(flow)  # First, since it leaves the other passes half as many steps to look at.
    flow = Rewriter(drop_unused(merge_repeats(flow.finish("fuse_formulas"))))
    for fuse in FUSIONS:
        fuse(flow)
    return flow.finish("use_kernels")


def _may_use_kernels(trace: Trace) -> bool:
    """Deterministic algorithms get eager's bits on every call."""
    return not trace.settings.get("deterministic")
