"""Each size rule gives what is listed here, and that holds at all small sizes, and numbers, at which its checks do."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from tests.operators.kit import Formulas, map_leaves, tensors_in, value_of
from tracer.trace.ir import Call, Value
from tracer.trace.sizes import infer_sizes

RECORDED = {"a": 2, "b": 5, "c": 2, "u": 1, "n": 3}  # `n` is a run-time number that is no tensor's size.
a, b, c, u, n = SYMBOLS = [Value(name, number=number) for name, number in RECORDED.items()]


class T:
    """Stands for a tensor of these sizes."""

    def __init__(self, *sizes, dtype=torch.float32):
        self.sizes, self.dtype = sizes, dtype


def ints(*sizes):
    return T(*sizes, dtype=torch.int64)


def case(expected, target, *args, **kwargs):
    return pytest.param(expected, target, args, kwargs, id=f"{target.__name__} {expected}")


def item(expected, tensor, *index):
    return case(expected, Tensor.__getitem__, tensor, index)


# Sizes are shown by name, "?" if unknown, and by their recorded number in brackets if computed.
CASES = [
    case("a b 4", torch.add, T(a, b, 4), T(4)),
    case("a b", Tensor.mul, T(a, 1), T(1, b)),
    case("a", torch.atan2, T(a), T(c)),
    case("?", torch.add, T(u), T(b)),
    case("4", torch.add, T(u), T(4)),
    case("0", torch.add, T(u), T(0)),
    case("a b", torch.where, T(a, 1, dtype=torch.bool), T(b), 0.0),
    case("a b", Tensor.__rsub__, T(a, b), n),
    case("a b", torch.max, T(a, 1), T(b)),
    case("a b", torch.max, T(a, 1), other=T(b)),
    case("a b", Tensor.add_, T(a, b), T(1)),
    case("a b", F.relu, T(a, b), True),
    case("a b", F.dropout, input=T(a, b), p=0.1),
    case("a b", Tensor.to, T(a, b), ints(4)),
    case("a b", Tensor.float, ints(a, b)),
    case("a b 4", F.layer_norm, T(a, b, 4), (4,)),
    case("a b", F.softmax, T(a, b), -1),
    case("2", torch.tensor, [n, 1]),
    case("a b 6", F.linear, T(a, b, 4), T(6, 4), T(6)),
    case("a 3 b b", torch.matmul, T(a, 3, b, 4), T(c, 3, 4, b)),
    case("a b", Tensor.matmul, T(a, b, 4), T(4)),
    case("a b", torch.matmul, T(4), T(a, 4, b)),
    case("a b 6", torch.bmm, T(a, b, 4), T(a, 4, 6)),
    case("b 6", torch.addmm, T(6), T(b, 4), T(4, 6)),
    case("a b 6", torch.baddbmm, T(1), T(a, b, 4), T(a, 4, 6)),
    case("a b 4", F.embedding, ints(a, b), T(9, 4)),
    case("a b 4", torch.embedding, T(9, 4), ints(a, b)),
    case("a 2 b 6", F.scaled_dot_product_attention, T(a, 2, b, 4), T(c, 2, u, 4), T(c, 2, u, 6)),
    case("a 4 b 4", F.scaled_dot_product_attention, T(a, 4, b, 4), T(a, 2, b, 4), T(a, 2, b, 4), enable_gqa=True),
    case("? b 4", F.scaled_dot_product_attention, T(1, b, 4), T(a, b, 4), T(a, b, 4)),
    case("a 6 3 ?", F.conv2d, T(a, 3, 5, b), T(6, 3, 3, 3)),
    case("6 ?", F.conv_transpose1d, T(3, b), T(3, 6, 2)),
    case("a c 2 ?", F.max_pool2d, T(a, c, 4, b), 2),
    case("a 3 1 b", F.adaptive_avg_pool2d, T(a, 3, c, b), (1, None)),
    case("a 3 8 ?", F.interpolate, T(a, 3, 4, b), scale_factor=2),
    case("a b 2 3", Tensor.view, T(a, b, 6), a, b, -1, 3),
    case("a b 2 3", Tensor.view, T(a, b, 6), (a, -1, 2, 3)),
    case("c b 6", Tensor.reshape, T(a, b, 2, 3), shape=(c, b, -1)),
    case("c b", Tensor.view, T(a, b), c, -1),
    case("n ?", Tensor.view, T(a, 3), n, -1),
    case("[10] 6", Tensor.view, T(a, b, 6), -1, 6),
    case("? 4", Tensor.view, T(a, 6), -1, 4),
    case("n a", Tensor.view, T(a, 3), n, a),
    case("a n 4", Tensor.expand, T(1, 1, 4), a, n, -1),
    case("a b", Tensor.expand_as, T(1, b), T(a, b)),
    case("a [20]", torch.flatten, T(a, b, 4), 1),
    case("a 2 3", Tensor.unflatten, T(a, 6), 1, (-1, 3)),
    case("a 4 b", Tensor.transpose, T(a, b, 4), 1, -1),
    case("4 a b", Tensor.permute, T(a, b, 4), 2, 0, 1),
    case("b a", getattr, T(a, b), "T"),
    case("a 4 b", getattr, T(a, b, 4), "mT"),
    case("a b 1", Tensor.unsqueeze, T(a, b), -1),
    case("a b", Tensor.squeeze, T(a, 1, b), 1),
    case(None, Tensor.squeeze, T(a, u), 1),
    case("a, a, a", Tensor.unbind, T(a, 3), axis=1),
    case("a n", Tensor.narrow, T(a, b), 1, 0, n),
    case("a 2, a 2", torch.topk, T(a, b), 2),
    case("a 4, a 2", Tensor.split, T(a, 6), 4, dim=-1),
    case("a 1, a n", torch.split, T(a, 4), [1, n], 1),
    case("? 6, ? 6", Tensor.chunk, T(b, 6), 2),
    case("a [7]", torch.cat, [T(a, b), T(c, 2), T(0)], dim=-1),
    case("2 2 b", torch.stack, (T(a, b), T(2, b)), 1),
    item("a 1 1 b", T(a, b), slice(None), None, None),
    item("a b 2", T(a, b, 4), ..., slice(2, None)),
    item("a 4", T(a, b, 4), slice(None), 0),
    item("1 b", T(1, 6), slice(None), slice(0, b)),
    item("n", T(b), slice(n)),
    item("[2]", T(b), slice(n, None)),
    item("[4]", T(b), slice(None, -1)),
    item("[3]", T(b), slice(1, -1)),
    item("1", T(b), slice(-1, None)),
    item("b", T(b), slice(-6, None)),
    item("b", T(b), slice(6)),
    item("?", T(b), slice(None, None, 2)),
    item("a b 4", T(3, 3, 4), ints(a, 1), ints(b)),
    item("b 3 4", T(3, 3, 4, 2), slice(None), ints(b), slice(None), ints(1)),
    item("3 b", T(2, 3, 4), 0, slice(None), ints(b)),
    case(None, Tensor.__getitem__, T(a), T(a, dtype=torch.bool)),
    case("a b", torch.gather, T(a, 4), 1, ints(a, b)),
    case("a b", torch.index_select, T(a, 4), 1, ints(b)),
    case("a b", torch.outer, T(a), T(b)),
    case("n [4] b", Tensor.repeat, T(a, b), n, 2, 1),
    case("a [10]", Tensor.repeat_interleave, T(a, b), 2, dim=1),
    case("[5] [6]", F.pad, T(a, b), (0, 1, n, 0)),
    case("a b 1", Tensor.mean, T(a, b, 4), -1, keepdim=True),
    case("b", torch.sum, T(a, b, 4), (0, 2)),
    case("", torch.sum, T(a, b)),
    case("a, a", torch.max, T(a, b), 1),
    case("a 1", Tensor.norm, T(a, b), 2, 1, True),
    case("a n", torch.zeros, a, n),
    case("a n", torch.full, (a, n), 1.0),
    case("n", torch.full, size=(n,), fill_value=a),
    case("b 2", Tensor.new_ones, T(a), (b, 2)),
    case("n", torch.arange, n),
    case("[2]", torch.arange, n, b),
    case("b", torch.arange, 0, b, 1),
    case(None, torch.arange, 0, b, 2),
    case("3 3", torch.diag, T(3)),
    case(None, torch.diag, T(a)),
    case(None, torch.nonzero, T(3)),
    case(None, torch.add, T(a), 1, out=T(a)),
    case(None, Tensor.unsqueeze_, T(a), 0),
]


def run(target, args, kwargs, numbers):
    def make(leaf):
        if type(leaf) is T:
            return torch.zeros([numbers.get(size, size) for size in leaf.sizes], dtype=leaf.dtype)
        return numbers[leaf] if type(leaf) is Value else leaf

    args, kwargs = map_leaves(make, (args, kwargs))
    with warnings.catch_warnings(action="ignore"):
        return tensors_in(target(*args, **kwargs))


def record(target, args, kwargs):
    sizes, numbers = {}, {symbol: symbol.number for symbol in SYMBOLS}

    def convert(leaf):
        if type(leaf) is not T:
            return leaf
        value = value_of(*run(torch.clone, (leaf,), {}, numbers))
        sizes[value] = leaf.sizes
        return value

    results = tuple(map(value_of, run(target, args, kwargs, numbers)))
    return Call(target, *map_leaves(convert, (args, kwargs)), result=results), sizes


def show(size):
    if type(size) is Value:
        return size.hint if size in SYMBOLS else f"[{size.number}]"
    return "?" if size is None else str(size)


@pytest.mark.parametrize(("expected", "target", "args", "kwargs"), CASES)
def test_rule(expected, target, args, kwargs):
    call, sizes = record(target, args, kwargs)
    formulas = Formulas()
    shapes = formulas.infer(call, sizes.__getitem__)
    assert (shapes and ", ".join(" ".join(map(show, shape)) for shape in shapes)) == expected
    if shapes is None:
        return
    used = [each for each in SYMBOLS if each in call.inputs() or any(each in shape for shape in sizes.values())]
    for choice in itertools.product(*((-2, -1, 0, 1, 3, 7) if each is n else (0, 1, 2, 5, 7) for each in used)):
        numbers = dict(zip(used, choice, strict=True))
        try:
            results = run(target, args, kwargs, numbers)
        except (RuntimeError, IndexError, ValueError):
            continue
        if formulas.hold(numbers) and len(results) == len(shapes):
            for result, shape in zip(results, shapes, strict=True):
                for found, size in zip(result.shape, shape, strict=True):
                    assert size is None or formulas.evaluate(size, numbers) == found, choice


def test_bounds_are_not_assumed_without_a_way_to_check_them():
    def infer(target, *args):
        call, sizes = record(target, args, {})
        return infer_sizes(call, sizes.__getitem__, None, None)

    assert infer(Tensor.__getitem__, T(a, 6), (slice(None), slice(b))) == [(a, None)]
    assert infer(Tensor.view, T(a, 3), n, a) == [(None, a)]
