"""Every pass and every kernel on the zoo, whose models are too small to meet them otherwise."""

import copy

import pytest
import torch

import tracer
from tests.backends.kit import assert_like_eager, seeded
from tests.zoo.models import ARCHITECTURES, build

pytestmark = pytest.mark.usefixtures("kernels_for_any_size")
SAMPLE = ("bert", "gpt2", "llama", "t5", "resnet")
SIZES = [(2, 12)] * 3 + [(3, 14), (4, 17), (5, 19), (6, 15), (3, 21), (1, 12), (1, 12), (1, 9), (1, 7)]

every_architecture = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in ARCHITECTURES]
)


def assert_optimised(name, fast):
    passes = {stage.made_by for trace in tracer.traces(fast) for stage in trace.history()}
    assert "use_kernels" in passes or ARCHITECTURES[name].misses


@every_architecture
def test_inference_at_many_sizes_while_the_weights_change(name):
    model, make_inputs = build(name)
    fast = tracer.jit(model)
    for seed, (batch, length) in enumerate(SIZES):
        ours, eager = (seeded(run, **make_inputs(seed, batch, length, padded=True)) for run in (fast, model))
        assert_like_eager(ours, eager, 1e-3)
        for weight in model.parameters():
            weight.data.mul_(0.98)
    assert_optimised(name, fast)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5", "vit"])
@torch.enable_grad()
def test_gradients_in_training(name):
    model, make_inputs = build(name)
    twin, fast = copy.deepcopy(model.train()), tracer.jit(model)

    def gradients(forward, inputs):
        loss = forward(**inputs)[0].sin().mean()
        return torch.autograd.grad(loss, list(forward.parameters()), allow_unused=True)

    for seed, (batch, length) in enumerate(SIZES[:7]):
        inputs = make_inputs(seed, batch, length, padded=True)
        assert_like_eager(seeded(gradients, fast, inputs), seeded(gradients, twin, inputs))
    assert_optimised(name, fast)
