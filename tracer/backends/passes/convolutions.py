"""Gives convolutions to our kernel, with the batch normalisation, sum and activation that follow. Also max pooling."""

from __future__ import annotations

import math
from typing import Any

import torch.nn.functional as F

from tracer.backends.kernels.convolution import conv2d
from tracer.backends.kernels.pooling import max_pool2d
from tracer.backends.passes import patterns
from tracer.backends.passes.dataflow import redirected, result_info
from tracer.backends.passes.patterns import REQUIRED
from tracer.backends.passes.rewriter import Rewriter
from tracer.trace.ir import Call, Value

FEWEST_MULTIPLICATIONS = 1 << 18  # For one image.
FEWEST_CHANNELS = 32  # Of an image that is pooled.
_KERNELS = conv2d, max_pool2d
_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1}


def fuse_convolutions(flow: Rewriter) -> None:
    for call in flow.calls():
        rewrite = _convolution if call.target is F.conv2d else _pooling if call.target is F.max_pool2d else None
        if rewrite and call in flow.pure and flow.can_be_kernel(call) and (new := rewrite(call)):
            call = flow.replace([call], new, call)
            for keyword_for in (_batch_norm, _sum, _activation) if new.target is conv2d else ():
                if (following := flow.next_step(call)) and (keyword := keyword_for(following, call)):
                    call = flow.extend(call, [following], following, **keyword)
    for call in flow.calls():
        if call.target in _KERNELS and _stays_among_kernels(call.outputs()[0], flow):
            flow.extend(call, [], call, channels_last=True)


def _stays_among_kernels(image: Value, flow: Rewriter) -> bool:
    """Whether only these kernels read `image`, and as an image, so that its layout is theirs to choose."""
    return image not in flow.outputs and all(
        type(reader) is Call and reader.target in _KERNELS and image not in reader.args[1:]
        for reader in flow.readers[image]
    )


def _pair(given: Any) -> tuple[int, ...] | None:
    pair = tuple(given) if type(given) in (tuple, list) else (given, given)
    return pair if [*map(type, pair)] == [int, int] else None


def _geometry(given: dict[str, Any]) -> dict[str, Any]:
    """The keywords that differ from their defaults. One that is not a constant pair is None."""
    return {name: _pair(given[name]) for name, usual in _GEOMETRY.items() if _pair(given[name]) != (usual, usual)}


def _convolution(call: Call) -> Call | None:
    given = patterns.bind(call, input=REQUIRED, weight=REQUIRED, bias=None, **_GEOMETRY, groups=1)
    if not given or type(given["groups"]) is not int or None in (options := _geometry(given)).values():
        return None
    tensors = [given[name] for name in ("input", "weight", "bias") if given[name] is not None]
    work = math.prod(given["weight"].tensor.shape) * math.prod(result_info(call).shape[-2:])
    groups = {} if given["groups"] == 1 else {"groups": given["groups"]}
    return redirected(call, conv2d, *tensors, **options, **groups) if work >= FEWEST_MULTIPLICATIONS else None


def _pooling(call: Call) -> Call | None:
    usual = _GEOMETRY | {"stride": None, "ceil_mode": False, "return_indices": False}
    given = patterns.bind(call, input=REQUIRED, kernel_size=REQUIRED, **usual)
    if not given or given["ceil_mode"] is not False or not (size := _pair(given["kernel_size"])):
        return None
    options, x = _geometry(given | {"stride": given["stride"] or size}), given["input"]
    if None in options.values() or "dilation" in options or x.tensor.shape[-3] < FEWEST_CHANNELS:
        return None
    return redirected(call, max_pool2d, x, size, **options)


def _batch_norm(call: Call, maker: Call) -> dict[str, Any]:
    tensors = {"running_mean": REQUIRED, "running_var": REQUIRED, "weight": None, "bias": None}
    given = patterns.bind(call, input=REQUIRED, **tensors, training=False, momentum=0.1, eps=1e-5)
    if call.target is not F.batch_norm or not given or given["training"] is not False:
        return {}
    if given["input"] is not maker.result or given["running_mean"] is None or type(given["eps"]) is not float:
        return {}
    return {"batch_norm": tuple(given[name] for name in (*tensors, "eps"))}


def _sum(call: Call, maker: Call) -> dict[str, Any]:
    return patterns.sum_keyword(call, maker.outputs()[0])


def _activation(call: Call, maker: Call) -> dict[str, Any]:
    activation = patterns.activation_of(call)
    return {"activation": activation} if activation else {}
