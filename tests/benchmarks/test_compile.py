"""Against torch.compile with its default settings. Inductor compiles each model and batch once, in a minute or so."""

import torch

import tracer
from tests.benchmarks import workloads
from tests.benchmarks.contenders import all_warmed
from tests.benchmarks.fresh import in_a_fresh_process, serve_mixed_traffic
from tests.benchmarks.workloads import every_batch, every_generator, every_model
from tests.replay import warm


@every_batch
@every_model
def test_inference(compare, report, name, batch):
    model = workloads.load(name)
    seconds = compare(**all_warmed(["tracer", "compile"], model, **workloads.inputs_for(model, batch)))
    speed_up = seconds["compile"] / seconds["tracer"]
    report(f"warm, batch {batch}: speed-up over torch.compile", speed_up, at_least=2, case=name)
    report("warm: speed-up over torch.compile", speed_up, at_least=1, each=True, case="")


def test_mixed_traffic(report):
    (ours, _), (theirs, _) = (in_a_fresh_process(serve_mixed_traffic, one) for one in ("tracer", "compile"))
    report("200 mixed texts, warm-up included: speed-up over torch.compile", theirs / ours, at_least=5)


@every_generator
def test_generate(compare, report, name):
    fast, compiled = tracer.jit(workloads.load(name)), workloads.load(name)
    compiled.forward = torch.compile(compiled.forward)
    calls = {
        "tracer": lambda: workloads.generate(fast),
        "compile": lambda: workloads.generate(compiled, cache_implementation="static"),
    }
    assert torch.equal(*map(warm, calls.values()))
    seconds = compare(**calls, rounds=3)
    report("generate: speed-up over torch.compile with a static cache", seconds["compile"] / seconds["tracer"])
