"""The private names of torch that the backends use."""

import ctypes
import sys

import pytest
import torch

from tracer import torch_private


def test_empty_strided():
    with torch.inference_mode(), torch.device("meta"):
        made = torch_private.empty_strided((2, 3), (1, 2), torch.bfloat16)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.bfloat16)
    assert made.is_cpu and made.is_inference()


@pytest.mark.skipif(sys.platform != "linux", reason="kernels are built on Linux")
def test_the_cpu_library_leads_to_torchs_openmp():
    assert ctypes.CDLL(torch_private.CPU_LIBRARY).omp_get_max_threads() == torch.get_num_threads()


def test_tensor_offsets():
    handle, keys = torch_private.tensor_offsets()

    def keys_of(tensor):
        return ctypes.c_uint64.from_address(ctypes.c_uint64.from_address(id(tensor) + handle).value + keys).value

    number = torch.randn(2, dtype=torch.complex64)
    assert keys_of(number.imag) == keys_of(torch.ones(3)) != keys_of(number.conj().imag)


@torch.enable_grad()
def test_is_batched_gradient():
    seen, x = [], torch.ones(2, requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: seen.append(torch_private.is_batched_gradient(gradient)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]
