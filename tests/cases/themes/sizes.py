"""Sizes, ints and floats that vary between calls, and code that could tell a stand-in from the real number."""

import json
import math
import numbers
import types

import numpy as np
import torch
from torch import nn

from tests.cases.kit import attempt, data, replays, sweep

ROWS = 2, 3, 5, 8, 4, 1


def over_rows(fast):
    yield from sweep(lambda rows: attempt(fast, data(rows, 4)), *ROWS)


@replays
def size_seen_by_isinstance(jit):
    def kinds(x):
        rows = x.shape[0]
        return x + isinstance(rows, int), isinstance(rows, numbers.Integral), isinstance(rows / 2, float)

    yield from over_rows(jit(kinds))


@replays
def size_seen_by_type(jit):
    yield from over_rows(jit(lambda x: (x + (type(x.size(0)) is int), type(x.shape), type(x.size(0) > 2))))


@replays
def size_seen_by_match(jit):
    def describe(x):
        match x.shape:
            case (3, _):
                return x * 3
            case (int(rows), 4):
                return x + rows
        return x

    yield from over_rows(jit(describe))


@replays
def size_compared_by_identity(jit):
    yield from over_rows(jit(lambda x: x + 1 if (x.shape[0] > 3) is True else x - 1))


@replays
def size_formatted(jit):
    yield from over_rows(jit(lambda x: (x + 1, f"{x.shape[0]:03d} {x.shape} {x.size(0)!r}", str(x.numel() / 8))))


def size_in_json(jit):
    yield from over_rows(jit(lambda x: (x + 1, json.dumps({"shape": x.shape, "rows": x.size(0)}))))


@replays
def size_given_to_numpy(jit):
    yield from over_rows(jit(lambda x: (x / np.sqrt(x.shape[0]), x.reshape(int(np.prod(x.shape))))))


@replays
def size_given_to_math(jit):
    def scale(x):
        rows = x.shape[0]
        return x / math.sqrt(rows), math.ceil(rows / 3), math.log2(rows), math.gcd(rows, 4), math.prod(x.shape)

    yield from over_rows(jit(scale))


@replays
def size_arithmetic_of_every_kind(jit):
    def compute(x):
        rows = x.shape[0]
        signed = -rows // 3, -rows % 3, divmod(7, rows), abs(3 - rows), round(rows / 2), int(-rows / 2)
        return x + 1, signed, 2**-rows, rows << 2, rows & 1, ~rows, min(rows, 4), max(rows, 3.0), rows.bit_length()

    yield from over_rows(jit(compute))


@replays
def size_as_a_key_and_in_a_set(jit):
    scales = {2: 10, 5: 20}
    yield from over_rows(jit(lambda x: (x * scales.get(x.shape[0], 1), x.size(0) in {3, 4}, {x.size(0): x.shape})))


@replays
def size_that_repeats_and_slices_a_list(jit):
    yield from over_rows(jit(lambda x: (torch.tensor([1.0] * x.shape[0]) @ x, "abcdef"[: x.size(0)])))


@replays
def size_inside_a_tensor_literal(jit):
    yield from over_rows(jit(lambda x: (torch.tensor(x.shape), torch.tensor([x.size(0) / 2]), x.new_tensor(x.size(0)))))


@replays
def size_stored_on_an_object(jit):
    state = types.SimpleNamespace()

    def remember(x):
        state.rows, state.shape = x.shape[0], x.shape
        return x + 1

    fast = jit(remember)
    yield from sweep(lambda rows: (fast(data(rows, 4)), state), *ROWS)


def size_in_an_exception_message(jit):
    def checked(x):
        if x.shape[0] > 4:
            raise ValueError("too many rows", x.shape[0], x.shape)
        return x + 1

    yield from over_rows(jit(checked))


def division_by_a_size_that_reaches_zero(jit):
    def unused_quotient(x):
        _ = 1 / (x.shape[0] - 4)
        return x + 1

    yield from over_rows(jit(unused_quotient))


@replays
def padding_to_a_multiple(jit):
    def blocks(x):
        if missing := -x.shape[0] % 4:
            x = nn.functional.pad(x, (0, 0, 0, missing))
        return x.view(-1, 4, 4).sum(1)

    yield from over_rows(jit(blocks))


@replays
def number_of_results_follows_a_size(jit):
    yield from over_rows(jit(lambda x: ([part * 2 for part in x.split(2)], torch.stack(x.unbind()[::-1]), x.chunk(3))))


@replays
def rank_follows_a_size(jit):
    def squeezed(x):
        y = x[3:].squeeze(0)
        return y.sum(-1) * y.dim(), y.shape

    fast = jit(squeezed)
    yield from sweep(lambda rows: fast(data(rows, 4)), 5, 6, 7, 4, 2)


@replays
def contiguity_follows_a_size(jit):
    def bump(x):
        x[:, :4].contiguous().add_(1)
        return x

    fast = jit(bump)
    yield from sweep(lambda width: fast(data(3, width)), 5, 6, 7, 4)


@replays
def sizes_equal_at_first_then_apart(jit):
    fast = jit(lambda a, b: (a @ b.T).view(a.shape[0] * b.shape[0]) + b.shape[0])
    yield from sweep(lambda rows: fast(data(rows[0], 4), data(rows[1], 4)), (2, 2), (3, 3), (5, 5), (3, 6), (6, 3))


@replays
def interpolation_and_pooling_by_size(jit):
    def pyramid(image):
        height, width = image.shape[-2:]
        small = nn.functional.adaptive_avg_pool2d(image, (height // 2, width // 2))
        return image + nn.functional.interpolate(small, size=(height, width), mode="bilinear")

    fast = jit(pyramid)
    yield from sweep(lambda size: fast(data(1, 2, *size)), (4, 6), (5, 7), (8, 4), (9, 9))


@replays
def position_that_never_repeats(jit):
    table = data(32, 4)
    fast = jit(lambda x, position: (x + table[position : position + 2] * position, position + 1))
    for position in range(20):
        yield fast(data(), position)


@replays
def temperature_that_never_repeats(jit):
    fast = jit(lambda x, temperature: (x / temperature).softmax(-1) if temperature > 0 else x.argmax(-1))
    for step in range(16):
        yield fast(data(), 1.5 - step / 8)


@replays
def counter_kept_on_an_argument(jit):
    def advance(x, window):
        window.seen += x.shape[0]
        return x * min(window.seen, window.length)

    fast, window = jit(advance), types.SimpleNamespace(seen=0, length=21)
    for _ in range(20):
        yield fast(data(), window), window


@replays
def varying_int_used_as_a_dimension(jit):
    fast = jit(lambda x, dim: (x.sum(dim) / x.shape[dim], x.transpose(0, dim).is_contiguous(), x.flatten(dim).dim()))
    yield from sweep(lambda dim: fast(data(2, 3, 4, 5), dim), 1, 2, 3, 0, -1)


@replays
def varying_float_meets_special_values(jit):
    fast = jit(lambda x, k: (x * k, k != k, math.isinf(k), math.copysign(1, k), k.is_integer()))  # noqa: PLR0124
    yield from sweep(lambda k: fast(data(), k), 0.5, 1.5, 2.5, 2.0, -0.0, math.inf, math.nan)


@replays
def varying_int_outgrows_64_bits(jit):
    fast = jit(lambda x, k: (x + k % 7, k * k))
    yield from sweep(lambda k: fast(data(), k), 2, 3, 4, 2**40, 2**70, True)


@replays
def varying_dropout_rate(jit):
    fast = jit(lambda x, rate: nn.functional.dropout(x, rate))
    yield from sweep(lambda rate: attempt(fast, data(), rate), 0.1, 0.2, 0.3, 0.0, 1.0, 1.5)


@replays
def loop_until_a_tensor_is_small(jit):
    def halve(x):
        steps = 0
        while x.abs().max() > 1:
            x, steps = x / 2, steps + 1
        return x, steps

    fast = jit(halve)
    yield from sweep(lambda size: fast(data().sign() * size), 0.5, 3, 12)


@replays
def item_used_in_arithmetic(jit):
    fast = jit(lambda x: (x / x.abs().max().item(), float(x.sum()), int(x.argmax())))
    same = data()
    yield from sweep(lambda x: fast(x), same, same + 1)
    for shift in range(8):
        yield fast(data() + shift)


@replays
def new_takes_a_size_for_a_shape_and_a_tuple_for_data(jit):
    fast = jit(lambda x: (x.new(x.shape).zero_(), x.new(tuple(x.shape))))
    yield from sweep(lambda rows: fast(data(rows, 4)), 2, 3, 4)


@replays
def dimension_given_as_a_tensor(jit):
    fast = jit(lambda x, dim: x * x.size(dim))
    yield from sweep(lambda dim: fast(data(), torch.tensor(dim)), 0, 1)


@replays
def rounded_and_divided_sizes(jit):
    fast = jit(
        lambda x: (x[: round(x.shape[0] / 3)], divmod(x.shape[0], 3), divmod(20, x.shape[0]), round(1 / x.shape[0], 2))
    )
    for rows in range(2, 12):
        yield fast(data(rows))


@replays
def dimension_given_as_axis(jit):
    fast = jit(lambda x: (torch.zeros(x.size(axis=1)), x.sum()))
    yield from sweep(lambda columns: fast(data(2, columns)), *ROWS)


def chunks_along_an_axis_after_a_draw(jit):
    fast = jit(lambda x: [part.sum() for part in torch.chunk(x * torch.rand(()), 4, axis=1)])
    yield from sweep(lambda columns: fast(data(3, columns)), 8, 12, 6, 5)


def write_to_a_tensor_given_by_a_keyword_of_numpy(jit):
    signs = torch.ones(4)

    @jit
    def flip(x):
        torch.neg_(x=signs)
        return x * 2 if signs.sum() * x.sum() > 0 else x

    yield from sweep(lambda shift: (flip(data() + shift), signs.clone()), 3, -3)
