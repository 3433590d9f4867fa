"""The sizes of a call's results in terms of its arguments' sizes, so that they need not be read at run time.

A rule must hold for all run-time sizes at which the call does not raise, 0 and 1 included.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tracer.trace import operators, unstated
from tracer.trace.ir import Call, Value, values_in
from tracer.trace.schemas import facts_of
from tracer.trace.size_arithmetic import Shape, SizeArithmetic, as_size, best_known, recorded
from tracer.trace.size_arithmetic import Size as Size

_KEYWORDS = {"self": "input", "x": "input", "a": "input", "x1": "input", "x2": "other", "axis": "dim"}


def infer_sizes(
    call: Call,
    sizes_of: Callable[[Value], Shape],
    assume_equal: Callable[[Value, Value], object],
    compute: Callable[[Any, Any, Any], Any],
    assume_at_most: Callable[[Any, Any], object] | None = None,
) -> list[Shape] | None:
    """The sizes of each tensor that `call` gives, or None if there is no rule for it.

    `assume_equal(a, b)` and `assume_at_most(a, b)` add a check of `a == b` or `a <= b`, which holds now.
    `compute(operator.add or operator.mul, a, b)` adds a step and returns its value. In the last two, one of `a` and `b`
    may be an int. Without `assume_at_most`, a slice by a run-time number is unknown, since it may be clamped, and so
    is a run-time number given to `view` or `expand` that is no size of the tensor itself, since it may be -1.
    """
    shapes = [value.tensor.shape for value in call.outputs() if value.tensor]
    rule = _rule_for(call)
    if not shapes or rule is None:
        return None
    kwargs = {_KEYWORDS.get(key, key): given for key, given in call.kwargs.items()}
    arithmetic = SizeArithmetic(assume_equal, compute, assume_at_most)
    try:
        found = rule(_Arguments(call, kwargs, shapes, sizes_of, arithmetic))
    except _Unknown:
        return None
    results = found if isinstance(found, list) else [found] * len(shapes)
    # A form of the call that its rule does not expect shows here.
    return results if len(results) == len(shapes) and all(map(_agrees, results, shapes)) else None


def _agrees(sizes: Shape, shape: tuple[int, ...]) -> bool:
    pairs = zip(sizes, shape, strict=False)
    return len(sizes) == len(shape) and all(size is None or recorded(size) == number for size, number in pairs)


def _rule_for(call: Call) -> Rule | None:
    if call.eager or operators.may_reshape(call):
        return None
    if call.target is getattr:
        return _RULES.get(call.args[1]) if call.args[1] in unstated.VIEW_ATTRIBUTES else None
    facts = facts_of(call.target)
    if facts is None or not operators.sizes_ignore_values(call):
        return None
    if operators.is_in_place(facts.name):
        return _same
    return _pointwise if facts.is_pointwise else _RULES.get(facts.name, _fixed)


class _Unknown(Exception):
    """The call has a form that its rule does not cover."""


@dataclass(slots=True)
class _Arguments:
    """One call, as a rule reads it."""

    call: Call
    kwargs: dict[str, Any]
    recorded: list[tuple[int, ...]]  # The shapes of its results.
    sizes_of: Callable[[Value], Shape]
    math: SizeArithmetic

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return operators.argument(self.call.args, self.kwargs, position, name, default)

    def of(self, tensor: Any) -> Shape:
        if type(tensor) is not Value or tensor.tensor is None:
            raise _Unknown
        return tuple(self.sizes_of(tensor))

    def shape(self, position: int = 0, name: str = "input") -> Shape:
        return self.of(self.get(position, name))

    def dim(self, position: int, rank: int, default: Any = None, name: str = "dim") -> int:
        return _dim(self.get(position, name, default), rank)

    def sequence(self, position: int, name: str) -> Shape:
        """A list of ints, which may be spread over the remaining positions."""
        given = self.get(position, name)
        if type(given) in (tuple, list, torch.Size):
            return tuple(map(as_size, given))
        if as_size(given) is None:
            raise _Unknown
        return tuple(map(as_size, self.call.args[position:] or (given,)))

    def if_fixed(self, dim: int, *sizes: Size, result: int = 0) -> Size:
        """The recorded size of a dimension that follows from `sizes` and from the numbers among the arguments."""
        has_numbers = any(value.tensor is None for value in self.call.inputs())
        return None if has_numbers or any(type(size) is not int for size in sizes) else self.recorded[result][dim]


Rule = Callable[[_Arguments], Shape | list[Shape]]


def _dim(dim: Any, rank: int) -> int:
    if type(dim) is not int or not rank:
        raise _Unknown
    return dim % rank


def _with(shape: Shape, dim: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in place of one dimension."""
    return *shape[:dim], *sizes, *shape[dim + 1 :]


def _fixed(call: _Arguments) -> list[Shape]:
    if any(type(size) is not int for value in call.call.inputs() for size in call.of(value)):
        raise _Unknown
    return list(call.recorded)


def _same(call: _Arguments) -> Shape:
    return call.shape()


def _converted(call: _Arguments) -> Shape | list[Shape]:
    data = call.get(0, "data", call.kwargs.get("input"))
    if type(data) is Value and data.tensor:
        return call.of(data)
    if any(value.number is None for value in values_in(data)):
        raise _Unknown
    return list(call.recorded)


def _pointwise(call: _Arguments) -> Shape:
    return call.math.broadcast((), *(call.of(value) for value in call.call.inputs() if value.number is None))


# Products.


def _linear(call: _Arguments) -> Shape:
    return call.shape()[:-1] + call.shape(1, "weight")[:-1]


def _matmul(call: _Arguments) -> Shape:
    a, b = call.shape(), call.of(call.get(1, "other", call.kwargs.get("mat2")))
    return call.math.broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _added_product(call: _Arguments, first: str, second: str) -> Shape:
    if len(call.call.args) > 3:  # An old signature puts the factors elsewhere.
        raise _Unknown
    return call.shape(1, first)[:-1] + call.shape(2, second)[-1:]


def _embedding(call: _Arguments) -> Shape:
    if call.call.target is torch.nn.functional.embedding:
        return call.shape() + call.shape(1, "weight")[1:]
    return call.shape(1, "indices") + call.shape(0, "weight")[1:]


def _attention(call: _Arguments) -> Shape:
    query, key, value = call.shape(0, "query"), call.shape(1, "key"), call.shape(2, "value")
    end = -3 if call.kwargs.get("enable_gqa") is True else -2
    if len(query) != len(call.recorded[0]):
        raise _Unknown
    # With empty arguments the result has the query's sizes, where otherwise they would be broadcast.
    batch = zip(query, call.math.broadcast(query[:end], key[:end], value[:end]), strict=False)
    return *(own if own == joint else None for own, joint in batch), *query[end:-1], value[-1]


def _convolution(call: _Arguments) -> Shape:
    image, weight = call.shape(), call.shape(1, "weight")
    count = len(weight) - 2
    spatial = (call.if_fixed(dim, image[dim], *weight) for dim in range(-count, 0))
    return *image[: -count - 1], call.if_fixed(-count - 1, *weight), *spatial


def _pooling(call: _Arguments, count: int) -> Shape:
    image = call.shape()
    return *image[:-count], *(call.if_fixed(dim, image[dim]) for dim in range(-count, 0))


def _adaptive_pooling(call: _Arguments, count: int) -> Shape:
    image, wanted = call.shape(), call.get(1, "output_size")
    sizes = wanted if type(wanted) in (tuple, list, torch.Size) else (wanted,) * count
    pairs = zip(sizes, image[-count:], strict=False)
    return *image[:-count], *(own if size is None else as_size(size) for size, own in pairs)


# Views.


def _reshape(call: _Arguments) -> Shape:
    return call.math.reshape(call.shape(), call.sequence(1, "shape" if "shape" in call.kwargs else "size"))


def _expand(call: _Arguments) -> Shape:
    shape, wanted = call.shape(), call.sequence(1, "size")
    pairs = zip(wanted, (1,) * (len(wanted) - len(shape)) + shape, strict=False)
    return tuple(own if size == -1 else call.math.non_negative(size, shape) for size, own in pairs)


def _flatten(call: _Arguments) -> Shape:
    shape = call.shape() or (1,)
    start, end = call.dim(1, len(shape), 0, "start_dim"), call.dim(2, len(shape), -1, "end_dim") + 1
    return *shape[:start], call.math.product(shape[start:end]), *shape[end:]


def _unflatten(call: _Arguments) -> Shape:
    shape = call.shape()
    dim = call.dim(1, len(shape))
    return _with(shape, dim, *call.math.reshape(shape[dim : dim + 1], call.sequence(2, "sizes")))


def _transpose(call: _Arguments) -> Shape:
    shape = call.shape()
    a, b = call.dim(1, len(shape), name="dim0"), call.dim(2, len(shape), name="dim1")
    return _with(_with(shape, a, shape[b]), b, shape[a])


def _transpose_matrices(call: _Arguments) -> Shape:
    shape = call.shape()
    return shape[:-2] + shape[-2:][::-1]


def _permute(call: _Arguments) -> Shape:
    shape = call.shape()
    return tuple(shape[_dim(dim, len(shape))] for dim in call.sequence(1, "dims"))


def _unsqueeze(call: _Arguments) -> Shape:
    shape = call.shape()
    dim = call.dim(1, len(shape) + 1)
    return *shape[:dim], 1, *shape[dim:]


def _squeeze(call: _Arguments) -> Shape:
    shape = call.shape()
    dims = range(len(shape)) if call.get(1, "dim") is None else [_dim(d, len(shape)) for d in call.sequence(1, "dim")]
    if any(type(shape[dim]) is not int for dim in dims):
        raise _Unknown
    return tuple(size for dim, size in enumerate(shape) if size != 1 or dim not in dims)


def _without_dim(call: _Arguments) -> Shape:
    shape = call.shape()
    return _with(shape, call.dim(1, len(shape), 0))


def _resized_dim(call: _Arguments, dim_at: int, size_at: int, name: str) -> Shape:
    shape = call.shape()
    return _with(shape, call.dim(dim_at, len(shape), -1), as_size(call.get(size_at, name)))


def _split(call: _Arguments) -> list[Shape]:
    shape = call.of(call.get(0, "tensor", call.kwargs.get("input")))
    dim = call.dim(2, len(shape), 0)
    sections = call.get(1, "split_size", call.kwargs.get("split_size_or_sections", call.kwargs.get("split_sizes")))
    if type(sections) in (tuple, list, torch.Size):
        return [_with(shape, dim, as_size(size)) for size in sections]
    return [_with(shape, dim, call.if_fixed(dim, shape[dim], result=n)) for n in range(len(call.recorded))]


def _index(call: _Arguments) -> Shape:
    shape, index = call.shape(), call.get(1, "index")
    parts = index if type(index) is tuple else (index,)
    skipped = len(shape) - sum(part is not None and part is not ... for part in parts)
    result: list[Size] = []
    picked: list[tuple[int, Shape]] = []  # Each tensor of indices, with the place of its dimensions in the result.
    for part in parts:
        if part is None:
            result.append(1)
        elif part is ...:
            result += shape[:skipped]
            shape, skipped = shape[skipped:], 0
        else:
            if type(part) is slice:
                result.append(call.math.sliced(shape[0], part))
            elif as_size(part) is None and (indices := call.of(part)):
                picked.append((len(result), indices))
            shape = shape[1:]
    if picked:
        place = picked[0][0] if picked[0][0] == picked[-1][0] else 0
        result[place:place] = call.math.broadcast(*(indices for _, indices in picked))
    return *result, *shape


# Copies.


def _joined(call: _Arguments) -> list[Shape]:
    tensors = call.get(0, "tensors")
    if type(tensors) not in (tuple, list):
        raise _Unknown
    return list(map(call.of, tensors))


def _cat(call: _Arguments) -> Shape:
    rank = len(call.recorded[0])
    dim = call.dim(1, rank, 0)
    columns = zip(*(shape for shape in _joined(call) if len(shape) == rank), strict=True)  # Empty vectors are skipped.
    return tuple(
        functools.reduce(call.math.add, sizes) if place == dim else best_known(sizes)
        for place, sizes in enumerate(columns)
    )


def _stack(call: _Arguments) -> Shape:
    shapes = _joined(call)
    shape = tuple(map(best_known, zip(*shapes, strict=True)))
    dim = call.dim(1, len(shape) + 1, 0)
    return *shape[:dim], len(shapes), *shape[dim:]


def _index_select(call: _Arguments) -> Shape:
    shape = call.shape()
    return _with(shape, call.dim(1, len(shape)), call.math.product(call.shape(2, "index")))


def _repeat(call: _Arguments) -> Shape:
    shape, repeats = call.shape(), call.sequence(1, "repeats")
    return tuple(map(call.math.multiply, (1,) * (len(repeats) - len(shape)) + shape, repeats))


def _repeat_interleave(call: _Arguments) -> Shape:
    shape = call.shape()
    dim = call.dim(2, len(shape))
    return _with(shape, dim, call.math.multiply(shape[dim], as_size(call.get(1, "repeats"))))


def _pad(call: _Arguments) -> Shape:
    shape, pads = call.shape(), call.sequence(1, "pad")
    for number, pad in enumerate(pads):
        dim = len(shape) - 1 - number // 2
        shape = _with(shape, dim, call.math.add(shape[dim], pad))
    return shape


def _reduction(call: _Arguments, dim_at: int = 1) -> Shape:
    shape, given, rank = call.shape(), call.get(dim_at, "dim"), len(call.recorded[0])
    if (type(given) is Value and given.tensor) or "other" in call.kwargs:  # `max` or `min` of two tensors.
        return _pointwise(call)
    if not rank:
        return ()
    dims = [_dim(dim, len(shape)) for dim in (given if type(given) in (tuple, list) else (given,))]
    if not dims:
        raise _Unknown
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape) if rank == len(shape) or dim not in dims)


def _arange(call: _Arguments) -> Shape | list[Shape]:
    bounds = [*call.call.args, *(call.kwargs[name] for name in ("start", "end", "step") if name in call.kwargs)]
    if not call.call.inputs():
        return list(call.recorded)
    if len(bounds) == 1 or (len(bounds) == 2 and "step" in call.kwargs):
        bounds.insert(0, 0)
    if bounds[2:] not in ([], [1]):
        raise _Unknown
    return (call.math.subtract(as_size(bounds[1]), as_size(bounds[0])),)


_partial = functools.partial
_SAME = """
    alias argsort batch_norm bernoulli bucketize contiguous cummax cummin cumprod cumsum data detach empty_like flip
    full_like group_norm gumbel_softmax imag index_add index_copy index_fill index_put instance_norm layer_norm
    local_response_norm log_softmax normalize ones_like prelu rand_like randn_like real rms_norm roll scatter
    scatter_add scatter_reduce softmax softmin sort tril triu zeros_like
"""
_TABLE: dict[str, Rule] = {
    " ".join((_SAME, *unstated.DROPOUTS, *unstated.CASTS - {"as_tensor"})): _same,
    "as_tensor tensor": _converted,
    "linear": _linear,
    "bmm matmul mm": _matmul,
    "addmm": _partial(_added_product, first="mat1", second="mat2"),
    "baddbmm": _partial(_added_product, first="batch1", second="batch2"),
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d": _convolution,
    **{f"avg_pool{n}d max_pool{n}d max_pool{n}d_with_indices": _partial(_pooling, count=n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d adaptive_max_pool{n}d": _partial(_adaptive_pooling, count=n) for n in (1, 2, 3)},
    "interpolate": lambda call: _pooling(call, len(call.recorded[0]) - 2),
    "reshape view": _reshape,
    "broadcast_to expand": _expand,
    "expand_as reshape_as view_as": lambda call: call.shape(1, "other"),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "swapaxes swapdims transpose": _transpose,
    "H mH mT t": _transpose_matrices,
    "T": lambda call: call.shape()[::-1],
    "permute": _permute,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "select unbind": _without_dim,
    "narrow": _partial(_resized_dim, dim_at=1, size_at=3, name="length"),
    "topk": _partial(_resized_dim, dim_at=2, size_at=1, name="k"),
    "chunk split split_with_sizes": _split,
    "__getitem__": _index,
    "cat concat concatenate": _cat,
    "stack": _stack,
    "gather": lambda call: call.shape(2, "index"),
    "index_select": _index_select,
    "outer": lambda call: call.shape() + call.shape(1, "vec2"),
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "pad": _pad,
    "all amax amin any argmax argmin logsumexp max mean min nansum prod std std_mean sum var var_mean": _reduction,
    "linalg_norm linalg_vector_norm norm": _partial(_reduction, dim_at=2),
    "empty full ones rand randn zeros": lambda call: call.sequence(0, "size"),
    "new_empty new_full new_ones new_zeros": lambda call: call.sequence(1, "size"),
    "arange": _arange,
}
_RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}
