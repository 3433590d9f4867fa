"""Large products go to the kernel while they are recorded."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tracer
from tests.backends.kit import assert_like_eager
from tracer.backends.kernels import linear


def first_call(function, *args, backend="auto"):
    """The result of a recording, and whether a kernel was asked for it."""
    with mock.patch.object(linear, "run", wraps=linear.run) as run:
        return tracer.jit(function, backend=backend)(*args), run.called


@pytest.fixture
def operands():
    return torch.randn(128, 256), torch.randn(256, 256) / 16, torch.randn(256)


@pytest.mark.parametrize("product", [F.linear, lambda x, weight, bias: torch.addmm(bias, x, weight)])
def test_a_large_product_uses_the_kernel(product, operands):
    result, was_used = first_call(product, *operands)
    assert was_used
    assert_like_eager(result, product(*operands))


@torch.enable_grad()
def test_other_products_keep_eagers_bits(operands):
    x, weight, bias = operands
    for args, backend in (
        ((x[:8], weight, bias), "auto"),
        ((x, weight.clone().requires_grad_(), bias), "auto"),
        ((x.double(), weight.double()), "auto"),
        (operands, "python"),
    ):
        result, was_used = first_call(F.linear, *args, backend=backend)
        assert not was_used
        assert torch.equal(result, F.linear(*args))


def test_wrong_operands_raise_as_in_eager(operands):
    x, weight, bias = operands
    for product, args in ((torch.addmm, (bias, x[None], weight)), (F.linear, (x, weight.to(torch.int8)))):
        with pytest.raises(RuntimeError):
            first_call(product, *args)
