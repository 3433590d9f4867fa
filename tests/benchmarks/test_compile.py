"""Against torch.compile with its default settings: the default backend, and ours through the same compiler."""

import contextlib

import pytest
import torch
from torch._inductor.utils import fresh_cache

from tests.benchmarks import workloads
from tests.benchmarks.contenders import WRAPPERS, settle, warmed
from tests.benchmarks.fresh import in_a_fresh_process, seconds, serve_mixed_traffic
from tests.benchmarks.workloads import every_batch, every_model
from tests.snapshot import assert_same

THROUGH_INDUCTOR = {1: workloads.MODELS, 8: ("minilm", "resnet")}  # By batch size, unless the run is exhaustive.

# A backend that fails runs the recorded calls, which must not be timed under its name.
pytestmark = pytest.mark.filterwarnings("error:tracer. the .* backend failed")


@pytest.fixture(scope="module")
def started_compiler():
    """What a process pays once, to import Inductor and probe the C++ compiler, is no contender's cost."""
    with fresh_cache():
        torch.compile(torch.sin)(torch.ones(64))


def compiled(contender, model, inputs, *, cold):
    """A call that has been compiled, and how long that took. A cold start finds no compiled code on the disk."""
    wrapper = WRAPPERS[contender](model)
    with fresh_cache() if cold else contextlib.nullcontext():
        elapsed = seconds(lambda: [wrapper(**inputs) for _ in range(2)])
    return lambda: wrapper(**inputs), elapsed


@every_batch
@every_model
@pytest.mark.usefixtures("started_compiler")
def test_inference(compare, report, name, batch):
    model, cold = workloads.load(name), batch == 1
    inputs = workloads.inputs_for(model, batch)
    with_inductor = workloads.IS_EXHAUSTIVE or name in THROUGH_INDUCTOR[batch]
    calls = {"tracer": warmed("tracer", model, **inputs)}  # Settles most kernels for our Inductor backend too.
    if with_inductor:
        calls["tracer_inductor"], our_start = compiled("tracer_inductor", model, inputs, cold=cold)
        settle(calls["tracer_inductor"])
        assert_same(calls["tracer_inductor"](), calls["tracer"](), rtol=1e-3, atol=1e-3)
    calls["compile"], their_start = compiled("compile", model, inputs, cold=cold)
    times = compare(**calls, rounds=workloads.rounds_for(batch))
    speed_up = times["compile"] / times["tracer"]
    report(f"warm, batch {batch}: speed-up over torch.compile", speed_up, at_least=2, case=name)
    report("warm: speed-up over torch.compile", speed_up, at_least=1, each=True, case="")
    if with_inductor:
        speed_up = times["tracer"] / times["tracer_inductor"]
        report(f'warm, batch {batch}: backend="inductor" over the default', speed_up, at_least=1, case=name)
    if with_inductor and cold:
        title = 'cold start of backend="inductor"'
        report(f"{title}: seconds", our_start, case=name)
        report(f"{title} / that of torch.compile", our_start / their_start, at_most=1, case=name)


def test_mixed_traffic(report):
    (ours, _), (theirs, _) = (in_a_fresh_process(serve_mixed_traffic, one) for one in ("tracer", "compile"))
    report("200 mixed texts, warm-up included: speed-up over torch.compile", theirs / ours, at_least=5)
