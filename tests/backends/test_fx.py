import pytest
import torch
from torch import nn

import tracer
from tests.backends.kit import assert_like_eager, optimised, recorded
from tests.cases.kit import tiny_llama, tokens
from tracer.trace.fx import to_fx
from tracer.trace.runtime import Miss


def test_the_graph_holds_the_users_calls_and_shares_the_weights():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.ReLU()), torch.randn(2, 4)
    module = to_fx(recorded(model, x))
    module.graph.lint()
    targets = [node.target for node in module.graph.nodes if node.op == "call_function"]
    assert targets == [nn.functional.linear, nn.functional.relu]
    assert set(module.parameters()) == set(model.parameters())
    assert_like_eager(torch.fx.Interpreter(module).run(x), model(x), 0)


def test_a_language_model_gives_its_own_output_type():
    model, ids = tiny_llama(), tokens(2, 5)
    assert_like_eager(to_fx(recorded(model, ids))(ids), model(ids), 0)


def test_an_optimised_trace_with_run_time_sizes():
    layer = nn.Linear(128, 256)

    def function(input):
        first, second = layer(input).chunk(2, -1)
        return (first * second).view(input.shape[0] * 2, -1) + torch.arange(64)

    fast, x = optimised(function, *[(torch.randn(rows, 128),) for rows in (2, 3, 4)]), torch.randn(9, 128)
    assert_like_eager(to_fx(tracer.last_trace(fast))(x), function(x))


def test_a_check_outlives_dead_code_elimination():
    module = to_fx(recorded(lambda x: x + 1 if x.sum() > 0 else x - 1, torch.ones(2)))
    module.graph.eliminate_dead_code()
    module.recompile()
    assert module(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(Miss, match="test_fx.py"):
        module(-torch.ones(2))


def test_writes_happen():
    seen = []

    def function(x):
        x[0] = float("inf")
        seen.append(x.mul_(2))

    fast, x = tracer.jit(function, backend="python"), torch.ones(2)
    fast(torch.ones(2))
    seen.clear()
    trace = tracer.last_trace(fast)
    to_fx(trace)(*[x if value.tensor else seen for value in trace.inputs])
    assert x.tolist() == [float("inf"), 2] and seen[0] is x


@torch.enable_grad()
def test_contexts_hold_only_for_their_calls():
    def function(x):
        with torch.no_grad():
            frozen = x * 2
        return frozen, x * 3

    x = torch.ones(2, requires_grad=True)
    assert_like_eager(to_fx(recorded(function, x))(x), function(x), 0)
