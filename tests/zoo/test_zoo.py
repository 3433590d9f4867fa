"""Hugging Face architectures at tiny sizes: every call is right and, once warm, replayed."""

from typing import NamedTuple

import pytest
import torch

import tracer
from tests.replay import WARM_CALLS, enters_forward
from tests.snapshot import difference, snapshot
from tests.zoo.models import ARCHITECTURES, build

# Two from each group run in `make test`.
SAMPLE = {
    *("bert", "modernbert", "gpt2", "gemma3_text", "mixtral", "switch_transformers", "mamba", "lfm2"),
    *("t5", "bart", "vit", "resnet", "whisper", "wav2vec2", "clip", "llava"),
}

pytestmark = pytest.mark.filterwarnings("ignore")
every_architecture = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in ARCHITECTURES]
)


class Call(NamedTuple):
    must_replay: bool
    inputs: dict


ONE_SIZE = [Call(seed >= WARM_CALLS, {"seed": seed, "padded": padded}) for padded in (False, True) for seed in range(5)]
NEW_SIZES = [
    *(Call(False, {"batch": b, "length": n}) for b, n in [(3, 14), (4, 17), (5, 19)] for _ in range(WARM_CALLS)),
    Call(True, {"batch": 6, "length": 15}),
    Call(True, {"batch": 3, "length": 21}),
    Call(False, {"batch": 1, "length": 12}),
]


def count_served(fast, name):
    stats = tracer.stats(fast)
    return stats.hits + (stats.partial if ARCHITECTURES[name].splits else 0)


@torch.no_grad()
def check(name, backend, calls, rtol, atol):
    model, make_inputs = build(name)
    fast, missed = tracer.jit(model, backend=backend), []
    for call in calls:
        torch.manual_seed(0)
        expected = snapshot(model(**make_inputs(**call.inputs)))
        served = count_served(fast, name)
        torch.manual_seed(0)
        found = difference(expected, snapshot(fast(**make_inputs(**call.inputs))), rtol, atol)
        assert found is None, f"{call.inputs}: {found}"
        if call.must_replay and count_served(fast, name) == served:
            missed.append(call.inputs)
    assert not missed, f"not replayed: {missed}\n{tracer.explain(fast)}"
    assert ARCHITECTURES[name].splits or not enters_forward(model, lambda: fast(**make_inputs()))
    compile(str(tracer.last_trace(fast)), name, "exec")


@every_architecture
def test_python_backend_is_bit_identical_at_one_size(name):
    check(name, "python", ONE_SIZE, rtol=0, atol=0)


@every_architecture
def test_default_backend_replays_at_new_sizes(name):
    check(name, "auto", ONE_SIZE + NEW_SIZES, rtol=1e-3, atol=1e-4)


def test_sample_covers_every_group():
    assert {ARCHITECTURES[name].group for name in SAMPLE} == {recipe.group for recipe in ARCHITECTURES.values()}


def test_at_least_90_percent_must_replay_whole():
    assert sum(recipe.splits is None for recipe in ARCHITECTURES.values()) >= 0.9 * len(ARCHITECTURES)
