"""The attention kernels, called directly."""

import itertools
import math

import pytest
import torch

from tests.backends.guarded import assert_alike_on_any_threads, assert_left_to_torch, check, with_torchs_calls
from tests.backends.kit import assert_like_eager, optimised
from tracer.backends.kernels.attention import attention, cached_attention, rotary_embedding

# Queries, keys, and the size of a head.
SIZES = [(1, 1, 8), (1, 37, 64), (3, 150, 70), (5, 5, 2), (17, 49, 34), (70, 131, 64), (131, 70, 100)]
NON_FINITE = math.nan, math.inf, -math.inf


def heads(randn, count, length, size):
    return randn(2, length, count, size).transpose(1, 2)


@pytest.mark.parametrize("is_causal", [False, True])
def test_odd_sizes_and_grouped_heads(randn, is_causal):
    for queries, keys, size in SIZES:
        keys = min(keys, queries) if is_causal else keys
        operands = heads(randn, 6, queries, size), randn(2, 2, keys, size), heads(randn, 2, keys, size)
        check(attention, *operands, is_causal=is_causal, enable_gqa=True)


@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_masks(randn, kind):
    for queries, keys, size in SIZES[1:]:
        for shape in ((2, 1, queries, keys), (2, 12, 1, keys), (queries, keys)):
            mask = torch.rand(shape) > 0.3
            mask[0] = False  # No key at all.
            mask = mask if kind == "boolean" else randn(*shape).masked_fill(~mask, -math.inf)
            operands = randn(2, 12, queries, size), randn(2, 12, keys, size), randn(2, 12, keys, size)
            check(attention, *operands, attn_mask=mask, scale=0.2)


@pytest.mark.parametrize("spoilt", range(3), ids=["query", "key", "value"])
def test_nan_and_infinity_are_left_to_torch(randn, spoilt):
    for (queries, keys), number, place in itertools.product(((3, 3), (3, 33), (70, 70), (20, 90)), NON_FINITE, (0, -1)):
        operands = [randn(1, 2, count, 34).abs() for count in (queries, keys, keys)]
        operands[spoilt][0, 1, place, place] = number
        for options in ({}, {"is_causal": True}, {"attn_mask": (torch.arange(keys) < keys - 1)[None]}):
            assert_left_to_torch(attention, *operands, **options)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_spoilt_mask_or_cache_is_left_to_torch(randn, queries):
    x, mask, past = randn(1, 2, queries, 32), randn(queries, queries), randn(1, 2, 9, 32)
    for number in (math.nan, math.inf):
        mask[-1, -1] = past[0, 0, 0, 0] = number
        assert_left_to_torch(attention, x, x, x, attn_mask=mask)
        assert_left_to_torch(cached_attention, x, x, x, past=(past, past))


@pytest.mark.parametrize("scale", [0.0, -1.0, 1e-50, 1e38, 1e39, *NON_FINITE])
def test_odd_scales_are_left_to_torch(randn, scale):
    for length in (3, 20):
        x = randn(1, 2, length, 32)
        assert_left_to_torch(attention, x, x, x, is_causal=True, scale=scale)


@pytest.mark.parametrize(("before", "length"), [(0, 1), (0, 19), (1, 1), (90, 1), (300, 3), (21, 7)])
@pytest.mark.parametrize("rotates", [False, True])
def test_the_append_to_a_cache(randn, before, length, rotates):
    past = tuple(randn(2, 2, before, 52) if before else randn(0) for _ in range(2))
    rotary = (randn(1, 1, length, 52), randn(2, 1, length, 52), 26) if rotates else None
    operands = (heads(randn, count, length, 52) for count in (4, 2, 2))
    check(cached_attention, *operands, past=past, rotary=rotary, enable_gqa=True)


@pytest.mark.parametrize("length", [2, 9])
def test_a_mask_that_hides_whole_stretches_of_a_cache(randn, length):
    x, past = heads(randn, 2, length, 64), randn(2, 2, 400, 64)
    mask = torch.arange(400 + length) >= torch.tensor([290, 401]).view(2, 1, 1, 1)
    check(cached_attention, x, x, x, past=(past, past.flip(2)), attn_mask=mask)


@pytest.mark.parametrize("queries", [1, 7])
def test_long_sums_stay_accurate(randn, queries):
    check(attention, randn(1, 4, queries, 32), randn(1, 4, 8192, 32), randn(1, 4, 8192, 32) + 1)


@pytest.mark.parametrize("queries", [1, 150])
def test_the_bits_do_not_depend_on_the_threads(randn, queries):
    new, past = [heads(randn, count, queries, 64) for count in (3, 1, 1)], (randn(2, 1, 700, 64), randn(2, 1, 700, 64))
    assert_alike_on_any_threads(cached_attention, *new, past=past, enable_gqa=True)


def test_a_rotary_embedding_has_eagers_bits(randn):
    for x in (heads(randn, 3, 5, 40), randn(2, 3, 5, 40), heads(randn, 3, 5, 60)[..., :40]):
        args = x, randn(5, 40), randn(5, 40), 20
        check(rotary_embedding, *args)
        assert_like_eager(rotary_embedding(*args), with_torchs_calls(rotary_embedding, *args), 0)


def test_keys_that_broadcast_get_torchs_result():
    args = torch.randn(2, 3, 5, 8), torch.randn(1, 1, 7, 8), torch.randn(1, 1, 7, 8)
    assert_like_eager(attention(*args), torch.nn.functional.scaled_dot_product_attention(*args), 0)


def test_a_cache_that_does_not_fit_raises_torchs_error():
    x = torch.randn(2, 3, 1, 8)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        cached_attention(x, x, x, past=(torch.randn(1, 3, 4, 8),) * 2)


def test_a_learned_mask_gives_eagers_layout():
    bias = torch.nn.Parameter(torch.randn(1, 2, 8, 8))

    def attend(x):
        heads = x.view(1, 8, 2, 64).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, bias)

    optimised(attend, (torch.randn(1, 8, 128),))
