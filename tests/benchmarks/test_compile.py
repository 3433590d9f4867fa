"""Against torch.compile: the default backend, and ours through the same compiler."""

import pytest
import torch

import tracer
from tests.benchmarks import machine, workloads
from tests.benchmarks.contenders import all_warmed
from tests.benchmarks.fresh import seconds
from tests.benchmarks.workloads import every_batch, every_model, some_models
from tests.replay import warm
from tests.snapshot import assert_same

# A backend that fails runs the recorded calls, which must not be timed under its name.
pytestmark = pytest.mark.filterwarnings("error:tracer. the .* backend failed")


@every_batch
@every_model
def test_default_settings(compare, report, name, batch):
    model = workloads.load(name)
    inputs = workloads.inputs_for(model, batch)
    times = compare(**all_warmed(["tracer", "compile"], model, **inputs), rounds=workloads.rounds_for(batch))
    at_peak = machine.flops_of(lambda: model(**inputs)) / machine.peak_flops()
    report("warm: speed-up over torch.compile", times["compile"] / times["tracer"], at_least=2.5)
    report("warm: share of the peak that torch.compile reaches", at_peak / times["compile"])


@some_models("minilm", "resnet")
def test_freezing(compare, report, name):
    model = workloads.load(name)
    # Dynamo reads the setting too, to treat the weights as constants.
    with torch._inductor.config.patch(freezing=True):
        times = compare(**all_warmed(["tracer", "compile"], model, **workloads.inputs_for(model, 1)), rounds=9)
    report("warm, batch 1: speed-up over torch.compile with freezing", times["compile"] / times["tracer"])


@some_models("minilm", "t5")
def test_our_inductor_backend(compare, report, name):
    model = workloads.load(name)
    calls = all_warmed(["tracer", "tracer_inductor"], model, **workloads.inputs_for(model, 1))
    assert_same(calls["tracer_inductor"](), calls["tracer"](), rtol=1e-3, atol=1e-3)
    times = compare(**calls, rounds=9)
    report('warm, batch 1: backend="inductor" over the default', times["tracer"] / times["tracer_inductor"])


def test_generate_under_our_inductor_backend(report):
    model = workloads.load("smollm2", dtype="auto")
    fast = tracer.jit(model, backend="inductor")
    first, *later = (seconds(lambda n=n: workloads.generate(fast, 1, n)) for n in (16, 16, 16, 16, 20, 20, 20))
    title = 'generate under backend="inductor"'
    report(f"{title}: seconds of the first call", first)
    report(f"{title}: seconds of the slowest later call", max(later))
    report(f"{title}: speed-up over eager", seconds(lambda: workloads.generate(model, 1, 20)) / later[-1])


@some_models("gpt2", among=workloads.GENERATORS)
def test_generate_with_a_static_cache(compare, report, name):
    fast, compiled = tracer.jit(workloads.load(name)), workloads.load(name)
    compiled.forward = torch.compile(compiled.forward)
    calls = {
        "tracer": lambda: workloads.generate(fast),
        "compile": lambda: workloads.generate(compiled, cache_implementation="static"),
    }
    assert torch.equal(*map(warm, calls.values()))
    times = compare(**calls, rounds=3)
    report("generate: speed-up over torch.compile with a static cache", times["compile"] / times["tracer"])
