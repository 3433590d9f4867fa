"""Ways to get a trace, to run it after a pass, and to hold the result against eager's."""

import torch

import tracer
from tests.replay import replaying
from tests.snapshot import assert_same
from tracer.trace import operators
from tracer.trace.ir import calls_in

OPTIMISED_CALLS = 5  # The default backend has set to work by then.


def recorded(function, *args):
    """The trace of a function whose only inputs are `args`, in that order."""
    fast = tracer.jit(function, backend="python", strict=True)
    fast(*map(torch.clone, args))
    trace = tracer.last_trace(fast)
    return trace.before if trace.made_by == "add_undo" else trace


def seeded(function, *args, **kwargs):
    torch.manual_seed(0)
    return function(*args, **kwargs)


def called(trace):
    """The name of each call of a trace, less the mark of its commit point."""
    names = (operators.name_of(call) or getattr(call.target, "__name__", "") for call in calls_in(trace.steps))
    return [name for name in names if name != "commit"]


def assert_like_eager(actual, expected, tolerance=1e-4):
    """The same values, types and sharing, and the same strides wherever a stride matters."""
    assert_same(actual, expected, rtol=tolerance, atol=tolerance)
    for ours, theirs in zip(*map(tracer.pytree.tree_leaves, (actual, expected)), strict=True):
        if isinstance(theirs, torch.Tensor):
            assert_same_layout(ours, theirs)


def assert_same_layout(ours, theirs):
    assert (ours.dtype, ours.shape, _steps(ours)) == (theirs.dtype, theirs.shape, _steps(theirs))


def _steps(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def after(rewrite, function, *args, tolerance=0):
    """What one pass makes of the trace of `function`, checked against eager."""
    trace = rewrite(recorded(function, *args))
    trace.check()
    ours, theirs = ([arg.clone() for arg in args] for _ in range(2))
    assert_like_eager((trace.function(*ours), ours), (function(*theirs), theirs), tolerance)
    return trace


def optimised(function, *calls, backend="auto", tolerance=1e-4):
    """A wrapper that has matched eager on each tuple of arguments, often enough to be optimised."""
    fast = tracer.jit(function, backend=backend, strict=True)
    for args in calls:
        for _ in range(OPTIMISED_CALLS):
            assert_like_eager(fast(*args), function(*args), tolerance)
        with replaying(fast):
            fast(*args)
        tracer.last_trace(fast).check()
    return fast
