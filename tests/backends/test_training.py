"""Linear layers with gradients: autograd's graph is eager's, and only the products beneath it are ours."""

import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import tracer
from tests.backends.guarded import check
from tests.backends.kit import assert_like_eager, seeded
from tracer.backends.kernels import training
from tracer.backends.kernels.training import linear_with_gradients
from tracer.backends.native import pages


@pytest.fixture(autouse=True)
def with_gradients(kernels_for_any_size, built_for):
    built_for("native")
    with torch.enable_grad():
        yield


@pytest.fixture
def products(monkeypatch):
    """An entry for each product that our kernel has done."""
    done, run = [], training.run

    def counted(*arguments):
        results = run(*arguments)
        done.extend(results or ())
        return results

    monkeypatch.setattr(training, "run", counted)
    return done


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def graph(node):
    return node and (node.name(), [graph(following) for following, _ in node.next_functions])


def test_the_products_of_a_backward_pass(randn):
    def multiply(left, right):
        with training.tracer_kernels():
            return left @ right

    for rows, columns, depth in [(1, 70, 33), (45, 1, 600), (37, 200, 9), (150, 53, 301)]:
        check(multiply, randn(depth, rows).t(), randn(depth, columns))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x[0], lambda x: x[0].t(), lambda x: x.transpose(0, 1), lambda x: x.mT],
    ids=["dense", "matrix", "by columns", "strided", "transposed"],
)
def test_the_graph_and_the_layout_of_gradients_are_eagers(products, view, by_columns, has_bias):
    x, weight = leaf(3, 20, 20), (torch.randn(20, 30).t() if by_columns else torch.randn(30, 20)).requires_grad_()
    leaves, gradient, found = [x, weight, *[leaf(30)] * has_bias], torch.randn(*view(x).shape[:-1], 30), []
    for layer in (linear_with_gradients, F.linear):
        result = layer(view(x), *leaves[1:])
        returned = torch.autograd.grad(result, leaves, gradient, retain_graph=True)
        result.backward(gradient)
        found.append((graph(result.grad_fn), result._is_view(), result, returned, [each.grad for each in leaves]))
        for each in leaves:
            each.grad = None
    assert_like_eager(*found)
    assert len(products) == 5


@pytest.mark.parametrize("level", ["native", pytest.param("avx2", marks=pytest.mark.slow)])
def test_batched_products(built_for, level):
    def multiply(left, right):
        with training.tracer_kernels():
            return torch.bmm(left, right)

    built_for(level)
    for count, rows, columns, depth in [(1, 16, 16, 1), (5, 37, 150, 9), (3, 70, 33, 301)]:
        for left in (torch.randn(count, rows, depth), torch.randn(count, depth, rows).mT):
            for right in (torch.randn(count, depth, columns), torch.randn(count, columns, depth).mT):
                check(multiply, left, right)
    left[0, 0, 0] = math.inf
    check(multiply, left, right)


def test_a_trace_serves_attention_and_embeddings_and_nothing_before_them(products, monkeypatch):
    table, allocated, allocate = leaf(1 << 15, 32), [], pages.empty_on_huge_pages
    monkeypatch.setattr(pages, "empty_on_huge_pages", lambda *args: allocated.append(args[0]) or allocate(*args))

    def function(ids, given):
        x = F.embedding(ids, table)
        return F.scaled_dot_product_attention(x, given, x, dropout_p=0.5) @ given.mT

    def outcome(run):
        result = seeded(run, ids, early @ early.mT @ early)
        return graph(result.grad_fn), result, torch.autograd.grad(result.square().mean(), (table, early))

    fast, ids, early = tracer.jit(function, strict=True), torch.randint(1 << 15, (2, 3, 40)), leaf(2, 3, 40, 32)
    for _ in range(3):
        products.clear()
        allocated.clear()
        assert_like_eager(outcome(fast), outcome(function), 1e-2)
    assert (len(products), allocated) == (9, [table.shape])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"padding_idx": -1}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize("ids", [[[3, 5, 3], [5, 5, (1 << 16) - 1]], 3, []], ids=["repeated", "scalar", "empty"])
def test_the_gradient_of_a_large_table_is_eagers(ids, options, dtype):
    table, ids = torch.zeros(1 << 16, 32, dtype=dtype, requires_grad=True), torch.tensor(ids, dtype=torch.int32)
    served, eager = (F.embedding(ids, table, **options) for _ in range(2))
    training.serve_backward(served, table)
    gradient = torch.randn_like(eager)
    assert_like_eager(*(torch.autograd.grad(result, table, gradient) for result in (served, eager)))


def test_other_operators_keep_their_bits_while_the_kernels_are_on():
    x = torch.randn(4, 6, 50)

    def others():
        return [F.layer_norm(x, (50,)), F.group_norm(x, 2), x.softmax(-1), x.mT * 3, x.to_sparse().sum()]

    with training.tracer_kernels():
        found = others()
    torch.testing.assert_close(found, others(), rtol=0, atol=0)


def test_other_code_keeps_torchs_products(products):
    x, weight = leaf(20, 20), leaf(30, 20)

    def multiply(*_):
        torch.ones(20, 20) @ torch.ones(20, 20)

    def multiply_in_a_thread(_):
        thread = threading.Thread(target=multiply)
        thread.start()
        thread.join()

    result = linear_with_gradients(x @ x, weight)
    result.register_hook(multiply)
    result.grad_fn.register_prehook(multiply_in_a_thread)
    result.grad_fn.register_hook(multiply)
    (result @ weight).square().sum().backward()
    multiply()
    assert len(products) == 3


def test_errors_are_eagers_and_leave_the_kernel_off(products):
    messages = []
    for layer in (linear_with_gradients, F.linear):
        x, weight = torch.randn(2, 20, 20), leaf(30, 20)
        with pytest.raises(RuntimeError) as forward:
            layer(x, weight.t())
        result = layer(x, weight)
        x.zero_()
        with pytest.raises(RuntimeError, match="inplace") as backward:
            result.sum().backward()
        messages.append((str(forward.value), str(backward.value)))
    assert messages[0] == messages[1]
    assert len(products) == 1


def test_a_dispatch_mode_sees_the_backward_pass():
    result = linear_with_gradients(leaf(10, 20), leaf(30, 20))
    with FlopCounterMode(display=False) as counter:
        result.square().sum().backward()
    assert counter.get_total_flops() == 2 * 2 * 10 * 20 * 30


def test_deterministic_algorithms_get_torchs_backward_pass(products):
    result = linear_with_gradients(leaf(10, 20), leaf(30, 20))
    torch.use_deterministic_algorithms(True)
    try:
        result.square().sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(products) == 1
