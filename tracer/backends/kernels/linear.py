"""Kernels for `F.linear(x, weight, bias)`, with an activation or a residual sum."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tracer import torch_private
from tracer.backends.contest import Kernel, tuned
from tracer.backends.kernels import common, memory, one_row, products
from tracer.backends.kernels.products import Product
from tracer.trace import operators

_SLAB = 3072  # Columns of a wide weight that are computed at a time.
_WIDE = 5 * _SLAB
_FEWEST_ROWS = 4
_FEW_ROWS = 64
_SOME_ROWS = 256
_SMALLEST_WEIGHT = 1 << 15  # Below this many elements, one more call costs more than a better kernel saves.


class Linear(NamedTuple):
    """What is the same in all the calls that share a choice."""

    dtype: torch.dtype
    shape: tuple[int, ...]  # Of the weight, as is `stride`.
    stride: tuple[int, ...]
    rows_vary: bool = False
    activation: str = ""
    adds_residual: bool = False

    @property
    def is_row_major(self) -> bool:
        return self.stride[1] == 1

    @property
    def is_wide(self) -> bool:
        return self.is_row_major and self.shape[0] >= _WIDE

    def is_worth_tuning(self) -> bool:
        if self.dtype not in (torch.float32, *common.HALF_PRECISION) or len(self.shape) != 2:
            return False
        is_dense = self.stride in ((self.shape[1], 1), (1, self.shape[0]))
        return is_dense and min(self.shape) > 1 and math.prod(self.shape) >= _SMALLEST_WEIGHT


def fastest_linear(linear: Linear) -> Kernel:
    """A function of `x`, the weight, the bias or None, and the residual if there is one."""
    columns, depth = linear.shape
    name = "_".join(filter(None, ["linear", f"{depth}x{columns}", linear.activation, "add" * linear.adds_residual]))
    if linear.is_wide:
        return operators.kernel(_finishing(common.named(name, _by_slabs(linear)), linear))
    return tuned(name, linear, depth, torch.get_num_threads(), entrants)


@functools.cache
def fastest_linear_with_any_sum(linear: Linear, threads: int, residual_first: bool) -> Kernel:
    """For sizes that vary: the sum is fused on the calls where it neither broadcasts nor sets another layout."""
    alone, adding = fastest_linear(linear), fastest_linear(linear._replace(adds_residual=True))
    columns = linear.shape[0]

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
        if residual.shape == (*x.shape[:-1], columns) and residual.is_contiguous():
            return adding(x, weight, bias, residual)
        return residual + alone(x, weight, bias) if residual_first else alone(x, weight, bias) + residual

    return operators.kernel(common.named(adding.__name__, run))


def entrants(linear: Linear, most_rows: int) -> list[Kernel]:
    """Eager's kernel, and the others that have a chance with this many rows."""
    kernels: list[Kernel] = [F.linear]
    if most_rows == 1 and linear.dtype is torch.float32:
        kernels += one_row.kernels(linear.shape, linear.stride)
    else:
        kernels += map(_assembling, _products(linear, most_rows))
    kernels = [_finishing(kernel, linear) for kernel in kernels]
    if torch_private.onednn_computes(linear.dtype):
        kernels.append(_onednn_adding() if linear.adds_residual else _onednn_activating(linear.activation))
    return kernels


def pixel_kernels(most_rows: int) -> list[Kernel]:
    """A short list for 1x1 convolutions, which have few calls of each shape to take turns on."""
    few_rows = (products.columns_by_thread, products.onednn_swapped) if most_rows <= _SOME_ROWS else ()
    return [F.linear, _onednn_activating(""), *map(_assembling, few_rows)]


def swapped_onednn() -> Kernel:
    return _assembling(products.onednn_swapped)


def _products(linear: Linear, most_rows: int) -> list[Product]:
    found: list[Product]
    if linear.dtype in common.HALF_PRECISION:
        found = [products.in_float32, products.swapped]
    else:
        found = [products.column_blocks, products.columns_by_thread]
        if linear.is_row_major and 1 < most_rows <= _SOME_ROWS:
            found.append(products.swapped)
        if linear.is_row_major and most_rows <= _FEWEST_ROWS and not linear.shape[0] % products.RUNS:
            found.append(products.interleaved)
        if not linear.is_row_major and most_rows <= _FEW_ROWS:
            found.append(products.depth_blocks)
    if torch_private.onednn_computes(linear.dtype) and linear.is_row_major and _FEWEST_ROWS < most_rows <= _SOME_ROWS:
        found.append(products.onednn_swapped)
        if not linear.rows_vary:  # It generates code for each number of rows.
            found.append(products.onednn_swapped_convolution)
    return found


def _finishing(kernel: Kernel, linear: Linear) -> Kernel:
    return common.then_add(kernel) if linear.adds_residual else common.then_activate(kernel, linear.activation)


@functools.cache
def _assembling(product: Product) -> Kernel:
    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        *leading, depth = x.shape
        columns = product(x.reshape(-1, depth).contiguous(), weight)
        return _store(columns, bias, x.new_empty(*leading, weight.shape[0]))

    return common.named(product.__name__, kernel)


def _store(columns: Tensor, bias: Tensor | None, result: Tensor) -> Tensor:
    """Gather what a product gave into `result`, adding the bias on the way."""
    shape = columns.shape
    if bias is None:
        result.view(shape).copy_(columns)
    else:
        torch.add(columns, bias if len(shape) == 2 else bias.view(shape[1], shape[2]), out=result.view(shape))
    return result


def _by_slabs(linear: Linear) -> Kernel:
    """For a vocabulary's worth of columns. Slabs bound the scratch memory, and each is a turn in the contest."""
    columns, depth = linear.shape
    plain, threads = linear._replace(activation="", adds_residual=False), torch.get_num_threads()

    @functools.cache
    def fastest_for(width: int) -> Kernel:
        return tuned(f"slab_{depth}x{width}", plain._replace(shape=(width, depth)), depth, threads, slab_entrants)

    def by_slabs(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        *leading, _ = x.shape
        result = memory.new_result(x, *leading, columns)
        matrix, target = x.flatten(0, -2).contiguous(), result.view(-1, columns)
        start = 0
        for width in _slab_widths(columns, _WIDE if len(matrix) == 1 and x.dtype is torch.float32 else _SLAB):
            part = slice(start, start := start + width)
            fastest_for(width)(matrix, weight[part], None if bias is None else bias[part], target[:, part])
        return result

    return by_slabs


def _slab_widths(columns: int, widest: int) -> list[int]:
    """All but the last few columns are in slabs that can be cut into equal blocks."""
    count, rest = divmod(columns, widest)
    odd = rest % (2 * products.BLOCK)
    return [width for width in (*[widest] * count, rest - odd, odd) if width]


def slab_entrants(linear: Linear, most_rows: int) -> list[Kernel]:
    """Kernels that take one more argument, which they fill."""
    found = _products(linear, most_rows) + [products.onednn] * torch_private.onednn_computes(linear.dtype)
    return [_linear_into, *map(_storing, found if linear.is_worth_tuning() else ())]


def _linear_into(x: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor) -> Tensor:
    return torch.mm(x, weight.t(), out=result) if bias is None else torch.addmm(bias, x, weight.t(), out=result)


def _storing(product: Product) -> Kernel:
    return common.named(product.__name__, lambda x, weight, bias, result: _store(product(x, weight), bias, result))


def _onednn_activating(activation: str) -> Kernel:
    fused = common.ACTIVATIONS[activation].onednn if activation else None
    linear, arguments = torch_private.onednn_operator("linear"), fused or common.NO_ONEDNN_ACTIVATION

    def onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, weight, bias, *arguments)

    return onednn if fused else common.then_activate(onednn, activation)


def _onednn_adding() -> Kernel:
    linear = torch_private.onednn_operator("linear", "binary")

    def onednn(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
        return linear(x, residual, weight, bias, "add")

    return onednn
