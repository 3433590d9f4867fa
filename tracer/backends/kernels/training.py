"""Kernels for training. Torch's own calls build autograd's graph, and ours do the products and draws beneath it.

They are registered under a dispatch key that lies below autograd and that no tensor has. A thread turns the key on for
one forward call at a time, and again while autograd runs the node of a product that was made so.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from tracer import torch_private
from tracer.backends.kernels.draws import bernoulli_
from tracer.backends.kernels.linear import eager_product
from tracer.backends.kernels.products import Finish, add_product
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan, run
from tracer.trace import operators

FEWEST_MULTIPLICATIONS = 1 << 20  # With fewer, the calls of Python cost more than the kernel saves.
_PRODUCTS = "AddmmBackward0", "MmBackward0"
_AFTER_A_PRODUCT = "AddBackward0", "UnsafeViewBackward0", "ViewBackward0"  # What `F.linear` may add to the graph.


def tracer_kernels() -> contextlib.AbstractContextManager[None]:
    return torch_private.with_spare_key() if _KERNELS else contextlib.nullcontext()


@operators.kernel
def linear_with_gradients(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    if x.shape[:-1].numel() * weight.numel() < FEWEST_MULTIPLICATIONS or not _KERNELS:
        return eager_product(x, weight, bias, transposed)
    with tracer_kernels():
        result = eager_product(x, weight, bias, transposed)
    node = result.grad_fn
    while node and node.name() in _AFTER_A_PRODUCT:
        node = node.next_functions[0][0]
    if node and node.name() in _PRODUCTS:
        # If the node raises, autograd's engine restores the thread's keys.
        node.register_prehook(_turn_on)
        node.register_hook(_turn_off)
    return result


def _turn_on(gradients: object) -> None:
    torch_private.set_spare_key(True)


def _turn_off(results: object, gradients: object) -> None:
    torch_private.set_spare_key(False)


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor | None:
    if torch.are_deterministic_algorithms_enabled():
        return None
    results = run(_plan, left, right, bias)
    return results[0] if results else None


def _plan(plan: Plan, left: Operand, right: Operand, bias: Operand | None) -> None:
    require(len(left.shape) == len(right.shape) == 2 and left.dtype is right.dtype)
    add_product(plan, left, right.permute(1, 0), plan.result(left.dtype, (left.shape[0], right.shape[1])), Finish(bias))


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    return _product(left, right, None)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor | None:
    return None if factors else _product(left, right, bias)


_KERNELS = torch_private.register_under_spare_key(
    {torch.ops.aten.mm.default: _mm, torch.ops.aten.addmm.default: _addmm, torch.ops.aten.bernoulli_.float: bernoulli_}
)
