"""The size rule of each common operator, by ATen's name for it.

A rule must hold for all run-time sizes at which the call does not raise, 0 and 1 included.
"""

from __future__ import annotations

import functools

import torch

from tracer.trace import unstated
from tracer.trace.ir import Value, values_in
from tracer.trace.size_arguments import Arguments, Rule, Unknown, as_dim
from tracer.trace.size_arithmetic import Shape, Size, as_size, best_known


def _with(shape: Shape, dim: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in place of one dimension."""
    return *shape[:dim], *sizes, *shape[dim + 1 :]


def fixed(call: Arguments) -> list[Shape]:
    if any(type(size) is not int for value in call.call.inputs() for size in call.of(value)):
        raise Unknown
    return list(call.recorded)


def same(call: Arguments) -> Shape:
    return call.shape()


def _converted(call: Arguments) -> Shape | list[Shape]:
    data = call.get(0, "data", call.kwargs.get("input"))
    if type(data) is Value and data.tensor:
        return call.of(data)
    if any(value.number is None for value in values_in(data)):
        raise Unknown
    return list(call.recorded)


def pointwise(call: Arguments) -> Shape:
    return call.math.broadcast((), *(call.of(value) for value in call.call.inputs() if value.number is None))


# Products.


def _linear(call: Arguments) -> Shape:
    return call.shape()[:-1] + call.shape(1, "weight")[:-1]


def _matmul(call: Arguments) -> Shape:
    a, b = call.shape(), call.of(call.get(1, "other", call.kwargs.get("mat2")))
    return call.math.broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _added_product(call: Arguments, first: str, second: str) -> Shape:
    if len(call.call.args) > 3:  # An old signature puts the factors elsewhere.
        raise Unknown
    return call.shape(1, first)[:-1] + call.shape(2, second)[-1:]


def _embedding(call: Arguments) -> Shape:
    if call.call.target is torch.nn.functional.embedding:
        return call.shape() + call.shape(1, "weight")[1:]
    return call.shape(1, "indices") + call.shape(0, "weight")[1:]


def _attention(call: Arguments) -> Shape:
    query, key, value = call.shape(0, "query"), call.shape(1, "key"), call.shape(2, "value")
    end = -3 if call.kwargs.get("enable_gqa") is True else -2
    if len(query) != len(call.recorded[0]):
        raise Unknown
    # With empty arguments the result has the query's sizes, where otherwise they would be broadcast.
    batch = zip(query, call.math.broadcast(query[:end], key[:end], value[:end]), strict=False)
    return *(own if own == joint else None for own, joint in batch), *query[end:-1], value[-1]


def _convolution(call: Arguments) -> Shape:
    image, weight = call.shape(), call.shape(1, "weight")
    count = len(weight) - 2
    spatial = (call.if_fixed(dim, image[dim], *weight) for dim in range(-count, 0))
    return *image[: -count - 1], call.if_fixed(-count - 1, *weight), *spatial


def _pooling(call: Arguments, count: int) -> Shape:
    image = call.shape()
    return *image[:-count], *(call.if_fixed(dim, image[dim]) for dim in range(-count, 0))


def _adaptive_pooling(call: Arguments, count: int) -> Shape:
    image, wanted = call.shape(), call.get(1, "output_size")
    sizes = wanted if type(wanted) in (tuple, list, torch.Size) else (wanted,) * count
    pairs = zip(sizes, image[-count:], strict=False)
    return *image[:-count], *(own if size is None else as_size(size) for size, own in pairs)


# Views.


def _reshape(call: Arguments) -> Shape:
    return call.math.reshape(call.shape(), call.sequence(1, "shape" if "shape" in call.kwargs else "size"))


def _expand(call: Arguments) -> Shape:
    shape, wanted = call.shape(), call.sequence(1, "size")
    pairs = zip(wanted, (1,) * (len(wanted) - len(shape)) + shape, strict=False)
    return tuple(own if size == -1 else call.math.non_negative(size, shape) for size, own in pairs)


def _flatten(call: Arguments) -> Shape:
    shape = call.shape() or (1,)
    start, end = call.dim(1, len(shape), 0, "start_dim"), call.dim(2, len(shape), -1, "end_dim") + 1
    return *shape[:start], call.math.product(shape[start:end]), *shape[end:]


def _unflatten(call: Arguments) -> Shape:
    shape = call.shape()
    dim = call.dim(1, len(shape))
    return _with(shape, dim, *call.math.reshape(shape[dim : dim + 1], call.sequence(2, "sizes")))


def _transpose(call: Arguments) -> Shape:
    shape = call.shape()
    a, b = call.dim(1, len(shape), name="dim0"), call.dim(2, len(shape), name="dim1")
    return _with(_with(shape, a, shape[b]), b, shape[a])


def _transpose_matrices(call: Arguments) -> Shape:
    shape = call.shape()
    return shape[:-2] + shape[-2:][::-1]


def _permute(call: Arguments) -> Shape:
    shape = call.shape()
    return tuple(shape[as_dim(dim, len(shape))] for dim in call.sequence(1, "dims"))


def _unsqueeze(call: Arguments) -> Shape:
    shape = call.shape()
    dim = call.dim(1, len(shape) + 1)
    return *shape[:dim], 1, *shape[dim:]


def _squeeze(call: Arguments) -> Shape:
    shape = call.shape()
    dims = range(len(shape)) if call.get(1, "dim") is None else [as_dim(d, len(shape)) for d in call.sequence(1, "dim")]
    if any(type(shape[dim]) is not int for dim in dims):
        raise Unknown
    return tuple(size for dim, size in enumerate(shape) if size != 1 or dim not in dims)


def _without_dim(call: Arguments) -> Shape:
    shape = call.shape()
    return _with(shape, call.dim(1, len(shape), 0))


def _resized_dim(call: Arguments, dim_at: int, size_at: int, name: str) -> Shape:
    shape = call.shape()
    return _with(shape, call.dim(dim_at, len(shape), -1), as_size(call.get(size_at, name)))


def _split(call: Arguments) -> list[Shape]:
    shape = call.of(call.get(0, "tensor", call.kwargs.get("input")))
    dim = call.dim(2, len(shape), 0)
    sections = call.get(1, "split_size", call.kwargs.get("split_size_or_sections", call.kwargs.get("split_sizes")))
    if type(sections) in (tuple, list, torch.Size):
        return [_with(shape, dim, as_size(size)) for size in sections]
    return [_with(shape, dim, call.if_fixed(dim, shape[dim], result=n)) for n in range(len(call.recorded))]


def _index(call: Arguments) -> Shape:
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


def _joined(call: Arguments) -> list[Shape]:
    tensors = call.get(0, "tensors")
    if type(tensors) not in (tuple, list):
        raise Unknown
    return list(map(call.of, tensors))


def _cat(call: Arguments) -> Shape:
    rank = len(call.recorded[0])
    dim = call.dim(1, rank, 0)
    columns = zip(*(shape for shape in _joined(call) if len(shape) == rank), strict=True)  # Empty vectors are skipped.
    return tuple(
        functools.reduce(call.math.add, sizes) if place == dim else best_known(sizes)
        for place, sizes in enumerate(columns)
    )


def _stack(call: Arguments) -> Shape:
    shapes = _joined(call)
    shape = tuple(map(best_known, zip(*shapes, strict=True)))
    dim = call.dim(1, len(shape) + 1, 0)
    return *shape[:dim], len(shapes), *shape[dim:]


def _index_select(call: Arguments) -> Shape:
    shape = call.shape()
    return _with(shape, call.dim(1, len(shape)), call.math.product(call.shape(2, "index")))


def _repeat(call: Arguments) -> Shape:
    shape, repeats = call.shape(), call.sequence(1, "repeats")
    return tuple(map(call.math.multiply, (1,) * (len(repeats) - len(shape)) + shape, repeats))


def _repeat_interleave(call: Arguments) -> Shape:
    shape = call.shape()
    dim = call.dim(2, len(shape))
    return _with(shape, dim, call.math.multiply(shape[dim], as_size(call.get(1, "repeats"))))


def _pad(call: Arguments) -> Shape:
    shape, pads = call.shape(), call.sequence(1, "pad")
    for number, pad in enumerate(pads):
        dim = len(shape) - 1 - number // 2
        shape = _with(shape, dim, call.math.add(shape[dim], pad))
    return shape


def _reduction(call: Arguments, dim_at: int = 1) -> Shape:
    shape, given, rank = call.shape(), call.get(dim_at, "dim"), len(call.recorded[0])
    if (type(given) is Value and given.tensor) or "other" in call.kwargs:  # `max` or `min` of two tensors.
        return pointwise(call)
    if not rank:
        return ()
    dims = [as_dim(dim, len(shape)) for dim in (given if type(given) in (tuple, list) else (given,))]
    if not dims:
        raise Unknown
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape) if rank == len(shape) or dim not in dims)


def _arange(call: Arguments) -> Shape | list[Shape]:
    bounds = [*call.call.args, *(call.kwargs[name] for name in ("start", "end", "step") if name in call.kwargs)]
    if not call.call.inputs():
        return list(call.recorded)
    if len(bounds) == 1 or (len(bounds) == 2 and "step" in call.kwargs):
        bounds.insert(0, 0)
    if bounds[2:] not in ([], [1]):
        raise Unknown
    return (call.math.subtract(as_size(bounds[1]), as_size(bounds[0])),)


_SAME = """
    alias argsort batch_norm bernoulli bucketize contiguous cummax cummin cumprod cumsum data detach empty_like flip
    full_like group_norm gumbel_softmax imag index_add index_copy index_fill index_put instance_norm layer_norm
    local_response_norm log_softmax normalize ones_like prelu rand_like randn_like real rms_norm roll scatter
    scatter_add scatter_reduce softmax softmin sort tril triu zeros_like
"""
_TABLE: dict[str, Rule] = {
    " ".join((_SAME, *unstated.DROPOUTS, *unstated.CASTS - {"as_tensor"})): same,
    "as_tensor tensor": _converted,
    "linear": _linear,
    "bmm matmul mm": _matmul,
    "addmm": functools.partial(_added_product, first="mat1", second="mat2"),
    "baddbmm": functools.partial(_added_product, first="batch1", second="batch2"),
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d": _convolution,
    **{f"avg_pool{n}d max_pool{n}d max_pool{n}d_with_indices": functools.partial(_pooling, count=n) for n in (1, 2, 3)},
    **{
        f"adaptive_avg_pool{n}d adaptive_max_pool{n}d": functools.partial(_adaptive_pooling, count=n) for n in (1, 2, 3)
    },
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
    "narrow": functools.partial(_resized_dim, dim_at=1, size_at=3, name="length"),
    "topk": functools.partial(_resized_dim, dim_at=2, size_at=1, name="k"),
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
    "linalg_norm linalg_vector_norm norm": functools.partial(_reduction, dim_at=2),
    "empty full ones rand randn zeros": lambda call: call.sequence(0, "size"),
    "new_empty new_full new_ones new_zeros": lambda call: call.sequence(1, "size"),
    "arange": _arange,
}
RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}
