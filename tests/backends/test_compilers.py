"""`torch.compile` backends. Inductor takes seconds for each graph, so its tests are slow ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import fresh_cache

import tracer
from tests.backends.kit import assert_like_eager, called, optimised, recorded, seeded
from tests.backends.test_default import Block
from tests.cases.kit import tiny_llama, tokens
from tests.replay import replaying, warm
from tracer import backends

every_compiler = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])


@pytest.fixture
def spy():
    """A backend that keeps the graphs it is given."""

    def spy(module, example_inputs):
        spy.graphs.append(module.code)
        return module.forward

    spy.graphs = []
    return spy


def wave(x):
    return (x.sin() * 2 + 1).cos()


def test_an_unknown_name_is_refused_at_once():
    with pytest.raises(ValueError, match="'inducter' is not a backend. Did you mean 'inductor'"):
        tracer.jit(wave, backend="inducter")


def test_the_python_backend_runs_the_recorded_calls():
    fast = optimised(Block(), (torch.randn(4, 128),), backend="python", tolerance=0)
    assert called(tracer.last_trace(fast)) == ["linear", "gelu", "linear", "add"]


def test_each_stretch_between_checks_is_one_graph(spy):
    def function(x):
        x = wave(x)
        return wave(x).exp() if x.sum() > 0 else x

    fast = optimised(function, (torch.zeros(3),), backend=spy, tolerance=0)
    assert ["exp" in graph for graph in spy.graphs] == [False, True]
    assert_like_eager(fast(torch.ones(3)), function(torch.ones(3)), 0)


def test_run_time_sizes_compile_once(spy):
    model = tiny_llama()
    fast = optimised(model, (tokens(2, 5),), (tokens(3, 6),), (tokens(4, 9),), backend=spy)
    spy.graphs.clear()
    ids = tokens(5, 11)
    with replaying(fast):
        assert_like_eager(fast(ids), model(ids))
    assert not spy.graphs


def test_a_failing_compiler_is_named_and_the_result_is_right():
    def broken(module, example_inputs):
        raise OSError("no compiler here")

    fast, x = tracer.jit(wave, backend=broken), torch.randn(3)
    with pytest.warns(RuntimeWarning, match="(?s)'broken' backend failed.*no compiler here"):
        assert torch.equal(warm(fast, x), wave(x))


@every_compiler
def test_training_keeps_the_random_stream_and_the_gradients(backend):
    model = nn.Sequential(Block(), nn.Tanh(), nn.Softplus(), nn.Tanh(), nn.Sigmoid(), nn.Dropout(), Block())
    twin, x = copy.deepcopy(model), torch.randn(32, 128)
    fast = tracer.jit(model, backend=backend)

    @torch.enable_grad()
    def step(forward):
        torch.manual_seed(0)
        return torch.autograd.grad(forward(x).square().mean(), list(forward.parameters())), torch.rand(1)

    assert_like_eager(warm(step, fast), step(twin))
    assert tracer.last_trace(fast).history()[-1].made_by == "compile_stretches"


@every_compiler
def test_a_write_happens_once_when_a_later_check_fails(backend):
    def function(total, x):
        total += wave(x)
        return wave(total) if x.sum() > 0 else total * 2

    fast, ours, theirs = tracer.jit(function, backend=backend), torch.zeros(3), torch.zeros(3)
    for x in [torch.ones(3)] * 4 + [-torch.ones(3)]:
        assert_like_eager((fast(ours, x), ours), (function(theirs, x), theirs))


@every_compiler
def test_an_index_out_of_range_raises_as_in_eager(backend):
    weight, ids = torch.randn(10, 512), torch.zeros(512, dtype=torch.long)
    fast = optimised(lambda ids: wave(F.embedding(ids, weight)), (ids,), backend=backend)
    with pytest.raises(IndexError, match="out of range"):
        fast(ids + 10)


@pytest.mark.slow
def test_inductor_gets_what_our_kernels_leave_and_sees_edits_to_weights():
    model, x = Block(), torch.randn(2, 8, 128)
    fast = optimised(lambda x: wave(model(x)), (x,), backend="inductor")
    assert called(tracer.last_trace(fast)) == ["feed_forward", "inductor_of_4_calls"]
    model.up.weight.data.neg_()
    assert_like_eager(fast(x), wave(model(x)))


@pytest.mark.slow
def test_under_inductor_a_new_cache_has_eagers_strides():
    def function(x):
        return torch.cat([torch.tensor([]), wave(x).transpose(1, 2)], -2)

    optimised(function, (torch.randn(2, 5, 3, 8),), backend="inductor")


def test_like_layers_are_compiled_once(spy):
    weights = torch.randn(3, 4).unbind()

    def function(x):
        for weight in weights:
            x = wave(x * weight) + torch.rand(())
        return x

    trace, x = backends.optimise(recorded(function, torch.randn(4)), spy), torch.randn(4)
    assert_like_eager(seeded(trace.function, x), seeded(function, x), 0)
    assert len(spy.graphs) == 2  # Later layers start with the sum that the random draw holds back.


@pytest.mark.parametrize("setting", [{"mode": "quick"}, {"options": {"unroll": 2}}])
def test_mode_and_options_reach_the_backend(setting):
    def backend(module, example_inputs, **given):
        seen.append(given)
        return module.forward

    seen, x = [], torch.randn(3)
    backends.check_backend(backend, **setting)
    assert torch.equal(backends.optimise(recorded(wave, x), backend, **setting).function(x), wave(x))
    assert seen == [setting]


@pytest.mark.parametrize(
    ("backend", "setting", "message"),
    [
        ("auto", {"mode": "max-autotune"}, "'auto' takes neither"),
        ("inductor", {"mode": "fastest"}, "Inductor does not take.*fastest"),
        ("inductor", {"options": {"no_such": 1}}, "Inductor does not take.*no_such"),
        ("inductor", {"mode": "default", "options": {}}, "not both"),
    ],
)
def test_a_bad_mode_or_option_is_refused_at_once(backend, setting, message):
    with pytest.raises(ValueError, match=message):
        backends.check_backend(backend, **setting)


@pytest.mark.slow
def test_a_missing_cpp_compiler_is_named_and_the_result_is_right():
    fast, x = tracer.jit(wave, backend="inductor"), torch.randn(37)
    with (
        fresh_cache(),
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.warns(RuntimeWarning, match="(?s)'inductor' backend failed.*no-such-compiler"),
    ):
        assert torch.equal(warm(fast, x), wave(x))
