"""The trace of a call that raised ends at the failing step, and shows its operands."""

import dataclasses

import pytest
import torch

import tracer
from tests.views.kit import trace_of
from tracer.trace.failure import failed_trace
from tracer.trace.ir import Site


def project(x, weight):
    return (x.relu() @ weight).tanh()


@pytest.fixture
def trace():
    return trace_of(project, torch.ones(2, 3), torch.ones(3, 4))


def test_the_step_and_its_operands_come_from_the_traceback(trace):
    with pytest.raises(RuntimeError) as raised:
        trace.function(torch.ones(2, 5), torch.ones(3, 4))
    failed = failed_trace(trace, raised.value)
    for text in (str(failed), str(failed.fold())):
        assert f"raised RuntimeError: {raised.value}" in text
        assert "relu: f32[2,5]" in text
        assert "weight: f32[3,4]" in text
        assert "tanh" not in text


def test_a_step_that_was_never_recorded_is_added(trace):
    start = dataclasses.replace(trace, steps=trace.steps[:1], result=None)
    failed = failed_trace(start, ValueError("first\nsecond"), dataclasses.replace(trace.steps[1], result=None))
    assert [line.strip() for line in str(failed).splitlines()[-5:]] == [
        "# raised ValueError: first",
        "#   second",
        "#   relu: f32[2,3]",
        "#   weight: f32[3,4]",
        "raise",
    ]


def test_the_same_trace_is_the_same_object():
    fast = tracer.jit(torch.sin)
    for _ in range(2):
        fast(torch.ones(1))
    assert tracer.last_trace(fast) is tracer.last_trace(fast) is tracer.traces(fast)[-1]


def test_a_site_reads_its_expression(tmp_path):
    (file := tmp_path / "model.py").write_text("é = f(x) + g(\n    y\n)\n", encoding="utf-8")
    assert Site("", "", str(file), 1, 1, 5, 9).expression == "f(x)"
    assert Site("", "", str(file), 1, 3, 12, 1).expression == "g(y)"
    assert Site("", "", str(file), 1).expression == Site().expression == ""
