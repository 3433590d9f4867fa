"""Gives products with a weight to our kernels, with the normalisation before them and the activation or sum after."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from tracer.backends.kernels import norms
from tracer.backends.kernels.linear import feed_forward, linear, linears
from tracer.backends.kernels.training import has_faster_products, linear_with_gradients
from tracer.backends.passes import patterns
from tracer.backends.passes.dataflow import info_of, is_fixed, redirected, result_info
from tracer.backends.passes.patterns import REQUIRED
from tracer.backends.passes.rewriter import Rewriter
from tracer.trace.ir import Call, makes_a_node

SMALLEST_WEIGHT = 1 << 14  # Elements. Below it, a call is all overhead under any kernel.
_SIBLING_REACH = 64  # Steps. It keeps the search linear, and results from being made long before they are needed.


def fuse_linears(flow: Rewriter) -> None:
    serves_backward = not flow.trace.settings.get("saved_tensor_hooks")  # They would get other tensors than in eager.
    for call in flow.calls():
        if (product := as_linear(call)) and call in flow.pure and flow.suits_kernels(call):
            if not makes_a_node(call):
                _fuse_what_follows(_fuse_dequantisation(flow.replace([call], product, call), flow), flow)
            elif serves_backward and has_faster_products(result_info(call).dtype):
                flow.replace([call], dataclasses.replace(product, target=linear_with_gradients), call)
    for fuse in (_fuse_feed_forward, _fuse_siblings, _fuse_norm, _fuse_merging_of_heads):
        for call in flow.calls():
            if call.target in (linear, linears, feed_forward):
                fuse(call, flow)


def as_linear(call: Call) -> Call | None:
    """`call` as a call of `linear`, if it is a product with a large enough matrix."""
    name, options = patterns.name_of(call), {"transposed": True}
    if name == "linear":
        given, options = patterns.bind(call, input=REQUIRED, weight=REQUIRED, bias=None), {}
    elif name == "addmm" and not call.kwargs:
        given = patterns.bind(call, bias=REQUIRED, input=REQUIRED, weight=REQUIRED)
    elif name == "matmul" and not call.kwargs:
        given = patterns.bind(call, input=REQUIRED, weight=REQUIRED)
    else:
        return None
    if not given:
        return None
    x, weight, bias = given["input"], given["weight"], given.get("bias")
    rows, matrix, vector = info_of(x), info_of(weight), info_of(bias)
    if not (rows and matrix and rows.shape and len(matrix.shape) == 2 and math.prod(matrix.shape) >= SMALLEST_WEIGHT):
        return None
    if bias is not None and not (vector and len(vector.shape) == 1):
        return None
    return redirected(call, linear, *((x, weight) if bias is None else (x, weight, bias)), **options)


def _fuse_dequantisation(call: Call, flow: Rewriter) -> Call:
    """Takes in the cast and the scale of `(x @ int8_weight.to(x.dtype)) * scale`, so that no wide copy is made."""
    cast = flow.source(call.args[1], call)
    if not cast or patterns.name_of(cast) != "cast":
        return call
    stored = cast.args[0].tensor
    if stored.dtype is not torch.int8 or stored.device.type != "cpu":
        return call
    call = flow.extend(call, [cast], call, call.args[0], cast.args[0], *call.args[2:])
    product = flow.next_step(call)
    if not product or product.writes or patterns.name_of(product) != "mul" or len(call.args) > 2:
        return call
    scale = patterns.bind(product, input=REQUIRED, other=REQUIRED)
    if not scale or scale["input"] is not call.result or not (vector := info_of(scale["other"])):
        return call
    is_per_column = scale["other"] is not call.result and vector.shape == result_info(call).shape[-1:]
    return flow.extend(call, [product], product, scale=scale["other"]) if is_per_column else call


def _fuse_what_follows(call: Call, flow: Rewriter) -> None:
    call = _skip_flattening(call, flow)
    following = flow.next_step(call)
    if following and (view := patterns.view_shape(following)) and _keeps_last_size(following):
        after = flow.next_step(following)
        if after and (extra := _ending(after, following)):
            flow.extend(call, [following, after], after, view=view, **extra)
    elif following and (extra := _ending(following, call)):
        flow.extend(call, [following], following, **extra)


def _ending(call: Call, maker: Call) -> dict[str, Any]:
    """The keyword that makes `linear` do what `call` does to the result of `maker`."""
    if activation := patterns.activation_of(call):
        return {"activation": activation}
    keyword = patterns.sum_keyword(call, maker.outputs()[0])
    if "add_in_place" in keyword:  # At other sizes, it might refuse what `+` would broadcast.
        return {"add": keyword["add_in_place"]} if all(map(is_fixed, call.args)) else {}
    return keyword


def _keeps_last_size(view: Call) -> bool:
    before, after = info_of(view.args[0]), info_of(view.result)
    return bool(before and after and before.shape[-1:] == after.shape[-1:])


def _skip_flattening(call: Call, flow: Rewriter) -> Call:
    """`linear(x.view(-1, n), ...).view(*x.shape[:-1], m)` is `linear(x, ...)`."""
    before, after = flow.source(call.args[0], call), flow.next_step(call)
    if not (before and after and patterns.view_shape(before) and patterns.view_shape(after)):
        return call
    x, result = before.args[0], after.outputs()[0]
    if not (is_fixed(x) and is_fixed(result) and _keeps_last_size(before) and _keeps_last_size(after)):
        return call
    if x.tensor.shape[:-1] != result_info(after).shape[:-1] or not flow.is_private(result):
        return call
    return flow.extend(call, [before, after], after, x, *call.args[1:])


def _layer(call: Call) -> Any:
    return call.args[1] if len(call.args) == 2 else call.args[1:]


def _linear_with(call: Call | None, keywords: set[str], like: Call) -> Call | None:
    """`call`, if it is a `linear` with just these keywords, whose weight is stored as that of `like`."""
    if call is None or call.target is not linear or call.kwargs.get("transposed") != like.kwargs.get("transposed"):
        return None
    return call if call.kwargs.keys() - {"transposed"} == keywords else None


def _fuse_feed_forward(down: Call, flow: Rewriter) -> None:
    hidden = flow.source(down.args[0], down)
    if down.target is not linear or not hidden or not down.kwargs.keys() <= {"transposed", "add", "add_to"}:
        return
    if _linear_with(hidden, {"activation"}, down):
        parts, first, layers = [hidden], hidden, {"up": _layer(hidden)}
    elif patterns.name_of(hidden) == "mul" and len(hidden.args) == 2 and not hidden.kwargs:
        factors = [flow.source(factor, hidden) for factor in hidden.args]
        gates, ups = ([call for call in factors if _linear_with(call, keys, down)] for keys in ({"activation"}, set()))
        if not (gates and ups and gates[0] and ups[0] and gates[0].args[0] is ups[0].args[0]):
            return
        parts, first, layers = [gates[0], ups[0], hidden], gates[0], {"gate": _layer(gates[0]), "up": _layer(ups[0])}
    else:
        return
    options = {**layers, "activation": first.kwargs["activation"], "down": _layer(down), **down.kwargs}
    flow.replace([*parts, down], redirected(down, feed_forward, first.args[0], **options), down)


def _fuse_siblings(first: Call, flow: Rewriter) -> None:
    """The queries, keys and values of attention come from one input, and are then split into heads."""
    if not _linear_with(first, set(), first):
        return
    x, siblings = first.args[0], [first]
    place = flow.place[first]
    for call in flow.between(place + 1, place + _SIBLING_REACH):
        is_sibling = _linear_with(call, set(), first) and call.args[0] is x and flow.run_alike(first, call)
        if is_sibling and flow.is_ready(call.inputs(), first):
            siblings.append(call)
    splits = [_split_into_heads(call, flow, first) for call in siblings]
    shapes = [split and patterns.view_shape(split[0]) for split in splits]
    options, old, last = dict(first.kwargs), list(siblings), siblings
    if shapes[0] and shapes.count(shapes[0]) == len(shapes):
        options["heads"], last = shapes[0], [split[1] for split in splits]
        old += [call for split in splits for call in split]
    elif len(siblings) == 1:
        return
    new = redirected(first, linears, x, *map(_layer, siblings), **options)
    flow.replace(old, dataclasses.replace(new, result=tuple(call.outputs()[0] for call in last)), first)


def _split_into_heads(call: Call, flow: Rewriter, at: Call) -> list[Call]:
    """The calls in `call(...).view(batch, length, heads, size).transpose(1, 2)`."""
    view = flow.next_step(call)
    swap = view and len(patterns.view_shape(view) or ()) == 4 and flow.next_step(view)
    if not (view and swap and _swaps_heads(swap)):
        return []
    return [view, swap] if flow.is_private(swap.outputs()[0]) and flow.is_ready(view.inputs()[1:], at) else []


def _fuse_norm(call: Call, flow: Rewriter) -> None:
    norm = flow.source(call.args[0], call)
    if norm and norm.target in (norms.layer_norm, norms.rms_norm):
        options = {norm.target.__name__: norm.args[1:], **call.kwargs}
        flow.replace([norm, call], redirected(call, call.target, norm.args[0], *call.args[1:], **options), call)


def _fuse_merging_of_heads(call: Call, flow: Rewriter) -> None:
    """Takes in `x.transpose(1, 2).reshape(...)`, and any `contiguous()` around the reshape."""
    if call.target is not linear or call.kwargs.keys() & {"rms_norm", "layer_norm"}:
        return
    chain = [call]
    while (maker := flow.source(chain[-1].args[0], chain[-1])) and len(chain) < 5:
        if patterns.name_of(maker) not in ("contiguous", "reshape", "transpose", "view") or maker.kwargs:
            return
        chain.append(maker)
        if _swaps_heads(maker):
            break
    views = [view for view in chain[1:-1] if patterns.name_of(view) != "contiguous"]
    if not _swaps_heads(chain[-1]) or len(views) != 1:
        return
    can_fail = patterns.name_of(views[0]) == "view" and views[0] is chain[-2] and not is_fixed(views[0].result)
    shape = patterns.view_shape(views[0], ("view", "reshape"))
    if shape and not can_fail and len(chain[-1].args[0].tensor.shape) == 4:
        flow.extend(call, chain[1:], call, chain[-1].args[0], *call.args[1:], merge_heads=shape)


def _swaps_heads(call: Call) -> bool:
    return patterns.name_of(call) == "transpose" and call.args[1:] in ((1, 2), (2, 1))
