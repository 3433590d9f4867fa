"""Hands an interrupt that ended a replay to the function's own `except` and `finally` blocks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from tracer.record import frames_between


class _Delivery(TorchFunctionMode):
    def __init__(self, error: BaseException, lines: frozenset[tuple[str, int]]) -> None:
        super().__init__()
        self.pending, self._lines = [error], lines

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lines = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames_between(sys._getframe(), None))
        if self.pending and self._lines.issubset(lines):
            raise self.pending.pop()
        return function(*args, **kwargs or {})


def run_interrupted(call: Callable[[], Any], error: BaseException, lines: frozenset[tuple[str, int]]) -> Any:
    """Run `call` eagerly, and raise `error` in place of the first torch call that is made under all these `lines`.

    The replay has left nothing behind, so the program cannot tell this from an interrupt that came at that moment.
    """
    delivery = _Delivery(error, lines)
    try:
        with delivery:
            return call()
    finally:
        if delivery.pending:
            raise delivery.pending.pop()
