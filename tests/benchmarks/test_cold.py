"""Warm-up, peak memory and mixed traffic, each in a fresh process."""

from tests.benchmarks.fresh import in_a_fresh_process, peak_memory, serve_mixed_traffic, warm_up_seconds
from tests.benchmarks.workloads import every_batch, every_model


@every_model
def test_warm_up(report, name):
    ours, theirs = (in_a_fresh_process(warm_up_seconds, name, contender) for contender in ("tracer", "compile_eager"))
    report("warm-up: seconds beyond three eager calls", ours)
    report('warm-up / that of torch.compile(backend="eager")', ours / theirs, at_most=0.1)


@every_batch
@every_model
def test_peak_memory(report, name, batch):
    ours, eager = (in_a_fresh_process(peak_memory, name, contender, batch) for contender in ("tracer", "eager"))
    report(f"peak memory / eager's, batch {batch}", ours / eager, at_most=1.05, case=name)


def test_mixed_traffic(report):
    (ours, traces), (eager, _) = (in_a_fresh_process(serve_mixed_traffic, one) for one in ("tracer", "eager"))
    report("200 mixed texts: traces", traces, at_most=8, each=True)
    report("200 mixed texts, warm-up included: speed-up over eager", eager / ours, at_least=1.5)
