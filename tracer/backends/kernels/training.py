"""`F.linear` with the fastest kernels in both the forward and the backward pass."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from tracer import torch_private
from tracer.backends.contest import Kernel, tuned
from tracer.backends.kernels import common, memory, products
from tracer.backends.kernels.linear import Linear, fastest_linear
from tracer.trace import operators


@functools.cache
def differentiable_linear(linear: Linear, threads: int) -> Kernel:
    """A function of `x`, the weight, and the bias or None."""
    columns, depth = linear.shape
    forward = fastest_linear(linear)
    input_gradient = fastest_linear(linear._replace(shape=linear.shape[::-1], stride=linear.stride[::-1]))
    outer = fastest_outer_products(linear.dtype, linear.shape if linear.is_row_major else linear.shape[::-1])

    class TunedLinear(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            # Only what eager saves, or a later write to the other would be refused.
            for_x, for_weight, _ = ctx.needs_input_grad
            ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
            ctx.set_materialize_grads(False)
            result = forward(x, weight, bias)
            # Autograd refuses writes to a view that a custom function made.
            return result if torch_private.base_of(result) is result else result.detach()

        @staticmethod
        def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
            if gradient is None:
                return None, None, None
            x, weight = ctx.saved_tensors
            for_x, for_weight, for_bias = ctx.needs_input_grad
            is_plain = _is_plain_backward(gradient)
            rows = gradient.reshape(-1, columns)
            of_x = of_weight = None
            if for_x:
                of_x = input_gradient(gradient, weight.t(), None) if is_plain else gradient @ weight
            if for_weight:
                product, inputs = outer if is_plain else _outer_products, x.reshape(-1, depth)
                of_weight = product(rows, inputs) if linear.is_row_major else product(inputs, rows).t()
            return of_x, of_weight, rows.sum(0) if for_bias else None

    return operators.kernel(common.named(f"{forward.__name__}_with_gradients", lambda *args: TunedLinear.apply(*args)))


def fastest_outer_products(dtype: torch.dtype, shape: tuple[int, ...]) -> Kernel:
    """A function of two matrices for `left.T @ right`, the gradient of a weight that is stored with this shape."""
    name = f"weight_gradient_{shape[1]}x{shape[0]}"
    return tuned(name, (dtype, shape), shape[0], torch.get_num_threads(), gradient_entrants)


def _is_plain_backward(gradient: Tensor) -> bool:
    """Whether nothing differentiates, batches, casts or watches the backward pass itself."""
    return not (
        torch.is_grad_enabled()
        or type(gradient) is not Tensor
        or gradient.layout is not torch.strided
        or torch.is_autocast_enabled("cpu")
        or torch.are_deterministic_algorithms_enabled()
        or torch_private.is_batched_gradient(gradient)
        or torch_private.transforms_active()
        or torch_private.in_dual_level()
        or torch_private.dispatch_mode_count()
    )


def _outer_products(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left.t(), right)


def gradient_entrants(details: tuple[torch.dtype, tuple[int, ...]], most_rows: int) -> list[Kernel]:
    """Kernels for `left.T @ right`, with a contiguous result of the shape in `details`."""
    dtype, (height, width) = details
    count = products.block_count(height, max(1, height // torch.get_num_threads()), torch.get_num_threads())

    def whole(left: Tensor, right: Tensor) -> Tensor:
        return torch.mm(left.t(), right, out=memory.new_result(left, height, width))

    def rows_by_thread(left: Tensor, right: Tensor) -> Tensor:
        result, blocks = memory.new_result(left, height, width), left.t().unflatten(0, (count, -1))
        torch.bmm(blocks, right.expand(count, -1, -1), out=result.view(count, -1, width))
        return result

    def in_float32(left: Tensor, right: Tensor) -> Tensor:
        return _outer_products(left.float(), right.float()).to(dtype)

    def onednn(left: Tensor, right: Tensor) -> Tensor:
        return products.onednn(left.t(), right.contiguous().t())

    second = in_float32 if dtype in common.HALF_PRECISION else rows_by_thread
    return [whole, second, *[onednn] * torch_private.onednn_computes(dtype)]
