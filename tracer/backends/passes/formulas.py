"""Replaces formulas that models spell out call by call, and normalisations, with one call each."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tracer.backends.kernels import attention, formulas, norms
from tracer.backends.passes import patterns
from tracer.backends.passes.dataflow import info_of, is_fixed, redirected, result_info
from tracer.backends.passes.patterns import REQUIRED, Match
from tracer.backends.passes.rewriter import KERNEL_DTYPES, Rewriter
from tracer.torch_private import unpatched
from tracer.trace.ir import Call, Value, makes_a_node

NARROWEST = 128  # Features of a token. Narrower models are toys, and not worth the wait for a kernel.

_CUBIC = ("add", "x", ("mul", ("pow", "x", 3.0), formulas.GELU_CUBIC))
_GELU_TANH = ("mul", ("mul", "x", 0.5), ("add", ("tanh", ("mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0))
_FIRST_HALF, _SECOND_HALF = (("__getitem__", "x", [..., part]) for part in (slice("half"), slice("half", None)))
# The first operand decides the strides of a result.
_ROTARY = (
    "ordered add",
    ("ordered mul", "x", "cos"),
    ("mul", ("cat", [("neg", _SECOND_HALF), _FIRST_HALF], -1), "sin"),
)


def _normalised(x: Any, wide: Any) -> tuple[Any, ...]:
    return "mul", x, ("rsqrt", ("add", ("mean", ("pow", wide, 2.0), -1, True), "eps"))


_WIDE = ("cast", "x")
_RMS_NORMS = [_normalised("x", "x"), ("cast", _normalised(_WIDE, _WIDE)), ("cast", _normalised("x", _WIDE))]


def _gelu_tanh(flow: Rewriter, match: Match, x: Value) -> Call | None:
    if not x.tensor or x.tensor.dtype not in KERNEL_DTYPES:  # In float64, a constant's last digits would count.
        return None
    if x.tensor.dtype is torch.float16 and x.tensor.requires_grad:
        return None  # In float16 the cube overflows, which makes eager's gradient NaN.
    return redirected(match.calls[0], unpatched.gelu, x, approximate="tanh")


def _rms_norm(flow: Rewriter, match: Match, x: Any, eps: Any, weight: Any = None) -> Call | None:
    root = match.calls[0]
    inner = {result_info(call).dtype for call in match.calls if patterns.name_of(call) in ("pow", "rsqrt")}
    casts = {result_info(call).dtype for call in match.calls if patterns.name_of(call) == "cast"}
    if inner != {torch.float32} or not _is_norm(root, x, weight, None, eps) or casts - {torch.float32, x.tensor.dtype}:
        return None
    return redirected(root, norms.rms_norm, x, weight, eps)


def _is_norm(root: Call, x: Any, weight: Any, bias: Any, eps: Any) -> bool:
    info, made = info_of(x), info_of(root.result)
    if not (info and made and info.shape and type(eps) is float and info.dtype in KERNEL_DTYPES) or makes_a_node(root):
        return False
    vectors = [info_of(vector) for vector in (weight, bias) if vector is not None]
    fits = all(vector and (vector.shape, vector.dtype) == (info.shape[-1:], info.dtype) for vector in vectors)
    return fits and made.dtype is info.dtype and info.shape[-1] >= NARROWEST


def _rotary(flow: Rewriter, match: Match, x: Any, cos: Any, sin: Any, half: Any) -> Call | None:
    info = info_of(x)
    if not (info and info_of(cos) and info_of(sin) and all(map(flow.can_be_kernel, match.calls))):
        return None
    if len(info.shape) != 4 or type(half.number if type(half) is Value else half) is not int:
        return None
    return redirected(match.calls[0], attention.rotary_embedding, x, cos, sin, half) if is_wide_head(x) else None


def is_wide_head(x: Value) -> bool:
    return x.tensor is not None and x.tensor.shape[-1] >= NARROWEST // 4


# Each rewrite takes what its pattern captured, and gives None if it does not apply. By the name of an inner call that
# only this formula has, so that traces without it are not searched.
_RULES: dict[str, list[tuple[tuple[Any, ...], Callable[..., Call | None]]]] = {
    "tanh": [(_GELU_TANH, _gelu_tanh)],
    "rsqrt": [(form, _rms_norm) for norm in _RMS_NORMS for form in (("mul", "weight", norm), norm)],
    "neg": [(_ROTARY, _rotary)],
}


def fuse_formulas(flow: Rewriter) -> None:
    names = {call: patterns.name_of(call) for call in flow.calls()}
    rules = [rule for name, found in _RULES.items() if name in names.values() for rule in found]
    for root in flow.calls(backwards=True):  # So that a formula is found before a part of it is.
        if names[root] in ("layer_norm", "rms_norm"):
            _replace_norm(root, flow)
        elif names[root] in ("add", "cast", "mul"):
            for pattern, rewrite in rules:
                match = patterns.find(pattern, root, flow)
                if match and (new := rewrite(flow, match, **match.captured)):
                    flow.replace(match.calls, new, root)
                    break


def _replace_norm(call: Call, flow: Rewriter) -> None:
    is_centred = patterns.name_of(call) == "layer_norm"
    others = {"bias": None, "eps": 1e-5} if is_centred else {"eps": None}
    given = patterns.bind(call, input=REQUIRED, normalized_shape=REQUIRED, weight=None, **others)
    if not given or call not in flow.pure or not flow.can_be_kernel(call) or not is_fixed(given["weight"]):
        return
    x, weight, bias, eps = given["input"], given["weight"], given.get("bias"), given["eps"]
    if not _is_norm(call, x, weight, bias, eps) or given["normalized_shape"] not in (
        (width := x.tensor.shape[-1:]),
        [*width],
    ):
        return
    if is_centred:
        flow.replace([call], redirected(call, norms.layer_norm, x, weight, bias, eps), call)
    elif is_fixed(x) and x.tensor.dtype is torch.float32 and [*x.tensor.stride] == sorted(x.tensor.stride)[::-1]:
        # Else the formula could broadcast, round or lay out its result otherwise.
        flow.replace([call], redirected(call, norms.rms_norm, x, weight, eps), call)
