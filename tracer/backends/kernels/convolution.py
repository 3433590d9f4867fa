"""Kernels for `F.conv2d` on channels-last float32 images, with a batch normalisation and a residual sum."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tracer import torch_private
from tracer.backends.contest import Kernel, tuned
from tracer.backends.kernels import common, linear, winograd
from tracer.trace import operators

Pair = tuple[int, int]
Normalisation = tuple[Tensor, Tensor, Tensor | None, Tensor | None, float]  # Mean, variance, weight, bias, epsilon.

_FEW_PIXELS = 256
_FEWEST_WINOGRAD_CHANNELS = 64


class Convolution(NamedTuple):
    """What is the same in all the calls that share a choice."""

    shape: tuple[int, ...]  # Of the weight.
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    adds_residual: bool = False


@functools.cache
def fastest_convolution(convolution: Convolution, threads: int) -> Kernel:
    """A function of `x`, the weight, the bias, the normalisation and the residual. The last three may be None."""
    outputs, inputs, height, width = convolution.shape
    name = f"conv{height}x{width}_{inputs * convolution.groups}x{outputs}"
    row_size = inputs * convolution.groups * convolution.stride[0] * convolution.stride[1]
    alone = tuned(name, convolution, row_size, threads, entrants)
    adding = tuned(f"{name}_add", convolution._replace(adds_residual=True), row_size, threads, entrants)

    def run(
        x: Tensor, weight: Tensor, bias: Tensor | None, norm: Normalisation | None, residual: Tensor | None
    ) -> Tensor:
        if norm:
            scale, bias = _scale_and_shift(bias, *norm)
            if x.numel() // row_size < 2 * inputs * height * width:  # The result is smaller than the weight.
                result = alone(x, weight, None)
                torch.addcmul(bias.view(-1, 1, 1), result, scale.view(-1, 1, 1), out=result)
                return result if residual is None else result.add_(residual)
            weight = weight * scale.view(-1, 1, 1, 1)
        return alone(x, weight, bias) if residual is None else adding(x, weight, bias, residual)

    return operators.kernel(common.named(name, run))


def _scale_and_shift(
    added: Tensor | None, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    scale = (variance + eps).rsqrt_()
    if weight is not None:
        scale *= weight
    offset = mean if added is None else mean - added
    return scale, -offset * scale if bias is None else torch.addcmul(bias, offset, scale, value=-1)


def entrants(convolution: Convolution, most_rows: int) -> list[Kernel]:
    """Eager's kernel, and the others that have a chance with this many pixels in the result."""
    shape, stride, padding, dilation, groups, adds_residual = convolution

    def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)

    def channels_first(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Converts the image rather than the weight."""
        return channels_last(conv2d(x.contiguous(), weight, bias))

    def patches(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """One row for each pixel of the result, in the order of the filters, which are then read where they lie."""
        padded = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
        windows = padded.unfold(2, shape[2], stride[0]).unfold(3, shape[3], stride[1]).permute(0, 2, 3, 1, 4, 5)
        return linear.swapped_onednn()(windows.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)

    def onednn_add(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
        fused = torch_private.onednn_operator("convolution", "binary")
        return fused(x, residual, weight, bias, padding, stride, dilation, groups, "add", None, None, [], None)

    kernels: list[Kernel] = [conv2d]
    if (shape[2:], padding, groups) == ((1, 1), (0, 0), 1):
        kernels += [_on_pixels(kernel, stride) for kernel in linear.pixel_kernels(most_rows)]
    elif most_rows <= _FEW_PIXELS:
        kernels += [channels_first, patches] if (dilation, groups) == ((1, 1), 1) else [channels_first]
    is_plain_3x3 = (shape[2:], stride, padding, dilation, groups) == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
    if is_plain_3x3 and min(shape[:2]) >= _FEWEST_WINOGRAD_CHANNELS:
        # Transforming the filters pays only with enough pixels for each channel.
        kernels += [_winograd(side, shape[1]) for side in (2, 4) if most_rows * 4 >= side * shape[1]]
    return [*map(common.then_add, kernels), onednn_add] if adds_residual else kernels


def _on_pixels(kernel: Kernel, stride: Pair) -> Kernel:
    def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)[:, :: stride[0], :: stride[1]].contiguous()
        return kernel(pixels, weight.flatten(1), bias).permute(0, 3, 1, 2)

    return common.named(kernel.__name__, pointwise)


def _winograd(side: int, channels: int) -> Kernel:
    """Its gain grows with the channels. With them in its name, a loss on few does not count against it on many."""
    return common.named(f"winograd_{side}x{side}_of_{channels}", functools.partial(winograd.convolve, side=side))


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def layout_of(shape: tuple[int, ...], stride: tuple[int, ...]) -> torch.memory_format:
    """The layout that eager's convolution takes over from an image or a weight with these sizes and strides."""
    extent = stride[1]
    for dim in (1, 3, 2, 0):
        if not extent or not shape[dim] or stride[dim] < extent or (dim == 0 and extent == stride[1]):
            return torch.contiguous_format
        extent = stride[dim] * shape[dim]
    return torch.channels_last
