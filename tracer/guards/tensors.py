"""The guards on tensors and on torch's settings, which torch checks in C++."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tracer import torch_private
from tracer.objects.sources import TensorSpec
from tracer.record import default_device
from tracer.trace.ir import TensorInfo
from tracer.trace.names import Names


def tensor_check(tensors: list[tuple[torch.Tensor, TensorSpec]]) -> Callable[..., bool]:
    """Takes as many distinct tensors. It also fails under a dispatch mode or transform that is new."""
    specs = [spec for _, spec in tensors]
    sizes = [[None if dim in spec.free_dims else size for dim, size in enumerate(spec.info.shape)] for spec in specs]
    strides = [[None if spec.info.varies else stride for stride in spec.info.stride] for spec in specs]
    with torch_private.NoTorchFunction():
        examples = [_as_on_entry(tensor, spec.info) for tensor, spec in tensors]
        return torch_private.TensorGuards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _as_on_entry(tensor: torch.Tensor, info: TensorInfo) -> Any:
    now, then = TensorInfo.of(tensor, info.varies), info._replace(size_names=())
    if now == then:
        return tensor
    if type(tensor) is torch.Tensor and now._replace(requires_grad=then.requires_grad) == then:
        return tensor.detach().requires_grad_(then.requires_grad)  # It keeps its layout and its conjugate bit.
    twin = torch.empty_strided(info.shape, info.stride, dtype=info.dtype, device=info.device)
    return twin.as_subclass(type(tensor)).requires_grad_(info.requires_grad)


def settings_differ(settings: dict[str, Any], names: Names) -> str:
    """The condition under which torch's settings are not those of now, which `settings` describes."""
    tests = [
        f"not {names.bind(torch_private.GlobalStateGuard().check, 'settings_hold')}()",
        f"{'not ' * settings['inference']}{names.bind(torch.is_inference_mode_enabled, 'in_inference_mode')}()",
        f"{names.bind(torch_private.FORWARD_MODE, 'forward_mode')}[{torch_private.DUAL_LEVEL!r}] >= 0",
    ]
    if (device := settings["default_device"]) is None:
        tests.append(f"{names.bind(torch_private.has_modes, 'has_modes')}()")
    else:
        tests.append(f"{names.bind(default_device, 'default_device')}() != {names.bind(device, 'device')}")
    if settings["grad"]:
        hooks = names.bind(torch_private.saved_tensor_hooks, "saved_tensor_hooks")
        tests.append(f"{hooks}(True) is {'' if settings['saved_tensor_hooks'] else 'not '}None")
    if settings["grad"] and torch_private.has_no_node_hooks:
        tests.append(f"not {names.bind(torch_private.has_no_node_hooks, 'has_no_node_hooks')}()")
    return " or ".join(tests)
