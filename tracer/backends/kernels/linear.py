"""Linear layers as traces call them: alone, side by side on one input, or as a feed-forward block.

They share these keywords:

    rms_norm=(weight, eps), layer_norm=(weight, bias, eps)    normalise the input first
    transposed=True                                           weights are [inputs, outputs], as `addmm` takes them
    add=other, add_to=other                                   give `result + other` or `other + result`
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracer.backends.kernels import norms
from tracer.backends.kernels.copies import add_copy
from tracer.backends.kernels.formulas import activate
from tracer.backends.kernels.products import Finish, add_product
from tracer.backends.native.operand import Operand, dense_strides, require
from tracer.backends.native.plan import Plan, run
from tracer.torch_private import unpatched
from tracer.trace import operators

type Layer = Tensor | tuple[Tensor, Tensor]  # A weight, or a weight and a bias.
type RmsNorm = tuple[Tensor | None, float] | None
type LayerNorm = tuple[Tensor, Tensor | None, float] | None
# The same, as a planner sees them.
type PlannedLayer = Operand | tuple[Operand, Operand]
type PlannedNorm = tuple[Any, ...] | None

_ROWS_PER_THREAD = 256  # That go through a feed-forward block at a time, so that its hidden values stay in the cache.


@operators.kernel
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    merge_heads: tuple[int, ...] | None = None,
    rms_norm: RmsNorm = None,
    layer_norm: LayerNorm = None,
    transposed: bool = False,
    scale: Tensor | None = None,
    view: tuple[int, ...] | None = None,
    activation: str | None = None,
    add: Tensor | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """`activation(F.linear(x, weight, bias).view(view)) + add`, after `x.transpose(1, 2).reshape(merge_heads)`.

    A weight of int8 is cast to the dtype of `x`, and `scale` multiplies its product.
    """
    other = add_to if add is None else add
    if results := run(
        _plan_linear, x, weight, bias, merge_heads, rms_norm, layer_norm, transposed, scale, view, activation, other
    ):
        return results[0]
    x = x if merge_heads is None else x.transpose(1, 2).reshape(merge_heads)
    result = eager_product(_eager_norm(x, rms_norm, layer_norm), weight, bias, transposed)
    result = result if scale is None else result * scale
    return _eager_sum(activate(result if view is None else result.view(view), activation), add, add_to)


@operators.kernel
def linears(
    x: Tensor,
    *layers: Layer,
    rms_norm: RmsNorm = None,
    layer_norm: LayerNorm = None,
    transposed: bool = False,
    heads: tuple[int, ...] | None = None,
) -> Sequence[Tensor]:
    """Each layer's result for `x`. With `heads`, each is `result.view(heads).transpose(1, 2)`."""
    if results := run(_plan_linears, x, layers, rms_norm, layer_norm, transposed, heads):
        return results
    x = _eager_norm(x, rms_norm, layer_norm)
    products = (eager_product(x, *_split_layer(layer), transposed) for layer in layers)
    return [result if heads is None else result.view(heads).transpose(1, 2) for result in products]


@operators.kernel
def feed_forward(
    x: Tensor,
    *,
    up: Layer,
    down: Layer,
    activation: str,
    gate: Layer | None = None,
    rms_norm: RmsNorm = None,
    layer_norm: LayerNorm = None,
    transposed: bool = False,
    add: Tensor | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """`down(activation(up(x))) + add`, or with a gate, `down(activation(gate(x)) * up(x)) + add`."""
    other = add_to if add is None else add
    if results := run(_plan_feed_forward, x, gate, up, down, rms_norm, layer_norm, transposed, activation, other):
        return results[0]
    x = _eager_norm(x, rms_norm, layer_norm)
    hidden = activate(eager_product(x, *_split_layer(up if gate is None else gate), transposed), activation)
    if gate is not None:
        hidden = hidden * eager_product(x, *_split_layer(up), transposed)
    return _eager_sum(eager_product(hidden, *_split_layer(down), transposed), add, add_to)


def _split_layer(layer: Any) -> tuple[Any, Any]:
    return layer if type(layer) is tuple else (layer, None)


def _eager_norm(x: Tensor, rms_norm: RmsNorm, layer_norm: LayerNorm) -> Tensor:
    if rms_norm:
        return norms.eager_rms_norm(x, *rms_norm)
    return norms.eager_layer_norm(x, *layer_norm) if layer_norm else x


def eager_product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    weight = weight.to(x.dtype) if weight.dtype is torch.int8 else weight
    if not transposed:
        return unpatched.linear(x, weight, bias)
    if bias is None:
        return x @ weight
    return unpatched.addmm(bias, x, weight) if x.dim() == 2 else unpatched.linear(x, weight.t(), bias)


def _eager_sum(result: Tensor, add: Tensor | None, add_to: Tensor | None) -> Tensor:
    if add is not None:
        return result + add
    return result if add_to is None else add_to + result


def _normalised(plan: Plan, rows: Operand, rms_norm: PlannedNorm, layer_norm: PlannedNorm) -> Operand:
    if not (norm := layer_norm or rms_norm):
        return rows
    out = plan.temporary(rows.dtype, *rows.shape)
    norms.add_norm(plan, rows, norm[0], layer_norm[1] if layer_norm else None, out, bool(layer_norm), norm[-1])
    return out


def _oriented(layer: PlannedLayer, transposed: bool) -> tuple[Operand, Operand | None]:
    """A weight of [outputs, inputs], and a bias."""
    weight, bias = _split_layer(layer)
    require(len(weight.shape) == 2)
    return weight.permute(1, 0) if transposed else weight, bias


def _residual(other: Operand | None, out: Operand) -> Operand | None:
    require(other is None or (other.shape, other.dtype) == (out.shape, out.dtype))
    return other and other.as_rows()


def _viewed(shape: tuple[int, ...], view: tuple[int, ...] | None) -> tuple[int, ...]:
    """The shape that `view` gives a dense tensor."""
    if view is None:
        return shape
    require(all(type(size) is int and (size > 0 or size == -1) for size in view) and view.count(-1) <= 1)
    sizes = tuple(math.prod(shape) // -math.prod(view) if size == -1 else size for size in view)
    require(math.prod(sizes) == math.prod(shape))
    return sizes


def _plan_linear(
    plan: Plan,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    merge_heads: tuple[int, ...] | None,
    rms_norm: PlannedNorm,
    layer_norm: PlannedNorm,
    transposed: bool,
    scale: Operand | None,
    view: tuple[int, ...] | None,
    activation: str | None,
    other: Operand | None,
) -> None:
    if merge_heads:
        require(len(x.shape) == 4)
        x, shape = x.permute(0, 2, 1, 3), _viewed(x.shape, merge_heads)
        if not x.is_dense():
            x, scattered = plan.temporary(x.dtype, *x.shape), x
            add_copy(plan, scattered, x)
        x = x.with_layout(shape, dense_strides(shape))
    weight, _ = _oriented(weight, transposed)
    out = plan.result(x.dtype, _viewed((*x.shape[:-1], weight.shape[0]), view))
    require(out.shape[-1:] == weight.shape[:1])
    finish = Finish(bias, activation, plus=_residual(other, out), scale=scale)
    add_product(plan, _normalised(plan, x.as_rows(), rms_norm, layer_norm), weight, out.as_rows(), finish)


def _plan_linears(
    plan: Plan,
    x: Operand,
    layers: tuple[PlannedLayer, ...],
    rms_norm: PlannedNorm,
    layer_norm: PlannedNorm,
    transposed: bool,
    heads: tuple[int, ...] | None,
) -> None:
    rows = _normalised(plan, x.as_rows(), rms_norm, layer_norm)
    for place, layer in enumerate(layers):
        weight, bias = _oriented(layer, transposed)
        columns = weight.shape[0]
        shape = _viewed((*x.shape[:-1], columns), heads)
        if heads is None:
            out = plan.result(x.dtype, shape)
        else:
            batch, length, count, size = shape
            out = plan.result(x.dtype, (batch, count, length, size), (length * count * size, size, count * size, 1))
        matrix = out.with_layout((rows.shape[0], columns), (columns, 1))
        add_product(plan, rows, weight, matrix, Finish(bias), follows_sibling=place > 0)


def _plan_feed_forward(
    plan: Plan,
    x: Operand,
    gate: PlannedLayer | None,
    up: PlannedLayer,
    down: PlannedLayer,
    rms_norm: PlannedNorm,
    layer_norm: PlannedNorm,
    transposed: bool,
    activation: str,
    other: Operand | None,
) -> None:
    (first, first_bias), (last, last_bias) = _oriented(gate or up, transposed), _oriented(down, transposed)
    rows, result = x.as_rows(), plan.result(x.dtype, (*x.shape[:-1], last.shape[0]))
    out, residual = result.as_rows(), _residual(other, result)
    total, at_a_time = rows.shape[0], _ROWS_PER_THREAD * plan.most_threads
    starts = range(0, max(1, total - at_a_time // 2), at_a_time)  # A short last part would be slow.
    for start, stop in zip(starts, [*starts[1:], total], strict=True):
        with plan.reusing_temporaries():
            part = _normalised(plan, rows.narrow(0, start, stop - start), rms_norm, layer_norm)
            hidden = plan.temporary(x.dtype, stop - start, first.shape[0])
            add_product(plan, part, first, hidden, Finish(first_bias, activation))
            if gate:
                # Stages of equal sizes give each thread the same part of the result, so this one need not wait.
                second, second_bias = _oriented(up, transposed)
                require((second.shape, second.stride) == (first.shape, first.stride))
                add_product(plan, part, second, hidden, Finish(second_bias, times=hidden), follows_sibling=True)
            finish = Finish(last_bias, plus=residual and residual.narrow(0, start, stop - start))
            add_product(plan, hidden, last, out.narrow(0, start, stop - start), finish)
