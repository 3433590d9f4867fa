"""Attention as traces call it, with the rotary embedding and the append to a key/value cache that come before it.

`rotary=(cos, sin, half)` gives queries and keys `x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracer.backends.kernels.copies import add_copy
from tracer.backends.kernels.decoding import Segment, add_few_queries
from tracer.backends.kernels.prefill import add_many_queries
from tracer.backends.kernels.softmax import Attention
from tracer.backends.native import pages
from tracer.backends.native.language import spans
from tracer.backends.native.memory import Array, rounded
from tracer.backends.native.operand import Operand, dense_strides, require
from tracer.backends.native.plan import Plan, run
from tracer.backends.native.threads import shared_loop
from tracer.torch_private import unpatched
from tracer.trace import operators

type Rotary = tuple[Tensor, Tensor, int] | None
type Tables = tuple[Operand, Operand, int]  # The same, as a planner sees it.

_FEW_QUERIES = 4


@operators.kernel
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, half: int) -> Tensor:
    results = run(_plan_rotary, x, (cos, sin, half))
    return results[0] if results else _eager_rotary(x, (cos, sin, half))


@operators.kernel
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    rotary: Rotary = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` without dropout."""
    settings = is_causal, scale, enable_gqa
    if results := _run_attention(query, key, value, None, rotary, mask=attn_mask, options=settings):
        return results[0]
    query, key = _eager_rotary(query, rotary), _eager_rotary(key, rotary)
    return unpatched.scaled_dot_product_attention(
        query, key, value, attn_mask, 0, is_causal, scale=scale, enable_gqa=enable_gqa
    )


@operators.kernel
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    past: tuple[Tensor, Tensor],
    rotary: Rotary = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Sequence[Tensor]:
    """Attention over the `past` keys and values followed by the new ones. Gives its result, all keys, all values."""
    settings = is_causal, scale, enable_gqa
    results = _run_attention(query, key, value, past, rotary, mask=attn_mask, options=settings)
    if not results and _is_placeholder(past[0], key) and _is_placeholder(past[1], value):
        results = _run_attention(query, key, value, (None, None), rotary, mask=attn_mask, options=settings)
    if results:
        return results
    query, key = _eager_rotary(query, rotary), _eager_rotary(key, rotary)
    key, value = unpatched.cat([past[0], key], -2), unpatched.cat([past[1], value], -2)
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    return attention(query, key, value, attn_mask=attn_mask, **options), key, value


def _is_placeholder(past: Tensor, new: Tensor) -> bool:
    """`torch.cat` skips `torch.tensor([])`, which caches start from."""
    return past.dim() == 1 and not len(past) and past.dtype is new.dtype and past.device == new.device


def _run_attention(*operands: Any, mask: Tensor | None, options: tuple[Any, ...]) -> list[Tensor] | None:
    """Our results have the strides of torch's flash kernel, so they will do only where torch would choose that."""
    is_enabled = torch.backends.cuda.flash_sdp_enabled()  # For the CPU too, despite its name.
    if not is_enabled or (mask is not None and mask.requires_grad):
        return None
    return run(_plan_attention, *operands, mask, *options)


def _eager_rotary(x: Tensor, rotary: Rotary) -> Tensor:
    if rotary is None:
        return x
    cos, sin, half = rotary
    return x * cos + unpatched.cat((-x[..., half:], x[..., :half]), -1) * sin


def _strides_like(x: Operand, size: int) -> tuple[int, ...]:
    """The strides that torch gives a result that follows `x`: dense, with heads and positions in the same order."""
    require(len(x.shape) == 4 and x.stride[3] == 1 and x.shape[3] > 1)
    require(x.stride[1] != 1)  # One head can be channels-last.
    batch, heads, length, _ = x.shape
    order = (0, 1, 2) if _is_ordered(x, (0, 1, 2)) else (0, 2, 1)
    require(_is_ordered(x, order))
    if x.stride[1] < x.stride[2] or order[1] == 2:
        return length * heads * size, size, heads * size, 1
    return dense_strides((batch, heads, length, size))


def _is_ordered(x: Operand, order: tuple[int, ...]) -> bool:
    strides = [*(x.stride[dim] for dim in order if x.shape[dim] > 1), 1]
    return all(outer > inner for outer, inner in zip(strides, strides[1:], strict=False))


def _plan_rotary(plan: Plan, x: Operand, rotary: Tables) -> None:
    _add_rotation(plan, x, rotary, plan.result(x.dtype, x.shape, _strides_like(x, x.shape[-1])))


def _add_rotation(plan: Plan, x: Operand, rotary: Tables, out: Operand) -> None:
    cos, sin, half = rotary[0].expand(x.shape), rotary[1].expand(x.shape), rotary[2]
    require(x.shape[3] == 2 * half and all(table.dtype is x.dtype and table.stride[3] == 1 for table in (cos, sin)))
    plan.add(rotate, x, cos, sin, out, work=2 * math.prod(x.shape), waits=False)


def rotate(x: Array, cos: Array, sin: Array, out: Array) -> None:
    half = x.shape[3] // 2
    for place in shared_loop(*x.shape[:3]):
        for feature, count in spans(half):
            low, high = ((x.at(*place) + feature + start).load(count) for start in (0, half))
            for start, own, other in ((feature, low, -high), (feature + half, high, low)):
                cosine, sine = ((table.at(*place) + start).load(count) for table in (cos, sin))
                total = rounded(own * cosine, x.dtype) + rounded(other * sine, x.dtype)
                (out.at(*place) + start).store(total, count)


def _segments(plan: Plan, past: tuple[Operand | None, Operand | None], key: Operand, value: Operand) -> list[Segment]:
    """The old and the new keys and values, each with its place in the two caches that the call returns."""
    pages.expect_growing_results()
    batch, heads, length, size = key.shape
    before = past[0].shape[2] if past[0] and len(past[0].shape) == 4 else 0
    keys, values = (plan.result(key.dtype, (batch, heads, before + length, size)) for _ in past)
    new = Segment(key, value, (keys.narrow(2, before, length), values.narrow(2, before, length)))
    if not (past[0] and past[1]):
        return [new]
    shape = batch, heads, before, size
    require(all(old and old.shape == shape and old.dtype is key.dtype and old.is_dense() for old in past))
    return [Segment(past[0], past[1], (keys.narrow(2, 0, before), values.narrow(2, 0, before))), new]


def _rotated(plan: Plan, x: Operand, rotary: Tables | None) -> Operand:
    if rotary is None:
        return x
    out = plan.temporary(x.dtype, *x.shape)
    _add_rotation(plan, x, rotary, out)
    return out


def _plan_attention(
    plan: Plan,
    query: Operand,
    key: Operand,
    value: Operand,
    past: tuple[Operand | None, Operand | None] | None,
    rotary: Tables | None,
    mask: Operand | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> None:
    require(all(len(x.shape) == 4 and x.stride[3] == 1 and x.dtype is query.dtype for x in (query, key, value)))
    batch, heads, _, size = query.shape
    require(key.shape == value.shape and (key.shape[0], key.shape[3]) == (batch, size))
    require(heads % key.shape[1] == 0 if enable_gqa else heads == key.shape[1])
    out = plan.result(query.dtype, query.shape, _strides_like(query, size))
    query, key = _rotated(plan, query, rotary), _rotated(plan, key, rotary)
    segments = _segments(plan, past, key, value) if past else [Segment(key, value, None)]
    length = sum(segment.key.shape[2] for segment in segments)
    if mask:
        require(not is_causal and mask.dtype in (torch.bool, query.dtype) and len(mask.shape) in (2, 4))
        mask = mask.expand((*query.shape[:3], length))
        require(mask.stride[3] == 1 or length == 1)
    scale = size**-0.5 if scale is None else float(scale)
    # Torch scales a causal mask too, and multiplies the values that no query sees by zero. Either can give NaN.
    require(scale >= torch.finfo(torch.float32).tiny)
    require(not is_causal or (len(segments) == 1 and length <= query.shape[2]))
    operands = Attention(query, key, value, mask, out, scale, bool(is_causal))
    if query.shape[2] <= _FEW_QUERIES:
        add_few_queries(plan, operands, segments)
        return
    for segment in segments:
        for source, copy in zip(segment[:2], segment.copies or (), strict=False):
            add_copy(plan, source, copy, waits=source is key and rotary is not None)
    if len(segments) > 1:
        keys, values = (copy.narrow(2, 0, length) for copy in segments[0].copies or ())
        operands = operands._replace(key=keys, value=values)
    add_many_queries(plan, operands)
