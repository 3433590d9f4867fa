"""Gives attention to our kernel, with the rotary embedding and the append to the cache that come before it."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.nn.attention import SDPBackend

from tracer.backends.kernels.attention import attention, cached_attention, rotary_embedding
from tracer.backends.passes import patterns
from tracer.backends.passes.dataflow import info_of, redirected
from tracer.backends.passes.formulas import is_wide_head
from tracer.backends.passes.patterns import REQUIRED
from tracer.backends.passes.rewriter import Rewriter
from tracer.trace.ir import Call, Value

_OPTIONS = {"attn_mask": None, "dropout_p": 0, "is_causal": False, "scale": None, "enable_gqa": False}


def fuse_attention(flow: Rewriter) -> None:
    backends = flow.trace.settings.get("attention")
    if backends is not None and SDPBackend.FLASH_ATTENTION not in backends:  # Our results have its strides.
        return
    for call in flow.calls():
        if patterns.name_of(call) != "scaled_dot_product_attention" or call not in flow.pure or call.contexts:
            continue
        given = patterns.bind(call, query=REQUIRED, key=REQUIRED, value=REQUIRED, **_OPTIONS)
        if not given or given["dropout_p"] != 0 or not flow.can_be_kernel(call):
            continue
        operands = [given[name] for name in ("query", "key", "value")]
        if all(len(x.tensor.shape) == 4 and is_wide_head(x) for x in operands) and not info_of(given["scale"]):
            options = {name: given[name] for name, usual in _OPTIONS.items() if given[name] != usual}
            kernel = flow.replace([call], redirected(call, attention, *operands, **options), call)
            _fuse_rotary(_fuse_append(kernel, flow), flow)


def _appended(value: Value, reader: Call, flow: Rewriter) -> tuple[Call, Value, Value] | None:
    """If `value` is `torch.cat([past, new], -2)` and nothing needs it before `reader`: that call, past and new."""
    call = flow.maker.get(value)
    if not call or patterns.name_of(call) != "cat" or call not in flow.pure or not flow.run_alike(call, reader):
        return None
    given = patterns.bind(call, tensors=REQUIRED, dim=0)
    if not given or given["dim"] not in (2, -2) or type(given["tensors"]) is Value or len(given["tensors"]) != 2:
        return None
    past, new = given["tensors"]
    is_first = all(flow.place[other] >= flow.place[reader] for other in flow.readers[value])
    is_new = len(new.tensor.shape) == 4 and reader.inputs().count(value) == 1
    return (call, past, new) if is_first and is_new and flow.can_be_kernel(call) else None


def _fuse_append(call: Call, flow: Rewriter) -> Call:
    query, key, value = call.args
    keys, values = _appended(key, call, flow), _appended(value, call, flow)
    if not (keys and values):
        return call
    new = redirected(call, cached_attention, query, keys[2], values[2], past=(keys[1], values[1]), **call.kwargs)
    results: Any = call.result, key, value
    return flow.replace([keys[0], values[0], call], dataclasses.replace(new, result=results), call)


def _fuse_rotary(call: Call, flow: Rewriter) -> None:
    query, key = (flow.source(x, call) for x in call.args[:2])
    if query and key and query.target is key.target is rotary_embedding and query.args[1:] == key.args[1:]:
        flow.extend(call, [query, key], call, query.args[0], key.args[0], call.args[2], rotary=query.args[1:])
