"""Dropout's draws are torch's, bit for bit, and leave the generator as torch does."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F

import tracer
from tests.backends.guarded import fenced, natively
from tests.backends.kit import assert_like_eager, seeded
from tests.replay import replaying
from tracer.backends.kernels import draws
from tracer.backends.kernels.training import tracer_kernels


@pytest.mark.parametrize("earlier", [0, 1, 2, 311, 623, 624, 625])
def test_draws_from_any_place_in_the_stream(randn, earlier):
    ours, theirs, dtype = torch.Generator(), torch.Generator(), randn(1).dtype
    for generator in (ours, theirs):
        torch.rand(earlier, generator=generator)
    for count, p in [(1, 0.5), (311, 0.9), (312, 0.0), (313, 1.0), (5001, 0.1), (624, 1 / 3)]:
        x = natively(draws._draw, fenced((count,), (1,), dtype).zero_(), p, ours)
        assert torch.equal(x, torch.empty_like(x).bernoulli_(p, generator=theirs))
        assert torch.equal(ours.get_state(), theirs.get_state())


def test_the_last_bit_of_a_draw_counts(built_for):
    built_for("native")
    for seed in range(8):
        draw = torch.rand((), dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).item()
        for p, expected in [(draw, 0), (draw + 2**-53, 1)]:
            assert draws._draw(torch.empty(1), p, torch.Generator().manual_seed(seed)).item() == expected


def test_threads_share_one_stream(built_for):
    built_for("native")

    def draw(is_ours):
        x = torch.empty(200_000)
        return tuple((draws.bernoulli_(x) if is_ours else x.bernoulli_())[::1000].tolist())

    expected = seeded(lambda: sorted(draw(False) for _ in range(40)))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert seeded(lambda: sorted(pool.map(draw, [True, True, True, False] * 10))) == expected


def test_what_the_kernel_does_not_take_is_left_to_torch():
    for x in (torch.ones(90, 90).t(), torch.ones(90, 90).double(), torch.ones(9)):
        with tracer_kernels():
            ours = seeded(F.dropout, x)
        assert_like_eager(ours, seeded(F.dropout, x), 0)
    with tracer_kernels(), pytest.raises(RuntimeError, match="expects p to be in"):
        torch.empty(5000).bernoulli_(1.5)


@torch.enable_grad()
def test_dropout_in_a_trace(built_for, monkeypatch):
    def function(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.2), 0.1)

    def outcome(run):
        result = seeded(run, x)
        return result, result.grad_fn.name(), torch.autograd.grad(result.sum(), x), torch.get_rng_state()

    built_for("native")
    fast, x = tracer.jit(function, strict=True), torch.randn(2, 3, 40, 32, requires_grad=True)
    for _ in range(4):
        fast(x)
    drawn, draw = [], draws._draw
    monkeypatch.setattr(draws, "_draw", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    with replaying(fast):
        assert_like_eager(outcome(fast), outcome(function), 1e-5)
    assert [mask.shape[-1] for mask in drawn] == [40, 32]
    assert "with tracer_kernels():" in str(tracer.last_trace(fast))
