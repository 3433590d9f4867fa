"""Past each bound the call still gives eager's result."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import tracer
from tests.replay import replaying, warm


@pytest.mark.slow
def test_recording_past_200_000_operations_finishes_eagerly():
    @tracer.jit
    def count(total):
        for _ in range(200_001):
            total.add_(1)
        return total

    assert warm(count, torch.zeros((), dtype=torch.int64)).item() == 3 * 200_001
    assert tracer.stats(count).hits == 0
    assert tracer.stats(count).eager_calls > 0


def test_arguments_past_the_depth_limit_of_a_key_still_replay():
    @tracer.jit
    def innermost(nest):
        while isinstance(nest, list):
            nest = nest[0]
        return nest + 1

    nest = torch.zeros(2)
    for _ in range(2000):
        nest = [nest]
    assert_close(warm(innermost, nest), torch.ones(2))
    assert tracer.stats(innermost).hits > 0


def test_function_that_keeps_missing_stops_recording_and_warns_once():
    fast, x = tracer.jit(lambda x, label: x + len(label)), torch.zeros(2)

    def miss(lengths):
        for length in lengths:
            assert_close(warm(fast, x, "a" * length), x + length)
        return tracer.stats(fast).traces

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert miss(range(500)) < 80
        assert miss(range(500, 600)) < 82
    assert len(caught) == 1
    assert "label" in str(caught[0].message)
    with replaying(fast):
        assert_close(fast(x, "a" * 40), x + 40)
