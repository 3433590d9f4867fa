"""Kernels for `F.linear` on a single float32 row, as in decoding. Their time goes into reading the weight.

A core reads memory fastest in a few long runs at once, and threads share a batch even where they would not share one
matrix-vector product.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tracer.backends.contest import Kernel
from tracer.backends.kernels import products

_RUNS_IN_A_BAG = 8


def kernels(shape: tuple[int, ...], stride: tuple[int, ...]) -> list[Kernel]:
    """Those that suit a dense weight with these sizes and strides."""
    columns, depth = shape
    if stride[1] != 1:
        return [_by_depth(columns, depth), _as_bags(columns, depth)]
    found = [_by_columns(columns, depth)]
    return found if columns % products.RUNS else [*found, _interleaved(columns, depth)]


def _shaped(row: Tensor, x: Tensor, depth: int, bias: Tensor | None) -> Tensor:
    *leading, found = x.shape
    if found != depth:
        raise RuntimeError(f"rows of {found} elements cannot be multiplied with a weight that takes {depth}")
    result = row.resize_(*leading, row.numel())  # Unlike `view`, it leaves no base.
    return result if bias is None else result.add_(bias)


def _by_columns(columns: int, depth: int) -> Kernel:
    threads = torch.get_num_threads()
    count = products.block_count(columns, max(1, columns // threads), threads)

    def one_row_by_columns(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        blocks = torch.bmm(weight.view(count, -1, depth), x.reshape(1, depth).expand(count, 1, -1).mT)
        return _shaped(blocks, x, depth, bias)

    return one_row_by_columns


def _interleaved(columns: int, depth: int) -> Kernel:
    sizes, strides = products.interleaved_layout(columns, depth)

    def one_row_interleaved(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        row = x if x.ndim <= 3 else x.flatten(0, -2)
        blocks = torch.bmm(row.expand(sizes[0], 1, -1), weight.as_strided(sizes, strides))
        return _shaped(blocks.permute(1, 2, 0).contiguous(), x, depth, bias)

    return one_row_interleaved


def _by_depth(columns: int, depth: int) -> Kernel:
    threads = torch.get_num_threads()
    count = products.block_count(depth, max(1, depth // threads), threads)

    def one_row_by_depth(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        blocks = weight.as_strided((count, depth // count, columns), (depth // count * columns, columns, 1))
        return _shaped(torch.bmm(x.reshape(count, 1, -1), blocks).sum(0), x, depth, bias)

    return one_row_by_depth


def _as_bags(columns: int, depth: int) -> Kernel:
    """A weighted sum of the stored rows is what an embedding bag computes. Each thread gets one bag."""
    count = min(torch.get_num_threads(), depth)
    run_length = -(-depth // (count * _RUNS_IN_A_BAG))
    places = torch.arange(count * _RUNS_IN_A_BAG * run_length, device="cpu").view(count, _RUNS_IN_A_BAG, -1).mT
    order = places[places < depth]
    starts = torch.arange(count, device="cpu").mul_(_RUNS_IN_A_BAG * run_length).clamp_(max=depth)

    def one_row_as_bags(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        sums = torch.embedding_bag(weight.detach().t(), order, starts, False, 0, False, x.take(order))[0]
        return _shaped(sums.sum(0), x, depth, bias)

    return one_row_as_bags
