"""The benchmark models against eager, once warm: inference, generation and fine-tuning."""

import torch

import tracer
from tests.benchmarks import workloads
from tests.benchmarks.contenders import all_warmed, settle
from tests.benchmarks.workloads import every_batch, every_generator, every_model
from tests.replay import replaying, warm
from tests.snapshot import assert_same


@every_batch
@every_model
def test_inference(compare, report, name, batch):
    model = workloads.load(name)
    contenders = ["tracer", "eager", "tracer_python"] if batch == 1 else ["tracer", "eager"]
    calls = all_warmed(contenders, model, **workloads.inputs_for(model, batch))
    expected = calls["eager"]()
    assert_same(calls["tracer"](), expected, rtol=1e-3, atol=1e-3)
    seconds = compare(**calls, rounds=workloads.rounds_for(batch))
    speed_up = seconds["eager"] / seconds["tracer"]
    report(f"warm, batch {batch}: speed-up over eager", speed_up, at_least=2.2, case=name)
    report("warm, both batches: speed-up over eager", speed_up, at_least=1.7, case="")
    report("warm: speed-up over eager", speed_up, at_least=1, each=True, case="")
    if batch == 1:
        assert_same(calls["tracer_python"](), expected, rtol=0, atol=0)
        report('warm, batch 1: backend="python" over eager', seconds["eager"] / seconds["tracer_python"], case=name)


@every_generator
def test_generate(compare, report, name):
    model = workloads.load(name)
    fast = tracer.jit(model)
    for length in (5, 23, 9, 40, 14, 31, 7, 19):
        workloads.generate(fast, length, new_tokens=4)
    assert torch.equal(workloads.generate(fast), workloads.generate(model))
    seconds = compare(tracer=lambda: workloads.generate(fast), eager=lambda: workloads.generate(model), rounds=3)
    report("generate: traces over prompts of many lengths", tracer.stats(fast).traces, at_most=8, each=True)
    report("generate: tokens a second", workloads.NEW_TOKENS / seconds["tracer"])
    report("generate: speed-up over eager", seconds["eager"] / seconds["tracer"], at_least=1.5)


@torch.enable_grad()
def test_fine_tuning_step_of_bert(compare, report):
    model = workloads.load("bert", "AutoModelForSequenceClassification").train()
    batch = workloads.inputs_for(model, 8) | {"labels": torch.arange(8) % 2}
    fast, optimizer = tracer.jit(model), torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)

    def step(forward):
        forward(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    warm(step, fast)
    with replaying(fast):
        settle(lambda: step(fast))
        seconds = compare(tracer=lambda: step(fast), eager=lambda: step(model), rounds=3)
    report("fine-tuning step of BERT-base: speed-up over eager", seconds["eager"] / seconds["tracer"], at_least=1.5)
