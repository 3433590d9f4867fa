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


def test_is_sole_owner():
    tensor = torch.ones(3)
    holder = [tensor.untyped_storage()]
    assert not torch_private.is_sole_owner(holder)
    tensor = tensor.untyped_storage()
    assert not torch_private.is_sole_owner(holder)
    del tensor
    assert torch_private.is_sole_owner(holder)


def test_tensor_offsets():
    handle, keys = torch_private.tensor_offsets()

    def keys_of(tensor):
        return ctypes.c_uint64.from_address(ctypes.c_uint64.from_address(id(tensor) + handle).value + keys).value

    number = torch.randn(2, dtype=torch.complex64)
    assert keys_of(number.imag) == keys_of(torch.ones(3)) != keys_of(number.conj().imag)


@torch.enable_grad()
def test_the_engine_restores_the_spare_key_after_each_node():
    seen, x = [], torch.ones(2, requires_grad=True)
    inner = x * 2
    outer = inner.sum()
    outer.grad_fn.register_prehook(lambda _: torch_private.set_spare_key(True))
    outer.grad_fn.register_hook(lambda *_: seen.append(torch._C._dispatch_tls_local_include_set()))
    inner.register_hook(lambda _: seen.append(torch._C._dispatch_tls_local_include_set()))
    outer.backward()
    assert seen[0] != seen[1] == torch._C._dispatch_tls_local_include_set()
