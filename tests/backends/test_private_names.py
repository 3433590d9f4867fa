"""The private names of torch that the backends use."""

import pytest
import torch
import torch.nn.functional as F

from tracer import torch_private

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="it needs oneDNN")


@needs_onednn
def test_onednn_operators():
    x, weight, other = torch.randn(3, 4), torch.randn(5, 4), torch.randn(3, 5)
    activating, adding = torch_private.onednn_operator("linear"), torch_private.onednn_operator("linear", "binary")
    torch.testing.assert_close(activating(x, weight, None, "swish", [], ""), F.silu(x @ weight.T))
    torch.testing.assert_close(adding(x, other, weight, None, "add"), x @ weight.T + other)


@needs_onednn
def test_onednn_is_left_out_when_switched_off_or_imprecise(monkeypatch):
    assert torch_private.onednn_computes(torch.float32) and not torch_private.onednn_computes(torch.float64)
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        assert not torch_private.onednn_computes(torch.float32)
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert not torch_private.onednn_computes(torch.float32)
    finally:
        matmul.fp32_precision = before


def test_gelu_in_place():
    x = torch.randn(5)
    expected = F.gelu(x, approximate="tanh")
    assert torch_private.gelu_in_place(x, approximate="tanh") is x and torch.equal(x, expected)


@torch.enable_grad()
def test_is_batched_gradient():
    seen, x = [], torch.ones(2, requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: seen.append(torch_private.is_batched_gradient(gradient)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]
