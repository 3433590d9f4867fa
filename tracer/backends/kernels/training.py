"""Kernels for training. Torch's own calls build autograd's graph, and ours do the products and draws beneath it.

They are registered under a dispatch key that lies below autograd and that no tensor has. A thread turns the key on for
one forward call at a time, and again while autograd runs a node that such a call made.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracer import torch_private
from tracer.backends.kernels import batches
from tracer.backends.kernels.draws import bernoulli_
from tracer.backends.kernels.linear import eager_product
from tracer.backends.kernels.products import Finish, add_product
from tracer.backends.native import pages
from tracer.backends.native.operand import Operand, dense_strides, require
from tracer.backends.native.plan import Plan, run
from tracer.backends.native.processor import processor
from tracer.trace import operators

FEWEST_MULTIPLICATIONS = 1 << 20  # With fewer, the calls of Python cost more than the kernel saves.
FEWEST_FLOAT32_LANES = 16  # Without AVX-512, MKL is as fast at the large products of training.
_SERVED_NODES = "AddmmBackward0", "BmmBackward0", "EmbeddingBackward0", "MmBackward0"


def tracer_kernels() -> contextlib.AbstractContextManager[None]:
    return torch_private.with_spare_key() if _KERNELS else contextlib.nullcontext()


def has_faster_products(dtype: torch.dtype) -> bool:
    target = processor()
    return target is not None and (dtype is not torch.float32 or target.lanes >= FEWEST_FLOAT32_LANES)


@operators.kernel
def linear_with_gradients(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    if x.shape[:-1].numel() * weight.numel() < FEWEST_MULTIPLICATIONS:
        return eager_product(x, weight, bias, transposed)
    with tracer_kernels():
        result = eager_product(x, weight, bias, transposed)
    serve_backward(result, x, weight, bias)
    return result


def serve_backward(result: Tensor, *inputs: Tensor | None) -> None:
    """Turn our kernels on in the nodes of autograd's graph that lie between these inputs and the result."""
    pending, seen = [result.grad_fn], {tensor.grad_fn for tensor in inputs if tensor is not None}
    while pending and _KERNELS:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if node.name() in _SERVED_NODES:  # If it raises, autograd's engine restores the thread's keys.
                node.register_prehook(_turn_on)
                node.register_hook(_turn_off)


def _turn_on(gradients: object) -> None:
    torch_private.set_spare_key(True)


def _turn_off(results: object, gradients: object) -> None:
    torch_private.set_spare_key(False)


def _product(planner: Callable[..., None], *operands: Tensor | None) -> Tensor | None:
    if torch.are_deterministic_algorithms_enabled():
        return None
    results = run(planner, *operands)
    return results[0] if results else None


def _plan(plan: Plan, left: Operand, right: Operand, bias: Operand | None) -> None:
    require(len(left.shape) == len(right.shape) == 2 and left.dtype is right.dtype)
    add_product(plan, left, right.permute(1, 0), plan.result(left.dtype, (left.shape[0], right.shape[1])), Finish(bias))


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    return _product(_plan, left, right, None)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor | None:
    return None if factors else _product(_plan, left, right, bias)


def _embedding_gradient(gradient: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor | None:
    """Torch's kernel spends most of its time on the first touch of a large table's zeros."""
    shape = rows, gradient.shape[-1]
    is_large = math.prod(shape) * gradient.itemsize >= pages.LARGE
    if by_frequency or not (is_large and gradient.is_cpu) or torch.are_deterministic_algorithms_enabled():
        return None
    table = pages.empty_on_huge_pages(shape, dense_strides(shape), gradient.dtype).zero_()
    table.index_add_(0, ids.reshape(-1), gradient.reshape(-1, shape[1]))
    if padding >= 0:
        table[padding].zero_()
    return table


_KERNELS = torch_private.register_under_spare_key(
    {
        torch.ops.aten.addmm.default: _addmm,
        torch.ops.aten.bernoulli_.float: bernoulli_,
        torch.ops.aten.bmm.default: functools.partial(_product, batches.plan_products),
        torch.ops.aten.embedding_dense_backward.default: _embedding_gradient,
        torch.ops.aten.mm.default: _mm,
    }
)
