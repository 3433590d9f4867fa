"""Skips the rows that nothing reads, as when only the last token's logits or the first token's features are used."""

from __future__ import annotations

import dataclasses

from tracer.backends.kernels.linear import feed_forward, linear
from tracer.backends.kernels.norms import layer_norm, rms_norm
from tracer.backends.passes import patterns
from tracer.backends.passes.dataflow import info_of, is_fixed
from tracer.backends.passes.rewriter import Rewriter
from tracer.trace import operators
from tracer.trace.ir import Call, Value, map_values


def skip_unread_rows(flow: Rewriter) -> None:
    """Moves `[:, rows]` ahead of the kernels that treat each row by itself."""
    for call in flow.calls():
        if patterns.name_of(call) == "__getitem__" and _picks_rows(call) and _strides_cannot_tell(call, flow):
            while (maker := flow.source(call.args[0], call)) and _is_by_rows(maker):
                if not flow.is_ready(call.inputs()[1:], maker):
                    break
                call = _swap(maker, call, flow)


def _picks_rows(call: Call) -> bool:
    before, after, index = info_of(call.args[0]), info_of(call.result), call.args[1]
    if not (before and after and len(before.shape) == 3 and type(index) is tuple and len(index) in (2, 3)):
        return False
    if any(value.number is None for value in call.inputs()[1:]) or (is_fixed(call.args[0]) and before.shape[1] == 1):
        return False
    return type(index[1]) in (int, slice, Value) and all(part == slice(None) for part in (index[0], *index[2:]))


def _strides_cannot_tell(call: Call, flow: Rewriter) -> bool:
    result = call.outputs()[0]
    readers = flow.readers[result]
    are_fresh = (type(reader) is Call and reader in flow.pure and operators.is_fresh(reader) for reader in readers)
    names = (operators.name_of(reader) for reader in readers if type(reader) is Call)
    follows_layout = any(name.startswith("as_strided") or name.endswith("scatter") for name in names)
    return result not in flow.outputs and all(are_fresh) and not follows_layout


def _is_by_rows(call: Call) -> bool:
    if call.target not in (linear, feed_forward, layer_norm, rms_norm) or call.kwargs.keys() & {"view", "merge_heads"}:
        return False
    return all(call.kwargs.get(keyword, call.args[0]) is call.args[0] for keyword in ("add", "add_to"))


def _swap(kernel: Call, pick: Call, flow: Rewriter) -> Call:
    x, result = kernel.args[0], pick.outputs()[0]
    assert result.tensor
    shape, stride = (*result.tensor.shape[:-1], x.tensor.shape[-1]), x.tensor.stride
    stride = stride if len(shape) == 3 else stride[::2]
    rows = Value(x.hint, result.tensor._replace(shape=shape, stride=stride, size_names=()))
    args, kwargs = map_values(lambda value: rows if value is x else value, (kernel.args, kernel.kwargs))
    first = flow.replace([kernel], dataclasses.replace(pick, args=(x, pick.args[1]), result=rows), kernel)
    flow.replace([pick], dataclasses.replace(kernel, args=args, kwargs=kwargs, result=result), pick)
    return first
