"""A linear layer whose forward and backward passes both run our products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tracer import torch_private
from tracer.backends.kernels import linear
from tracer.backends.kernels.products import Finish, add_product
from tracer.backends.native import bridge
from tracer.backends.native.operand import Operand
from tracer.backends.native.plan import Plan, run
from tracer.trace import operators

_PLAIN = {*bridge.TENSOR_TYPES, type(None)}


@operators.kernel
def linear_with_gradients(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    if torch_private.in_dual_level() or not {type(x), type(weight), type(bias)} <= _PLAIN:
        return linear.eager_product(x, weight, bias, transposed)
    if not x.is_contiguous():  # Eager saves a copy of it, or gives its gradient other strides.
        return linear.eager_product(x, weight, bias, transposed)
    # Eager saves views, which keep their memory when `.data` is replaced.
    return Linear.apply(
        x if x.dim() == 2 else x.view_as(x), weight if transposed else weight.view_as(weight), bias, transposed
    )


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        # Only what eager saves, or a later write to the other would be refused.
        for_x, for_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.set_materialize_grads(False)
        ctx.transposed, ctx.is_stored_by_rows = transposed, weight.stride(int(not transposed)) == 1
        result = linear.linear(x, weight, bias, transposed=transposed)
        # Autograd refuses writes to a view that a custom function made.
        return result if torch_private.base_of(result) is result else result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        multiply, rows = _multiply if _is_plain_backward(gradient) else torch.mm, _as_matrix(gradient)
        of_x = of_weight = None
        if for_x:
            of_x = multiply(rows, weight.t() if ctx.transposed else weight)
            of_x = of_x.view(*gradient.shape[:-1], of_x.shape[1])
        if for_weight:  # It is laid out as the weight is, as eager's is.
            inputs = _as_matrix(x)
            of_weight = multiply(rows.t(), inputs) if ctx.is_stored_by_rows else multiply(inputs.t(), rows).t()
            of_weight = of_weight.t() if ctx.transposed else of_weight
        return of_x, of_weight, rows.sum(0) if for_bias else None, None


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    results = run(_plan, left, right)
    return results[0] if results else torch.mm(left, right)


def _plan(plan: Plan, left: Operand, right: Operand) -> None:
    add_product(plan, left, right.permute(1, 0), plan.result(left.dtype, (left.shape[0], right.shape[1])), Finish())


def _is_plain_backward(gradient: Tensor) -> bool:
    """Whether nothing differentiates, batches, casts or watches the backward pass itself."""
    return not (
        torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or torch.are_deterministic_algorithms_enabled()
        or torch_private.is_batched_gradient(gradient)
        or torch_private.transforms_active()
        or torch_private.dispatch_mode_count()
    )
