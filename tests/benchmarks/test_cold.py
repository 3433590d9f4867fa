"""Warm-up, peak memory and mixed traffic, each in a fresh process."""

import pytest

from tests.benchmarks import workloads
from tests.benchmarks.contenders import warmed
from tests.benchmarks.fresh import embed_texts, in_a_fresh_process, peak_memory, seconds_lost, serve_mixed_traffic
from tests.benchmarks.workloads import every_model


@every_model
def test_warm_up(report, name):
    model = workloads.load(name)
    warmed("tracer", model, **workloads.inputs_for(model, 1))  # Fills the cache of kernels.
    ours, theirs = (in_a_fresh_process(seconds_lost, name, contender) for contender in ("tracer", "compile_eager"))
    report("warm-up: seconds lost in 30 calls", ours)
    report('warm-up / that of torch.compile(backend="eager")', ours / theirs, at_most=1 / 6)


@workloads.some_models("minilm", "resnet")
def test_warm_up_with_empty_caches(report, name):
    ours, theirs = (in_a_fresh_process(seconds_lost, name, one, keeps_kernels=False) for one in ("tracer", "compile"))
    report("first warm-up on a machine: seconds lost in 30 calls", ours)
    report("first warm-up on a machine / that of torch.compile", ours / theirs, at_most=1 / 3)


def test_peak_memory(report):
    ours, eager = (in_a_fresh_process(peak_memory, contender, 20_000) for contender in ("tracer", "eager"))
    report("peak memory after 20,000 calls at varying sizes / eager's", ours / eager, at_most=1.1)


def test_mixed_traffic(report):
    serve_mixed_traffic("tracer")  # Fills the cache of kernels.
    (ours, traces), (eager, _) = (in_a_fresh_process(serve_mixed_traffic, one) for one in ("tracer", "eager"))
    report("200 mixed texts: traces", traces, at_most=8, each=True)
    report("200 mixed texts, warm-up included: speed-up over eager", eager / ours, at_least=1.5)


def test_sentence_transformer(report):
    pytest.importorskip("sentence_transformers")
    embed_texts("tracer")  # Fills the cache of kernels.
    ours, eager = (in_a_fresh_process(embed_texts, contender) for contender in ("tracer", "eager"))
    report("200 texts through SentenceTransformer, warm-up included: speed-up over eager", eager / ours, at_least=1.5)
