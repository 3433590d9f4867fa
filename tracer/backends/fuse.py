"""Replaces formulas that models spell out call by call with functions that make fewer passes over memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tracer.backends import patterns
from tracer.backends.dataflow import Dataflow, is_fixed, needs_grad, redirected
from tracer.backends.kernels import formulas
from tracer.trace import Trace, operators
from tracer.trace.ir import Call, Step, Value, calls_in

_CUBIC = ("add", "x", ("mul", ("pow", "x", 3.0), formulas.GELU_CUBIC))
_GELU_TANH = ("mul", ("mul", "x", 0.5), ("add", ("tanh", ("mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0))
_RMS_NORM = ("mul", "x", ("rsqrt", ("add", ("mean", ("pow", "x", 2.0), -1, True), "eps")))
_FIRST_HALF, _SECOND_HALF = (("__getitem__", "x", [..., part]) for part in (slice("half"), slice("half", None)))
_ROTARY = ("add", ("mul", "x", "cos"), ("mul", ("cat", [("neg", _SECOND_HALF), _FIRST_HALF], -1), "sin"))


def _gelu_tanh(root: Call, x: Value) -> list[Call]:
    return [redirected(root, F.gelu, x, approximate="tanh")]


def _rms_norm(root: Call, x: Value, eps: Any, weight: Any = None) -> list[Call]:
    if not (_is_float32_inference(root) and type(eps) is float and eps > 0 and x.tensor and x.tensor.shape):
        return []
    if weight is not None and not (is_fixed(weight) and weight.tensor.shape == x.tensor.shape[-1:]):
        return []
    return [redirected(root, formulas.rms_norm, x, weight, eps)]


def _rotary(root: Call, x: Value, cos: Any, sin: Any, half: Any) -> list[Call]:
    if not (_is_float32_inference(root) and all(type(table) is Value and table.tensor for table in (cos, sin))):
        return []
    recorded_half = half.number if type(half) is Value else half
    if type(recorded_half) is not int or cos.tensor.shape != sin.tensor.shape or sin.tensor.dtype is torch.bool:
        return []
    if not (x.tensor and x.tensor.shape[-1:] == sin.tensor.shape[-1:] == (2 * recorded_half,)):
        return []
    signed = Value("signed_sin", sin.tensor)
    return [
        dataclasses.replace(redirected(root, formulas.negate_first_half, sin), result=signed),
        redirected(root, formulas.rotary_embedding, x, cos, signed, half),
    ]


def _is_float32_inference(call: Call) -> bool:
    made = call.outputs()[0].tensor
    return made is not None and made.dtype is torch.float32 and not needs_grad(call)


# Each rewrite takes what its pattern captured, and gives no calls if it does not apply.
_RULES: list[tuple[tuple[Any, ...], Callable[..., list[Call]]]] = [
    (_GELU_TANH, _gelu_tanh),
    (("mul", "weight", _RMS_NORM), _rms_norm),
    (_RMS_NORM, _rms_norm),
    (_ROTARY, _rotary),
]


def fuse_formulas(trace: Trace) -> Trace:
    """Fuse the tanh form of GELU, RMS normalisation and rotary position embeddings."""
    if not any(operators.name_of(call) in ("tanh", "rsqrt", "neg") for call in calls_in(trace.steps)):
        return trace
    flow = Dataflow(trace)
    replaced: dict[Step, list[Call]] = {}
    for root in calls_in(trace.steps[::-1]):  # Backwards, so that a formula is found before a part of it is.
        for pattern, rewrite in _RULES:
            match = None if root in replaced else patterns.find(pattern, root, flow)
            if match and (calls := rewrite(root, **match.captured)):
                replaced.update({call: [] for call in match.calls})
                replaced[root] = calls
    return trace.rewritten("fuse_formulas", [new for step in trace.steps for new in replaced.get(step, (step,))])
