"""The kernels for convolution and pooling, called directly and through `tracer.jit`."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracer
from tests.backends.guarded import check
from tests.backends.kit import assert_like_eager, called, optimised
from tracer.backends.kernels import convolution
from tracer.backends.kernels.convolution import conv2d
from tracer.backends.kernels.pooling import max_pool2d
from tracer.backends.native.processor import processor


@pytest.fixture
def randn(randn):
    if processor().multiplies_pairs(randn(1).dtype):
        pytest.skip("torch's convolution runs in this dtype")
    return randn


def pair(source, *choices):
    return source.choice(choices), source.choice(choices)


def test_odd_sizes_and_geometries(randn):
    source = random.Random(0)
    cases = [((3, 3), (1, 1), (1, 1), (1, 1)), ((1, 1), (1, 1), (0, 0), (1, 1)), ((3, 3), (2, 2), (1, 1), (1, 1))]
    cases += [
        (pair(source, 1, 2, 3, 5), pair(source, 1, 2, 3), pair(source, 0, 1, 4), pair(source, 1, 2)) for _ in range(9)
    ]
    for size, stride, padding, dilation in cases:
        inputs, outputs = source.randint(1, 40), source.randint(1, 100)
        x, weight = randn(2, inputs, source.randint(23, 30), source.randint(23, 40)), randn(outputs, inputs, *size)
        check(conv2d, x, weight, randn(outputs), stride=stride, padding=padding, dilation=dilation)


@pytest.mark.parametrize("spoilt", [None, "image", "filter"])
def test_3x3_filters_on_many_channels(randn, spoilt):
    for inputs, outputs, height, width in [(32, 32, 7, 7), (33, 70, 14, 37), (150, 35, 5, 29), (40, 50, 25, 6)]:
        x, weight = randn(2, inputs, height, width), randn(outputs, inputs, 3, 3)
        if spoilt:
            (x if spoilt == "image" else weight)[1, 5, 0, 1] = math.inf
        if spoilt == "filter":  # Whether infinity times the padding is NaN is left open by torch.
            weight[1, 5] = weight[1, 5].roll(1, 0)
        check(conv2d, x, weight, randn(outputs), padding=(1, 1))


def test_a_batch_that_is_taken_in_parts(randn, monkeypatch):
    monkeypatch.setattr(convolution, "_BYTES_PER_THREAD", 20_000)
    check(conv2d, randn(5, 32, 6, 6), randn(32, 32, 3, 3), padding=(1, 1), add=randn(5, 32, 6, 6))


def test_batch_norm_a_sum_and_an_activation(randn):
    x, weight = randn(3, 9, 7, 7), randn(50, 9, 3, 3)
    x[1, 2, 0, 6], x[2, 0, 3, 3] = math.inf, math.nan
    norm = randn(50), randn(50).abs(), randn(50), randn(50), 1e-3
    check(conv2d, x, weight, padding=(1, 1), batch_norm=norm, add_in_place=randn(3, 50, 7, 7), activation="relu")


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 2, 1), (2, 2, 0), (5, 1, 2)])
def test_max_pooling(randn, size, stride, padding):
    for width in (5, 16, 67):
        x = randn(2, 3, 9, width) - 3
        x[0, 0, 4, 4], x[1, 1] = math.nan, -math.inf
        check(max_pool2d, x, (size, size), stride=(stride, stride), padding=(padding, padding))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(32)
        self.norm.running_mean.normal_()

    def forward(self, x):
        result = self.norm(self.second(F.relu(self.first(x), inplace=True)))
        result += x
        return F.max_pool2d(result.relu_(), 2)


def test_a_residual_block_is_three_calls_at_any_size():
    model = Residual().eval()
    fast = optimised(model, *[(torch.randn(batch, 32, 8 + batch, 9 + batch),) for batch in (2, 3, 4)])
    assert [name for name in called(tracer.last_trace(fast)) if "2d" in name] == ["conv2d", "conv2d", "max_pool2d"]
    model.norm.running_var.data.mul_(3)
    for x in (torch.randn(5, 32, 2, 3), torch.randn(2, 32, 9, 9).to(memory_format=torch.channels_last)):
        assert_like_eager(fast(x), model(x))


def test_channels_last_weights_keep_their_layout():
    optimised(Residual().eval().to(memory_format=torch.channels_last), (torch.randn(2, 32, 8, 8),))


def test_batch_norm_in_training_updates_its_statistics():
    model, x = Residual(), torch.randn(2, 32, 8, 8)
    assert "batch_norm" in called(tracer.last_trace(optimised(model, (x,))))
