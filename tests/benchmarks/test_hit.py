"""What a cache hit costs before and after the real work."""

import pytest
import torch

import tracer
from tests.benchmarks import workloads
from tests.benchmarks.contenders import all_warmed, warmed
from tests.replay import warm


def use_a_few(x, state):
    return x * state["layers"][0]["weight"] + state["layers"][-1]["weight"]


def nested(tensors, make):
    """Arguments for `use_a_few` that hold this many tensors."""
    if tensors == 2:
        return make(), {"layers": [{"weight": make()}]}
    return make(), {"layers": [{"weight": make(), "moments": (make(), make())} for _ in range(tensors // 3)]}


@pytest.mark.parametrize("tensors", [2, 16, 100], ids=lambda tensors: f"{tensors}-tensors")
def test_hit(compare, report, tensors):
    jax = pytest.importorskip("jax")
    calls = all_warmed(["tracer", "eager", "compile_eager"], use_a_few, *nested(tensors, lambda: torch.ones(4)))
    jitted, arrays = jax.jit(use_a_few), nested(tensors, lambda: jax.numpy.ones(4))
    seconds = compare(**calls, jax=lambda: jitted(*arrays).block_until_ready())
    ours, theirs = (seconds[name] - seconds["eager"] for name in ("tracer", "compile_eager"))
    report("hit: microseconds added to the call", ours * 1e6)
    report('hit: added time / that of torch.compile(backend="eager")', ours / theirs, at_most=0.2)
    report("hit: speed-up of the whole call over jax.jit", seconds["jax"] / seconds["tracer"], at_least=1.5)


def use_a_few_by_computed_index(x, state):
    layers = state["layers"]
    return x * layers[0]["weight"] + layers[len(layers) - 1]["weight"]


@pytest.mark.parametrize("tensors", [2, 16, 100], ids=lambda tensors: f"{tensors}-tensors")
def test_hit_that_checks_every_item(compare, report, tensors):
    arguments = nested(tensors, lambda: torch.ones(4))
    seconds = compare(**all_warmed(["tracer", "eager", "compile_eager"], use_a_few_by_computed_index, *arguments))
    ours, theirs = (seconds[name] - seconds["eager"] for name in ("tracer", "compile_eager"))
    report('hit with computed indices: added time / that of torch.compile(backend="eager")', ours / theirs)


def test_state_check_of_bert(compare, report):
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    model, ids = workloads.load("bert"), workloads.text(1, 16)["input_ids"]

    def call(model, ids):
        return model(ids)[0]

    warm(torch.compile(call, backend="eager", fullgraph=True), model, ids)
    (entry,) = _debug_get_cache_entry_list(call.__code__)
    guards, frame = entry.guard_manager.root, {"model": model, "ids": ids}
    state = tracer.last_trace(warmed("tracer", model, ids).func).guards.state
    assert state.holds()
    assert guards.check(frame)
    seconds = compare(tracer=state.holds, compile=lambda: guards.check(frame))
    report("state check of BERT-base: microseconds", seconds["tracer"] * 1e6)
    report("state check of BERT-base / torch.compile's guards", seconds["tracer"] / seconds["compile"], at_most=0.5)


@pytest.mark.filterwarnings("ignore")
def test_cost_after_giving_up(compare, report):
    model, inputs = workloads.load("minilm"), workloads.text(1, 16)

    def labelled(label):
        return model(**inputs), label.upper()

    fast = tracer.jit(labelled)
    for index in range(500):
        recorded = tracer.stats(fast).traces
        warm(fast, f"request {index}")
        if tracer.stats(fast).traces == recorded:
            break
    hits = tracer.stats(fast).hits
    seconds = compare(tracer=lambda: fast("new"), eager=lambda: labelled("new"), rounds=200)
    assert (tracer.stats(fast).hits, tracer.stats(fast).traces) == (hits, recorded)
    report("after giving up: time / eager's", seconds["tracer"] / seconds["eager"], at_most=1.03)
