"""Each view of a 120-layer trace is quick, and most of the zoo can be exported."""

import dataclasses
import io

import pytest
import torch

import tracer
from tests.benchmarks.contenders import warmed
from tests.cases.kit import tiny_llama, tokens
from tests.zoo.models import ARCHITECTURES
from tests.zoo.test_export import sizes_that_vary

IDS = tokens(1, 8)
VIEWS = {
    "text": lambda trace, other: str(trace),
    "folded": lambda trace, other: str(trace.fold()),
    "colour": lambda trace, other: trace.show(io.StringIO()),
    "html": lambda trace, other: trace.to_html(),
    "submodule": lambda trace, other: str(trace.submodule("model.layers.60")),
    "guards": lambda trace, other: str(trace.list_guards()),
    "diff": lambda trace, other: str(trace.diff(other)),
    "unfolded diff": lambda trace, other: str(trace.diff(other, fold=False)),
    "diff of equals": lambda trace, other: str(trace.diff(dataclasses.replace(trace))),
    "profile": lambda trace, other: str(trace.profile(IDS)),
    "values": lambda trace, other: trace.values(IDS).to_html(),
}


@pytest.fixture(scope="module")
def traces():
    model = tiny_llama(layers=120)
    with torch.no_grad():
        return [tracer.last_trace(warmed("tracer_python", model, ids).func) for ids in (IDS, tokens(2, 1))]


@pytest.mark.parametrize("view", VIEWS)
def test_view(view, traces, compare, report, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    # A copy has not yet written its source.
    seconds = compare(view=lambda: VIEWS[view](*map(dataclasses.replace, traces)))
    report("each view of a 120-layer trace: seconds", seconds["view"], at_most=0.5, each=True)


def test_comparison(traces, compare, report):
    values = traces[0].values(IDS), traces[0].values(IDS.flip(1))
    seconds = compare(view=lambda: values[0].compare(values[1]).to_html())
    report("each view of a 120-layer trace: seconds", seconds["view"], at_most=0.5, each=True)


@pytest.mark.filterwarnings("ignore")
def test_export_of_the_zoo(report):
    """A program that gives a wrong result fails the test. One that is refused only lowers the share."""
    varying = []
    for name in ARCHITECTURES:
        try:
            varying.append(sizes_that_vary(name))
        except (ValueError, RuntimeError):
            varying.append("none")
    report("zoo exported and right at an unseen size: share", 1 - varying.count("none") / len(varying), at_least=0.9)
    report("zoo exported with every size unseen: share", varying.count("both") / len(varying))
