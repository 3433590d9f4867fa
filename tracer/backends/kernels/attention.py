"""Attention as traces call it, with the rotary embedding and the append to a key/value cache that come before it.

`rotary=(cos, sin, half)` gives queries and keys `x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from tracer.backends.kernels import softmax, tiles
from tracer.backends.kernels.copies import add_copy
from tracer.backends.native.language import spans
from tracer.backends.native.memory import Array, rounded
from tracer.backends.native.operand import Operand, dense_strides, require
from tracer.backends.native.plan import Plan, run
from tracer.backends.native.threads import shared_loop
from tracer.trace import operators

Rotary: TypeAlias = tuple[Tensor, Tensor, int] | None
Tables: TypeAlias = tuple[Operand, Operand, int]  # The same, as a planner sees it.

_FEW_QUERIES = 4
_MOST_KEYS = 8192  # For many queries. The scores of more would not stay in the cache, and torch's kernel is faster.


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
    if results := _run_attention(query, key, value, None, rotary, attn_mask, is_causal, scale, enable_gqa):
        return results[0]
    query, key = _eager_rotary(query, rotary), _eager_rotary(key, rotary)
    return F.scaled_dot_product_attention(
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
    results = _run_attention(query, key, value, past, rotary, attn_mask, is_causal, scale, enable_gqa)
    if not results and _is_placeholder(past[0], key) and _is_placeholder(past[1], value):
        results = _run_attention(query, key, value, (None, None), rotary, attn_mask, is_causal, scale, enable_gqa)
    if results:
        return results
    query, key = _eager_rotary(query, rotary), _eager_rotary(key, rotary)
    key, value = torch.cat([past[0], key], -2), torch.cat([past[1], value], -2)
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    return attention(query, key, value, attn_mask=attn_mask, **options), key, value


def _is_placeholder(past: Tensor, new: Tensor) -> bool:
    """`torch.cat` skips `torch.tensor([])`, which caches start from."""
    return past.dim() == 1 and not len(past) and past.dtype is new.dtype and past.device == new.device


def _run_attention(*arguments: Any) -> list[Tensor] | None:
    """Our results have the strides of torch's flash kernel. The switch is for the CPU too, despite its name."""
    return run(_plan_attention, *arguments) if torch.backends.cuda.flash_sdp_enabled() else None


def _eager_rotary(x: Tensor, rotary: Rotary) -> Tensor:
    if rotary is None:
        return x
    cos, sin, half = rotary
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def _strides_like(x: Operand, size: int) -> tuple[int, ...]:
    """The strides that torch gives a result that follows `x`: dense, with heads and positions in the same order."""
    require(len(x.shape) == 4 and x.stride[3] == 1 and x.shape[3] > 1)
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


def _start_cache(plan: Plan, past: Operand | None, new: Operand) -> tuple[Operand, Operand]:
    """A new cache that `past` is copied to, and the part of it that is left for `new`."""
    batch, heads, length, size = new.shape
    before = past.shape[2] if past and len(past.shape) == 4 else 0
    cache = plan.result(new.dtype, (batch, heads, before + length, size))
    if past:
        require(past.shape == (batch, heads, before, size) and past.dtype is new.dtype and past.is_dense())
        flat = (part.with_layout((batch, heads, 1, before * size), part.stride) for part in (past, cache))
        add_copy(plan, *flat)
    return cache, cache.narrow(2, before, length)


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
    if past:
        keys, new_keys = _start_cache(plan, past[0], key)
        values, new_values = _start_cache(plan, past[1], value)
        require(keys.shape == values.shape)
        add_copy(plan, value, new_values)
    else:
        keys, values = key if rotary is None else plan.temporary(key.dtype, *key.shape), value
        new_keys = keys
    if rotary:
        _add_rotation(plan, key, rotary, new_keys)
        query, unrotated = plan.temporary(query.dtype, *query.shape), query
        _add_rotation(plan, unrotated, rotary, query)
    elif past:
        add_copy(plan, key, new_keys)
    if mask:
        require(not is_causal and mask.dtype in (torch.bool, query.dtype) and len(mask.shape) in (2, 4))
        mask = mask.expand((*query.shape[:3], keys.shape[2]))
        require(mask.stride[3] == 1 or mask.shape[3] == 1)
    scale = size**-0.5 if scale is None else float(scale)
    # Torch scales a causal mask too, and multiplies the values that no query sees by zero. Either can give NaN.
    require(scale >= torch.finfo(torch.float32).tiny and not (is_causal and keys.shape[2] > query.shape[2]))
    _add_attention(plan, softmax.Attention(query, keys, values, mask, out, scale, bool(is_causal)))


def _add_attention(plan: Plan, operands: softmax.Attention) -> None:
    query, key, lanes = operands.query, operands.key, plan.processor.lanes
    work, room = math.prod(query.shape) * (key.shape[2] + lanes), key.shape[2] + lanes
    if query.shape[2] <= _FEW_QUERIES:
        plan.add(softmax.few_queries, operands, plan.per_thread(room), work=work)
        return
    require(key.shape[2] <= _MOST_KEYS and not plan.processor.has_matrix_unit(query.dtype))
    is_even = not any(number % 2 for number in (query.shape[3], query.stride[2], key.stride[2]))
    width = tiles.panel_width(plan.processor)
    panels = plan.per_thread((query.shape[3] + lanes) * width), plan.per_thread(room * width)
    in_pairs = is_even and plan.processor.multiplies_pairs(query.dtype)
    plan.add(softmax.many_queries, operands, *panels, in_pairs, work=work)
