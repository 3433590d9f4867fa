"""The guard on the tensors that a trace reads: type, dtype, device, `requires_grad`, sizes and strides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tracer import torch_private
from tracer.pretty import format_tensor
from tracer.trace.ir import TensorInfo

Read = tuple[torch.Tensor, TensorInfo, list[int]]  # With its description on entry, and the dimensions that may vary.


def tensor_check(reads: list[Read]) -> Callable[..., bool]:
    """Takes as many distinct tensors. It also fails under an inference mode, dispatch mode or transform that is new."""
    sizes = [[None if dim in dims else size for dim, size in enumerate(info.shape)] for _, info, dims in reads]
    strides = [[None if dims else stride for stride in info.stride] for _, info, dims in reads]
    examples = (_as_on_entry(tensor, info) for tensor, info, _ in reads)
    return torch_private.TensorGuards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _as_on_entry(tensor: torch.Tensor, info: TensorInfo) -> Any:
    if TensorInfo.of(tensor)[:5] == info[:5]:
        return tensor
    twin = torch.empty_strided(info.shape, info.stride, dtype=info.dtype, device=info.device)
    return twin.as_subclass(type(tensor)).requires_grad_(info.requires_grad)


def describe_tensor(info: TensorInfo, cls: type, *, by_name: bool = False) -> str:
    notes = [format_tensor(info.dtype, info.shown_shape if by_name else info.shape)]
    if cls is not torch.Tensor:
        notes.append(cls.__name__)
    if info.device.type != "cpu":
        notes.append(f"on {info.device}")
    if info.requires_grad:
        notes.append("requiring grad")
    if not (by_name and info.varies) and not _is_contiguous(info):
        notes.append(f"with strides {info.stride}")
    return " ".join(notes)


def _is_contiguous(info: TensorInfo) -> bool:
    step = 1
    for size, stride in zip(reversed(info.shape), reversed(info.stride), strict=True):
        if stride != step:
            return False
        step *= max(size, 1)
    return True
