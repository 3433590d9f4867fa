"""Linear layers as traces call them: alone, side by side on one input, or as a feed-forward block.

They share these keywords:

    rms_norm=(weight, eps), layer_norm=(weight, bias, eps)    normalise the input first
    transposed=True                                           weights are [inputs, outputs], as `addmm` takes them
    add=other, add_to=other                                   give `result + other` or `other + result`
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from tracer.backends.kernels import norms
from tracer.backends.kernels.formulas import activate
from tracer.backends.kernels.products import Finish, add_product
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan, run
from tracer.trace import operators

Layer: TypeAlias = Tensor | tuple[Tensor, Tensor]  # A weight, or a weight and a bias.
RmsNorm: TypeAlias = tuple[Tensor | None, float] | None
LayerNorm: TypeAlias = tuple[Tensor, Tensor | None, float] | None
NormOptions: TypeAlias = tuple[bool, float] | None  # Whether it subtracts the mean, and epsilon.

_ROWS_PER_THREAD = 256  # That go through a feed-forward block at a time, so that its hidden values stay in the cache.


@operators.kernel
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    rms_norm: RmsNorm = None,
    layer_norm: LayerNorm = None,
    transposed: bool = False,
    view: tuple[int, ...] | None = None,
    activation: str | None = None,
    add: Tensor | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """`activation(F.linear(x, weight, bias).view(view)) + add`."""
    scale, shift, norm = _split_norm(rms_norm, layer_norm)
    tensors = x, scale, shift, weight, bias, add_to if add is None else add
    if results := run(_plan_linear, tensors, norm, transposed, view, activation):
        return results[0]
    result = eager_product(_eager_norm(x, rms_norm, layer_norm), weight, bias, transposed)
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
    scale, shift, norm = _split_norm(rms_norm, layer_norm)
    tensors = [x, scale, shift]
    for layer in layers:
        tensors += _split_layer(layer)
    if results := run(_plan_linears, tensors, norm, transposed, heads):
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
    scale, shift, norm = _split_norm(rms_norm, layer_norm)
    tensors = x, scale, shift, *_split_layer(gate), *_split_layer(up), *_split_layer(down)
    if results := run(_plan_feed_forward, (*tensors, add_to if add is None else add), norm, transposed, activation):
        return results[0]
    x = _eager_norm(x, rms_norm, layer_norm)
    hidden = activate(eager_product(x, *_split_layer(up if gate is None else gate), transposed), activation)
    if gate is not None:
        hidden = hidden * eager_product(x, *_split_layer(up), transposed)
    return _eager_sum(eager_product(hidden, *_split_layer(down), transposed), add, add_to)


def _split_norm(rms_norm: RmsNorm, layer_norm: LayerNorm) -> tuple[Tensor | None, Tensor | None, NormOptions]:
    if rms_norm:
        return rms_norm[0], None, (False, rms_norm[1])
    return (layer_norm[0], layer_norm[1], (True, layer_norm[2])) if layer_norm else (None, None, None)


def _split_layer(layer: Layer | None) -> tuple[Any, Tensor | None]:
    return layer if type(layer) is tuple else (layer, None)


def _eager_norm(x: Tensor, rms_norm: RmsNorm, layer_norm: LayerNorm) -> Tensor:
    if rms_norm:
        return norms.eager_rms_norm(x, *rms_norm)
    return norms.eager_layer_norm(x, *layer_norm) if layer_norm else x


def eager_product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    if not transposed:
        return F.linear(x, weight, bias)
    if bias is None:
        return x @ weight
    return torch.addmm(bias, x, weight) if x.dim() == 2 else F.linear(x, weight.t(), bias)


def _eager_sum(result: Tensor, add: Tensor | None, add_to: Tensor | None) -> Tensor:
    if add is not None:
        return result + add
    return result if add_to is None else add_to + result


def _normalised(plan: Plan, rows: Operand, scale: Operand | None, shift: Operand | None, norm: NormOptions) -> Operand:
    if norm is None:
        return rows
    out = plan.temporary(rows.dtype, *rows.shape)
    norms.add_norm(plan, rows, scale, shift, out, *norm)
    return out


def _oriented(weight: Operand, transposed: bool) -> Operand:
    require(len(weight.shape) == 2)
    return weight.permute(1, 0) if transposed else weight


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
    operands: Sequence[Operand],
    norm: NormOptions,
    transposed: bool,
    view: tuple[int, ...] | None,
    activation: str | None,
) -> None:
    x, scale, shift, weight, bias, other = operands
    weight = _oriented(weight, transposed)
    out = plan.result(x.dtype, _viewed((*x.shape[:-1], weight.shape[0]), view))
    require(out.shape[-1:] == weight.shape[:1])
    finish = Finish(bias, activation, plus=_residual(other, out))
    add_product(plan, _normalised(plan, x.as_rows(), scale, shift, norm), weight, out.as_rows(), finish)


def _plan_linears(
    plan: Plan, operands: Sequence[Operand], norm: NormOptions, transposed: bool, heads: tuple[int, ...] | None
) -> None:
    x, scale, shift, *layers = operands
    rows = _normalised(plan, x.as_rows(), scale, shift, norm)
    for place in range(0, len(layers), 2):
        weight = _oriented(layers[place], transposed)
        columns = weight.shape[0]
        shape = _viewed((*x.shape[:-1], columns), heads)
        if heads is None:
            out = plan.result(x.dtype, shape)
        else:
            batch, length, count, size = shape
            out = plan.result(x.dtype, (batch, count, length, size), (length * count * size, size, count * size, 1))
        matrix = out.with_layout((rows.shape[0], columns), (columns, 1))
        add_product(plan, rows, weight, matrix, Finish(layers[place + 1]), waits=not place)


def _plan_feed_forward(
    plan: Plan, operands: Sequence[Operand], norm: NormOptions, transposed: bool, activation: str
) -> None:
    x, scale, shift, gate, gate_bias, up, up_bias, down, down_bias, other = operands
    up, down = _oriented(up, transposed), _oriented(down, transposed)
    result = plan.result(x.dtype, (*x.shape[:-1], down.shape[0]))
    rows, out, residual = x.as_rows(), result.as_rows(), _residual(other, result)
    total, at_a_time = rows.shape[0], _ROWS_PER_THREAD * plan.most_threads
    # A short last part would take the stage for few rows, whose sums round differently.
    starts = range(0, max(1, total - at_a_time // 2), at_a_time)
    for start, stop in zip(starts, [*starts[1:], total], strict=True):
        with plan.reusing_temporaries():
            part = _normalised(plan, rows.narrow(0, start, stop - start), scale, shift, norm)
            hidden = plan.temporary(x.dtype, stop - start, up.shape[0])
            if gate:
                require(gate.shape == operands[5].shape)
                add_product(plan, part, _oriented(gate, transposed), hidden, Finish(gate_bias, activation))
                # Stages of equal sizes give each thread the same part of the result, so this one need not wait.
                is_alike = gate.stride == operands[5].stride
                add_product(plan, part, up, hidden, Finish(up_bias, times=hidden), waits=not is_alike)
            else:
                add_product(plan, part, up, hidden, Finish(up_bias, activation))
            finish = Finish(down_bias, plus=residual and residual.narrow(0, start, stop - start))
            add_product(plan, hidden, down, out.narrow(0, start, stop - start), finish)
