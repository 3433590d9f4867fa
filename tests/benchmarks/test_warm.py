"""The benchmark models against eager, once warm: inference, generation and fine-tuning."""

import copy
import math
import statistics
import subprocess
import timeit

import pytest
import torch

import tracer
from tests.benchmarks import machine, workloads
from tests.benchmarks.contenders import all_warmed
from tests.benchmarks.fresh import new_process
from tests.benchmarks.workloads import every_batch, every_generator, every_model
from tests.replay import warm
from tests.snapshot import assert_same

# On AMD's processors MKL takes slow paths, which flatters whatever is timed beside eager.
AS_ON_INTEL = """
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
int mkl_serv_cpuiszen(void) { return 0; }
"""


@every_batch
@every_model
def test_inference(compare, report, name, batch):
    model = workloads.load(name)
    calls = all_warmed(["tracer", "eager"], model, **workloads.inputs_for(model, batch))
    assert_same(calls["tracer"](), calls["eager"](), rtol=1e-3, atol=1e-3)
    seconds = compare(**calls, rounds=workloads.rounds_for(batch))
    at_peak = machine.flops_of(calls["eager"]) / machine.peak_flops()
    report("warm: speed-up over eager", seconds["eager"] / seconds["tracer"], at_least=2.7)
    report("warm: share of the peak that tracer reaches", at_peak / seconds["tracer"])
    report("warm: share of the peak that eager reaches", at_peak / seconds["eager"])
    report("the peak, GFLOP/s", machine.peak_flops() / 1e9, case="")


@pytest.fixture(scope="module")
def with_fast_mkl(tmp_path_factory):
    library = tmp_path_factory.mktemp("mkl") / "as_on_intel.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"], input=AS_ON_INTEL, text=True, check=True)
    with new_process(LD_PRELOAD=str(library)) as process:
        if process.submit(seconds_of_a_product).result() > 1.2 * seconds_of_a_product():
            pytest.skip("on this processor MKL's paths for Intel's are slower than its own")
        yield process


def seconds_of_a_product():
    square = torch.randn(1024, 1024)
    return min(timeit.repeat(lambda: square @ square, number=1, repeat=20))


@torch.no_grad()
def seconds_of_tracer_and_eager(name, batch):
    model = workloads.load(name)
    calls = all_warmed(["tracer", "eager"], model, **workloads.inputs_for(model, batch)).values()
    rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(workloads.rounds_for(batch))]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


@every_batch
@every_model
def test_fast_mkl(with_fast_mkl, report, name, batch):
    ours, eager = with_fast_mkl.submit(seconds_of_tracer_and_eager, name, batch).result()
    report("warm: speed-up over eager with fast MKL", eager / ours, at_least=1.7)


@pytest.mark.parametrize("prompt", [16, 1000], ids=lambda prompt: f"prompt{prompt}")
@pytest.mark.parametrize("batch", [1, 4], ids=lambda batch: f"batch{batch}")
@every_generator
def test_generate(compare, report, name, batch, prompt):
    """The models are in the dtype that they load in by default. The time includes the prompt's."""
    model = workloads.load(name, dtype="auto")
    fast = tracer.jit(model)
    prompt = min(prompt, getattr(model.config, "n_positions", math.inf) - workloads.NEW_TOKENS)  # 992 for GPT-2.
    warm(workloads.generate, fast, batch, prompt, new_tokens=4)
    seconds = compare(
        tracer=lambda: workloads.generate(fast, batch, prompt),
        eager=lambda: workloads.generate(model, batch, prompt),
        rounds=3 if prompt < 100 else 1,
    )
    report("generate: speed-up over eager", seconds["eager"] / seconds["tracer"], at_least=3)


@pytest.mark.parametrize(
    ("name", "dtype", "target"),
    [("smollm2", "bfloat16", 1.5 * 75), ("smollm2", "float32", 1.5 * 53), ("gpt2", "float32", None)],
    ids=["smollm2-bfloat16", "smollm2-float32", "gpt2-float32"],
)
def test_decoding(compare, report, name, dtype, target):
    """The targets are set by what llama.cpp did on the machine of docs/benchmarks.md, at 8 bits and in float32."""
    model, tokens = workloads.load(name, dtype=dtype), 2 * workloads.NEW_TOKENS
    fast = tracer.jit(model)
    for length in (5, 23, 9, 40, 14, 31, 7, 19):
        workloads.generate(fast, 1, length, new_tokens=4)
    if dtype == "float32":
        assert torch.equal(workloads.generate(fast), workloads.generate(model))
    rate = tokens / compare(tracer=lambda: workloads.generate(fast, new_tokens=tokens), rounds=5)["tracer"]
    read = sum(weight.nbytes for weight in model.parameters())
    report(f"decoding {name} in {dtype}: tokens a second", rate, at_least=target, case="")
    report("decoding: share of the memory bandwidth", read * rate / machine.bytes_a_second())
    report("decoding: traces over prompts of many lengths", tracer.stats(fast).traces, at_most=8, each=True)
    report("the memory bandwidth, GB/s", machine.bytes_a_second() / 1e9, case="")


@torch.enable_grad()
def test_a_whole_fine_tuning_step_of_bert(compare, report):
    first = workloads.load("bert", "AutoModelForSequenceClassification").train()
    batch = workloads.inputs_for(first, 8) | {"labels": torch.arange(8) % 2}

    def step_of(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=100)

        def step(batch):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()

        return step

    fast, eager = tracer.jit(step_of(copy.deepcopy(first))), step_of(first)
    for _ in range(6):
        fast(batch)
    seconds = compare(tracer=lambda: fast(batch), eager=lambda: eager(batch), rounds=3)
    report("a fine-tuning step of BERT-base: speed-up over eager", seconds["eager"] / seconds["tracer"], at_least=2)
