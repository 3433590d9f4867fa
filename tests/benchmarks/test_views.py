"""Each way to print a 30-layer trace is quick."""

import dataclasses
import io

import pytest
import torch

import tracer
from tests.benchmarks.contenders import warmed
from tests.cases.kit import tiny_llama, tokens

VIEWS = {
    "text": str,
    "folded": lambda trace: str(trace.fold()),
    "colour": lambda trace: trace.show(io.StringIO()),
    "html": tracer.Trace.to_html,
}


@pytest.fixture(scope="module")
def trace():
    with torch.no_grad():
        return tracer.last_trace(warmed("tracer_python", tiny_llama(layers=30), tokens(1, 8)).func)


@pytest.mark.parametrize("view", VIEWS)
def test_printing(view, trace, compare, report, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    seconds = compare(view=lambda: VIEWS[view](dataclasses.replace(trace)))  # A copy has not yet written its source.
    report("each view of a 30-layer trace: seconds", seconds["view"], at_most=0.2, each=True)
