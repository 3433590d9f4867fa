"""The kernels for convolution and pooling, called directly and through `tracer.jit`."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracer
from tests.backends.guarded import check, natively
from tests.backends.kit import assert_like_eager, called, optimised
from tracer.backends.kernels import convolution, images
from tracer.backends.kernels.convolution import conv2d
from tracer.backends.kernels.pooling import max_pool2d
from tracer.backends.native.processor import processor


@pytest.fixture
def randn(randn, monkeypatch):
    monkeypatch.setattr(convolution, "_FEWEST_CHANNELS", 0)
    monkeypatch.setattr(convolution, "_LEAST_WORK_ALONE", 0)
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


def test_3x3_filters_on_many_channels(randn):
    for inputs, outputs, height, width in [(32, 32, 7, 7), (33, 70, 14, 37), (150, 35, 5, 29), (128, 128, 25, 6)]:
        check(conv2d, randn(2, inputs, height, width), randn(outputs, inputs, 3, 3), randn(outputs), padding=(1, 1))


@pytest.mark.parametrize("channels", [8, 32])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_nan_and_infinity_spread_as_in_eager(randn, channels, value):
    """Whether infinity times the padding is NaN depends on which kernel torch picks."""
    for spoilt, size in itertools.product(range(2), (7, 30)):
        operands = randn(2, channels, size, size), randn(channels, channels, 3, 3)
        operands[spoilt][1, 5, 0, 0] = value
        check(conv2d, *operands, padding=(1, 1), activation="relu")


def test_images_of_one_row_column_or_channel(randn):
    for inputs, outputs, height, width in [(128, 19, 1, 25), (19, 128, 25, 1), (1, 9, 5, 5), (9, 1, 5, 5)]:
        other = randn(3, outputs, height, width)
        check(conv2d, randn(3, inputs, height, width), randn(outputs, inputs, 1, 1), add=other)


def test_the_bits_do_not_depend_on_the_threads(randn):
    before, x, weight = torch.get_num_threads(), randn(3, 70, 27, 29), randn(130, 70, 3, 3)
    try:
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append([natively(conv2d, x, weight, padding=(pad, pad)) for pad in (1, 2)])
        assert_like_eager(results[1:], [results[0], [*map(torch.clone, results[0])]], 0)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(1, 1, 1), (21, 1, 1), (128, 1, 1), (3, 5, 17), (2, 33, 40)])
def test_groups(randn, groups, inputs, outputs):
    for size, stride, padding, dilation in [((3, 3), (1, 1), (1, 1), (1, 1)), ((5, 2), (2, 3), (0, 2), (1, 2))]:
        x, weight = randn(2, groups * inputs, 17, 23), randn(groups * outputs, inputs, *size)
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        other = torch.randn_like(F.conv2d(x, weight, **options))
        check(conv2d, x, weight, randn(groups * outputs), **options, add=other, activation="relu6")


def test_a_batch_that_is_taken_in_parts(randn, monkeypatch):
    monkeypatch.setattr(images, "_BYTES_PER_THREAD", 20_000)
    check(conv2d, randn(5, 32, 6, 6), randn(32, 32, 3, 3), padding=(1, 1), add=randn(5, 32, 6, 6))


def test_batch_norm_a_sum_and_an_activation(randn):
    x, weight = randn(3, 9, 7, 7), randn(50, 9, 3, 3)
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


@pytest.mark.parametrize("spoilt", [None, "first", "second"])
def test_an_image_that_only_kernels_read_stays_channels_last(spoilt):
    model = nn.Sequential(Residual(), Residual()).eval()
    fast = optimised(model, *[(torch.randn(batch, 32, 20, 20),) for batch in (2, 3, 4)])
    assert str(tracer.last_trace(fast)).count("channels_last=True") == 5
    if spoilt:  # That layer is then left to torch, and the others are not.
        getattr(model[1], spoilt).weight[0, 0, 1, 1] = math.inf
    for batch in (2, 1, 0):
        x = torch.randn(batch, 32, 20, 20)
        assert_like_eager(fast(x), model(x))


def test_an_image_that_anything_else_sees_has_eagers_layout():
    layer, seen = nn.Conv2d(32, 32, 3), []

    def function(x):
        returned = layer(x)
        stored = layer(returned)
        seen[:] = [stored]
        viewed = layer(stored)
        filters = layer(viewed)
        return returned, seen[0], viewed.view(32, -1), F.conv2d(x, filters)

    assert "channels_last" not in str(tracer.last_trace(optimised(function, (torch.randn(32, 32, 11, 11),))))


def test_channels_last_weights_keep_their_layout():
    optimised(Residual().eval().to(memory_format=torch.channels_last), (torch.randn(2, 32, 8, 8),))


def test_batch_norm_in_training_updates_its_statistics():
    model, x = Residual(), torch.randn(2, 32, 8, 8)
    assert "batch_norm" in called(tracer.last_trace(optimised(model, (x,))))
