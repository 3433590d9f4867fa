"""Small programs that try to catch the jit behaving unlike eager. Pick some with `-k theme.name`."""

import pytest

import tracer
from tests.cases.runner import CASES, Stale, first_failure

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_agrees_with_eager(case):
    if failure := first_failure(case, tracer.jit):
        pytest.fail(failure, pytrace=False)


@pytest.mark.slow
@every_case
def test_case_catches_a_stale_jit(case):
    assert first_failure(case, Stale, same_data=True) is not None
