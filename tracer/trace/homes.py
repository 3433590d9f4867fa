"""Where torch keeps a function, so that source can name it."""

from __future__ import annotations

import functools
import math
import types
from typing import Any

import torch
import torch.nn.attention
import torch.nn.functional as F

from tracer import torch_private

MODULES = {
    "F": F,
    "torch": torch,
    "torch.fft": torch.fft,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.nn.attention": torch.nn.attention,
    "math": math,
}


@functools.lru_cache(maxsize=4096)
def _home(target: Any) -> tuple[str, str]:
    name = getattr(target, "__name__", "")
    if torch_private.is_torch_function(target) or getattr(target, "__module__", None) == "math":
        short = name.removeprefix("fft_").removeprefix("linalg_").removeprefix("special_")
        if getattr(torch.Tensor, name, None) is target or (name == "pow" and torch.Tensor.__pow__ is target):
            return "Tensor", name if getattr(torch.Tensor, name) is target else "__pow__"
        for prefix, module in MODULES.items():
            for candidate in (name, short):
                if vars(module).get(candidate) is target:
                    return prefix, candidate
        return "", name
    return "", ""


def _is_torchs_own(function: types.FunctionType) -> bool:
    """A user's function under a decorator such as `torch.no_grad()` has torch's code, but the user's module."""
    return torch_private.is_torch_function(function) and (function.__module__ or "").partition(".")[0] == "torch"


def home_of(target: Any) -> tuple[str, str]:
    """Where torch keeps `target` ("Tensor", a key of MODULES, or "" if nowhere public), and its name, if torch's."""
    if type(target) is types.FunctionType and not _is_torchs_own(target):
        return "", ""  # Kept out of the cache, which would keep it alive.
    return _home(target) if type(target) in _ROUTINES or isinstance(target, type) else ("", "")


_ROUTINES = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
