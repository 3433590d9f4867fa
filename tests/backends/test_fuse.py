import math

import pytest
import torch

import tracer
from tests.backends.kit import after, assert_like_eager, called, optimised
from tracer.backends.default import use_kernels


def gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def rms_norm(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-6)


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def heads(length=5, size=32):
    return torch.randn(2, length, 3, size).transpose(1, 2), torch.randn(length, size), torch.randn(length, size)


def test_gelu():
    assert called(after(use_kernels, gelu, torch.randn(5, 128), tolerance=1e-6)) == ["gelu"]


def test_gelu_at_the_extremes():
    x = torch.tensor([-math.inf, -1e30, -5.0, 0.0, 1e-30, 5.0, 1e30, math.inf, math.nan]).repeat(1000)
    assert called(tracer.last_trace(optimised(gelu, (x,), tolerance=1e-6))) == ["gelu"]


def test_rms_norm_with_and_without_a_weight():
    x, weight = torch.randn(2, 5, 128), torch.randn(128)
    assert called(after(use_kernels, rms_norm, x, tolerance=1e-6)) == ["rms_norm"]
    assert called(after(use_kernels, lambda x: weight * rms_norm(x), x, tolerance=1e-6)) == ["rms_norm"]


def test_rms_norm_in_half_precision():
    weight = torch.randn(128).bfloat16()

    def function(x):
        return weight * rms_norm(x.float()).to(x.dtype)

    assert called(after(use_kernels, function, torch.randn(5, 128).bfloat16(), tolerance=1e-2)) == ["rms_norm"]


def test_a_rotary_sum_in_the_other_order_keeps_its_strides():
    def function(x, cos, sin):
        return torch.cat((-x[..., 16:], x[..., :16]), dim=-1) * sin + x * cos

    optimised(function, heads(), tolerance=0)


def test_rotary_embedding():
    assert called(after(use_kernels, rotary, *heads(), tolerance=1e-6)) == ["rotary_embedding"]


def test_rotary_embedding_at_run_time_sizes():
    fast = optimised(rotary, heads(5), heads(6), heads(7))
    assert "rotary_embedding" in called(tracer.last_trace(fast))
    args = heads(11)
    assert_like_eager(fast(*args), rotary(*args))


def returns_a_part(x):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 1e-6), variance


def writes_midway(x):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    x[0] = 1
    return x * scale


@pytest.mark.parametrize(
    "function", [lambda x: gelu(x, cubic=0.05), lambda x: rms_norm(x, dim=0), returns_a_part, writes_midway]
)
def test_near_misses_are_left(function):
    assert "pow" in " ".join(called(after(use_kernels, function, torch.randn(5, 128))))
