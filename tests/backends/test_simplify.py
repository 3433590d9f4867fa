"""The passes that leave every bit of the result as it is."""

import pytest
import torch
import torch.nn.functional as F

import tracer
from tests.backends.kit import after, assert_like_eager, called, optimised
from tracer.backends.passes import by_size
from tracer.backends.passes.by_size import cache_by_size
from tracer.backends.passes.simplify import drop_no_ops, drop_unused, merge_repeats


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
    assert called(after(cache_by_size, masked, x)) == ["cached_eq", "mul"]


def test_it_is_right_at_more_sizes_than_are_kept():
    fast = optimised(masked, *[(torch.randn(2, length),) for length in (3, 4, 5)])
    assert "cached_eq" in called(tracer.last_trace(fast))
    for length in [*range(2, 3 * by_size.MOST_SIZES), 3]:
        x = torch.randn(2, length)
        assert_like_eager(fast(x), masked(x), 0)


@pytest.mark.parametrize("function", [lambda x: (x.sin(), torch.ones(6)[:3]), lambda x: torch.ones(4, 6).add_(x).sum()])
def test_what_is_returned_or_written_is_made_afresh(function, x):
    assert "ones" in called(after(cache_by_size, function, x))


def test_a_long_chain_that_follows_from_sizes_is_cached_only_in_part(x):
    def decay(x):
        factor = torch.ones(1)
        for _ in range(4 * by_size.MOST_CALLS):
            factor = factor * 0.99
            x = x * factor
        return x

    assert called(after(cache_by_size, decay, x)).count("cached_mul") < by_size.MOST_CALLS


@torch.enable_grad()
def test_a_view_that_stops_gradients_stays(x):
    weight = torch.randn(6, requires_grad=True)

    def function(x):
        hidden = x * weight
        with torch.no_grad():
            target = hidden.view(4, -1)
        return (hidden * target).sum()

    (ours,), (theirs,) = (torch.autograd.grad(one(x), weight) for one in (optimised(function, (x,)), function))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("edit", [torch.Tensor.t_, lambda x: x.unsqueeze_(0)])
def test_a_view_whose_sizes_are_edited_stays(x, edit):
    def function(x):
        hidden = x.sin()
        view = hidden.view(4, 6)
        edit(view)
        return hidden * 2, view * 2

    optimised(function, (x,), tolerance=0)


def test_dropout_still_refuses_a_bad_rate(x):
    fast = optimised(lambda x, rate: F.dropout(x, rate, False) + 1, *[(x, rate) for rate in (0.1, 0.2, 0.3)])
    with pytest.raises(ValueError, match="between 0 and 1"):
        fast(x, 1.5)
