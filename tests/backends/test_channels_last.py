import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracer
from tests.backends.kit import after, assert_like_eager, called, optimised
from tracer import torch_private
from tracer.backends.channels_last import eager_layout, use_channels_last

pytestmark = pytest.mark.skipif(not torch_private.onednn_computes(torch.float32), reason="it needs oneDNN")


def normalised(inputs, outputs, size, **options):
    norm = nn.BatchNorm2d(outputs, **options)
    for tensor in (*norm.parameters(), *norm.buffers()):
        tensor.data.copy_(torch.rand(tensor.shape) + 0.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2), norm)


class Residual(nn.Module):
    def __init__(self, midway=lambda x: None, **options):
        super().__init__()
        self.stem, self.first, self.second = (
            normalised(*sizes, **options) for sizes in ((3, 8, 3), (8, 8, 3), (8, 8, 1))
        )
        self.midway = midway
        self.eval()

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 2)
        hidden = F.relu(self.first(x), inplace=True)
        extra = self.midway(hidden)
        hidden = self.second(hidden)
        hidden += x
        return hidden.relu(), extra


@pytest.mark.parametrize("options", [{}, {"affine": False}], ids=str)
@pytest.mark.parametrize("side", [6, 32], ids=["scaling the result", "scaling the weight"])
def test_normalisations_and_sums_are_fused(side, options):
    trace = after(use_channels_last, Residual(**options), torch.randn(2, 3, side, side), tolerance=1e-5)
    assert called(trace) == [
        *("contiguous", "conv3x3_3x8", "relu", "max_pool2d", "conv3x3_8x8", "relu", "conv1x1_8x8", "relu", "clone")
    ]


def test_statistics_of_the_batch_are_not_fused():
    trace = after(use_channels_last, Residual(track_running_stats=False), torch.randn(2, 3, 8, 8), tolerance=1e-4)
    assert called(trace).count("batch_norm") == 3


@pytest.mark.parametrize(
    "midway",
    [lambda x: x, lambda x: x.view(2, -1), lambda x: x[0].zero_(), lambda x: x.mul_(2), lambda x: x.stride()],
    ids=["returned", "viewed", "written through a view", "written", "strides read"],
)
def test_what_looks_midway_finds_eagers_layout(midway):
    model = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(4)), Residual(midway))
    assert after(use_channels_last, model, torch.randn(2, 3, 8, 8), tolerance=1e-5).made_by == "use_channels_last"


def test_a_lone_convolution_is_left():
    assert called(after(use_channels_last, nn.Conv2d(8, 8, 3), torch.randn(1, 8, 6, 6))) == ["conv2d"]


def test_a_channels_last_model_stays_so():
    model = Residual().to(memory_format=torch.channels_last)
    assert after(use_channels_last, model, torch.randn(2, 3, 8, 8), tolerance=1e-5).made_by == "use_channels_last"


def test_run_time_sizes_and_layouts():
    model = Residual()
    fast = optimised(model, *[(torch.randn(batch, 3, 6 + batch, 8 + batch),) for batch in (2, 3, 4)])
    assert "conv1x1_8x8" in called(tracer.last_trace(fast))
    for x in (torch.randn(5, 3, 20, 7), torch.randn(5, 9, 9, 3).permute(0, 3, 1, 2)):
        assert_like_eager(fast(x), model(x))


def test_edits_to_statistics_show_in_the_next_call():
    model, x = Residual(), torch.randn(2, 3, 32, 32)
    fast = optimised(model, (x,))
    model.first[1].running_var.data.mul_(3)
    model.second[0].weight.data.neg_()
    assert_like_eager(fast(x), model(x))


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 5), (2, 3, 1, 1)], ids=str)
def test_the_layout_is_the_one_eager_picks(shape):
    weight = torch.randn(4, shape[1], 2, 2)
    for order in itertools.permutations(range(4)):
        x = torch.empty_permuted(shape, order).normal_()
        assert F.conv2d(x, weight, padding=1).is_contiguous(memory_format=eager_layout(x)), order
