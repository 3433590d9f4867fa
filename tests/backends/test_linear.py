"""The kernels for linear layers and normalisation, called directly."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.backends.guarded import assert_alike_on_any_threads, assert_left_to_torch, check, natively, with_torchs_calls
from tests.backends.kit import assert_like_eager
from tracer.backends.kernels import formulas
from tracer.backends.kernels.linear import feed_forward, linear, linears
from tracer.backends.kernels.norms import layer_norm, rms_norm


def odd_sizes(count):
    source = random.Random(0)
    sizes = [(source.randint(9, 150), source.randint(1, 200), source.randint(1, 600)) for _ in range(count)]
    few = [(rows, source.randint(1, 200), source.randint(1, 600)) for rows in (1, 1, 4, 5, 8)]
    return [
        *sizes,
        *few,
        (1, 1, 1),
        (9, 1, 1),
        (12, 50, 294),
        (2, 8500, 18),
        (3, 20, 3500),
        (20, 100, 2100),
        (64, 96, 512),
    ]


@pytest.mark.parametrize("transposed", [False, True])
def test_products_of_odd_sizes(randn, transposed):
    for rows, columns, depth in odd_sizes(8):
        weight = randn(depth, columns) if transposed else randn(columns, depth)
        check(linear, randn(rows, depth), weight, randn(columns), transposed=transposed)


@pytest.mark.parametrize("transposed", [False, True])
def test_weights_of_int8(randn, transposed):
    for rows, columns, depth in odd_sizes(2):
        weight = torch.randint(-128, 128, (depth, columns) if transposed else (columns, depth), dtype=torch.int8)
        check(linear, randn(rows, depth), weight, scale=randn(columns), transposed=transposed)


def test_many_rows_with_a_weight_that_is_stored_by_columns(randn):
    for rows, columns, depth in ((48, 7, 5), (53, 301, 70), (101, 129, 1030)):
        x, weight = randn(rows, depth + 1)[:, 1:], randn(depth, columns + 3)[:, 3:]
        check(linear, x, weight, randn(columns), add=randn(rows, columns), transposed=True)
        assert_alike_on_any_threads(linear, x, weight, transposed=True)


def test_strided_operands(randn):
    for rows in (1, 21):
        x, weight, other = randn(rows, 3, 90)[:, 1, :70], randn(50, 76)[:, 2:72], randn(rows, 60)[:, :50]
        check(linear, x, weight, randn(50), add=other)


@pytest.mark.parametrize("activation", formulas.ACTIVATIONS)
def test_activations_over_their_range(randn, activation):
    extremes = torch.tensor([-1e30, -200, -0.0, 1e-30, 200, 1e30])
    one = torch.ones_like(randn(1, 1))
    extremes = extremes.clamp(torch.finfo(one.dtype).min, torch.finfo(one.dtype).max)
    for values in (randn(4000, scale=0.01), randn(4000, scale=3), extremes.to(one.dtype).repeat(8)):
        if activation != "gelu_nan_at_infinity":
            check(linear, one, values[:, None], activation=activation)


@pytest.mark.parametrize("rows", [4, 19])
@pytest.mark.parametrize("spoilt", range(3), ids=["input", "weight", "bias"])
def test_nan_and_infinity_are_left_to_torch(randn, rows, spoilt):
    for number, place in itertools.product((math.nan, math.inf, -math.inf), (0, -1)):
        x, weight, bias = operands = randn(rows, 38), randn(53, 38), randn(53)
        operands[spoilt].view(-1)[place] = number
        assert_left_to_torch(linear, x, weight.t().contiguous(), bias, transposed=True)
        assert_left_to_torch(linear, x, weight, bias, activation="relu6")
        assert_left_to_torch(feed_forward, x, up=(weight, bias), down=randn(38, 53), activation="gelu", add_to=x)


def test_an_overflow_is_left_to_torch(randn):
    x = randn(19, 38).sign()
    assert_left_to_torch(linear, x * (torch.finfo(x.dtype).max / 2), randn(53, 38), activation="relu6")


def test_a_residual_may_hold_anything(randn):
    other = randn(19, 53)
    other[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    check(linear, randn(19, 38), randn(53, 38), add=other)


def exact_rms_norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


@pytest.mark.parametrize("width", [1, 7, 130, 4099])
def test_norms(randn, width):
    x = randn(3, 5, width) + 2
    check(layer_norm, x, randn(width), randn(width), 1e-5)
    check(rms_norm, x, randn(width), 1e-6, exact=exact_rms_norm)


def test_norms_of_zeros_infinity_and_nan(randn):
    x = randn(4, 40)
    x[0], x[1, 3], x[2, 39] = 0, math.inf, math.nan
    check(layer_norm, x, randn(40), randn(40), 1e-5)
    check(rms_norm, x, randn(40), 1e-6, exact=exact_rms_norm)


@pytest.mark.parametrize(("scale", "shift"), [(1e17, 0), (1e19, 0), (1e20, 0), (1e30, 0), (0, 1e20), (1e14, 1e20)])
def test_norms_overflow_as_in_eager(scale, shift):
    x, weight, bias = torch.randn(3, 128), torch.randn(128), torch.randn(128)
    x[1] = x[1] * scale + shift
    assert_like_eager(natively(layer_norm, x, weight, bias, 1e-5), F.layer_norm(x, (128,), weight, bias))
    assert_like_eager(natively(rms_norm, x, weight, 1e-5), with_torchs_calls(rms_norm, x, weight, 1e-5))


@pytest.mark.parametrize("length", [1, 13])
def test_sibling_projections_split_into_heads(randn, length):
    layers = [(randn(columns, 40), randn(columns)) for columns in (96, 32, 32)]
    check(linears, randn(1, length, 40), *layers, layer_norm=(randn(40), randn(40), 1e-5), heads=(1, length, -1, 16))


@pytest.mark.parametrize("rows", [1, 1100])
def test_a_gated_feed_forward_block(randn, rows):
    x, (gate, up, down) = randn(rows, 24), (randn(*shape, scale=0.2) for shape in ((70, 24), (70, 24), (24, 70)))
    check(feed_forward, x, gate=gate, up=up, down=down, activation="silu", add_to=x)


def test_the_bits_do_not_depend_on_the_threads(randn):
    weight = randn(700, 300)
    for x in (randn(1, 300), randn(150, 300)):
        assert_alike_on_any_threads(linear, x, weight, weight[:, 0].clone())
        assert_alike_on_any_threads(linear, x, weight.t().contiguous(), transposed=True)


@pytest.mark.parametrize(
    "x",
    [torch.randn(0, 8), torch.randn(3, 16)[:, ::2], torch.randn(8).expand(3, 8), torch.randn(2, 3, 8).transpose(0, 1)],
    ids=["empty", "stepped", "expanded", "transposed"],
)
def test_other_layouts_get_torchs_result(x):
    weight = torch.randn(5, 8)
    assert_like_eager(linear(x, weight), F.linear(x, weight), 0)


@pytest.mark.parametrize(
    "change",
    [
        {"weight": torch.randn(5, 9)},
        {"weight": torch.randn(5, 8).half()},
        {"bias": torch.randn(6)},
        {"add": torch.randn(2, 5)},
        {"view": (4, -1)},
        {"layer_norm": (torch.randn(7), None, 1e-5)},
    ],
    ids=["depth", "dtype", "bias", "sum", "view", "norm"],
)
def test_operands_that_do_not_fit_raise_torchs_error(change):
    arguments = {"x": torch.randn(3, 8), "weight": torch.randn(5, 8)} | change
    with pytest.raises(RuntimeError) as expected:
        with_torchs_calls(linear, **arguments)
    with pytest.raises(RuntimeError) as found:
        linear(**arguments)
    assert str(found.value) == str(expected.value)


def test_a_weight_that_changes_its_layout_between_calls():
    x, weight = torch.randn(3, 8), torch.randn(8, 8)
    for data in (torch.randn(8, 8), torch.randn(8, 8).t(), torch.randn(4, 8), torch.randn(8, 16)[:, ::2]):
        weight.data = data
        assert_like_eager(linear(x, weight), F.linear(x, weight))
