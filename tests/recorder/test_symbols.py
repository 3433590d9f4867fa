"""A symbol is an object of its own, and otherwise cannot be told from its value."""

import pickle

import pytest

from tracer.record.sizes.symbols import SHARED_INTS, distinct_copy, shared_copy


def test_the_shared_ints_are_those_that_python_shares():
    assert [number for number in range(-2000, 2000) if int(str(number)) is int(str(number))] == [*SHARED_INTS]


def test_the_copy_of_an_int_is_distinct_and_acts_as_the_int():
    def uses(n):
        return repr(n), hash(n), bool(n), n + 1, n * 3, -n, n >> 1, float(n), [*range(n % 3)], pickle.dumps(n), n < 0

    for number in (*range(-8, 1100), 1 << 30, -(1 << 70)):
        copy = distinct_copy(number)
        assert copy is not number and copy == number and uses(copy) == uses(number)
        assert (shared_copy(copy) is number) == (number in SHARED_INTS)


@pytest.mark.parametrize("value", [0.0, -0.0, 1.5, "a", "é", "word"])
def test_the_copy_of_a_float_or_text_is_distinct(value):
    copy = distinct_copy(value)
    assert copy is not value and copy is not distinct_copy(value) and repr(copy) == repr(value)
