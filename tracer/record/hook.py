"""Pausing the profile hook, so that the recorder's own Python is not taken for the function's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

# From 3.12, turning the hook off and on re-instruments all code. `slice` is a C callable that takes its arguments.
PAUSED: Any = slice if sys.version_info >= (3, 12) else None


def unobserved(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*args: Any) -> Any:
        hook = sys.getprofile()
        sys.setprofile(PAUSED)
        try:
            return function(*args)
        finally:
            sys.setprofile(hook)

    return run
