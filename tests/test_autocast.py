"""Autocast for a device that the tests cannot run on, judged by the trace's text."""

import torch

import tracer
from tests.replay import replaying, warm


def test_inner_autocast_of_any_device_type_stays_in_the_trace():
    def square(x):
        with torch.autocast("xla", dtype=torch.bfloat16):
            return x @ x

    fast = tracer.jit(square)
    warm(fast, torch.ones(2, 2))
    with replaying(fast):
        fast(torch.ones(2, 2))
    assert "autocast(" in str(tracer.last_trace(fast))
