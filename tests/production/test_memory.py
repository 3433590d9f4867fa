"""What a wrapper keeps alive."""

import gc
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import tracer
from tests.replay import replaying, warm

NOISE_BLOCKS = 1000  # Far below one allocation for each call of any test here.


def live_blocks():
    gc.collect()
    return sys.getallocatedblocks()


def live_tensor_bytes():
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter)]
    dense = [tensor for tensor in tensors if torch._C._has_storage(tensor) and not tensor.is_meta]
    opaque = sum(tensor.numel() * tensor.itemsize for tensor in tensors if tensor.is_mkldnn)
    return opaque + sum({t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in dense}.values())


def growth(call, count):
    """Allocations kept by `count` calls, after a fifth as many have filled the caches."""
    for index in range(count // 5):
        call(index)
    before = live_blocks()
    for index in range(count // 5, count // 5 + count):
        call(index)
    return live_blocks() - before


def test_flat_over_100_000_calls():
    fast, x = tracer.jit(lambda batch: {"y": batch["x"].sin() + 1}), torch.ones(2)
    assert growth(lambda _: fast({"x": x}), 100_000) < NOISE_BLOCKS
    assert tracer.stats(fast).hits > 100_000


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(lambda index: (torch.ones(index + 2, 4), 1), id="shapes"),
        pytest.param(lambda index: (torch.ones(2, 4), index), id="ints"),
        pytest.param(lambda index: (torch.ones(2, 4), index / 7), id="floats"),
        pytest.param(lambda index: (torch.ones(2, 4), f"request {index}"), id="strings"),
        pytest.param(lambda index: (torch.ones(2, 4), {f"field {index}": None}), id="structures"),
    ],
)
def test_flat_over_10_000_distinct_calls(arguments):
    layer = nn.Linear(4, 1).requires_grad_(False)
    fast = tracer.jit(lambda x, tag: (layer(x) + torch.arange(x.shape[0])[:, None], tag))
    assert growth(lambda index: fast(*arguments(index)), 10_000) < NOISE_BLOCKS


@pytest.mark.parametrize("wrapped", [lambda model: model, lambda model: model.forward], ids=["module", "method"])
def test_dropping_the_wrapper_and_the_model_frees_both(wrapped):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    fast = tracer.jit(wrapped(model))
    for rows in (2, 3, 4):
        warm(fast, torch.ones(rows, 4))
    references = [weakref.ref(item) for item in (fast, model, model[0], model[0].weight)]
    del fast, model
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_a_replaced_object_is_let_go_at_the_next_call():
    state = types.SimpleNamespace(teacher=types.SimpleNamespace(scale=2, unread=torch.ones(1000)))
    fast = tracer.jit(lambda x: x * state.teacher.scale)
    warm(fast, torch.ones(2))
    unread, state.teacher = weakref.ref(state.teacher.unread), types.SimpleNamespace(scale=3)
    fast(torch.ones(2))
    gc.collect()
    assert unread() is None


def test_decorated_method_does_not_keep_its_instance():
    class Layer(nn.Linear):
        @tracer.jit
        def forward(self, x):
            return super().forward(x)

    layer = Layer(4, 4)
    warm(layer, torch.ones(2, 4))
    weight = weakref.ref(layer.weight)
    del layer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_no_weights_inputs_or_activations_are_held(mode):
    model = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512))
    with mode():
        warm(tracer.jit(model), torch.ones(128, 512))  # The kernels keep one workspace for each thread.
        before, fast = live_tensor_bytes(), tracer.jit(model)
        warm(fast, torch.ones(128, 512))
        with replaying(fast):
            fast(torch.ones(128, 512))
    assert live_tensor_bytes() - before < 128 * 512  # A quarter of one activation.
