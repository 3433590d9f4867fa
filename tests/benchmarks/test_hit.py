"""What a cache hit costs before and after the real work."""

import itertools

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


def test_cycling_over_many_traces(compare, report):
    def cycling(count):
        fast, x = tracer.jit(lambda x, named: {name: x * scale for name, scale in named.items()}), torch.ones(4)
        turns = itertools.cycle([{f"scale {at}": x} for at in range(count)])
        for _ in range(100 * count):
            fast(x, next(turns))
        assert len(tracer.traces(fast)) == count
        return lambda: fast(x, next(turns))

    seconds = compare(many=cycling(48), two=cycling(2))
    report("hit: cycling over 48 traces / over 2", seconds["many"] / seconds["two"], at_most=1.5)


def test_one_item_of_a_long_list(compare, report):
    calls = {
        name: warmed("tracer", lambda x, items: x * items[3], torch.ones(4), [0.5] * length)
        for name, length in (("long", 200_000), ("short", 4))
    }
    seconds = compare(**calls)
    report("hit: one item of 200,000 / of 4", seconds["long"] / seconds["short"], at_most=1.1)


def test_state_check_of_bert(compare, report):
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    model, ids = workloads.load("bert"), workloads.text(1, 16)["input_ids"]

    def call(model, ids):
        return model(ids)[0]

    warm(torch.compile(call, backend="eager", fullgraph=True), model, ids)
    (entry,) = _debug_get_cache_entry_list(call.__code__)
    guards, frame = entry.guard_manager.root, {"model": model, "ids": ids}
    state_holds = tracer.last_trace(warmed("tracer", model, ids).func).guards.state_holds
    assert state_holds()
    assert guards.check(frame)
    seconds = compare(tracer=state_holds, compile=lambda: guards.check(frame))
    report("state check of BERT-base: microseconds", seconds["tracer"] * 1e6)
    report("state check of BERT-base / torch.compile's guards", seconds["tracer"] / seconds["compile"], at_most=0.5)
