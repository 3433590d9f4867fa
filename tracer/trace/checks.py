"""The two functions by which the source of a trace states its checks."""

from __future__ import annotations

import sys
from typing import Any

from tracer.trace.ir import Check
from tracer.trace.runtime import Miss, same


class Checker:
    """Raises `Miss(check, found)`. It tells the check by the caller's line, so the source need not number them."""

    def __init__(self) -> None:
        self.by_line: dict[int, Check] = {}

    def check(self, condition: Any) -> None:
        if not condition:
            check = self.by_line[sys._getframe(1).f_lineno]
            raise Miss(check, not check.expected)

    def check_equal(self, found: Any, expected: Any) -> None:
        if not is_expected(found, expected):
            raise Miss(self.by_line[sys._getframe(1).f_lineno], found)


def is_expected(found: Any, expected: Any) -> bool:
    """Whether a check that found this passes."""
    if type(expected) is bool:
        return bool(found) is expected
    return found == expected if type(expected) in (int, str) else same(found, expected)
