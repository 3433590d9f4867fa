"""3x3 convolutions with a half or a quarter of the multiplications, by Winograd's minimal filtering.

Tiles of the image and the filters are evaluated at a few points, multiplied there, and interpolated back. Each of
these is a matrix product. The filters are transformed on every call.
"""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from tracer.backends.kernels import memory

# By the side of an output tile. With these the error is within three times that of the direct sum.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_SCRATCH_ELEMENTS = 1 << 19  # Of the transformed images that are in the cache at a time.
_FEWEST_TILES = 96  # At a time, for the products to run at full speed.


@functools.cache
def _transforms(side: int) -> tuple[Tensor, ...]:
    """The matrices that transform an image tile, a filter, and their product."""

    def evaluation(terms: int) -> Tensor:
        at_infinity = [0] * (terms - 1) + [1]
        rows = [[point**power for power in range(terms)] for point in _POINTS[side]] + [at_infinity]
        return torch.tensor(rows, dtype=torch.float64, device="cpu")

    matrices = evaluation(side + 2).inverse().t(), evaluation(3), evaluation(side).t()
    return tuple(torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in matrices)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, side: int) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` in float32, channels last."""
    of_image, of_filter, of_product = _transforms(side)
    batch, channels, height, width = x.shape
    span, down, across = side + 2, -(-height // side), -(-width // side)
    filters = torch.mm(of_filter, weight.reshape(-1, 9).t()).view(span**2, len(weight), -1).mT
    result = memory.new_result(x, batch, down * side, across * side, len(weight))
    images_at_a_time = max(1, max(_FEWEST_TILES, _SCRATCH_ELEMENTS // (span**2 * channels)) // (down * across))
    for images, target in zip(x.permute(0, 2, 3, 1).split(images_at_a_time), result.split(images_at_a_time)):  # noqa: B905
        padded = F.pad(images, (0, 0, 1, across * side + 1 - width, 1, down * side + 1 - height)).contiguous()
        image, row, pixel, _ = padded.stride()
        grid = len(images), down, across
        tiles = padded.as_strided((span, span, *grid, channels), (row, pixel, image, side * row, side * pixel, 1))
        tiles = torch.mm(of_image, tiles.reshape(span**2, -1))
        tiles = torch.bmm(tiles.view(span**2, -1, channels), filters)
        tiles = torch.mm(of_product, tiles.view(span**2, -1)).view(side, side, *grid, -1).permute(2, 3, 0, 4, 1, 5)
        if bias is None:
            target.view(tiles.shape).copy_(tiles)
        else:
            torch.add(tiles, bias, out=target.view(tiles.shape))
    if not result.sum().isfinite():  # One infinity or NaN would have spread over its whole tile.
        return F.conv2d(x, weight, bias, padding=1)
    return result[:, :height, :width].contiguous().permute(0, 3, 1, 2)
