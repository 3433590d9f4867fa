"""The passes that leave every bit of the result as it is."""

import pytest
import torch
import torch.nn.functional as F

import tracer
from tests.backends.kit import after, assert_like_eager, called, optimised
from tracer.backends import by_size
from tracer.backends.by_size import cache_by_size
from tracer.backends.in_place import reuse_buffers
from tracer.backends.simplify import drop_no_ops, drop_unused, merge_repeats


@pytest.fixture
def x():
    return torch.randn(4, 6)


def test_no_ops_are_dropped(x):
    trace = after(drop_no_ops, lambda x: F.dropout(x.cos(), training=False).float().view(4, -1).sin(), x)
    assert called(trace) == ["cos", "sin"]


def test_a_view_that_is_returned_stays_another_object(x):
    assert called(after(drop_no_ops, lambda x: (x, x.view(4, 6)), x)) == ["view"]


def test_repeats_are_computed_once(x):
    assert called(after(merge_repeats, lambda x: x.cos() * x.cos(), x)) == ["cos", "mul"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.cos(), x.cos()),
        lambda x: x.cos().add_(1) * x.cos(),
        lambda x: x.cos() * x.add_(1) * x.cos(),
        lambda x: (x * 0.0).cos() + (x * -0.0).reciprocal().cos(),
    ],
    ids=["returned", "result written", "argument written", "other constant"],
)
def test_calls_that_only_look_alike_stay(function, x):
    assert called(after(merge_repeats, function, x)).count("cos") == 2


def test_unused_calls_go_unless_they_can_raise_or_draw(x):
    def function(x, index):
        x.sin(), x[index], torch.rand(2)
        return x.cos()

    assert called(after(drop_unused, function, x, torch.tensor([1]))) == ["__getitem__", "rand", "cos"]


def masked(x):
    positions = torch.arange(x.shape[1])
    return x * (positions[None] % 2 == 0)


def test_what_follows_from_sizes_is_one_call(x):
    assert called(after(cache_by_size, masked, x)) == ["eq_for_sizes", "mul"]


def test_it_is_right_at_more_sizes_than_are_kept():
    fast = optimised(masked, *[(torch.randn(2, length),) for length in (3, 4, 5)])
    assert "eq_for_sizes" in called(tracer.last_trace(fast))
    for length in [*range(2, 3 * by_size.MOST_SIZES), 3]:
        x = torch.randn(2, length)
        assert_like_eager(fast(x), masked(x), 0)


@pytest.mark.parametrize("function", [lambda x: (x.sin(), torch.ones(6)[:3]), lambda x: torch.ones(4, 6).add_(x).sum()])
def test_what_is_returned_or_written_is_made_afresh(function, x):
    assert "ones" in called(after(cache_by_size, function, x))


def test_dead_buffers_are_overwritten(x):
    trace = after(reuse_buffers, lambda x: (x + F.silu(x.sin() * 2)).relu().sum(), x)
    assert called(trace) == ["sin", "mul_", "silu", "add_", "relu_", "sum"]


def with_a_live_view(x):
    hidden = x.sin()
    row = hidden[0]
    return (hidden * 2).sum() + row


def with_its_own_transpose(x):
    hidden = x[:, :4].sin()
    return (hidden * hidden.t()).sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).sum(),
        lambda x: (x.view(-1) * 2).sum(),
        lambda x: (x[0].sin() * x).sum(),
        lambda x: (x[0].sin().expand(4, 6) * x).sum(),
        lambda x: (x.sin() * x.double()).sum(),
        lambda x: x.sin()[:2] * 2,
        with_a_live_view,
        with_its_own_transpose,
    ],
)
def test_buffers_that_are_seen_or_do_not_fit_are_left(function, x):
    assert "mul_" not in called(after(reuse_buffers, function, x))


@torch.enable_grad()
def test_what_autograd_saved_is_left(x):
    weight = torch.randn(6, requires_grad=True)

    def function(x):
        hidden = x.sin()
        return (hidden * weight).sum() + (hidden * 2).sum()

    (ours,), (theirs,) = (torch.autograd.grad(one(x), weight) for one in (optimised(function, (x,)), function))
    assert torch.equal(ours, theirs)


def test_reuse_follows_strides_and_sizes_that_change():
    def function(a, b):
        return (a + b.sin()).cos()

    fast = optimised(function, *[(torch.randn(rows, 128), torch.randn(rows, 128)) for rows in (130, 140, 150)])
    assert "reusing" in called(tracer.last_trace(fast))
    for a, b in [(torch.randn(128, 9).t(), torch.randn(9, 128)), (torch.randn(9, 128), torch.randn(1, 128))]:
        assert_like_eager(fast(a, b), function(a, b), 0)
