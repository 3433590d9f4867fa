"""Torch's ambient settings: what they are, and which `with` blocks lead from one set of them to another."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

from tracer import torch_private
from tracer.record.refusal import Refusal
from tracer.trace.ir import Context

Settings = dict[str, Any]


def read_settings() -> Settings:
    autocast = [device for device in torch_private.AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]
    return {
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": tuple((device, torch.get_autocast_dtype(device)) for device in autocast),
        "autocast_dtypes": tuple(
            map(torch.get_autocast_dtype, torch_private.AUTOCAST_DEVICES)
        ),  # Also while it is off.
        "autocast_cache": torch.is_autocast_cache_enabled(),
        "attention": torch_private.attention_backends(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "default_dtype": torch.get_default_dtype(),
        "default_device": default_device(),
        "saved_tensor_hooks": torch_private.has_saved_tensor_hooks(),
        "subclass_overrides": torch_private.torch_function_enabled(),
        "threads": torch.get_num_threads(),
    }


def counts_saved_tensors(settings: Settings) -> bool:
    """Whether hooks see each tensor that is saved for the backward pass. Then no call may be repeated or replaced."""
    return settings["grad"] and settings["saved_tensor_hooks"]


def default_device() -> Any:
    """The device that a `torch.device` block or `set_default_device` chose, else None; False under other modes."""
    modes = torch_private.modes()
    if not all(type(mode) is torch_private.DeviceContext for mode in modes):
        return False
    return modes[-1].device if modes else None


def interception() -> Refusal | None:
    """Whatever watches or rewrites torch's calls has to see those that eager makes."""
    remedy = "Nothing is needed: it is replayed outside that context."
    if default_device() is False or torch_private.dispatch_mode_count() or not torch_private.torch_function_enabled():
        return Refusal("a torch function mode or dispatch mode is active", remedy)
    if torch_private.transforms_active() or torch_private.in_dual_level() or torch.jit.is_tracing():
        return Refusal("it is called under a transform such as vmap, grad or jit.trace", remedy)
    if torch.is_grad_enabled() and torch_private.has_node_hooks():
        return Refusal("a node creation hook is active", remedy)
    return None


def contexts_between(entry: Settings, now: Settings) -> tuple[Context, ...]:
    contexts = []
    grad = entry["grad"]
    if now["inference"] != entry["inference"]:
        contexts.append(Context(torch.inference_mode, (now["inference"],)))
        grad = not now["inference"]
    if now["grad"] != grad:
        contexts.append(Context(torch.enable_grad if now["grad"] else torch.no_grad))
    before, after = dict(entry["autocast"]), dict(now["autocast"])
    cache = () if now["autocast_cache"] == entry["autocast_cache"] else (now["autocast_cache"],)
    dtypes = zip(torch_private.AUTOCAST_DEVICES, entry["autocast_dtypes"], now["autocast_dtypes"], strict=True)
    for device, earlier, dtype in dtypes:
        if earlier != dtype or (device in before) != (device in after) or (cache and device in after):
            contexts.append(Context(torch.autocast, (device, dtype, device in after, *cache)))
    if now["attention"] != entry["attention"]:
        contexts.append(Context(sdpa_kernel, (list(now["attention"]), True)))
    if not now["subclass_overrides"]:
        contexts.append(Context(torch_private.NoSubclassOverrides))
    return tuple(contexts)
