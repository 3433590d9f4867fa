"""A KeyboardInterrupt at any point leaves nothing installed and the wrapper usable."""

import builtins
import gc
import itertools
import signal
import sys
import threading
import time

import pytest
import torch
from torch.testing import assert_close

import tracer
from tests.replay import WARM_CALLS, replaying, warm

POINTS = 60

# An interrupt that lands in a finaliser is reported and dropped by Python itself.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def installed():
    """Everything that a recorder might switch on or patch."""
    patchable = builtins, torch, torch.Tensor, torch.nn.Module, torch.nn.functional, torch.autograd.Function
    found = {(owner.__name__, name): id(value) for owner in patchable for name, value in vars(owner).items()}
    if monitoring := getattr(sys, "monitoring", None):
        found["events"] = [monitoring.get_tool(tool) and monitoring.get_events(tool) or 0 for tool in range(6)]
    return found | {
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "torch function": torch._C._is_torch_function_enabled(),
        "profile": (sys.getprofile(), threading.getprofile()),
        "grad": torch.is_grad_enabled(),
        "gc": gc.isenabled(),
    }


def interrupt_at_function_entry(call, point):
    """Run `call`, interrupted as it enters its `point`-th Python function. Returns how many it entered."""
    entries, previous = itertools.count(), sys.gettrace()

    def on_call(frame, event, _):
        if next(entries) == point:
            raise KeyboardInterrupt

    sys.settrace(on_call)
    try:
        call()
    finally:
        sys.settrace(previous)
    return next(entries)


def interrupt_by_timer(call, seconds):
    """Run `call`, interrupted after `seconds`, which also reaches inside profile hooks. Returns how long it took."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, seconds or 0)
        try:
            call()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return time.perf_counter() - start
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("earlier_calls", range(WARM_CALLS + 1))
@pytest.mark.parametrize("interrupt", [interrupt_at_function_entry, interrupt_by_timer])
def test_interrupt_at_any_point(model, interrupt, earlier_calls):
    x = torch.randn(2, 4)

    def prepared():
        fast = tracer.jit(model)
        for _ in range(earlier_calls):
            fast(x)
        return fast

    warm(prepared(), x)  # Lazy imports add names to torch.
    before, fast = installed(), prepared()
    length = interrupt(lambda: fast(x), None)
    interrupted = 0
    for point in sorted({type(length)(length * step / POINTS) for step in range(POINTS)}):
        fast = prepared()
        try:
            interrupt(lambda fast=fast: fast(x), point)
        except KeyboardInterrupt:
            interrupted += 1
        assert installed() == before, f"interrupted at {point} of {length}"
        assert_close(warm(fast, x), model(x))
        with replaying(fast):
            assert_close(fast(x + 1), model(x + 1))
    assert interrupted > 0
