"""Every kernel that can win a contest, against eager's. Which one does win depends on the machine."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.backends.kit import assert_like_eager
from tracer.backends.kernels import convolution, linear, memory, training

ACTIVATIONS = {
    "": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}
every_layout = pytest.mark.parametrize("row_major", [True, False], ids=["by rows", "by columns"])


def matrix(columns, depth, row_major=True, dtype=torch.float32):
    weight = torch.randn(columns, depth, dtype=dtype) / math.sqrt(depth)
    return weight if row_major else weight.t().contiguous().t()


def entrants_for(x, weight, **details):
    described = linear.Linear(weight.dtype, tuple(weight.shape), weight.stride(), **details)
    return linear.entrants(described, 1 << (x[..., 0].numel() - 1).bit_length())


@every_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("leading", [(1,), (1, 1, 1), (3,), (2, 20), (200,), (3, 100)], ids=str)
@pytest.mark.parametrize("shape", [(192, 128), (197, 67)], ids=str)
def test_linear(shape, leading, dtype, row_major):
    weight, bias = matrix(*shape, row_major, dtype), torch.randn(shape[0], dtype=dtype)
    dense, strided = torch.randn(*leading, shape[1], dtype=dtype), torch.randn(*leading, shape[1], 2, dtype=dtype)
    kernels = entrants_for(dense, weight)
    assert kernels[0] is F.linear and len(kernels) > 1
    for kernel in kernels:
        for args in ((dense, weight, bias), (strided[..., 0], weight, None)):
            assert_like_eager(kernel(*args), F.linear(*args), 1e-4 if dtype is torch.float32 else 5e-2)


@every_layout
@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("shape", [(192, 128), (197, 67), (64, 2)], ids=str)
def test_one_row_on_several_threads(shape, threads, row_major):
    x, weight, before = torch.randn(1, 1, shape[1]), matrix(*shape, row_major), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for kernel in entrants_for(x, weight):
            assert_like_eager(kernel(x, weight, None), F.linear(x, weight))
    finally:
        torch.set_num_threads(before)


@every_layout
@pytest.mark.parametrize("rows", [1, 4, 32])
def test_linear_refuses_rows_of_another_length(rows, row_major):
    weight = matrix(192, 128, row_major)
    for kernel in entrants_for(torch.empty(rows, 128), weight):
        for x in (torch.randn(2 * rows, 64), torch.randn(rows, 136)):
            with pytest.raises(RuntimeError):
                kernel(x, weight, None)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_with_an_activation_keeps_nan_to_its_row(activation):
    x, weight = torch.randn(8, 64), matrix(96, 64)
    x[3, 5] = math.nan
    for kernel in entrants_for(x, weight, activation=activation):
        assert_like_eager(kernel(x, weight, None), ACTIVATIONS[activation](F.linear(x, weight)))


@pytest.mark.parametrize("rows", [1, 8])
def test_linear_with_a_residual_leaves_it_alone(rows):
    x, weight, residual = torch.randn(1, rows, 64), matrix(96, 64), torch.randn(1, rows, 96)
    expected = F.linear(x, weight) + residual
    for kernel in entrants_for(x, weight, adds_residual=True):
        assert_like_eager(kernel(x, weight, None, residual), expected)


@pytest.mark.parametrize("rows", [0, 1, 9])
def test_linear_onto_a_vocabulary(rows):
    x, weight, bias = torch.randn(1, rows, 16), matrix(20011, 16), torch.randn(20011)
    kernel = linear.fastest_linear(linear.Linear(weight.dtype, (20011, 16), (16, 1)))
    for _ in range(15):  # Each entrant takes turns.
        assert_like_eager(kernel(x, weight, bias), F.linear(x, weight, bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_weight_gradient(dtype):
    left, right = torch.randn(10, 96, dtype=dtype), torch.randn(64, 10, dtype=dtype).t()
    for kernel in training.gradient_entrants((dtype, (96, 64)), 16):
        assert_like_eager(kernel(left, right), left.t() @ right, 1e-4 if dtype is torch.float32 else 5e-2)


def images(*shape):
    return convolution.channels_last(torch.randn(shape))


@pytest.mark.parametrize("adds_residual", [False, True])
@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation", "groups"),
    [(1, 1, 0, 1, 1), (1, 2, 0, 1, 1), (3, 1, 1, 1, 1), (3, 2, 1, 1, 1), (3, 1, 2, 2, 4), (3, 1, 1, 1, 64)],
)
def test_convolution(size, stride, padding, dilation, groups, adds_residual):
    x, weight, bias = images(2, 64, 9, 11), torch.randn(128, 64 // groups, size, size) / 16, torch.randn(128)
    geometry = (stride,) * 2, (padding,) * 2, (dilation,) * 2, groups
    expected = F.conv2d(x, weight, bias, *geometry)
    residual = [torch.randn_like(expected)] * adds_residual
    described = convolution.Convolution(tuple(weight.shape), *geometry, adds_residual)
    for kernel in convolution.entrants(described, 256):
        assert_like_eager(kernel(x, weight, bias, *residual), sum(residual, expected))


def test_an_infinity_reaches_only_its_neighbours():
    x, weight = images(1, 64, 8, 8), torch.rand(64, 64, 3, 3) / 16
    x[0, 0, 2, 2] = math.inf
    kernels = convolution.entrants(convolution.Convolution((64, 64, 3, 3), (1, 1), (1, 1), (1, 1), 1), 64)
    assert sum("winograd" in kernel.__name__ for kernel in kernels) == 2
    for kernel in kernels:
        assert_like_eager(kernel(x, weight, None), F.conv2d(x, weight, padding=1))


def test_a_large_result_is_an_ordinary_tensor():
    result = memory.new_result(torch.ones(1), 3, 1 << 20).fill_(2)
    assert result.resize_(4, 1 << 20)[:3].eq(2).all()


def test_the_heap_is_trimmed_only_at_a_new_size_and_after_a_pause(monkeypatch):
    now, trimmed_at, heap = [0.0], [], memory.HeapTrimmer()

    def trim(padding):
        trimmed_at.append(now[0])
        now[0] += 1

    heap._trim = trim
    monkeypatch.setattr(memory.time, "perf_counter", lambda: now[0])
    for now[0], pages in ((0, 10), (2, 11), (30, 10), (31, 12)):
        monkeypatch.setattr(memory, "_own_pages", lambda pages=pages: pages)
        heap.trim_if_due()
    assert trimmed_at == [0, 31]
