"""Chains of elementwise calls."""

import math

import pytest
import torch
import torch.nn.functional as F

import tracer
from tests.backends.guarded import check, natively
from tests.backends.kit import after, assert_like_eager, called, optimised, recorded
from tracer.backends.passes.chains import fuse_chains

SHAPE = 3, 43, 131


def fused(function, *args):
    """The kernel for a function that is one chain, and the arguments that it takes for `args`."""
    trace = fuse_chains(recorded(function, *args))
    (call,) = trace.steps
    given = dict(zip(trace.inputs, args, strict=True))
    return call.target, [given.get(argument, argument) for argument in call.args]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * y - 2).abs().sqrt() / (3 - y),
        lambda x, y: F.silu(x) * torch.add(-y, x, alpha=0.3).square(),
        lambda x, y: x.lerp(y, 0.1).lerp(y, 0.7).addcmul(x, y, value=2).addcdiv(x, y),
    ],
    ids=["arithmetic", "gate", "three operands"],
)
def test_formulas(randn, function):
    x = randn(*SHAPE)
    x[0, 0, :3] = torch.tensor([math.inf, -math.inf, math.nan])
    kernel, arguments = fused(function, x, randn(*SHAPE))
    check(kernel, *arguments)


@pytest.mark.parametrize("shape", [(131,), (43, 1), (3, 1, 131), ()])
def test_broadcasts(shape):
    kernel, arguments = fused(lambda x, y: x * y + y, torch.randn(SHAPE), torch.randn(shape))
    check(kernel, *arguments)


def test_an_operand_with_a_pending_negation():
    x, number = torch.randn(SHAPE), torch.randn(43, 1, dtype=torch.complex64)
    kernel, _ = fused(lambda x, y: x * y + y, x, torch.randn(43, 1))
    for y in (number.imag, number.conj().imag):
        assert_like_eager(kernel(x, y)[0], x * y + y, 0)


def test_casts_round_as_in_eager():
    trace = after(fuse_chains, lambda x: (x.bfloat16() * 3).float() + x, torch.randn(SHAPE))
    assert called(trace) == ["fused_cast_mul_cast_add"]


@pytest.mark.parametrize(
    "other", [1.2345, torch.tensor(1.2345), torch.full((131,), 1.2345)], ids=["number", "0d", "1d"]
)
def test_operands_of_a_wider_type_round_as_in_eager(other):
    x = torch.randn(SHAPE).bfloat16()
    after(fuse_chains, lambda x: x.add_(other).mul_(other).sub_(other).div_(other), x)
    after(fuse_chains, lambda x: other * (other - x) + other, x)


def test_a_weight_is_rounded_only_if_it_is_a_tensor():
    weight, x = torch.tensor(0.2345), torch.randn(SHAPE).bfloat16()
    after(fuse_chains, lambda x, y: (x.lerp(y, weight), x.lerp(y, 0.2345)), x, x.flip(0))


def test_other_sizes_and_strides_get_eagers_result():
    def function(x, y):
        return (x * 2 + y).neg()

    fast = optimised(function, *[(torch.randn(rows, 128), torch.randn(rows, 128)) for rows in (3, 4, 5)])
    trace = tracer.last_trace(fast)
    assert called(trace)[-1] == "fused_mul_add_neg"
    for x, y in [(torch.randn(128, 9).t(), torch.randn(9, 128)), (torch.randn(1, 128), torch.randn(9, 128))]:
        assert_like_eager(fast(x, y), function(x, y), 0)
    with pytest.raises(RuntimeError, match="must match the size"):
        fast(torch.randn(3, 128), torch.randn(4, 128))


def adamw(weight, gradient, mean, square, step):
    """The calls of torch.optim.AdamW."""
    weight.mul_(0.999)
    mean.lerp_(gradient, 0.1)
    square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
    count = step.item()
    denominator = (square.sqrt() / (1 - 0.99**count) ** 0.5).add_(1e-8)
    return weight.addcdiv_(mean, denominator, value=-0.1 / (1 - 0.9**count))


def state():
    return *(torch.rand(SHAPE) for _ in range(4)), torch.tensor(3.0)


def test_an_optimisers_update_is_two_kernels():
    trace = after(fuse_chains, adamw, *state(), tolerance=1e-6)
    kernels = [name for name in called(trace) if name.startswith("fused")]
    assert kernels == ["fused_mul_lerp_mul_addcmul", "fused_sqrt_div_add_addcdiv"]
    args = state()
    assert natively(trace.function, *args) is args[0]


@torch.enable_grad()
def test_autograd_notices_a_fused_write():
    def decay(weight):
        with torch.no_grad():
            weight.mul_(0.5).add_(1)

    weight = torch.nn.Parameter(torch.randn(SHAPE))
    trace = fuse_chains(recorded(lambda: decay(weight)))
    loss = weight.square().sum()
    natively(trace.function)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_each_write_counts_as_a_version():
    def function(x, y):
        return x.mul_(2).add_(y.neg_()).abs_(), y, (x * y).add_(1).neg_(), x + 1

    trace = after(fuse_chains, function, torch.randn(SHAPE), torch.randn(SHAPE))
    assert len(called(trace)) == 1
    results = natively(trace.function, torch.randn(SHAPE), torch.randn(SHAPE))
    assert [result._version for result in results] == [3, 1, 2, 0]


@pytest.mark.parametrize("activation", [torch.sigmoid, F.silu])
def test_a_sigmoid_vanishes_where_eagers_does(activation):
    x = torch.linspace(-95, -80, 1 << 14)
    kernel, arguments = fused(lambda x: activation(x).neg(), x)
    torch.testing.assert_close(natively(kernel, *arguments)[0], -activation(x), rtol=2e-6, atol=0)


def test_a_write_that_overlaps_another_operand():
    def function(x):
        low, high = x[:-1], x[1:]
        low.mul_(2)
        return high + 1, low.add_(3)

    assert "fused_mul_add_add" in called(after(fuse_chains, function, torch.randn(200, 128)))


def test_a_view_sees_the_writes_before_it():
    def function(x):
        hidden = x * 2
        row = hidden[0]
        hidden.add_(1).mul_(3)
        total = row.sum()
        return hidden.neg_().sub_(1), total

    after(fuse_chains, function, torch.randn(SHAPE))


@torch.enable_grad()
def test_calls_that_need_gradients_are_left():
    weight = torch.randn(SHAPE, requires_grad=True)
    assert called(after(fuse_chains, lambda x: (x * weight).add_(1).neg(), torch.randn(SHAPE))) == [
        "mul",
        "add_",
        "neg",
    ]


def test_a_grey_image_stays_channels_last():
    def normalise(image):
        return (image.permute(0, 3, 1, 2) / 255 - 0.5) / 0.2

    image = torch.rand(2, 256, 256, 1)
    assert optimised(normalise, (image,))(image).stride() == normalise(image).stride()
