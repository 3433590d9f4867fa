"""Autocast and the current index, for devices that the tests cannot run on."""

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


def test_the_current_index_of_any_accelerator_is_guarded(monkeypatch):
    current = [0]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current[0])
    moved, on_cpu = tracer.jit(lambda x: x.to("meta")), tracer.jit(lambda x: x + 1)
    for current[0] in (0, 0, 1, 1, 0):
        moved(torch.ones(2)), on_cpu(torch.ones(2))
    assert (tracer.stats(moved).traces, tracer.stats(on_cpu).traces) == (2, 1)
