"""Ways to compute `x @ weight.T` for two matrices. Each gives the columns with any strides, whole or in blocks.

A BLAS library first copies the weight into a packed layout, which for few rows costs more than the arithmetic, and it
may leave threads idle. These avoid one or the other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tracer import torch_private
from tracer.backends.kernels import common

Product = Callable[[Tensor, Tensor], Tensor]

BLOCK = 96  # Rows of a weight that stay in a core's cache while they are used.
RUNS = 4  # Of memory, that one core reads at a time.


@functools.lru_cache(maxsize=1024)
def block_count(size: int, wanted_block: int, threads: int) -> int:
    """Into how many equal blocks to cut `size`: if possible the same number for each thread, near the wanted size."""
    counts = [count for count in range(1, size // 16 + 1) if size % count == 0] or [1]
    return min(counts, key=lambda count: abs(math.log(size / count / wanted_block)) + 8 * (-count % threads) / count)


def block_layout(shape: tuple[int, ...], stride: tuple[int, ...], wanted_block: int) -> tuple[tuple[int, ...], ...]:
    """The sizes and strides of `weight.T` as a batch of matrices, each with some of the columns."""
    (columns, depth), (column_stride, depth_stride) = shape, stride
    count = block_count(columns, wanted_block, torch.get_num_threads())
    width = columns // count
    return (count, depth, width), (width * column_stride, depth_stride, column_stride)


def column_blocks(x: Tensor, weight: Tensor, wanted_block: int = BLOCK) -> Tensor:
    sizes, strides = block_layout(weight.shape, weight.stride(), wanted_block)
    return torch.bmm(x.expand(sizes[0], -1, -1), weight.as_strided(sizes, strides)).transpose(0, 1)


def columns_by_thread(x: Tensor, weight: Tensor) -> Tensor:
    return column_blocks(x, weight, max(1, weight.shape[0] // torch.get_num_threads()))


def interleaved_layout(columns: int, depth: int) -> tuple[tuple[int, ...], ...]:
    """`weight.T` as a batch of narrow matrices. Each column continues in memory with that of the next matrix."""
    count = columns // RUNS
    return (count, depth, RUNS), (depth, 1, count * depth)


def interleaved(x: Tensor, weight: Tensor) -> Tensor:
    sizes, strides = interleaved_layout(*weight.shape)
    return torch.bmm(x.expand(sizes[0], -1, -1), weight.as_strided(sizes, strides)).permute(1, 2, 0)


def depth_blocks(x: Tensor, weight: Tensor) -> Tensor:
    """For a weight stored by input feature: each block is one run of memory, and gives a partial sum."""
    count = block_count(weight.shape[1], BLOCK, torch.get_num_threads())
    return torch.bmm(x.unflatten(1, (count, -1)).transpose(0, 1), weight.t().unflatten(0, (count, -1))).sum(0)


def swapped(x: Tensor, weight: Tensor) -> Tensor:
    return _transposed(torch.mm(weight, x.t()))


def onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch_private.onednn_operator("linear")(x, weight, None, *common.NO_ONEDNN_ACTIVATION)


def onednn_swapped(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN packs what it takes for the weight, here the small `x`, and reads the other operand where it lies."""
    return _transposed(onednn(weight, x))


def onednn_swapped_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """The weight as a channels-last image one pixel wide, and the rows of `x` as 1x1 filters."""
    columns, depth = weight.shape
    image = weight.as_strided((1, depth, columns, 1), (columns * depth, 1, depth, depth))
    result = torch.mkldnn_convolution(image, x.view(*x.shape, 1, 1), None, (0, 0), (1, 1), (1, 1), 1)
    return _transposed(result.view(-1, columns).t())


def in_float32(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.float(), weight.float())


def _transposed(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    size = rows * columns
    if size < 1 << 15 or not matrix.is_contiguous():
        return matrix.t()
    # A shuffle of one channels-last pixel is a transposition, and the only one that torch does in vector registers.
    pixel = matrix.as_strided((1, size, 1, 1), (size, 1, size, size))
    return torch.channel_shuffle(pixel, rows).view(columns, rows)
